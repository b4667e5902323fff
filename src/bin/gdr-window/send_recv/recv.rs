//! The `recv` command.

use std::{
    io::{self, Write},
    ops::Range,
    sync::atomic::Ordering::Relaxed,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use gdr_window::{
    Buffer,
    rdma::{self, Canceller, Incoming, Listener, Offer, Options, Receiver, Report},
};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM},
    iterator::Signals,
};

use super::{
    RecvOptions,
    output::{Folder, Output, leads_to},
    partial_file::remove_partial_files_on,
    payload::{FILE_TAG, PATTERN, PATTERN_TAG, checksum, show_delivery},
    summary::Summary,
};
use crate::{
    options::Opened,
    report::{self, HIDES_PROGRESS, print_error, size},
    verifier::Verifier,
};

/// How many senders `--keep-serving` serves at once, each on a thread of its own.
const MAX_SENDERS: usize = 64;

pub fn recv(options: &RecvOptions) -> Result<()> {
    // With `--keep-serving`, the other two signals let the saving finish.
    remove_partial_files_on(if options.keep_serving {
        &[SIGHUP, SIGQUIT]
    } else {
        &[SIGHUP, SIGQUIT, SIGINT, SIGTERM]
    })?;
    options.output.as_deref().map(Output::check).transpose()?;
    let folder = options.output_dir.as_deref().map(Folder::new).transpose()?;
    let opened = options.side.open()?;
    let known = options
        .size
        .map(|len| options.side.alloc(&opened.gpu, len))
        .transpose()?;
    let command = Command {
        options,
        opened,
        folder,
    };
    if options.keep_serving {
        drop(known);
        command.keep_serving()
    } else {
        command.take_one(known)
    }
}

/// Waits for the sender, which may be loading a large file. `None` means that it has left.
fn await_offer(receiver: &mut Receiver, timeout: Duration) -> rdma::Result<Option<Offer>> {
    let started = Instant::now();
    loop {
        match receiver.offer() {
            Err(rdma::Error::TimedOut { .. }) if started.elapsed() < timeout => {}
            offer => return offer,
        }
    }
}

/// A transfer that is in its buffer, and has yet to be checked.
struct Arrival {
    buffer: Buffer,
    range: Range<u64>,
    report: Report,
    took: Duration,
}

fn has_crc(tag: u64) -> bool {
    matches!(tag >> 32, FILE_TAG | PATTERN_TAG)
}

impl Arrival {
    /// Checks the bytes and the margins. It returns the CRC-32.
    fn check(&self, verifier: &Verifier) -> Result<u32> {
        let Self {
            buffer,
            range,
            report: Report { len, tag, .. },
            ..
        } = self;
        verifier.check_margins(buffer, range.start)?;
        let crc = checksum(*len, "checking", |at, chunk| {
            verifier.read(buffer, range.start + at, chunk)?;
            if tag >> 32 == PATTERN_TAG {
                let damaged = "the test pattern arrived damaged; try `--mode host` on both sides";
                PATTERN.check(at, chunk).context(damaged)?;
            }
            Ok(())
        })?;
        let theirs = *tag as u32;
        ensure!(
            !has_crc(*tag) || crc == theirs,
            "the bytes have CRC-32 {crc:08x}, but the sender's had {theirs:08x}; unless its file changed meanwhile, try `--mode host` on both sides"
        );
        Ok(crc)
    }
}

struct Command<'a> {
    options: &'a RecvOptions,
    opened: Opened,
    folder: Option<Folder>,
}

