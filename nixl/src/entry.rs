//! The two functions that NIXL looks for in a plug-in.
#![allow(unsafe_code)]

use std::{ffi::c_void, panic::catch_unwind, ptr};

use gdr_window::rdma::agent;

use crate::{log, release};

unsafe extern "C" {
    /// Returns the table of functions in `cpp/engine.cpp`.
    safe fn gdrw_nixl_plugin() -> *const c_void;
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
    if is_usable.unwrap_or(false) {
        gdrw_nixl_plugin()
    } else {
        ptr::null()
    }
}

/// NIXL calls this as the process exits, or earlier if it has made no engine.
#[unsafe(no_mangle)]
extern "C" fn nixl_plugin_fini() {
    _ = catch_unwind(agent::close_all);
}
