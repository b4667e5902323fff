//! What every check works with: an open GPU, the verifier, and a host copy of device bytes.

use std::{cell::Cell, fmt::Debug, ops::Range, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::CudaContext;
use gdr_window::{Backend, Buffer, Error, Gpu, Route};

pub use crate::report::{Skip, skip};
use crate::{
    options::GpuOptions,
    pattern::{Pattern, same},
    report::size,
    verifier::Verifier,
};

pub const ROUTES: [Route; 3] = [Route::Window, Route::Engine, Route::Auto];
/// How far on either side of a write the verifier looks at once.
const MARGIN: u64 = 256;

/// Checks that a call failed, and with the right kind of error.
pub fn refused<T: Debug>(
    what: &str,
    result: Result<T, Error>,
    is_right: fn(&Error) -> bool,
) -> Result<()> {
    match result {
        Err(error) if is_right(&error) => Ok(()),
        Err(error) => bail!("{what} gave the wrong error: {error}"),
        Ok(value) => bail!("{what} was not refused, and gave {value:?}"),
    }
}

pub struct Harness<'a> {
    pub gpu: Gpu,
    pub verifier: Verifier,
    pub backend: Backend,
    pub page: u64,
    pub budget: u64,
    options: &'a GpuOptions,
    seed: Cell<u64>,
}

impl<'a> Harness<'a> {
    pub fn open(options: &'a GpuOptions) -> Result<Self> {
        // An idle timeout would hide a slot that is not given back.
        let opened = options.open_with(Gpu::builder().idle_timeout(None))?;
        Ok(Self {
            verifier: Verifier::new(&opened)?,
            backend: options.backend.context("a check needs a named back end")?,
            page: opened.gpu.page_size(),
            budget: opened.gpu.stats().budget,
            gpu: opened.gpu,
            options,
            seed: Cell::new(0),
        })
    }

    /// What must hold after every check: the budget was kept, nothing is left, and teardown works.
    pub fn close(self) -> Result<()> {
        let stats = self.gpu.stats();
        ensure!(
            stats.peak_mapped <= self.budget,
            "the budget was exceeded: {stats}"
        );
        ensure!(
            stats.mapped == 0 && stats.maps == stats.unmaps,
            "slots outlived their buffers: {stats}"
        );
        self.gpu.close()?;
        if let Verifier::Sim(sim) = &self.verifier {
            let counts = sim.counts();
            let left = counts.pins + counts.mappings + counts.allocated + counts.page_locked;
            ensure!(
                left == 0 && counts.peak_pinned <= self.budget,
                "the simulator counts {counts:?}"
            );
        }
        Ok(())
    }

    /// A second handle to the same GPU, with this route for the calls that name none.
    pub fn routed(&self, route: Route) -> Result<Gpu> {
        let builder = Gpu::builder().backend(self.backend).route(route);
        let builder = self
            .options
            .threads
            .into_iter()
            .fold(builder, |all, count| all.threads(count.into()));
        let builder = match &self.verifier {
            Verifier::Sim(sim) => builder.sim(sim),
            Verifier::Cuda(context) => builder.device(context.ordinal() as u32),
        };
        Ok(builder.open()?)
    }

    /// The context of a real GPU. A check that asks is skipped on the simulator.
    pub fn cuda(&self) -> Result<&Arc<CudaContext>> {
        self.verifier
            .context()
            .map_or_else(|| skip("the simulator has no CUDA"), Ok)
    }

    /// A buffer that leaves other programs half of the GPU's free memory, or else a skip.
    pub fn large_buffer(&self, len: u64) -> Result<Buffer> {
        if let Some(context) = self.verifier.context() {
            let free = context.mem_get_info()?.0 as u64;
            if len > free / 2 {
                return skip(format!(
                    "{} is over half of the {} of free memory",
                    size(len),
                    size(free)
                ));
            }
        }
        match self.gpu.alloc(len) {
            Err(error @ Error::AddressSpace { .. }) => skip(error.to_string()),
            buffer => Ok(buffer?),
        }
    }

    /// A pattern that this check has not used yet.
    pub fn pattern(&self) -> Pattern {
        self.seed.set(self.seed.get() + 1);
        Pattern(self.seed.get())
    }

    pub fn new_bytes(&self, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.pattern().fill(0, &mut bytes);
        bytes
    }

