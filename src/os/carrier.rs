//! Finds the interfaces that can carry traffic already.

/// The names of the interfaces whose link is up. Linux may take a second more to mark one as running, and a new
/// container's first process is often quicker than that.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
pub(crate) fn interfaces_with_carrier() -> Vec<String> {
    let (mut names, mut list) = (Vec::new(), std::ptr::null_mut());
    // SAFETY: the list and the names in it are read only between the call that makes them and the one that frees them.
    unsafe {
        if libc::getifaddrs(&mut list) == 0 {
            for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
                if entry.ifa_flags & libc::IFF_LOWER_UP as u32 != 0 {
                    names.push(std::ffi::CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned());
                }
            }
            libc::freeifaddrs(list);
        }
    }
    names
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn interfaces_with_carrier() -> Vec<String> {
    Vec::new()
}
