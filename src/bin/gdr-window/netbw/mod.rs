//! `netbw`: requests between two endpoints in two processes.

mod summary;
mod work;

mod owner;

use std::{
    fs::File,
    io::{self, Read},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use gdr_window::{
    Gpu,
    rdma::{Address, Endpoint, Key, Peer, Plan, Row, limits},
};

use self::{
    owner::{NAME, Order, Owner},
    summary::{Footprint, Summary, Timing},
    work::{CheckedArray, Kind, Work},
};
use crate::{
    errors::BadUsage,
    network::NetworkOptions,
    options::{GpuOptions, parse_size},
    report,
};

/// How many small requests one round makes.
const SMALL_REQUESTS: u64 = 1000;

#[derive(Args)]
pub struct Options {
    /// Where the second process listens. For RDMA, give an address of the NIC
    #[arg(value_name = "HOST[:PORT]", default_value = "127.0.0.1:0")]
    address: Address,
    /// The size of the bulk request
    #[arg(short, long, value_name = "SIZE", default_value = "1G", value_parser = parse_size)]
    size: u64,
    /// How many rows the scattered request has
    #[arg(long, value_name = "N", default_value = "2000", value_parser = value_parser!(u64).range(1..=limits::ROWS as u64))]
    blocks: u64,
    /// The size of each
    #[arg(long, value_name = "SIZE", default_value = "32K", value_parser = parse_size)]
    block: u64,
    /// The size of a small request
    #[arg(long, value_name = "SIZE", default_value = "4K", value_parser = parse_size)]
    small: u64,
    /// Measure only this kind of work
    #[arg(long, value_enum, ignore_case = true)]
    only: Option<Kind>,
    /// Share each work among so many connections
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u64).range(1..=256))]
    peers: u64,
    /// How many rounds are timed, after one that is not
    #[arg(long, value_name = "N", default_value = "5", value_parser = value_parser!(u64).range(1..=1000))]
    rounds: u64,
    #[command(flatten)]
    gpu: GpuOptions,
    /// Use host memory at both ends
    #[arg(long, conflicts_with_all = ["device", "window", "backend", "threads"])]
    no_gpu: bool,
    #[command(flatten)]
    network: NetworkOptions,
    /// Print one JSON object in place of the table
    #[arg(long)]
    json: bool,
    /// Be the second process
    #[arg(long, hide = true)]
    owner: bool,
}

impl Options {
    fn works(&self) -> Result<Vec<Work>> {
        let works = [
            (Kind::Bulk, self.peers, self.size / self.peers),
            (Kind::Scattered, self.blocks, self.block),
            (Kind::Small, SMALL_REQUESTS, self.small),
        ];
        let works = works.map(|(kind, blocks, block)| Work {
            kind,
            blocks,
            block,
        });
        let works = Vec::from_iter(
            works
                .into_iter()
                .filter(|work| self.only.is_none_or(|kind| kind == work.kind)),
        );
        let reason = "--block and --small must be at least one byte, and --size one for each peer";
        ensure!(
            works.iter().all(|work| work.block > 0),
            BadUsage(reason.into())
        );
        Ok(works)
    }

    /// The two processes meet by a ticket. A key that nobody has keeps the user's own out of it.
    fn endpoint(&self) -> Result<Endpoint> {
        let mut secret = [0; 32];
        File::open("/dev/urandom")?.read_exact(&mut secret)?;
        let options = self.network.connection()?.key(&Key::new(&secret)?);
        Ok(match self.owner {
            true => Endpoint::listen(&options, &self.address)?,
            false => Endpoint::new(&options)?,
        })
    }
}

/// Moves the rows once, and returns the time for that, or for each small request.
fn time_round(
    peers: &[Peer],
    work: Work,
    rows: &[Row],
    local: &CheckedArray,
    plan: fn() -> Plan,
) -> Result<f64> {
    let array = local.array();
    let submit = |(rows, peer): (&[Row], &Peer)| peer.submit(plan().rows(NAME, &array, rows));
    let started = Instant::now();
    if work.kind == Kind::Small {
        for share in rows.chunks(1).zip(peers.iter().cycle()) {
            submit(share)?.wait(Duration::MAX)?;
        }
        return Ok(started.elapsed().as_secs_f64() / rows.len() as f64);
    }
    let shares = rows.chunks(rows.len().div_ceil(peers.len())).zip(peers);
    for request in shares.map(submit).collect::<Result<Vec<_>, _>>()? {
        request.wait(Duration::MAX)?;
    }
    Ok(started.elapsed().as_secs_f64())
}

fn measure(
    owner: &mut Owner,
    peers: &[Peer],
    gpu: Option<&Gpu>,
    work: Work,
    rounds: u64,
) -> Result<Timing> {
    let mut local = CheckedArray::new(gpu, work, false)?;
    owner.ask::<()>(&Order::Expose(work))?;
    let rows = work.rows();
    let mut times = [Vec::new(), Vec::new()];
    let progress = report::progress(2 * (1 + rounds));
    for round in progress.wrap_iter(0..2 * (1 + rounds)) {
        let is_read = round % 2 == 1;
        local.fill(round)?;
        owner.ask::<()>(&Order::Fill(round))?;
        let plan = if is_read { Plan::read } else { Plan::write };
        times[usize::from(is_read)].push(time_round(peers, work, &rows, &local, plan)?);
        match is_read {
            true => local.check(round)?,
            false => owner.ask(&Order::Check(round))?,
        }
    }
    let [write_seconds, read_seconds] = times.map(|mut times| {
        times[1..].sort_by(f64::total_cmp);
        times[1 + rounds as usize / 2]
    });
    Ok(Timing {
        work,
        write_seconds,
        read_seconds,
    })
}

pub fn run(options: &Options) -> Result<()> {
    let works = options.works()?;
    let opened = (!options.no_gpu).then(|| options.gpu.open()).transpose()?;
    let gpu = opened.as_ref().map(|opened| &opened.gpu);
    let endpoint = options.endpoint()?;
    if options.owner {
        return owner::serve(&endpoint, gpu);
    }
    let before = Footprint::now(gpu)?;
    let simulated = gpu.is_some_and(Gpu::is_simulated);
    // The second process need not say again that it has found no GPU.
    let mut owner = Owner::start(match simulated && options.gpu.device.is_none() {
        true => &["--owner", "--device", "sim"],
        false => &["--owner"],
    })?;
    let ticket: String = owner.ask(&Order::Ticket)?;
    let peers = (0..options.peers).map(|_| endpoint.connect(&ticket));
    let peers = peers.collect::<Result<Vec<_>, _>>()?;
    let works = works
        .into_iter()
        .map(|work| measure(&mut owner, &peers, gpu, work, options.rounds));
    let summary = Summary {
        works: works.collect::<Result<_>>()?,
        device: gpu.map_or("host memory", Gpu::name).into(),
        simulated,
        transport: peers[0].info().transport.to_string(),
        encrypted: peers[0].info().is_encrypted,
        peers: peers.len(),
        rounds: options.rounds,
        caller: Footprint::now(gpu)?.since(before),
        owner: owner.ask(&Order::Footprint)?,
    };
    report::print(io::stdout(), &summary, options.json)
}
