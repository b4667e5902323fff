//! The rows that `copybw --all` adds.

use anyhow::{Context, Result};
use gdr_window::{Buffer, Error, Gpu, instruments};

use super::{Bench, busy::BusyProcess};
use crate::{foreign, report::Direction, verifier::Verifier};

impl Bench<'_> {
    /// The last row must have written all of `host` to the start of the range.
    pub(super) fn further_rows(&mut self, host: &mut [u8]) -> Result<()> {
        self.read_only(host)?;
        self.host_copy(host)?;
        self.four_threads(host)?;
        let _busy = BusyProcess::start().context("cannot start a process to keep the CPUs busy")?;
        self.auto("auto-busy", &self.fixture.buffer, host)?;
        if self.fixture.verifier.context().is_some() {
            self.cuda("cuda-busy", host, host.len() as u64)?;
        }
        Ok(())
    }

    fn read_only(&mut self, host: &mut [u8]) -> Result<()> {
        let fixture = self.fixture;
        let measured = self.read("read-only", host, 0, true, |offset, out| {
            Ok(instruments::read_through_read_only_slots(
                &fixture.buffer,
                offset,
                out,
            )?)
        });
        match measured {
            Err(error) if matches!(error.downcast_ref(), Some(Error::NoWindow { .. })) => {
                fixture.skip("read-only", error.root_cause());
                Ok(())
            }
            measured => fixture.unless_busy("read-only", measured).map(drop),
        }
    }

    /// No byte reaches the GPU, so there is none to check.
    fn host_copy(&mut self, host: &mut [u8]) -> Result<()> {
        let (gpu, bytes) = (&self.fixture.gpu, host.len() as u64);
        let measured = self
            .time("host-copy", Direction::Write, bytes, false, || {
                Ok(instruments::fill_staging(gpu, host)?)
            })
            .and_then(|()| {
                let read = || Ok(instruments::empty_staging(gpu, host)?);
                self.time("host-copy", Direction::Read, bytes, false, read)
            });
        match measured {
            Err(error) if matches!(error.downcast_ref(), Some(Error::PageLock { .. })) => {
                self.fixture.skip("host-copy", error.root_cause());
                Ok(())
            }
            measured => measured,
        }
    }

    /// The number of threads belongs to a handle, so this adopts the buffer's memory in a second one.
    fn four_threads(&mut self, host: &mut [u8]) -> Result<()> {
        let buffer = &self.fixture.buffer;
        let builder = match &self.fixture.verifier {
            Verifier::Cuda(context) => Gpu::builder().device(context.ordinal() as u32),
            Verifier::Sim(sim) => Gpu::builder().sim(sim),
        };
        let gpu = builder.backend(buffer.backend()?).threads(3).open()?;
        self.auto("auto-4", &*foreign::adopt_again(&gpu, buffer)?, host)
    }

    fn auto(&mut self, name: &'static str, buffer: &Buffer, host: &mut [u8]) -> Result<()> {
        self.write(name, host, host.len() as u64, |offset, bytes| {
            buffer.write_at(offset, bytes)?;
            Ok(buffer.flush()?)
        })?;
        self.read(name, host, 0, true, |offset, out| {
            Ok(buffer.read_at(offset, out).map(drop)?)
        })
    }
}
