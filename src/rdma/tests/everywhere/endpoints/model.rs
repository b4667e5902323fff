//! Random requests against a plain model, while requests are cancelled, names withdrawn and
//! connections cut. Several threads share one connection, and half of them use it backwards.

use std::{collections::HashMap, fs, time::Instant};

use proptest::{
    prelude::Rng,
    test_runner::{RngAlgorithm, TestRng},
};

use super::*;

on_every_fabric!(random_requests_match_the_model);

const PLAYERS: usize = 4;

fn random_requests_match_the_model(fabric: Fabric) {
    let rounds = if fabric == Fabric::SoftRoce { 20 } else { 120 };
    let tally = play(fabric, &simulated_gpu(), MIB, 27, rounds);
    assert!(tally.succeeded > rounds && tally.failed > 0, "{tally:?}");
}

/// `GDR_SOAK_SECONDS` says for how long. Run it alone, since it counts the process's resources.
#[test]
#[ignore = "needs an NVIDIA GPU"]
#[allow(unsafe_code)]
fn a_soak_on_a_gpu_finds_no_wrong_byte_and_leaks_nothing() {
    let seconds = std::env::var("GDR_SOAK_SECONDS").map_or(10, |text| text.parse().unwrap());
    let gpu = Gpu::builder().budget(32 * MIB).open().unwrap();
    // The driver keeps a descriptor for each staging buffer and slot, whose numbers are bounded.
    let open_files = || {
        let targets = fs::read_dir("/proc/self/fd")
            .unwrap()
            .flat_map(|entry| fs::read_link(entry?.path()));
        targets.filter(|target| !target.starts_with("/dev")).count()
    };
    let started = Instant::now();
    let mut tally = Tally::default();
    let mut files = None;
    let mut heap = None;
    for seed in (0..).take_while(|_| started.elapsed().as_secs() < seconds) {
        let (len, rounds) = [(24 * MIB, 8), (MIB, 150)][seed % 2];
        tally += play(Fabric::Tcp, &gpu, len, seed as u8, rounds);
        // The proxies close their sockets on threads of their own.
        thread::sleep(Duration::from_millis(100));
        assert!(open_files() <= *files.get_or_insert_with(open_files));
        // SAFETY: it only reads the allocator's figures.
        let figures = unsafe { libc::mallinfo2() };
        let in_use = (figures.uordblks + figures.hblkhd) as u64;
        eprintln!("{tally:?}, with {in_use} bytes of the heap in use");
        // CUDA takes some for each stream that the first seeds make.
        assert!(seed < 4 || in_use <= *heap.get_or_insert(in_use) + 8 * MIB);
    }
    assert!(gpu.stats().staging <= 128 * MIB);
    gpu.close().unwrap();
}

#[derive(Debug, Default, derive_more::Add, derive_more::AddAssign, derive_more::Sum)]
struct Tally {
    succeeded: usize,
    failed: usize,
    cuts: usize,
    bytes: u64,
}

/// A connection through a proxy, with each end's handle to it.
struct Cable {
    peers: [Peer; 2],
    proxy: Proxy,
}

struct World {
    endpoints: [Endpoint; 2],
    cable: Mutex<Option<Arc<Cable>>>,
    /// Each message that has arrived.
    heard: Mutex<Vec<Vec<u8>>>,
}

impl World {
    /// Returns the connection, which is made anew if it has been lost.
    fn cable(&self) -> Arc<Cable> {
        let mut cable = self.cable.lock().unwrap();
        cable.take_if(|cable| !cable.peers.iter().all(Peer::is_connected));
        cable.get_or_insert_with(|| self.connect().into()).clone()
    }

    fn connect(&self) -> Cable {
        let [near, far] = &self.endpoints;
        let proxy = Proxy::new(far.address().unwrap(), None);
        let forward = near.connect(&proxy.address.to_string()).unwrap();
        forward.notify("hello").unwrap();
        loop {
            match far.next_notification(PATIENT).unwrap().unwrap() {
                Notification { peer, message } if message == b"hello" => {
                    return Cable {
                        peers: [forward, peer],
                        proxy,
                    };
                }
                other => self.heard.lock().unwrap().push(other.message),
            }
        }
    }
}

/// An array, and what it should hold.
struct Modelled {
    array: Array,
    memory: Result<Buffer, HostArray>,
    expected: Vec<u8>,
}

