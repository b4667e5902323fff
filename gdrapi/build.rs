//! Gives the library gdrcopy's soname.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libgdrapi.so.2");
    // Clients call `dlclose`, and our threads and handlers must not outlive their code.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
