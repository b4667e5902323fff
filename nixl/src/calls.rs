//! What the C++ class calls. `cpp/agent.h` declares these functions.
//!
//! Each reference and each `Bytes` is valid for the call. NIXL lets only one thread at a time use
//! a transfer, and frees an engine only once no other call is using it.
#![allow(unsafe_code)]

use std::{
    borrow::Cow,
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    slice,
};

use gdr_window::rdma::agent::{
    Agent, Descriptor, Memory, PARAMETERS, Parameters, RegionId, Result, Transfer,
};

use crate::status::{Status, run};

/// NIXL's kinds of memory.
const DRAM: c_int = 0;
const VRAM: c_int = 1;

#[derive(Clone, Copy)]
#[repr(C)]
struct Bytes {
    start: *const u8,
    len: usize,
}

impl Bytes {
    fn get(&self) -> &[u8] {
        // SAFETY: C++ makes these from strings that outlive the call, and `give` from slices.
        unsafe { list(self.start, self.len) }
    }

    fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.get())
    }
}

/// # Safety
///
/// `start` must point to `count` items that stay unchanged, unless `count` is zero.
unsafe fn list<'a, T>(start: *const T, count: usize) -> &'a [T] {
    if count == 0 {
        return &[];
    }
    // SAFETY: the caller answers for the items.
    unsafe { slice::from_raw_parts(start, count) }
}

type Sink = extern "C" fn(context: *mut c_void, first: Bytes, second: Bytes) -> bool;

fn give(sink: Sink, context: *mut c_void, first: &str, second: &[u8]) -> Status {
    let [first, second] = [first.as_bytes(), second].map(|bytes| Bytes {
        start: bytes.as_ptr(),
        len: bytes.len(),
    });
    if sink(context, first, second) {
        Status::Success
    } else {
        Status::BackendFailed
    }
}

/// Runs a call whose only outcomes are success and failure.
fn attempt(action: &str, call: impl FnOnce() -> Result<()>) -> Status {
    run(action, || call().map(|()| Status::Success))
}

/// Runs a call, and stores its result if it succeeds.
fn produce<T>(action: &str, out: &mut MaybeUninit<T>, call: impl FnOnce() -> Result<T>) -> Status {
    attempt(action, || call().map(|value| _ = out.write(value)))
}

/// Gives each name with an empty value, which stands for its variable or its default.
#[unsafe(no_mangle)]
extern "C" fn gdrw_nixl_list_parameters(sink: Sink, context: *mut c_void) -> Status {
    for name in PARAMETERS {
        give(sink, context, name, b"");
    }
    Status::Success
}

/// # Safety
///
/// As for [`list`].
#[unsafe(no_mangle)]
unsafe extern "C" fn gdrw_nixl_new(
    name: Bytes,
    parameters: *const Bytes,
    count: usize,
    out: &mut MaybeUninit<Box<Agent>>,
) -> Status {
    produce("start", out, || {
        // SAFETY: the caller answers for the list.
        let texts = Vec::from_iter(unsafe { list(parameters, count) }.iter().map(Bytes::text));
        let pairs = Vec::from_iter(texts.chunks_exact(2).map(|pair| (&*pair[0], &*pair[1])));
        Agent::new(&name.text(), &Parameters::parse(&pairs)?).map(Box::new)
    })
}

