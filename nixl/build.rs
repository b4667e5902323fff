//! Compiles the C++ class that NIXL calls.

fn main() {
    println!("cargo::rerun-if-changed=cpp");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .define("GDRW_VERSION", concat!('"', env!("CARGO_PKG_VERSION"), '"'))
        .flag("-fvisibility=hidden")
        .file("cpp/engine.cpp")
        .compile("engine");
    // NIXL calls `dlclose`, and our threads must not outlive their code.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
