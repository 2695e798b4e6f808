//! Tests in containers and networks of their own making. All need root, util-linux, iproute2 and nftables.

mod clusters;
mod containers;
mod host;
mod networks;
mod recovery;
mod secrets;
mod switch;

pub use switch::Switch;
