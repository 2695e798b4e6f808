//! Files in memory, which processes on one host can pass to each other and map. Only Linux has them here.

pub(crate) use imp::*;

#[cfg(all(target_os = "linux", not(nccl_stub_portable)))]
#[allow(unsafe_code)]
mod imp {
    use std::fs::File;
    use std::io;
    use std::os::fd::{AsFd, AsRawFd, FromRawFd};

    use rustix::fs::FallocateFlags;

    use super::super::platform::{memory_file, receive_descriptors, send_descriptors};
    use super::super::socket::Socket;

    /// A file whose pages all exist, so that using them cannot raise SIGBUS.
    pub fn committed_memory_file(len: usize) -> io::Result<File> {
        let file = memory_file(len)?;
        rustix::io::retry_on_intr(|| rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64))?;
        Ok(file)
    }

    pub fn send_file(socket: &Socket, file: &File) -> io::Result<()> {
        send_descriptors(socket, &[file.as_fd()])
    }

    pub fn receive_file(socket: &Socket) -> io::Result<File> {
        receive_descriptors(socket).map(|[file]| file.into())
    }

    /// Takes over `descriptor` as a file.
    ///
    /// # Safety
    /// `descriptor` is open, and nothing else owns it.
    pub unsafe fn file_of(descriptor: i32) -> io::Result<File> {
        // SAFETY: the descriptor is open and has no other owner, as the caller promises.
        let file = unsafe { File::from_raw_fd(descriptor) };
        // A clone is closed at `exec`, and is off the numbers of the standard streams.
        file.try_clone()
    }

    pub fn descriptor_of(file: &File) -> io::Result<i32> {
        Ok(file.as_raw_fd())
    }

    /// Puts the mapping at `from` in the place of the one at `to`, in one step.
    ///
    /// # Safety
    /// Both addresses start mappings of `len` bytes. The first is not used again, and the second's contents are lost.
    pub unsafe fn move_mapping(from: *mut u8, to: *mut u8, len: usize) -> io::Result<()> {
        // SAFETY: the caller owns both mappings, and gives up the first address and the second's contents.
        let moved = unsafe { libc::mremap(from.cast(), len, len, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, to) };
        if moved == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

#[cfg(not(all(target_os = "linux", not(nccl_stub_portable))))]
#[allow(unsafe_code)]
mod imp {
    use std::fs::File;
    use std::io::{self, ErrorKind::Unsupported};

    use super::super::socket::Socket;

    pub fn committed_memory_file(_len: usize) -> io::Result<File> {
        Err(Unsupported.into())
    }

    pub fn send_file(_socket: &Socket, _file: &File) -> io::Result<()> {
        Err(Unsupported.into())
    }

    pub fn receive_file(_socket: &Socket) -> io::Result<File> {
        Err(Unsupported.into())
    }

    pub unsafe fn file_of(_descriptor: i32) -> io::Result<File> {
        Err(Unsupported.into())
    }

    pub fn descriptor_of(_file: &File) -> io::Result<i32> {
        Err(Unsupported.into())
    }

    pub unsafe fn move_mapping(_from: *mut u8, _to: *mut u8, _len: usize) -> io::Result<()> {
        Err(Unsupported.into())
    }
}
