//! Gives the library NCCL's name, and keeps it mapped after `dlclose`, since its threads may still run.

fn main() {
    if std::env::var_os("CARGO_CFG_TARGET_OS") == Some("linux".into()) {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl.so.2,-z,nodelete");
    }
}
