//! Connections to gdrcopy, and replacing one before its pin handles wrap.
//!
//! gdrdrv numbers the pins of one `gdr_open` by a running count of their host pages. libgdrapi 2.3
//! to 2.6 keeps only 32 bits of that number, and the module answers a number that it does not know
//! with its oldest live pin. So after 16 TiB of pins, a connection maps and unpins the wrong
//! memory.

use std::{
    fs::File,
    io,
    sync::{Arc, Mutex},
};

use gdrcopy_sys::{Gdrapi, gdr_attr_t, gdr_t};

use crate::{
    error::{Error, Result},
    process::{PerProcess, TeardownErrors, lock},
    unavailable::{NodeError, Unavailable},
};

/// libgdrapi edits lists and process-wide counters without a lock of its own.
static CALLS: PerProcess<Mutex<()>> = PerProcess::new();

/// The count of host pages at which a connection's handles wrap.
const WRAP_PAGES: u64 = 1 << 32;
/// The count at which it is replaced: 1 TiB in pages of 4 KiB.
const REPLACE_PAGES: u64 = WRAP_PAGES / 16;

// The dma-buf mode passes CUDA's codes on among its errnos.
const CUDA_INVALID_VALUE: i32 = 1;
const CUDA_OUT_OF_MEMORY: i32 = 2;
/// An export says this when the process has no descriptor left.
const CUDA_OPERATING_SYSTEM: i32 = 304;
/// Above every errno, the kernel's own included.
const CUDA_HIGH_CODES: i32 = 600;
const CUDA_NOT_SUPPORTED: i32 = 801;

/// One `gdr_open`. Every pin holds an `Arc` of it, so it closes after the last.
pub(super) struct Connection {
    pub api: Arc<Gdrapi>,
    pub handle: gdr_t,
    /// Whether it maps dma-bufs, with no kernel module behind it.
    pub dma_buf: bool,
    teardown: Arc<TeardownErrors>,
}

// SAFETY: any thread of the opening process may use the handle, and `CALLS` serialises its uses.
unsafe impl Send for Connection {}
// SAFETY: as above.
unsafe impl Sync for Connection {}

impl Connection {
    fn open(api: Arc<Gdrapi>, teardown: Arc<TeardownErrors>) -> Result<Arc<Self>, Unavailable> {
        let _guard = lock(CALLS.get());
        // SAFETY: `load` checked the symbol, and it has no preconditions.
        let handle = unsafe { api.gdr_open() };
        if handle.is_null() {
            // `gdr_open` does not say why it failed, but opening the device node ourselves does.
            let node = File::options().read(true).write(true).open("/dev/gdrdrv");
            let explained = |error| NodeError::new("/dev/gdrdrv", "gdrdrv", error).into();
            return Err(node.map_or_else(explained, |_| Unavailable::GdrcopyMismatch));
        }
        let mut dma_buf = 0;
        if api.gdr_get_attribute.is_ok() {
            // SAFETY: the symbol is there and the handle is open. Failure leaves the zero.
            unsafe {
                api.gdr_get_attribute(
                    handle,
                    gdr_attr_t::GDR_ATTR_USING_DMA_BUF_MMAP,
                    &raw mut dma_buf,
                )
            };
        }
        Ok(Arc::new(Self {
            api,
            handle,
            dma_buf: dma_buf != 0,
            teardown,
        }))
    }

    /// Makes one call under the process-wide lock, and converts its code.
    pub fn call(&self, call: impl FnOnce(&Gdrapi) -> i32) -> io::Result<()> {
        let _guard = lock(CALLS.get());
        match call(&self.api) {
            0 => Ok(()),
            CUDA_OUT_OF_MEMORY if self.dma_buf => Err(io::Error::from_raw_os_error(libc::ENOMEM)),
            CUDA_OPERATING_SYSTEM if self.dma_buf => {
                Err(io::Error::from_raw_os_error(libc::EMFILE))
            }
            code @ (CUDA_INVALID_VALUE | CUDA_HIGH_CODES..) if self.dma_buf => {
                let kind = match code {
                    CUDA_INVALID_VALUE => io::ErrorKind::InvalidInput,
                    CUDA_NOT_SUPPORTED => io::ErrorKind::Unsupported,
                    _ => io::ErrorKind::Other,
                };
                Err(io::Error::new(kind, format!("CUDA error {code}")))
            }
            code => Err(io::Error::from_raw_os_error(code)),
        }
    }

    /// Makes a call from a drop, and records its failure for `Gpu::close`.
    pub fn tear_down(&self, name: &'static str, call: impl FnOnce(&Gdrapi) -> i32) {
        self.teardown
            .record(self.call(call).map_err(|error| Error::call(name, error)));
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and no pin is left.
        self.tear_down("gdr_close", |api| unsafe { api.gdr_close(self.handle) });
    }
}

/// The connection that new pins go to, and the host pages that have been pinned on it so far.
pub(super) struct CurrentConnection(Mutex<(Arc<Connection>, u64)>);

impl CurrentConnection {
    pub fn open(api: Gdrapi, teardown: Arc<TeardownErrors>) -> Result<Self, Unavailable> {
        Ok(Self(Mutex::new((
            Connection::open(Arc::new(api), teardown)?,
            0,
        ))))
    }

    /// Returns a connection whose handles do not wrap during a pin of `len` bytes. If no new
    /// connection opens, the old one serves for as long as that is safe.
    pub fn for_pin(&self, len: u64) -> Result<Arc<Connection>> {
        let pages = len.div_ceil(rustix::param::page_size() as u64);
        let (connection, pinned) = &mut *lock(&self.0);
        if *pinned + pages > REPLACE_PAGES {
            match Connection::open(connection.api.clone(), connection.teardown.clone()) {
                Ok(new) => (*connection, *pinned) = (new, 0),
                Err(_) if *pinned + pages <= WRAP_PAGES => {}
                Err(reason) => {
                    let remedy = "gdrcopy needs a new connection after 16 TiB of pins; mend that cause, and try again";
                    return Err(Error::Call {
                        call: "gdr_open",
                        cause: io::Error::other(reason),
                        remedy,
                    });
                }
            }
        }
        *pinned += pages;
        Ok(connection.clone())
    }
}
