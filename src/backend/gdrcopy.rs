//! Slots from libgdrapi.

use std::{
    ffi::c_void,
    fs::File,
    io,
    ops::Range,
    sync::{Arc, Mutex},
};

use gdrcopy_sys::{GPU_PAGE_SIZE, Gdrapi, gdr_attr_t, gdr_mh_t, gdr_t};

use super::{
    Access, MapError, Mapper, Slot, Source, Translation,
    mapping::{flush, refusal},
};
use crate::{
    device::{
        Device, Memory, Segment,
        cuda::{Attribute, Cuda},
    },
    error::Error,
    process::lock,
    range,
};

/// libgdrapi edits lists and process-wide counters without a lock of its own.
static CALLS: Mutex<()> = Mutex::new(());

// The dma-buf mode passes CUDA's codes on among its errnos.
const CUDA_INVALID_VALUE: i32 = 1;
const CUDA_OUT_OF_MEMORY: i32 = 2;
/// An export says this when the process has no descriptor left.
const CUDA_OPERATING_SYSTEM: i32 = 304;
/// Above every errno, the kernel's own included.
const CUDA_HIGH_CODES: i32 = 600;

/// An open connection. Every pin holds an `Arc` of it, so it closes after the last.
struct Gdr {
    api: Gdrapi,
    handle: gdr_t,
    /// Whether it maps dma-bufs, with no kernel module behind it.
    dma_buf: bool,
    cuda: Arc<Cuda>,
}

// SAFETY: any thread of the opening process may use the handle, and `CALLS` serialises its uses.
unsafe impl Send for Gdr {}
// SAFETY: as above.
unsafe impl Sync for Gdr {}

/// `gdr_open` does not say why it failed, so this goes by what opening the device node gave.
fn why_closed(node: io::Result<()>) -> String {
    match node {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            "there is no /dev/gdrdrv; load the gdrdrv module, and give a container `--device /dev/gdrdrv`"
                .into()
        }
        Err(error) => format!("cannot open /dev/gdrdrv: {error}; give this user read and write permission"),
        Ok(()) => {
            "gdr_open failed though /dev/gdrdrv opens; install a library and a module of the same version"
                .into()
        }
    }
}

pub(super) fn open(cuda: &Arc<Cuda>) -> Result<Arc<dyn Mapper>, String> {
    let api = gdrcopy_sys::load().map_err(|error| error.to_string())?;
    if cuda.identity.attribute(Attribute::Rdma) == 0 {
        return Err("pinning is unsupported on this GPU, as on GeForce cards; GPUDirect RDMA needs a Quadro, RTX or data-centre card".into());
    }
    let _turn = lock(&CALLS);
    // SAFETY: `load` checked the symbol, and it has no preconditions.
    let handle = unsafe { api.gdr_open() };
    if handle.is_null() {
        return Err(why_closed(File::options().read(true).write(true).open("/dev/gdrdrv").map(drop)));
    }
    let mut dma_buf = 0;
    if api.gdr_get_attribute.is_ok() {
        // SAFETY: the symbol is there and the handle is open. Failure leaves the zero.
        unsafe { api.gdr_get_attribute(handle, gdr_attr_t::GDR_ATTR_USING_DMA_BUF_MMAP, &raw mut dma_buf) };
    }
    Ok(Arc::new(Gdr { api, handle, dma_buf: dma_buf != 0, cuda: cuda.clone() }))
}

impl Gdr {
    fn call(&self, call: impl FnOnce(&Gdrapi) -> i32) -> io::Result<()> {
        let _turn = lock(&CALLS);
        match call(&self.api) {
            0 => Ok(()),
            CUDA_OUT_OF_MEMORY if self.dma_buf => Err(io::Error::from_raw_os_error(libc::ENOMEM)),
            CUDA_OPERATING_SYSTEM if self.dma_buf => Err(io::Error::from_raw_os_error(libc::EMFILE)),
            code @ (CUDA_INVALID_VALUE | CUDA_HIGH_CODES..) if self.dma_buf => {
                Err(io::Error::other(format!("CUDA error {code}")))
            }
            code => Err(io::Error::from_raw_os_error(code)),
        }
    }

    fn undo(&self, name: &'static str, call: impl FnOnce(&Gdrapi) -> i32) {
        self.cuda.teardown().record(self.call(call).map_err(|error| Error::call(name, error)));
    }
}

