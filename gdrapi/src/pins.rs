//! This process's pins, and the GPUs that they are on.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    ops::Range,
    ptr,
    sync::{
        Arc, Mutex,
        atomic::{
            AtomicBool, AtomicPtr,
            Ordering::{AcqRel, Acquire, Release},
        },
    },
};

use gdr_window::{
    Backend, Gpu, MIB, Route,
    mapping::{Caching, Mapping, Retained},
    probe,
};

use crate::{
    connections::Connection,
    failure::{Failure, Result, is_lack_of_room},
    handles::Handle,
    lock, settings,
    sliding::{self, FaultServer, Served},
    wait_while,
};

/// What mappings that stay resident leave to those that slide.
const SLIDING_RESERVE: u64 = 16 * MIB;

/// A mapping, which has its faults served for as long as this lives if it slides.
struct Space {
    served: Option<Served>,
    mapping: Arc<Mapping>,
}

impl Drop for Space {
    /// Waits for a fault or a copy that still has the mapping, so that its BAR1 space is back on
    /// return.
    fn drop(&mut self) {
        self.served = None;
        wait_while(|| Arc::strong_count(&self.mapping) > 1);
    }
}

/// Fields drop in order: copy calls lose the mapping before it is unmapped.
pub struct Pin {
    handle: Handle,
    /// Like gdrcopy, a pin takes its BAR1 space at once, so that it is the pin that gives ENOMEM.
    /// This is `None` after an unmap, and for a pin that can never be mapped.
    space: Option<Space>,
    memory: Retained,
    is_aligned: bool,
    connection: &'static Connection,
}

impl Pin {
    pub fn range(&self) -> Range<u64> {
        self.memory.range()
    }

    pub fn caching(&self) -> Caching {
        self.memory.caching()
    }

    pub fn is_mapped(&self) -> bool {
        self.handle.mapping().is_some()
    }

    pub fn map(&mut self, len: u64) -> Result<*mut u8> {
        let Range { start, end } = self.range();
        if self.is_mapped() {
            return Err(Failure::new(
                libc::EAGAIN,
                "the pin is mapped already; unmap it first, or pin the memory again",
            ));
        } else if !self.is_aligned {
            return Err(Failure::invalid(
                "the pinned address is not a multiple of 64 KiB; round it down before pinning",
            ));
        } else if !(1..=end - start).contains(&len) {
            return Err(Failure::invalid(format!(
                "cannot map {len} bytes of a pin of {}",
                end - start
            )));
        }
        let space = self
            .space
            .take()
            .map_or_else(|| Pins::get().take_space(&self.memory), Ok)?;
        self.handle.set_mapping(Some(space.mapping.clone()));
        Ok(self.space.insert(space).mapping.as_mut_ptr())
    }

    pub fn unmap(&mut self) -> Result<()> {
        if !self.is_mapped() {
            return Err(Failure::invalid("the pin is not mapped"));
        }
        self.handle.set_mapping(None);
        self.space = None;
        Ok(())
    }
}

/// All that a forked child must not share with its parent.
#[derive(Default)]
pub struct Pins {
    by_handle: Mutex<HashMap<usize, Pin>>,
    /// They stay open until the process ends, so that no pin pays for opening one again, and
    /// nothing is torn down while other threads run.
    gpus: Mutex<HashMap<u32, Gpu>>,
    faults: FaultServer,
}

static PINS: AtomicPtr<Pins> = AtomicPtr::new(ptr::null_mut());