impl Command<'_> {
    fn listen(&self, settings: &Options) -> Result<Listener> {
        let listener = settings.listen(&self.opened.gpu, self.options.address)?;
        _ = writeln!(io::stderr(), "listening on {}", self.options.address);
        Ok(listener)
    }

    /// Receives a transfer that has been offered. `known` is the buffer for `--size`, if that has
    /// been allocated.
    fn receive(
        &self,
        receiver: &mut Receiver,
        Offer { len, tag, .. }: Offer,
        known: Option<(Buffer, Range<u64>)>,
        verifier: &Verifier,
    ) -> Result<Arrival> {
        let RecvOptions {
            size: wanted,
            max_size,
            side,
            output,
            ..
        } = self.options;
        ensure!(
            has_crc(tag) || (output.is_none() && self.folder.is_none()),
            "the sender gives no checksum, so its bytes cannot be checked and are not saved; send them with `gdr-window send`"
        );
        let (buffer, range) = match known {
            Some(known) => known,
            None if wanted.is_some() || len <= *max_size => {
                side.alloc(&self.opened.gpu, wanted.unwrap_or(len))?
            }
            None => bail!(
                "the sender offers {len} bytes ({}), which is over {}; raise --max-size",
                size(len),
                size(*max_size)
            ),
        };
        verifier.mark_margins(&buffer, range.start)?;
        let incoming = Incoming::new().on_delivery(show_delivery(len, "receiving"));
        let started = Instant::now();
        let report = receiver.receive_with(&buffer, range.clone(), incoming)?;
        Ok(Arrival {
            buffer,
            range,
            report,
            took: started.elapsed(),
        })
    }

    fn check_and_save(
        &self,
        arrival: &Arrival,
        info: &rdma::ConnectionInfo,
        verifier: &Verifier,
    ) -> Result<Summary> {
        let crc = arrival.check(verifier)?;
        let Arrival {
            buffer,
            range,
            report,
            took,
        } = arrival;
        if let Some(path) = &self.options.output {
            Output::save(path, buffer, range, crc)?;
        }
        let file = self
            .folder
            .as_ref()
            .map(|folder| folder.save(buffer, range, crc))
            .transpose()?;
        let held_at = Some((&self.opened.gpu, range.start));
        let mut summary = Summary::new(info, *report, *took, crc, held_at);
        summary.verified = Some(has_crc(report.tag));
        summary.file = file.map(|file| file.display().to_string());
        Ok(summary)
    }

    fn take_one(&self, known: Option<(Buffer, Range<u64>)>) -> Result<()> {
        let RecvOptions {
            wait, side, output, ..
        } = self.options;
        let verifier = Verifier::new(&self.opened)?;
        let listener = self.listen(&side.connection())?;
        let started = Instant::now();
        let mut receiver = listener.accept(*wait)?;
        drop(listener);
        let offer = await_offer(&mut receiver, wait.saturating_sub(started.elapsed()))?;
        let offer = offer.context("the sender left without sending; see its messages")?;
        let arrival = self.receive(&mut receiver, offer, known, &verifier)?;
        let info = receiver.info().clone();
        drop(receiver);
        let summary = self.check_and_save(&arrival, &info, &verifier)?;
        match output {
            Some(path) if leads_to(path, io::stdout()) => {
                report::print(io::stderr(), &summary, side.json)
            }
            _ => report::print(io::stdout(), &summary, side.json),
        }
    }

    /// Takes one sender's transfers until it leaves.
    fn take_all(&self, receiver: &mut Receiver) -> Result<()> {
        let verifier = Verifier::new(&self.opened)?;
        loop {
            let offer = match await_offer(receiver, self.options.wait) {
                Ok(None) | Err(rdma::Error::Cancelled) => return Ok(()),
                Ok(Some(offer)) => offer,
                Err(error) => return Err(error.into()),
            };
            let arrival = self.receive(receiver, offer, None, &verifier)?;
            let summary = self.check_and_save(&arrival, receiver.info(), &verifier)?;
            let line = if self.options.side.json {
                serde_json::to_string(&summary)?
            } else {
                summary.line()
            };
            writeln!(io::stdout(), "{line}")?;
        }
    }

    /// Checking and saving take long, so each sender has a thread. After a signal, what has arrived
    /// is still saved.
    fn keep_serving(&self) -> Result<()> {
        HIDES_PROGRESS.store(true, Relaxed);
        let canceller = Canceller::new()?;
        let mut signals = Signals::new([SIGINT, SIGTERM])?;
        let listener = self.listen(&self.options.side.connection().canceller(&canceller))?;
        thread::Builder::new().spawn(move || signals.forever().for_each(|_| canceller.cancel()))?;

        thread::scope(|scope| {
            let mut threads: Vec<thread::ScopedJoinHandle<()>> = Vec::new();
            loop {
                let mut receiver = match listener.accept(Duration::MAX) {
                    Ok(receiver) => receiver,
                    Err(rdma::Error::Cancelled) => return Ok(()),
                    Err(error @ (rdma::Error::NoDevice { .. } | rdma::Error::Ended)) => {
                        return Err(error.into());
                    }
                    Err(error) => {
                        print_error(
                            anyhow::Error::new(error).context("a sender failed to connect"),
                        );
                        continue;
                    }
                };
                let peer = receiver.info().peer;
                threads.retain(|thread| !thread.is_finished());
                if threads.len() == MAX_SENDERS {
                    print_error(anyhow::anyhow!(
                        "{peer}: turned away, since {MAX_SENDERS} senders are being served"
                    ));
                    continue;
                }
                let serve = move || {
                    self.take_all(&mut receiver)
                        .context(peer)
                        .unwrap_or_else(print_error)
                };
                match thread::Builder::new()
                    .spawn_scoped(scope, serve)
                    .context(peer)
                {
                    Ok(thread) => threads.push(thread),
                    Err(error) => print_error(error),
                }
            }
        })
    }
}
