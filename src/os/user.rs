//! Asks the kernel whether the other end of a local socket belongs to this process's user.

use super::socket::Socket;

/// Whether [`is_same_user`] can ever say yes in this process.
///
/// A user namespace shows every user that it does not map under one stand-in id. A process that has that id itself
/// cannot tell those users from its own.
#[cfg(target_os = "linux")]
pub(crate) fn can_recognise_user() -> bool {
    use std::fs::read_to_string;

    const USUAL_STAND_IN: u32 = 65534;
    let stand_in = read_to_string("/proc/sys/kernel/overflowuid").ok().and_then(|id| id.trim().parse().ok());
    if rustix::process::geteuid().as_raw() != stand_in.unwrap_or(USUAL_STAND_IN) {
        return true;
    }
    // The stand-in id is a real user's if the namespace maps every id to itself.
    read_to_string("/proc/self/uid_map").is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// Whether the process at the other end of the local `socket` is known to run as this process's user.
#[cfg(target_os = "linux")]
pub(crate) fn is_same_user(socket: &Socket) -> bool {
    use std::os::fd::AsRawFd;

    let peer = super::peer::credentials(socket.as_raw_fd());
    peer.is_ok_and(|peer| peer.uid == rustix::process::geteuid().as_raw()) && can_recognise_user()
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn can_recognise_user() -> bool {
    false
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn is_same_user(_socket: &Socket) -> bool {
    false
}