impl Pins {
    pub fn get() -> &'static Self {
        /// The parent's locks may be held by threads that the child does not have, so it starts
        /// afresh.
        extern "C" fn in_child() {
            PINS.store(ptr::null_mut(), Release);
            sliding::forget_parent();
        }
        static IS_WATCHING_FORKS: AtomicBool = AtomicBool::new(false);
        if PINS.load(Acquire).is_null() {
            if !IS_WATCHING_FORKS.load(Acquire) {
                // SAFETY: the handler only stores to atomics. Threads that race here each register
                // it.
                let code = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
                IS_WATCHING_FORKS.store(code == 0, Release);
            }
            _ = PINS.compare_exchange(ptr::null_mut(), Box::leak(Box::default()), AcqRel, Acquire);
        }
        // SAFETY: the pointer is that of a value which is never freed.
        unsafe { &*PINS.load(Acquire) }
    }

    fn gpu(&self, index: u32) -> Result<Gpu> {
        let mut gpus = lock(&self.gpus);
        if let Some(gpu) = gpus.get(&index) {
            return Ok(gpu.clone());
        }
        let reserve = if settings::may_slide()? {
            SLIDING_RESERVE
        } else {
            0
        };
        let gpu = Gpu::builder()
            .device(index)
            .backend(Backend::Driver)
            .route(Route::Window)
            .copy_reserve(reserve)
            .open()?;
        Ok(gpus.entry(index).or_insert(gpu).clone())
    }

    fn take_space(&'static self, memory: &Retained) -> Result<Space> {
        match memory.map() {
            Err(error) if is_lack_of_room(&error) && settings::may_slide()? => {
                let mapping = Arc::new(memory.map_sliding()?);
                Ok(Space {
                    served: Some(self.faults.serve(mapping.clone())?),
                    mapping,
                })
            }
            mapped => Ok(Space {
                served: None,
                mapping: Arc::new(mapped?),
            }),
        }
    }

    /// Pins a range, and returns its handle.
    ///
    /// # Safety
    ///
    /// As for [`Gpu::retain`].
    pub unsafe fn pin(
        &'static self,
        connection: &'static Connection,
        address: u64,
        len: u64,
    ) -> Result<usize> {
        // SAFETY: the caller's promise.
        let memory = unsafe { self.gpu(probe::device_of(address)?)?.retain(address, len) }?;
        let is_aligned = memory.range().start == address;
        let space = is_aligned.then(|| self.take_space(&memory)).transpose()?;
        let pin = Pin {
            handle: Handle::new()?,
            space,
            memory,
            is_aligned,
            connection,
        };
        let handle = pin.handle.value();
        let mut pins = lock(&self.by_handle);
        // Another thread may have closed the connection meanwhile.
        connection.check_ours()?;
        pins.insert(handle, pin);
        Ok(handle)
    }

    /// Runs `work` on a connection's pin.
    pub fn with<T>(
        &self,
        connection: &Connection,
        handle: usize,
        work: impl FnOnce(&mut Pin) -> Result<T>,
    ) -> Result<T> {
        let mut pins = lock(&self.by_handle);
        match pins.get_mut(&handle) {
            Some(pin) if ptr::eq(pin.connection, connection) => work(pin),
            _ => Err(stale()),
        }
    }

    pub fn unpin(&self, connection: &Connection, handle: usize) -> Result<()> {
        self.with(connection, handle, |_| Ok(()))?;
        let pin = lock(&self.by_handle).remove(&handle);
        pin.map(drop).ok_or_else(stale)
    }

    /// Closes a connection, and unpins what it has left.
    pub fn close(&self, connection: &Connection) {
        let mut pins = lock(&self.by_handle);
        pins.retain(|_, pin| !ptr::eq(pin.connection, connection));
        connection.close();
    }

    /// Checks that a handle is mapped. Returns a mapping that holds `len` bytes at a host address,
    /// and their offset in it. That is the handle's own mapping if it can be, and else any other
    /// pin's.
    pub fn mapping_at(
        &self,
        handle: usize,
        address: usize,
        len: usize,
    ) -> Result<Option<(Arc<Mapping>, u64)>> {
        let pins = lock(&self.by_handle);
        let own = pins.get(&handle).and_then(|pin| pin.handle.mapping());
        let own =
            own.ok_or_else(|| Failure::invalid("the gdr_mh_t is not that of a mapped pin"))?;
        let locate = |mapping: &Arc<Mapping>| {
            let offset = sliding::offset_in(mapping, address)?;
            (len as u64 <= mapping.len() - offset).then(|| (mapping.clone(), offset))
        };
        let others = pins.values().filter_map(|pin| pin.handle.mapping());
        Ok([own].into_iter().chain(others).find_map(locate))
    }
}

fn stale() -> Failure {
    Failure::invalid("the gdr_mh_t is not from a pin on this gdr_t, or has been unpinned")
}
