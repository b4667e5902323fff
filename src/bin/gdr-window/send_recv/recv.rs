//! The `recv` command.

use std::{
    io::{self, Write},
    net::SocketAddr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use gdr_window::rdma::{self, Canceller, Incoming, Listener, Offer, Options, Receiver};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM},
    iterator::Signals,
};

use super::{
    held::Held,
    options::RecvOptions,
    output::{Folder, Output, leads_to},
    partial_file::remove_partial_files_on,
    payload::{FILE_TAG, PATTERN, PATTERN_TAG, show_delivery},
    summary::Summary,
};
use crate::{
    options::Opened,
    report::{self, HIDES_PROGRESS, note, print_error, size},
    verifier::Verifier,
};

/// How many transfers `--keep-serving` takes at once.
const MAX_TRANSFERS: usize = 64;

pub fn recv(options: &RecvOptions) -> Result<()> {
    // With `--keep-serving`, the other two signals let the saving finish.
    remove_partial_files_on(if options.keep_serving {
        &[SIGHUP, SIGQUIT]
    } else {
        &[SIGHUP, SIGQUIT, SIGINT, SIGTERM]
    })?;
    options.output.as_deref().map(Output::check).transpose()?;
    let folder = options.output_dir.as_deref().map(Folder::new).transpose()?;
    let settings = options.side.network.connection()?;
    let opened = options.side.open()?;
    let known = options
        .size
        .map(|len| Held::new(&options.side, opened.as_ref(), len))
        .transpose()?;
    let command = Command {
        options,
        opened,
        folder,
        transfers: 0.into(),
    };
    if options.keep_serving {
        drop(known);
        command.keep_serving(settings)
    } else {
        command.take_one(&settings, known)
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

fn has_crc(tag: u64) -> bool {
    matches!(tag >> 32, FILE_TAG | PATTERN_TAG)
}

struct Command<'a> {
    options: &'a RecvOptions,
    opened: Option<Opened>,
    folder: Option<Folder>,
    /// How many transfers are under way.
    transfers: AtomicUsize,
}

impl Command<'_> {
    fn listen(&self, settings: &Options) -> Result<Listener> {
        let gpu = self.opened.as_ref().map(|opened| &opened.gpu);
        let listener = settings.listen_at(gpu, &self.options.address)?;
        _ = writeln!(io::stderr(), "listening on {}", listener.address());
        Ok(listener)
    }

    /// Returns the memory for a transfer, or why we do not want it. `known` is the memory for
    /// `--size`, if that has been allocated.
    fn admit(&self, Offer { len, tag, .. }: Offer, known: Option<Held>) -> Result<Held> {
        let options = self.options;
        ensure!(
            has_crc(tag) || (options.output.is_none() && self.folder.is_none()),
            "the sender gives no checksum, so its bytes cannot be checked and are not saved; send them with `gdr-window send`"
        );
        ensure!(
            options.size.is_some() || len <= options.max_size,
            "the sender offers {len} bytes ({}), which is over {}; raise --max-size",
            size(len),
            size(options.max_size)
        );
        known.map_or_else(
            || {
                Held::new(
                    &options.side,
                    self.opened.as_ref(),
                    options.size.unwrap_or(len),
                )
            },
            Ok,
        )
    }

    /// Checks the bytes of a transfer, and saves them. It returns their CRC-32, and the file's name
    /// if we chose that.
    fn check_and_save(&self, held: &Held, tag: u64) -> Result<(u32, Option<String>)> {
        let verifier = self.opened.as_ref().map(Verifier::new).transpose()?;
        let crc = held.read_all(verifier.as_ref(), "checking", |at, chunk| {
            if tag >> 32 == PATTERN_TAG {
                let damaged =
                    "the test pattern arrived damaged; over verbs, try `--mode host` on both sides";
                PATTERN.check(at, chunk).context(damaged)?;
            }
            Ok(())
        })?;
        let theirs = tag as u32;
        ensure!(
            !has_crc(tag) || crc == theirs,
            "the bytes have CRC-32 {crc:08x}, but the sender's had {theirs:08x}; its file may have changed meanwhile, or else over verbs try `--mode host` on both sides"
        );
        if let Some(path) = &self.options.output {
            Output::save(path, held, crc)?;
        }
        let file = self
            .folder
            .as_ref()
            .map(|folder| folder.save(held, crc))
            .transpose()?;
        Ok((crc, file.map(|file| file.display().to_string())))
    }

    /// Receives, checks and saves a transfer that has been offered. The sender hears of any
    /// failure.
    fn take(
        &self,
        receiver: &mut Receiver,
        offer: Offer,
        admitted: Result<Held>,
    ) -> Result<Summary> {
        let mut held =
            admitted.inspect_err(|refusal| _ = receiver.refuse(&format!("{refusal:#}")))?;
        let mut took = Duration::ZERO;
        let how =
            Incoming::new()
                .checked()
                .on_delivery(show_delivery(offer.len, "receiving", &mut took));
        // A failure before the first byte leaves the offer standing.
        let report = held
            .receive(receiver, how)
            .inspect_err(|error| _ = receiver.refuse(&error.to_string()))?;
        let (crc, file) = receiver.check(|| self.check_and_save(&held, offer.tag))??;
        let held_at = self
            .opened
            .as_ref()
            .map(|opened| (&opened.gpu, self.options.side.offset));
        let mut summary = Summary::new(receiver.info(), report, took, crc, held_at);
        summary.verified = Some(has_crc(offer.tag));
        summary.file = file;
        Ok(summary)
    }

    fn take_one(&self, settings: &Options, known: Option<Held>) -> Result<()> {
        let RecvOptions {
            wait, side, output, ..
        } = self.options;
        let listener = self.listen(settings)?;
        let started = Instant::now();
        let mut receiver = listener.accept_with(*wait, |peer, error| {
            note(format!("{peer} has failed to connect: {error}"));
        })?;
        drop(listener);
        let offer = await_offer(&mut receiver, wait.saturating_sub(started.elapsed()))?;
        let offer = offer.context("the sender left without sending; see its messages")?;
        let summary = self.take(&mut receiver, offer, self.admit(offer, known))?;
        match output {
            Some(path) if leads_to(path, io::stdout()) => {
                report::print(io::stderr(), &summary, side.json)
            }
            _ => report::print(io::stdout(), &summary, side.json),
        }
    }

    /// Takes one sender's transfers until it leaves.
    fn take_all(&self, receiver: &mut Receiver) -> Result<()> {
        loop {
            let offer = match await_offer(receiver, self.options.wait) {
                // The failure that has ended the connection has been reported.
                Ok(None) | Err(rdma::Error::Cancelled | rdma::Error::Ended) => return Ok(()),
                Ok(Some(offer)) => offer,
                Err(error) => return Err(error.into()),
            };
            let admitted = match self.transfers.fetch_add(1, Relaxed) {
                ..MAX_TRANSFERS => self.admit(offer, None),
                _ => Err(anyhow::anyhow!(
                    "{MAX_TRANSFERS} transfers are under way already; try again later"
                )),
            };
            let taken = self.take(receiver, offer, admitted);
            self.transfers.fetch_sub(1, Relaxed);
            match taken {
                Ok(summary) if self.options.side.json => {
                    writeln!(io::stdout(), "{}", serde_json::to_string(&summary)?)?
                }
                Ok(summary) => writeln!(io::stdout(), "{}", summary.line())?,
                Err(error) => self.report_failure(receiver.info().peer, error),
            }
        }
    }

    fn report_failure(&self, peer: SocketAddr, error: anyhow::Error) {
        if self.options.side.json {
            let line = serde_json::json!({ "peer": peer, "error": format!("{error:#}") });
            _ = writeln!(io::stdout(), "{line}");
        }
        print_error(error.context(peer));
    }

    /// Checking and saving take long, so each sender has a thread. After a signal, what has arrived
    /// is still saved.
    fn keep_serving(&self, settings: Options) -> Result<()> {
        HIDES_PROGRESS.store(true, Relaxed);
        let canceller = Canceller::new()?;
        let mut signals = Signals::new([SIGINT, SIGTERM])?;
        let listener = self.listen(&settings.canceller(&canceller))?;
        thread::Builder::new().spawn(move || signals.forever().for_each(|_| canceller.cancel()))?;

        let on_failure = |peer, error: rdma::Error| self.report_failure(peer, error.into());
        thread::scope(|scope| {
            loop {
                let mut receiver = match listener.accept_with(Duration::MAX, on_failure) {
                    Ok(receiver) => receiver,
                    Err(rdma::Error::Cancelled) => return Ok(()),
                    Err(error) => return Err(error.into()),
                };
                let peer = receiver.info().peer;
                let serve = move || {
                    self.take_all(&mut receiver)
                        .unwrap_or_else(|error| self.report_failure(peer, error))
                };
                if let Err(error) = thread::Builder::new().spawn_scoped(scope, serve) {
                    self.report_failure(peer, error.into());
                }
            }
        })
    }
}
