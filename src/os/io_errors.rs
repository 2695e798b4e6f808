//! What the system's errors mean for a connection.

use std::io::{self, ErrorKind};

pub(super) fn closed() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")
}

/// Whether `error` says that this process is out of descriptors, which no retry will mend.
pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    rustix::io::Errno::from_io_error(error) == Some(rustix::io::Errno::MFILE)
}
