//! Gives the C library its soname.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CAPI").is_some() {
        // Not `rustc-cdylib-link-arg`, which would reach the libraries of crates that use this one.
        println!(
            "cargo::rustc-link-arg=-Wl,-soname,libgdr_window.so.{}",
            env!("CARGO_PKG_VERSION_MAJOR")
        );
        // Worker threads and thread-local destructors must not outlive their code after a
        // `dlclose`.
        println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
    }
}
