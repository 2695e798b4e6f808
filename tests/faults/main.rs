//! What happens when ranks die, stop, disagree or live in awkward places, with real processes and signals.
//!
//! `cargo test --test faults -- --ignored root::` runs the tests that make namespaces, as root.
//! With `--nocapture`, tests print how soon each fault showed.
#![cfg(target_os = "linux")]

#[path = "../common/mod.rs"]
mod common;
mod disagreeing;
mod encrypted;
mod family;
mod guest;
mod harness;
mod joining;
mod lost;
mod replace;
mod root;
mod scale;
mod secrets;
mod settings;
mod shared;
mod shrink;
mod slow;
mod soak;
mod strangers;
mod valgrind;