impl Modelled {
    fn new(gpu: Option<&Gpu>, expected: Vec<u8>) -> Self {
        let memory = gpu.map(|gpu| holding(gpu, &expected));
        let memory = memory.ok_or_else(|| HostArray::from(expected.clone()));
        Self {
            array: memory.as_ref().map_or_else(Array::from, Array::from),
            memory,
            expected,
        }
    }

    fn contents(&self) -> Vec<u8> {
        self.memory.as_ref().map_or_else(
            |host| {
                let mut bytes = vec![0; host.len() as usize];
                host.read_at(0, &mut bytes).map(|()| bytes).unwrap()
            },
            contents,
        )
    }
}

struct Player<'a> {
    world: &'a World,
    number: usize,
    rng: TestRng,
    len: u64,
    /// Each end has one array on the GPU and one on the host.
    local: [Modelled; 2],
    remote: [Modelled; 2],
    /// How often each of its messages may arrive: at least, and at most.
    messages: HashMap<Vec<u8>, [usize; 2]>,
    tally: Tally,
}

impl Player<'_> {
    fn below(&mut self, bound: u64) -> u64 {
        self.rng.next_u64() % bound
    }

    fn owner(&self) -> &Endpoint {
        &self.world.endpoints[1 - self.number % 2]
    }

    fn name(&self, index: usize) -> String {
        format!("{}.{index}", self.number)
    }

    fn expose(&self, index: usize) {
        let exposure = Exposure::new(&self.remote[index].array).writable(true);
        self.owner().expose(&self.name(index), exposure).unwrap();
    }

    fn random_rows(&mut self) -> Vec<[u64; 3]> {
        let len = self.len;
        let (count, longest) =
            [(4, 100), (9000, 40), (200, len / 64), (4, len)][self.below(4) as usize];
        let rows = (0..self.below(count)).map(|_| {
            let row_len = self.below(longest);
            [
                self.below(len - row_len),
                self.below(len - row_len),
                row_len,
            ]
        });
        rows.collect()
    }

    /// Returns a request, and what its two possible destinations hold once it has succeeded.
    fn random_plan(&mut self, is_read: bool) -> (Plan, [Vec<u8>; 2]) {
        let mut plan = if is_read { Plan::read() } else { Plan::write() };
        let destinations = if is_read { &self.local } else { &self.remote };
        let mut after = destinations.each_ref().map(|array| array.expected.clone());
        for _ in 0..1 + self.below(3) {
            let [local, remote] = [(); 2].map(|()| self.below(2) as usize);
            let is_whole = self.below(8) == 0;
            let table = if is_whole {
                vec![[0, 0, self.len]]
            } else {
                self.random_rows()
            };
            for [here, there, len] in table.iter().map(|row| row.map(|figure| figure as usize)) {
                if is_read {
                    after[local][here..][..len]
                        .copy_from_slice(&self.remote[remote].expected[there..][..len]);
                } else {
                    after[remote][there..][..len]
                        .copy_from_slice(&self.local[local].expected[here..][..len]);
                }
                self.tally.bytes += len as u64;
            }
            let (name, array) = (self.name(remote), &self.local[local].array);
            plan = if is_whole {
                plan.whole(name, array)
            } else {
                plan.rows(name, array, rows(&table))
            };
        }
        (plan, after)
    }

    /// Perhaps does something to a request that is under way, and returns the error that this may
    /// cause, apart from a lost connection.
    fn disturb(&mut self, request: &Request, cable: &Cable) -> &'static str {
        let kind = self.below(24);
        thread::sleep(Duration::from_micros(
            self.below(self.len >> 10) * self.below(2),
        ));
        match kind {
            0..3 => {
                request.cancel();
                return "was cancelled";
            }
            3..6 => {
                self.owner()
                    .withdraw(&self.name(kind as usize % 2))
                    .unwrap();
                self.expose(kind as usize % 2);
                return "is not exposed";
            }
            6 => {
                cable.proxy.cut();
                self.tally.cuts += 1;
            }
            _ => {}
        }
        "nothing"
    }

    fn play_round(&mut self, round: usize) {
        let is_read = self.below(2) == 0;
        let (mut plan, after) = self.random_plan(is_read);
        let message = (self.below(2) == 0).then(|| format!("{} {round}", self.number).into_bytes());
        if let Some(message) = &message {
            plan = plan.notify(message.clone());
        }
        let cable = self.world.cable();
        let peer = &cable.peers[self.number % 2];
        let request = peer.submit(plan).unwrap();
        let allowed = self.disturb(&request, &cable);
        let outcome = request.wait(PATIENT);
        assert!(request.is_done());
        // After this round trip, or the end of the connection at both ends, nothing more can land.
        let is_lost = peer.names().is_err();
        if is_lost {
            cable.peers.iter().for_each(Peer::close);
        } else if let Err(error) = &outcome {
            assert!(error.to_string().contains(allowed), "{error}");
        }
        let has_succeeded = outcome.is_ok();
        self.tally.succeeded += usize::from(has_succeeded);
        self.tally.failed += usize::from(!has_succeeded);
        self.messages.extend(message.zip(Some(
            [has_succeeded && !is_lost, has_succeeded].map(usize::from),
        )));

        let (sources, destinations) = match is_read {
            true => (&self.remote, &mut self.local),
            false => (&self.local, &mut self.remote),
        };
        assert!(
            sources
                .iter()
                .all(|source| source.contents() == source.expected)
        );
        for (destination, after) in destinations.iter_mut().zip(after) {
            let found = destination.contents();
            let is_old_or_new =
                |at: usize| found[at] == after[at] || found[at] == destination.expected[at];
            let is_right = found == after || !has_succeeded && (0..found.len()).all(is_old_or_new);
            assert!(
                is_right,
                "player {} in round {round}: {outcome:?}",
                self.number
            );
            destination.expected = found;
        }
    }

    /// Copies would in time make all of the arrays alike, which would hide faults.
    fn refill_one(&mut self) {
        let index = self.below(2) as usize;
        let bytes = frame_bytes(self.rng.next_u32().into(), self.len);
        match &self.local[index].memory {
            Ok(buffer) => buffer.write_at(0, &bytes).unwrap(),
            Err(host) => host.write_at(0, &bytes).unwrap(),
        }
        self.local[index].expected = bytes;
    }
}

