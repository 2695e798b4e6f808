//! A communicator's device side: the choice of backend, and the route that device buffers take.

mod abilities;
mod backend;
mod checks;
mod chunked;
mod folds;
mod forward;
mod in_flight;
mod launch;
mod poll;
mod route;
mod session;

pub(crate) use backend::{Lineage, Parent};
pub(crate) use checks::Check;
pub(crate) use forward::{OnNccl, Share, launch_together};
pub(crate) use route::Device;
pub(crate) use session::Live;
