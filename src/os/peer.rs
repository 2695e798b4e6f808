//! Asks the kernel who is behind a socket.

/// The id of the process that made a socket pair which this process inherited.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
pub(crate) fn socket_maker(descriptor: i32) -> std::io::Result<u32> {
    let mut maker = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut size = size_of_val(&maker) as libc::socklen_t;
    // SAFETY: the kernel checks the descriptor, and writes at most `size` bytes.
    match unsafe {
        libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut maker).cast(), &mut size)
    } {
        0 if maker.pid > 0 => Ok(maker.pid as u32),
        0 => Err(std::io::Error::other("its maker is not visible from this process")),
        _ => Err(std::io::Error::last_os_error()),
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn socket_maker(_descriptor: i32) -> std::io::Result<u32> {
    Err(std::io::ErrorKind::Unsupported.into())
}
