//! Our sender and receiver, against a peer that is written from `docs/wire-protocol.md` alone.

use std::{sync::Arc, thread, time::Instant};

use gdr_window::{
    MIB,
    rdma::{
        Error, Listener, Mode,
        sideway::{
            ibverbs::{
                AccessFlags,
                completion::BasicCompletionQueue,
                memory_region::MemoryRegion,
                queue_pair::{
                    BasicQueuePair, PostSendGuard, QueuePair, QueuePairState,
                    SetScatterGatherEntry, WorkRequestFlags,
                },
            },
            rdmacm::communication_manager::{
                ConnectionParameter, EventChannel, EventType, Identifier, PortSpace,
            },
        },
    },
};
use memmap2::{MmapMut, MmapRaw};

use crate::rig::{Side, TIMEOUT, address, alone, bytes, options};

const VERSION: u8 = 3;
const CELL: usize = 64;
const RECEIVES: usize = 8;
const REMOTE_ACCESS_ERROR: u32 = 10;

fn message(version: u8, kind: u8, words: [u64; 4]) -> Vec<u8> {
    [
        &[b'G', b'D', b'R', b'W', version, 0, kind, 0],
        words.map(u64::to_le_bytes).as_flattened(),
    ]
    .concat()
}

/// Posts one request at a time. Its memory is the receives' cells, and then what it sends.
struct Stranger {
    pair: BasicQueuePair,
    queues: [Arc<BasicCompletionQueue>; 2],
    region: Arc<MemoryRegion>,
    memory: MmapRaw,
    heard: usize,
    id: Arc<Identifier>,
}

impl Stranger {
    fn connect(port: u16) -> Self {
        let channel = EventChannel::new().unwrap();
        let expect = |event| assert_eq!(channel.get_cm_event().unwrap().event_type(), event);
        let id = channel.create_id(PortSpace::Tcp).unwrap();
        id.resolve_addr(None, address(port), TIMEOUT).unwrap();
        expect(EventType::AddressResolved);
        id.resolve_route(TIMEOUT).unwrap();
        expect(EventType::RouteResolved);
        let mut peer = Self::new(id);
        peer.id.connect(peer.parameters()).unwrap();
        expect(EventType::ConnectResponse);
        peer.make_ready();
        peer.id.establish().unwrap();
        peer
    }

    /// Accepts the next connection to an identifier that listens on `channel`.
    fn accept(channel: &Arc<EventChannel>) -> Self {
        let mut peer = Self::new(channel.get_cm_event().unwrap().cm_id().unwrap());
        peer.make_ready();
        peer.id.accept(peer.parameters()).unwrap();
        assert_eq!(
            channel.get_cm_event().unwrap().event_type(),
            EventType::Established
        );
        peer
    }

    fn new(id: Arc<Identifier>) -> Self {
        let device = id.get_device_context().unwrap();
        let memory = MmapRaw::from(MmapMut::map_anon(4096).unwrap());
        let domain = device.alloc_pd().unwrap();
        let queues = [(); 2].map(|()| device.create_cq_builder().build().unwrap());
        // SAFETY: the mapping outlives the region, and is reached only by pointer.
        let region =
            unsafe { domain.reg_mr(memory.as_ptr().addr(), 4096, AccessFlags::LocalWrite) }
                .unwrap();
        let mut builder = domain.create_qp_builder();
        let pair = builder
            .setup_send_cq(queues[0].clone())
            .setup_recv_cq(queues[1].clone())
            .build()
            .unwrap();
        Self {
            pair,
            queues,
            region,
            memory,
            heard: 0,
            id,
        }
    }

    fn parameters(&self) -> ConnectionParameter {
        std::mem::take(ConnectionParameter::default().setup_qp_number(self.pair.qp_number()))
    }

    /// Connects the queue pair, and posts its receives.
    fn make_ready(&mut self) {
        for state in [
            QueuePairState::Init,
            QueuePairState::ReadyToReceive,
            QueuePairState::ReadyToSend,
        ] {
            self.pair
                .modify(&self.id.get_qp_attr(state).unwrap())
                .unwrap();
        }
        let mut batch = self.pair.start_post_recv();
        for cell in 0..RECEIVES {
            let address = (self.region.get_ptr() + cell * CELL) as u64;
            // SAFETY: the region outlives the queue pair.
            unsafe {
                batch
                    .construct_wr(0)
                    .setup_sge(self.region.lkey(), address, CELL as u32)
            };
        }
        batch.post().unwrap();
    }

    /// The statuses of the next completions.
    fn wait(queue: &BasicCompletionQueue) -> Vec<u32> {
        let started = Instant::now();
        loop {
            if let Ok(completions) = queue.start_poll() {
                return completions.map(|completion| completion.status()).collect();
            }
            assert!(started.elapsed() < TIMEOUT);
            thread::yield_now();
        }
    }

    /// Sends `bytes`, or writes them with a key to an address. Returns the completion's status.
    fn post(&mut self, bytes: &[u8], write: Option<(u32, u64)>) -> u32 {
        let source = self.memory.as_mut_ptr().wrapping_add(RECEIVES * CELL);
        let mut batch = self.pair.start_post_send();
        let request = batch.construct_wr(0, WorkRequestFlags::Signaled);
        let request = match write {
            Some((rkey, address)) => request.setup_write(rkey, address),
            None => request.setup_send(),
        };
        assert!(RECEIVES * CELL + bytes.len() <= self.memory.len());
        // SAFETY: the bytes fit the registered mapping, and no other request is in flight.
        unsafe {
            source.copy_from(bytes.as_ptr(), bytes.len());
            request.setup_sge(self.region.lkey(), source.addr() as u64, bytes.len() as u32);
        }
        batch.post().unwrap();
        Self::wait(&self.queues[0])[0]
    }

