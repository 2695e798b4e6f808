//! One suite, run on every backend and transport, against a serial reference.

#[path = "../common/mod.rs"]
mod common;
mod cpu;
mod memory;
mod reference;
mod suite;
