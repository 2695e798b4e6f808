//! A libnccl for tests. It really communicates, on the streams of `fake-cuda`, and shares no code with
//! nccl-stub, so that each checks the other.
//!
//! The fake has NCCL's bad habits. A peer that is absent or dead, or that passes another count, leaves the stream
//! busy with no error until the communicator is aborted. Types and operators are not compared. Two ranks on
//! one device are refused unless their `NCCL_HOSTID` differs. A non-blocking communicator answers InProgress,
//! and puts its work on the stream later. It calls some of its own entry points through the dynamic linker.
//!
//! | Variable | Effect |
//! |---|---|
//! | `FAKE_NCCL_VERSION` | The version code; 22809 by default |
//! | `FAKE_NCCL_FAIL` | `ncclAllReduce=3,..`: these entry points return these codes |
//! | `FAKE_NCCL_FAIL_LATER` | The same, but a non-blocking communicator reports the code as its async error |
//! | `FAKE_NCCL_STALL` | `ncclCommAbort,..`: these never return, or stay InProgress until aborted |
//! | `FAKE_NCCL_JITTER_US` | InProgress lasts for a random time up to this |
//!
//! `fakeNcclCount(name)` gives the number of calls of an entry point, or of `"use after free"` (calls
//! with a handle that was aborted or destroyed) or `"early use"` (calls while in progress). It also
//! counts the settings that it is given, as `"maxCTAs 7 for NAME"` and `"algSelection ring"`.
#![cfg(target_os = "linux")]
#![allow(non_snake_case, clippy::missing_safety_doc, reason = "the names and contracts are NCCL's")]

mod arithmetic;
mod comm;
mod control;
mod cuda;
mod exports;
mod group;
mod inner;
mod mesh;
mod newer;
mod operation;

/// An error is any `ncclResult_t` but Success.
type Status<T = ()> = Result<T, i32>;

const CUDA_ERROR: i32 = 1;
const SYSTEM_ERROR: i32 = 2;
const INTERNAL_ERROR: i32 = 3;
const INVALID_ARGUMENT: i32 = 4;
const INVALID_USAGE: i32 = 5;
const IN_PROGRESS: i32 = 7;
