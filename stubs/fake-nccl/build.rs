//! Gives the library NCCL's name, by which a copy already in the process is found.

fn main() {
    if std::env::var_os("CARGO_CFG_TARGET_OS") == Some("linux".into()) {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl.so.2");
    }
}
