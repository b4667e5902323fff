//! The registered memory in which control messages are sent and received.
#![allow(unsafe_code)]

use std::sync::Arc;

use memmap2::{Advice, MmapMut, MmapRaw};
use rdma_mummy_sys::ibv_access_flags;

use super::{
    domain::{Domain, Region},
    failed,
};
use crate::rdma::{error::Result, protocol::wire::MAX_LEN};

/// How many messages fit each way. A peer that keeps to the protocol needs fewer.
pub(super) const BUFFERS: usize = 128;

type MessageBuffer = [u8; MAX_LEN];

/// `BUFFERS` receive buffers, followed by as many send buffers. No peer has a key to them.
pub(super) struct MessageBuffers {
    /// Fields drop in order, so this is deregistered before the memory is unmapped.
    region: Region,
    memory: MmapRaw,
}

impl MessageBuffers {
    pub(super) fn new(domain: &Arc<Domain>) -> Result<Self> {
        let memory =
            MmapRaw::from(MmapMut::map_anon(2 * BUFFERS * MAX_LEN).map_err(failed("mmap"))?);
        // Before Linux 5.12, a fork would leave the NIC with the child's copy of these pages.
        memory.advise(Advice::DontFork).map_err(failed("madvise"))?;
        // Never relaxed ordering: a message must not overtake the writes that it announces.
        let address = memory.as_ptr().addr() as u64;
        let access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        // SAFETY: the mapping outlives the region, and no reference to it is ever made.
        let region = unsafe { domain.register(address, memory.len() as u64, access) };
        Ok(Self {
            region: region.map_err(failed("registering the control messages"))?,
            memory,
        })
    }

    pub(super) fn lkey(&self) -> u32 {
        self.region.lkey
    }

    fn buffer(&self, index: usize) -> *mut MessageBuffer {
        self.memory
            .as_mut_ptr()
            .cast::<MessageBuffer>()
            .wrapping_add(index % (2 * BUFFERS))
    }

    pub(super) fn address(&self, index: usize) -> u64 {
        self.buffer(index).addr() as u64
    }

    pub(super) fn read(&self, index: usize) -> MessageBuffer {
        // SAFETY: the buffer is inside the mapping, and any bytes are a `MessageBuffer`.
        unsafe { self.buffer(index).read_volatile() }
    }

    pub(super) fn write(&mut self, index: usize, message: &[u8]) {
        let mut buffer = [0; MAX_LEN];
        buffer[..message.len()].copy_from_slice(message);
        // SAFETY: the buffer is inside the mapping, and `&mut self` keeps other threads out.
        unsafe { self.buffer(index).write_volatile(buffer) }
    }
}