/// Plays `rounds` on each thread with arrays of `len` bytes.
fn play(fabric: Fabric, gpu: &Gpu, len: u64, seed: u8, rounds: usize) -> Tally {
    // Over verbs, one end registers even short rows, and the other packs them.
    let direct = if fabric == Fabric::Tcp {
        Mode::Auto
    } else {
        Mode::Direct
    };
    let world = &World {
        endpoints: [
            Endpoint::new(&fabric.options().mode(direct)).unwrap(),
            Endpoint::listen(&fabric.options(), &fabric.any_port().into()).unwrap(),
        ],
        cable: Mutex::default(),
        heard: Mutex::default(),
    };
    let play_one = move |number: usize| {
        let array = |tag: u64| {
            Modelled::new(
                tag.is_multiple_of(2).then_some(gpu),
                frame_bytes(4 * number as u64 + tag, len),
            )
        };
        let mut seeds = [seed; 32];
        seeds[0] = number as u8;
        let mut player = Player {
            world,
            number,
            rng: TestRng::from_seed(RngAlgorithm::ChaCha, &seeds),
            len,
            local: [0, 1].map(array),
            remote: [2, 3].map(array),
            messages: HashMap::new(),
            tally: Tally::default(),
        };
        (0..2).for_each(|index| player.expose(index));
        for round in 0..rounds {
            player.play_round(round);
            if round % 3 == 0 {
                player.refill_one();
            }
        }
        (player.tally, player.messages)
    };
    let (tallies, messages): (Vec<_>, Vec<_>) = thread::scope(|scope| {
        let players =
            Vec::from_iter((0..PLAYERS).map(|number| scope.spawn(move || play_one(number))));
        players
            .into_iter()
            .map(|player| player.join().unwrap())
            .unzip()
    });

    let mut heard = world.heard.lock().unwrap();
    for endpoint in &world.endpoints {
        endpoint.close();
        let rest = std::iter::from_fn(|| endpoint.next_notification(Duration::ZERO).ok()?);
        heard.extend(rest.map(|notification| notification.message));
    }
    for (message, [least, most]) in messages.into_iter().flatten() {
        let count = heard.iter().filter(|&other| *other == message).count();
        assert!(
            (least..=most).contains(&count),
            "{count} of {}",
            message.escape_ascii()
        );
    }
    let stats = gpu.stats();
    assert!(
        stats.peak_mapped <= stats.budget && stats.leased + stats.allocated == 0,
        "{stats}"
    );
    tallies.into_iter().sum()
}