    /// Reads by the verifier.
    pub fn seen(&self, buffer: &Buffer, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.verifier
            .read(buffer, range.start, &mut bytes)
            .map(|()| bytes)
    }

    /// Fills a buffer by the verifier, and keeps a copy.
    pub fn mirror<'b>(&'b self, buffer: &'b Buffer) -> Result<Mirror<'b>> {
        self.mirror_part(buffer, 0..buffer.len())
    }

    pub fn mirror_part<'b>(&'b self, buffer: &'b Buffer, part: Range<u64>) -> Result<Mirror<'b>> {
        let bytes = self.new_bytes(part.end - part.start);
        self.verifier.write(buffer, part.start, &bytes)?;
        Ok(Mirror {
            harness: self,
            buffer,
            part,
            bytes,
        })
    }
}

/// What a part of a buffer should hold. Offsets are the buffer's.
pub struct Mirror<'a> {
    harness: &'a Harness<'a>,
    buffer: &'a Buffer,
    part: Range<u64>,
    bytes: Vec<u8>,
}

impl Mirror<'_> {
    /// The bytes that should be there.
    pub fn at(&mut self, offset: u64, len: u64) -> &mut [u8] {
        &mut self.bytes[(offset - self.part.start) as usize..][..len as usize]
    }

    /// New bytes, which the caller is to write there.
    pub fn change(&mut self, offset: u64, len: u64) -> &[u8] {
        let (pattern, bytes) = (self.harness.pattern(), self.at(offset, len));
        pattern.fill(offset, bytes);
        bytes
    }

    /// Writes new bytes by the verifier.
    pub fn write_externally(&mut self, offset: u64, len: u64) -> Result<()> {
        let (harness, buffer) = (self.harness, self.buffer);
        harness
            .verifier
            .write(buffer, offset, self.change(offset, len))
    }

    /// Checks bytes that the library read.
    pub fn expect(&mut self, offset: u64, read: &[u8]) -> Result<()> {
        same(offset, read, self.at(offset, read.len() as u64))
    }

    fn verify_range(&mut self, range: Range<u64>) -> Result<()> {
        let seen = self.harness.seen(self.buffer, range.clone())?;
        self.expect(range.start, &seen)
            .context("the verifier sees wrong data")
    }

    /// Checks every byte by the verifier.
    pub fn verify(&mut self) -> Result<()> {
        self.verify_range(self.part.clone())
    }

    /// Writes by `route` for the verifier to read, and reads by `route` what the verifier wrote.
    pub fn round_trip(&mut self, route: Route, offset: u64, len: u64) -> Result<()> {
        let (buffer, mut out) = (self.buffer, vec![0; len as usize]);
        let mut both_ways = || {
            let wrote = buffer.write_via(route, offset, self.change(offset, len))?;
            let start = offset.saturating_sub(MARGIN).max(self.part.start);
            self.verify_range(start..self.part.end.min(offset + len + MARGIN))?;
            self.write_externally(offset, len)?;
            let read = buffer.read_via(route, offset, &mut out)?;
            ensure!(
                route == Route::Auto || [wrote, read] == [route; 2],
                "they went by {wrote} and {read}"
            );
            self.expect(offset, &out)
                .context("the read gave wrong data")
        };
        both_ways().with_context(|| format!("{len} bytes at offset {offset} by {route}"))
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    #[test]
    fn a_stray_byte_and_a_leaked_lease_are_found() {
        let flags = GpuOptions::augment_args(Command::new("test"))
            .get_matches_from(["test", "--backend=sim"]);
        let options = GpuOptions::from_arg_matches(&flags).unwrap();
        let harness = Harness::open(&options).unwrap();
        let buffer = harness.gpu.alloc(1000).unwrap();
        let mut mirror = harness.mirror(&buffer).unwrap();
        mirror.round_trip(Route::Window, 100, 10).unwrap();
        buffer.write_at(110, &[!mirror.at(110, 1)[0]]).unwrap();
        let error = mirror.round_trip(Route::Window, 100, 10).unwrap_err();
        assert!(format!("{error:#}").contains("byte 110 "), "{error:#}");

        std::mem::forget(buffer.lease(..).unwrap());
        drop(buffer);
        assert!(
            harness
                .close()
                .unwrap_err()
                .to_string()
                .contains("slots outlived")
        );
    }
}
