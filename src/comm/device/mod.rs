//! A communicator's device side: the choice of backend, and the route that device buffers take.

mod abilities;
mod backend;
mod in_flight;
mod launch;
mod route;
mod session;
mod windows;

pub(super) use backend::{Lineage, Parent};
pub(super) use route::Device;
