//! What every check works with: an open GPU and the verifier.

use std::{fmt::Debug, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::CudaContext;
use gdr_window::{Backend, Buffer, Error, ErrorKind, Gpu, Route};

use crate::{errors::skip, model::Model, options::GpuOptions, report::size, verifier::Verifier};

pub const ROUTES: [Route; 3] = [Route::Window, Route::Engine, Route::Auto];

/// Checks that a call failed before any byte moved, and with this kind of error.
pub fn refused<T: Debug>(what: &str, result: Result<T, Error>, kind: ErrorKind) -> Result<()> {
    refused_as(what, result, |error| {
        error.kind() == kind && !matches!(error, Error::Partial { .. })
    })
}

/// Checks that a call failed, and with an error that `is_right` accepts.
pub fn refused_as<T: Debug>(
    what: &str,
    result: Result<T, Error>,
    is_right: impl Fn(&Error) -> bool,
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
        let mut builder = self.verifier.same_gpu().backend(self.backend).route(route);
        if let Some(threads) = self.options.threads {
            builder = builder.threads(threads.into());
        }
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

    /// Fills a buffer by the verifier, and keeps a copy.
    pub fn model<'b>(&'b self, buffer: &'b Buffer) -> Result<Model<'b>> {
        Model::new(&self.verifier, buffer, 0..buffer.len())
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
        let mut model = harness.model(&buffer).unwrap();
        model.round_trip(Route::Window, 100, 10).unwrap();
        buffer.write_at(110, &[!model.at(110, 1)[0]]).unwrap();
        let error = model.round_trip(Route::Window, 100, 10).unwrap_err();
        assert!(format!("{error:#}").contains("byte 110 "), "{error:#}");

        std::mem::forget(buffer.lease(..).unwrap());
        drop(buffer);
        let error = harness.close().unwrap_err();
        assert!(error.to_string().contains("slots outlived"));
    }
}
