//! A drop-in `libgdrapi.so.2`, on gdr-window's public API. `include/gdrapi.h` describes each
//! function.
#![deny(unsafe_code)]
#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::panic,
        clippy::print_stderr
    )
)]

// From the bottom layer up. Each uses only those before it.
mod failure;
mod settings;

mod connections;
mod handles;
mod sliding;

mod pins;

mod copies;

mod exports;

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

/// Locks a mutex. A panic under one leaves its data usable, and must not fail every later call.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits for another thread to finish something, where that is too rare to be worth a wake-up.
fn wait_while(is_busy: impl Fn() -> bool) {
    while is_busy() {
        thread::sleep(Duration::from_micros(20));
    }
}
