//! Keeping a forked child away from its parent's handles and locks.
//!
//! A child has a copy of every lock, but not of the thread that may have held it. So no `static` in
//! this crate is a lock or a `Once` of its own: each is inside a [`PerProcess`].
#![allow(unsafe_code)]

use std::{
    fs::File,
    marker::PhantomData,
    mem::ManuallyDrop,
    os::fd::AsRawFd,
    ptr,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicI32, AtomicPtr, AtomicU32,
            Ordering::{AcqRel, Acquire, Relaxed, Release},
        },
    },
};

use derive_more::{Deref, DerefMut};

use crate::error::{Error, Result};

/// Grows in each child that is forked after the library was first used.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The descriptors of the [`ParentOnlyFile`]s. A free place holds -1.
static PARENT_ONLY: [AtomicI32; 1024] = [const { AtomicI32::new(-1) }; 1024];

/// Identifies the process in which something was created.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct ForkGeneration(u32);

impl ForkGeneration {
    pub fn current() -> Self {
        extern "C" fn in_child() {
            GENERATION.fetch_add(1, Relaxed);
            ParentOnlyFile::detach_all();
        }
        // Threads that race here each register the handler, which only makes the count grow faster.
        static REGISTERED: AtomicBool = AtomicBool::new(false);
        if !REGISTERED.load(Acquire) {
            // SAFETY: the handler uses only atomics and system calls, which are safe after a fork.
            REGISTERED.store(
                unsafe { libc::pthread_atfork(None, None, Some(in_child)) } == 0,
                Release,
            );
        }
        Self(GENERATION.load(Relaxed))
    }

    #[inline]
    pub fn check(self) -> Result<()> {
        if self.0 == GENERATION.load(Relaxed) {
            Ok(())
        } else {
            Err(Error::Forked)
        }
    }
}

/// An open file that a forked child does not keep open. A child's copy of a descriptor would keep
/// the locks on it, and the driver's objects behind it, alive after the parent has died.
#[derive(Deref)]
pub(crate) struct ParentOnlyFile {
    #[deref]
    file: File,
    /// It is `None` if the table is full, and then a child keeps the file.
    place: Option<&'static AtomicI32>,
}

impl ParentOnlyFile {
    pub fn new(file: File) -> Self {
        // This registers the handler.
        ForkGeneration::current();
        let take = |place: &&AtomicI32| {
            place
                .compare_exchange(-1, file.as_raw_fd(), AcqRel, Relaxed)
                .is_ok()
        };
        Self {
            place: PARENT_ONLY.iter().find(take),
            file,
        }
    }

    /// Runs in a new child. Each descriptor stays open, on the root folder, so that its `File` can
    /// still close it.
    fn detach_all() {
        for descriptor in PARENT_ONLY
            .iter()
            .map(|place| place.load(Acquire))
            .filter(|&descriptor| descriptor >= 0)
        {
            // SAFETY: the descriptor belongs to a `ParentOnlyFile`, and the child has no other
            // thread. Closing it first leaves a number free, however many files are open.
            unsafe {
                libc::close(descriptor);
                let stand_in = libc::open(c"/".as_ptr(), libc::O_PATH | libc::O_CLOEXEC);
                if stand_in != descriptor {
                    libc::dup3(stand_in, descriptor, libc::O_CLOEXEC);
                    libc::close(stand_in);
                }
            }
        }
    }
}

impl Drop for ParentOnlyFile {
    fn drop(&mut self) {
        self.place.inspect(|place| place.store(-1, Release));
    }
}

/// A value that a forked child must neither use nor drop: its mappings, threads and driver
/// objects are the parent's. Every public handle keeps its state in one.
#[derive(Deref, DerefMut, Clone)]
pub(crate) struct ProcessLocal<T> {
    #[deref(forward)]
    #[deref_mut(forward)]
    value: ManuallyDrop<T>,
    generation: ForkGeneration,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self {
            value: ManuallyDrop::new(value),
            generation: ForkGeneration::current(),
        }
    }

    /// The value, unless this is a forked child. `Deref` is for reading plain figures.
    #[inline]
    pub fn get(&self) -> Result<&T> {
        self.generation.check().map(|()| &*self.value)
    }

    pub fn into_inner(self) -> Result<T> {
        self.generation.check()?;
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped or used again, so the value is taken once.
        Ok(unsafe { ManuallyDrop::take(&mut this.value) })
    }
}

impl<T> ProcessLocal<Arc<T>> {
    /// Returns the value, if this is its last handle. `operation` and `users` are for
    /// [`Error::InUse`].
    pub fn into_unshared(self, operation: &'static str, users: &'static str) -> Result<T> {
        let in_use = |shared| Error::InUse {
            operation,
            count: Arc::strong_count(&shared) - 1,
            users,
        };
        Arc::try_unwrap(self.into_inner()?).map_err(in_use)
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.generation.check().is_ok() {
            // SAFETY: this is the value's last use, and `into_inner` does not lead here.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

/// A global that each process creates anew on first use. A child leaks its parent's value.
pub(crate) struct PerProcess<T> {
    current: AtomicPtr<Instance<T>>,
    _shared: PhantomData<T>,
}

struct Instance<T> {
    /// The ID covers a fork that began before our handler was registered, and the generation a
    /// child that has its ancestor's ID.
    process: (u32, ForkGeneration),
    value: T,
}

impl<T: Default + Send + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self {
            current: AtomicPtr::new(ptr::null_mut()),
            _shared: PhantomData,
        }
    }

    pub fn get(&self) -> &T {
        let process = (std::process::id(), ForkGeneration::current());
        loop {
            let seen = self.current.load(Acquire);
            // SAFETY: the pointer is null or comes from a box below, which is never freed once
            // shared.
            let instance = unsafe { seen.as_ref() };
            if let Some(instance) = instance.filter(|instance| instance.process == process) {
                return &instance.value;
            }
            let new = Box::into_raw(Box::new(Instance {
                process,
                value: T::default(),
            }));
            if self
                .current
                .compare_exchange(seen, new, AcqRel, Acquire)
                .is_err()
            {
                // SAFETY: another thread won the race, so this box was never shared.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}
