//! The two functions that NIXL looks for in a plug-in.
#![allow(unsafe_code)]

use std::{ffi::c_void, panic::catch_unwind, ptr};

use gdr_window::rdma::agent;

use crate::{log, release};

unsafe extern "C" {
    /// Returns the table of functions in `cpp/engine.cpp`.
    safe fn gdrw_nixl_plugin() -> *const c_void;
}

extern "C" fn close_agents() {
    _ = catch_unwind(agent::close_all);
}

/// Returns null for a NIXL that we cannot serve, which then says that it has no such back end.
#[unsafe(no_mangle)]
extern "C" fn nixl_plugin_init() -> *const c_void {
    let is_usable = catch_unwind(|| {
        log::start();
        let outcome = release::check();
        outcome
            .inspect_err(|reason| tracing::error!("GDRW cannot be loaded: {reason}"))
            .is_ok()
    });
    if !is_usable.unwrap_or(false) {
        return ptr::null();
    }
    // SAFETY: this library is never unloaded, and the function may run any number of times.
    unsafe { libc::atexit(close_agents) };
    gdrw_nixl_plugin()
}

/// NIXL may call this while another thread makes an engine, so it must leave the agents alone.
#[unsafe(no_mangle)]
extern "C" fn nixl_plugin_fini() {}
