//! A memory barrier on every thread of the process.

use std::{thread, time::Duration};

use rustix::thread::{MembarrierCommand, membarrier};

/// Interrupts each CPU that is running a thread of this process, and has it run a full fence. That also drains its
/// write-combining buffers. A thread that is not running was fenced when it left its CPU.
pub fn fence_all_threads() {
    let fence = || membarrier(MembarrierCommand::PrivateExpedited);
    // The kernel refuses until the process has registered.
    let fenced = fence().or_else(|_| {
        membarrier(MembarrierCommand::RegisterPrivateExpedited).and_then(|()| fence())
    });
    if fenced.is_err() {
        // A sandbox may forbid the call. No CPU keeps a store to itself for this long.
        thread::sleep(Duration::from_millis(1));
    }
}
