//! Loading and launching our kernel.
//!
//! Every way of loading code into a context waits for all of its kernels, and holds up the other
//! threads' CUDA calls meanwhile: a module, a library, and even an empty module. A context of our
//! own would avoid that, but takes 500 MiB of an H100. So the kernel is compiled first, which holds
//! up nobody, and then loaded straight after the context has been seen to be idle.

use std::{
    ffi::c_void,
    ptr,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Cuda, capture, work};
use crate::{
    device::{
        Device, RawStream,
        scatter::{Launch, Loading, Module, WARPS_PER_BLOCK},
    },
    error::Result,
};

const SOURCE: &str = concat!(include_str!("scatter.ptx"), "\0");
/// The `CUjitInputType` of PTX.
const PTX: u32 = 1;
/// How long an idle context may take to show that it is idle.
const IDLE_WITHIN: Duration = Duration::from_micros(200);

/// The driver's linker, which owns the code that it has compiled.
struct Linker<'a>(&'a Cuda, usize);

impl<'a> Linker<'a> {
    fn new(cuda: &'a Cuda) -> Result<Self> {
        let mut linker = 0;
        // SAFETY: there are no options, and the call only stores the linker.
        cuda.call(|api| unsafe { api.cuLinkCreate_v2(0, 0, 0, &mut linker) })?;
        Ok(Self(cuda, linker))
    }

    /// Returns the kernel's code, which lasts as long as the linker.
    fn compile(&self) -> Result<*const c_void> {
        let mut code = ptr::null();
        // SAFETY: the linker is live, and the source is a C string of that length.
        self.0.call(|api| unsafe {
            api.cuLinkAddData_v2(self.1, PTX, SOURCE.as_ptr(), SOURCE.len(), 0, 0, 0, 0)?;
            api.cuLinkComplete(self.1, &mut code, &mut 0)
        })?;
        Ok(code)
    }
}

impl Drop for Linker<'_> {
    fn drop(&mut self) {
        // SAFETY: we own the linker, and this is its last use.
        self.0.tear_down(|api| unsafe { api.cuLinkDestroy(self.1) });
    }
}

/// Whether the context has no work. Asking would fail a graph capture, whose end nothing shows, so
/// a process that has ever made a graph counts as busy.
fn is_idle(cuda: &Arc<Cuda>, is_new: bool) -> bool {
    if capture::may_have_captured(cuda) {
        return false;
    }
    let Some(event) = work::record_context(cuda) else {
        // An old driver tells only of the default stream, which is enough in a new context.
        // SAFETY: that stream is always live.
        return is_new && unsafe { cuda.is_idle(0) }.unwrap_or(false);
    };
    let started = Instant::now();
    loop {
        match event.is_done() {
            Ok(false) if started.elapsed() < IDLE_WITHIN => {}
            answer => return answer.unwrap_or(false),
        }
    }
}

struct LoadedModule {
    cuda: Arc<Cuda>,
    module: usize,
    function: usize,
}

/// Returns `None` if `when` does not allow it now.
pub(super) fn load(cuda: &Arc<Cuda>, when: Loading) -> Result<Option<Box<dyn Module>>> {
    let is_allowed = || match when {
        Loading::Always => true,
        Loading::IfNew => cuda.has_new_context && is_idle(cuda, true),
        Loading::IfIdle => is_idle(cuda, false),
    };
    if !is_allowed() {
        return Ok(None);
    }
    let linker = Linker::new(cuda)?;
    let code = linker.compile()?;
    // Compiling can take a tenth of a second, in which other threads may have launched kernels.
    if !is_allowed() {
        return Ok(None);
    }
    let mut module = 0;
    // SAFETY: the linker still holds the code, and the call only stores the module.
    cuda.call(|api| unsafe { api.cuModuleLoadData(&mut module, code) })?;
    let mut loaded = LoadedModule {
        cuda: cuda.clone(),
        module,
        function: 0,
    };
    let name = c"gdr_window_scatter".as_ptr();
    // SAFETY: the module is live, and the name is a C string.
    cuda.call(|api| unsafe { api.cuModuleGetFunction(&mut loaded.function, module, name) })?;
    Ok(Some(Box::new(loaded)))
}

impl Module for LoadedModule {
    unsafe fn launch(&self, stream: RawStream, launch: Launch) -> Result<()> {
        let table = launch.rects.as_ptr().expose_provenance();
        let gate = ptr::from_ref(launch.gate).expose_provenance();
        let count = launch.rects.len() as u32;
        let is_read = u32::from(launch.is_read);
        let arguments: [*const c_void; 4] = [
            (&raw const table).cast(),
            (&raw const gate).cast(),
            (&raw const count).cast(),
            (&raw const is_read).cast(),
        ];
        let blocks = launch.blocks() as u32;
        let threads = 32 * WARPS_PER_BLOCK as u32;
        let function = self.function;
        let arguments = arguments.as_ptr();
        // SAFETY: the arguments are those that the kernel declares. A kernel reaches page-locked
        // memory by its host address, and the caller answers for that memory and the stream.
        Ok(self.cuda.call(|api| unsafe {
            api.cuLaunchKernel(
                function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, 0,
            )
        })?)
    }
}

impl Drop for LoadedModule {
    fn drop(&mut self) {
        // SAFETY: we own the module, and CUDA waits for its launches.
        self.cuda
            .tear_down(|api| unsafe { api.cuModuleUnload(self.module) });
    }
}