impl Drop for Gdr {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and no pin is left.
        self.undo("gdr_close", |api| unsafe { api.gdr_close(self.handle) });
    }
}

struct GdrSource {
    gdr: Arc<Gdr>,
    segments: Vec<Segment>,
}

impl Mapper for Gdr {
    fn attach(self: Arc<Self>, segments: &[Segment], access: Access) -> Result<Arc<dyn Source>, String> {
        if access == Access::ReadOnly {
            return Err("it has no read-only mappings".into());
        }
        if !segments.iter().all(|segment| segment.pinnable) {
            return Err(
                "the driver says that this memory cannot be pinned, as with a stream-ordered pool's".into()
            );
        }
        Ok(Arc::new(GdrSource { gdr: self, segments: segments.to_vec() }))
    }
}

struct Pinned {
    gdr: Arc<Gdr>,
    handle: gdr_mh_t,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: we own the pin, and a `Mapped` that held us has unmapped it.
        self.gdr
            .undo("gdr_unpin_buffer", |api| unsafe { api.gdr_unpin_buffer(self.gdr.handle, self.handle) });
    }
}

struct Mapped {
    pin: Pinned,
    host: usize,
    addresses: Range<u64>,
}

impl Source for GdrSource {
    fn make(&self, pages: Range<u64>) -> Result<Box<dyn Slot>, MapError> {
        let segment = &self.segments[Memory::segment_index(&self.segments, pages.start)];
        let addresses = range::intersect(&pages, &range::cover(&segment.range, GPU_PAGE_SIZE));
        let (gdr, len) = (&self.gdr, range::len(&addresses) as usize);

        let mut handle = gdr_mh_t { h: 0 };
        // SAFETY: the connection is open, and the driver checks the range.
        let pinned = gdr.call(|api| unsafe {
            api.gdr_pin_buffer(gdr.handle, addresses.start, len, 0, 0, &raw mut handle)
        });
        pinned.map_err(|error| match error.raw_os_error() {
            // The driver has said that this memory can be pinned. Some versions report a full BAR1 so.
            Some(libc::EINVAL) => MapError::Full(format!("gdr_pin_buffer gave {error}")),
            _ => refusal("gdr_pin_buffer", error),
        })?;
        let pin = Pinned { gdr: gdr.clone(), handle };

        let mut host: *mut c_void = std::ptr::null_mut();
        // SAFETY: the pin is live, unmapped, aligned and `len` bytes long.
        gdr.call(|api| unsafe { api.gdr_map(gdr.handle, handle, &raw mut host, len) })
            .map_err(|error| refusal("gdr_map", error))?;
        if gdr.dma_buf {
            // SAFETY: this is exactly our new mapping. Only the module keeps it from children.
            unsafe { libc::madvise(host, len, libc::MADV_DONTFORK) };
        }
        Ok(Box::new(Mapped { pin, host: host.expose_provenance(), addresses }))
    }
}

impl Slot for Mapped {
    fn translation(&self) -> Translation {
        Translation::new(self.addresses.start, self.host as u64)
    }

    fn gdrcopy(&self) -> Option<(&Gdrapi, gdr_mh_t)> {
        Some((&self.pin.gdr.api, self.pin.handle))
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        let Pinned { gdr, handle } = &self.pin;
        let (host, len) =
            (std::ptr::with_exposed_provenance_mut(self.host), range::len(&self.addresses) as usize);
        // The module takes the pages away when adopted memory is freed, and a read would fault.
        let mut revoked = 0;
        // SAFETY: the pin is live until our fields drop.
        let asked =
            gdr.call(|api| unsafe { api.gdr_get_callback_flag(gdr.handle, *handle, &raw mut revoked) });
        if asked.is_ok() && revoked == 0 {
            // SAFETY: the mapping is live.
            unsafe { flush(self.host as u64) }
        }
        // SAFETY: the address and length are those of this pin's mapping, which has no user left.
        gdr.undo("gdr_unmap", |api| unsafe { api.gdr_unmap(gdr.handle, *handle, host, len) });
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind::{NotFound, PermissionDenied};

    use super::why_closed;

    #[test]
    fn a_missing_node_and_a_forbidden_one_have_their_own_remedies() {
        assert!(why_closed(Err(NotFound.into())).contains("--device /dev/gdrdrv"));
        assert!(why_closed(Err(PermissionDenied.into())).contains("read and write permission"));
        assert!(why_closed(Ok(())).contains("same version"));
    }
}