    /// The message with this number, counted from 0, once it has come.
    fn hear(&mut self, number: usize) -> [u64; 5] {
        while self.heard <= number {
            self.heard += Self::wait(&self.queues[1]).len();
        }
        // SAFETY: the cell is in the mapping, and its receive has completed.
        unsafe {
            self.memory
                .as_ptr()
                .add(number * CELL)
                .cast::<[u64; 5]>()
                .read_volatile()
        }
    }

    /// Offers `len` bytes, and returns the key and address of the one grant for them.
    fn begin(&mut self, len: u64) -> (u32, u64) {
        self.post(&message(VERSION, 1, [0; 4]), None);
        self.post(&message(VERSION, 2, [len, 77, 0, 0]), None);
        let [header, offset, granted, address, rkey] = self.hear(1);
        assert_eq!(
            (header.to_le_bytes(), offset, granted),
            (*b"GDRW\x03\0\x03\0", 0, len)
        );
        (rkey as u32, address)
    }
}

fn meet(port: u16, stranger: impl FnOnce(Stranger) + Send, ours: impl FnOnce(&Side, Listener)) {
    meet_in(Mode::Direct, port, stranger, ours);
}

fn meet_in(
    mode: Mode,
    port: u16,
    stranger: impl FnOnce(Stranger) + Send,
    ours: impl FnOnce(&Side, Listener),
) {
    alone(|| {
        let side = Side::new(MIB, 1001, 2000);
        let listener = options()
            .mode(mode)
            .listen(&side.gpu, address(port))
            .unwrap();
        thread::scope(|scope| {
            scope.spawn(|| stranger(Stranger::connect(port)));
            ours(&side, listener);
        });
        side.check_released();
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn a_grant_works_until_its_transfer_ends() {
    // A staging ring stays registered, so there a late write succeeds, but it does not reach the
    // buffer.
    for (mode, port, late_status) in [
        (Mode::Direct, 7531, REMOTE_ACCESS_ERROR),
        (Mode::Auto, 7539, 0),
    ] {
        let stranger = |mut peer: Stranger| {
            let grant = peer.begin(2000);
            assert_eq!(peer.post(&bytes(0..2000), Some(grant)), 0);
            peer.post(&message(VERSION, 4, [2000, 0, 0, 0]), None);
            assert_eq!(
                peer.hear(2),
                [u64::from_le_bytes(*b"GDRW\x03\0\x05\0"), 2000, 0, 0, 0]
            );
            assert_eq!(peer.post(&[0; 8], Some(grant)), late_status);
        };
        meet_in(mode, port, stranger, |side, listener| {
            let mut receiver = listener.accept(TIMEOUT).unwrap();
            assert_eq!(
                receiver
                    .receive(&side.buffer, side.range.clone())
                    .unwrap()
                    .tag,
                77
            );
            assert!(receiver.offer().is_err());
            side.check(2000);
        });
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn a_grant_opens_no_byte_beside_its_range() {
    for (port, shift) in [(7532, -1), (7533, 2000)] {
        let stranger = |mut peer: Stranger| {
            let (rkey, address) = peer.begin(2000);
            assert_eq!(
                peer.post(&[0], Some((rkey, address.wrapping_add_signed(shift)))),
                REMOTE_ACCESS_ERROR
            );
        };
        meet(port, stranger, |side, listener| {
            let outcome = listener
                .accept(TIMEOUT)
                .unwrap()
                .receive(&side.buffer, side.range.clone());
            assert!(
                matches!(outcome, Err(Error::Transfer { delivered: 0, .. })),
                "{outcome:?}"
            );
            side.check(0);
        });
    }
}

/// The receiver grants memory that is closed to remote writes, so its NIC refuses ours.
#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn a_write_completes_in_error() {
    alone(|| {
        let side = Side::new(MIB, 0, 2000).filled();
        let address = address(7537);
        let channel = EventChannel::new().unwrap();
        let listener = channel.create_id(PortSpace::Tcp).unwrap();
        listener.bind_addr(address).unwrap();
        listener.listen(1).unwrap();
        thread::scope(|scope| {
            let sender = scope.spawn(|| {
                options()
                    .connect(&side.gpu, address)?
                    .send(&side.buffer, 0..2000)
            });
            let mut peer = Stranger::accept(&channel);
            peer.post(&message(VERSION, 1, [0; 4]), None);
            assert_eq!(
                peer.hear(1),
                [u64::from_le_bytes(*b"GDRW\x03\0\x02\0"), 2000, 0, 0, 0]
            );
            peer.post(
                &message(
                    VERSION,
                    3,
                    [
                        0,
                        2000,
                        peer.region.get_ptr() as u64,
                        peer.region.rkey().into(),
                    ],
                ),
                None,
            );
            let error = sender.join().unwrap().unwrap_err();
            assert!(
                matches!(error, Error::Transfer { delivered: 0, .. }),
                "{error}"
            );
            assert!(
                matches!(
                    error.reason(),
                    Error::Completion {
                        status: REMOTE_ACCESS_ERROR,
                        ..
                    }
                ),
                "{error}"
            );
        });
        side.check_released();
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn a_strange_greeting_is_named() {
    for (port, greeting, words) in [
        (
            7534,
            message(4, 1, [0; 4]),
            "protocol version 4, and this side 3; upgrade",
        ),
        (7535, b"hello".to_vec(), "does not begin with"),
        (7536, vec![0; CELL + 1], "too long a message"),
    ] {
        let stranger = |mut peer: Stranger| {
            peer.hear(0);
            peer.post(&greeting, None);
            peer.hear(1);
        };
        meet(port, stranger, |_, listener| {
            let error = listener.accept(TIMEOUT).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
        });
    }
}