#[unsafe(no_mangle)]
extern "C" fn gdrw_nixl_free(agent: Option<Box<Agent>>) -> Status {
    attempt("stop", || {
        drop(agent);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn gdrw_nixl_metadata(agent: &Agent, sink: Sink, context: *mut c_void) -> Status {
    run("give its metadata", || {
        Ok(give(sink, context, &agent.metadata(), b""))
    })
}

/// # Safety
///
/// The memory must stay the program's until it has been deregistered, as NIXL requires.
#[unsafe(no_mangle)]
unsafe extern "C" fn gdrw_nixl_register(
    agent: &Agent,
    kind: c_int,
    address: u64,
    len: u64,
    out: &mut MaybeUninit<RegionId>,
) -> Status {
    if ![DRAM, VRAM].contains(&kind) {
        return Status::Unsupported;
    }
    produce("register memory", out, || {
        // SAFETY: the caller answers for the memory, and for what else uses it during a transfer.
        let memory = unsafe {
            match kind {
                VRAM => Memory::on_gpu(address, len),
                _ => Memory::on_host(address, len),
            }
        };
        agent.register(memory?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn gdrw_nixl_deregister(agent: &Agent, region: RegionId) -> Status {
    attempt("deregister memory", || agent.deregister(region))
}

#[unsafe(no_mangle)]
extern "C" fn gdrw_nixl_region_name(
    agent: &Agent,
    region: RegionId,
    sink: Sink,
    context: *mut c_void,
) -> Status {
    run("describe memory", || {
        Ok(give(sink, context, &agent.region_name(region)?, b""))
    })
}

#[unsafe(no_mangle)]
extern "C" fn gdrw_nixl_load_region(
    agent: &Agent,
    name: Bytes,
    address: u64,
    out: &mut MaybeUninit<RegionId>,
) -> Status {
    produce("load metadata", out, || {
        agent.load_region(&name.text(), address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn gdrw_nixl_load_own_region(
    agent: &Agent,
    region: RegionId,
    out: &mut MaybeUninit<RegionId>,
) -> Status {
    produce("register memory", out, || agent.load_own_region(region))
}

#[unsafe(no_mangle)]
extern "C" fn gdrw_nixl_unload_region(agent: &Agent, region: RegionId) -> Status {
    attempt("unload metadata", || agent.unload_region(region))
}

#[unsafe(no_mangle)]
extern "C" fn gdrw_nixl_add_remote(agent: &Agent, name: Bytes, metadata: Bytes) -> Status {
    attempt("load metadata", || {
        agent.add_remote(&name.text(), metadata.get())
    })
}

#[unsafe(no_mangle)]
extern "C" fn gdrw_nixl_remove_remote(agent: &Agent, name: Bytes) -> Status {
    attempt("disconnect", || agent.remove_remote(&name.text()))
}

#[unsafe(no_mangle)]
extern "C" fn gdrw_nixl_connect(agent: &Agent, name: Bytes) -> Status {
    attempt("connect", || agent.connect(&name.text()))
}

/// # Safety
///
/// As for [`list`], for both lists.
#[unsafe(no_mangle)]
unsafe extern "C" fn gdrw_nixl_prepare(
    agent: &Agent,
    name: Bytes,
    is_read: bool,
    local: *const Descriptor,
    local_count: usize,
    remote: *const Descriptor,
    remote_count: usize,
    out: &mut MaybeUninit<Box<Transfer>>,
) -> Status {
    // SAFETY: the caller answers for the lists.
    let (local, remote) = unsafe { (list(local, local_count), list(remote, remote_count)) };
    produce("prepare a transfer", out, || {
        agent
            .prepare(&name.text(), is_read, local, remote)
            .map(Box::new)
    })
}

fn progress(transfer: &Transfer) -> Result<Status> {
    Ok(if transfer.is_done()? {
        Status::Success
    } else {
        Status::InProgress
    })
}

#[unsafe(no_mangle)]
extern "C" fn gdrw_nixl_post(
    agent: &Agent,
    transfer: &mut Transfer,
    message: Option<&Bytes>,
) -> Status {
    run("post a transfer", || {
        agent.post(transfer, message.map(Bytes::get))?;
        progress(transfer)
    })
}

#[unsafe(no_mangle)]
extern "C" fn gdrw_nixl_check(transfer: &Transfer) -> Status {
    run("finish a transfer", || progress(transfer))
}

#[unsafe(no_mangle)]
extern "C" fn gdrw_nixl_release(transfer: Option<Box<Transfer>>) -> Status {
    attempt("release a transfer", || {
        drop(transfer);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn gdrw_nixl_notify(agent: &Agent, name: Bytes, message: Bytes) -> Status {
    attempt("send a notification", || {
        agent.notify(&name.text(), message.get())
    })
}

#[unsafe(no_mangle)]
extern "C" fn gdrw_nixl_take_notifications(
    agent: &Agent,
    sink: Sink,
    context: *mut c_void,
) -> Status {
    run("take notifications", || {
        let mut status = Status::Success;
        while matches!(status, Status::Success)
            && let Some((sender, message)) = agent.next_notification()?
        {
            status = give(sink, context, &sender, &message);
        }
        Ok(status)
    })
}
