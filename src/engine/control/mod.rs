//! The control channel: what each rank knows of the others' health, kept current beside the data.
//!
//! A rank tells its few [neighbours](overlay) whatever is new to it, so what one rank finds out reaches all, and no
//! rank is special. [`Knowledge`] and [`membership`] hold the rules, and [`Control`] adds threads, clocks and sockets.

mod diagnosis;
mod family;
mod knowledge;
mod latch;
mod membership;
mod message;
pub mod overlay;
mod rank_set;
#[cfg(all(test, not(loom)))]
mod simulation;
mod state;
#[cfg(all(test, not(loom)))]
mod tests;

pub use diagnosis::{Inquiry, Stalled};
pub use knowledge::Knowledge;
pub use membership::Stage;
pub use message::{ControlMessage, Departure, PathFault, SubgroupCalls};
pub use rank_set::RankSet;
pub use state::{Control, UNNUMBERED};
