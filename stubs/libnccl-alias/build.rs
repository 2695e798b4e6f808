//! Gives the library the name of the one that it stands for, which is what programs that link to it then ask for.

fn main() {
    if std::env::var_os("CARGO_CFG_TARGET_OS") == Some("linux".into()) {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl.so.2,-z,nodelete");
    }
}
