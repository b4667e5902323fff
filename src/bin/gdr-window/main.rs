//! The `gdr-window` command.
#![deny(unsafe_code)]
// These macros panic if their output is closed or full.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod bench;
mod cuda_memory;
mod doctor;
mod errors;
mod model;
mod netbw;
mod network;
mod options;
mod pattern;
mod report;
mod rng;
mod scattered;
mod selftest;
mod send_recv;
mod soak;
mod verifier;

use std::process::ExitCode;

use clap::Parser;

use self::bench::{apiperf, copybw, copylat};

/// Reach a GPU buffer of any size through a small BAR1.
///
/// Sizes take binary units in any letter case: 220M, 220MB and "220 mib" are equal, and 1.5G works.
/// Exit status: 0 done, 1 failed, 2 bad usage.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Measure bulk copies through a sliding window, beside plain methods
    Copybw(copybw::Options),
    /// Measure the time of one copy, from 8 bytes to 128 MiB, by each route
    Copylat(bench::BenchOptions),
    /// Measure the cost of mapping, first writing and unmapping a slot, by its size
    Apiperf(bench::BenchOptions),
    /// Measure bulk, scattered and small requests between two processes, and check every byte
    Netbw(netbw::Options),
    /// Say what works on this machine, why the rest does not, and what to do about it
    Doctor(doctor::Options),
    /// Run the conformance suite on a GPU, for each back end that opens
    Selftest(selftest::Options),
    /// Check random copies and leases from many threads under a tiny budget
    Soak(soak::Options),
    /// Receive into a device buffer or host memory, over RDMA or TCP
    Recv(send_recv::RecvOptions),
    /// Send a file or a test pattern from a device buffer or host memory, over RDMA or TCP
    Send(send_recv::SendOptions),
    /// The busy process that `copybw --all` starts
    #[command(hide = true)]
    KeepBusy,
}

/// glibc reserves 64 MiB of addresses for each thread's heap. Under `ulimit -v`, CUDA leaves too
/// few to spare for that.
#[allow(unsafe_code)]
fn share_heaps() {
    // SAFETY: no other thread exists yet, and the setting only tunes the allocator.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2)
    };
}

fn main() -> ExitCode {
    share_heaps();
    let done = match Command::parse() {
        Command::Copybw(options) => copybw::run(&options),
        Command::Copylat(options) => copylat::run(&options),
        Command::Apiperf(options) => apiperf::run(&options),
        Command::Netbw(options) => netbw::run(&options),
        Command::Doctor(options) => doctor::run(&options),
        Command::Selftest(options) => selftest::run(&options),
        Command::Soak(options) => soak::run(&options),
        Command::Recv(options) => send_recv::recv(&options),
        Command::Send(options) => send_recv::send(&options),
        Command::KeepBusy => copybw::keep_busy(),
    };
    let Err(error) = done else {
        return ExitCode::SUCCESS;
    };
    let status = if errors::is_bad_usage(&error) { 2 } else { 1 };
    report::print_error(error);
    ExitCode::from(status)
}
