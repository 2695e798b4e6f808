//! Whole pages of memory that can be shared with other processes, and made private again, without moving.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use memmap2::{MmapOptions, MmapRaw};

/// A mapping, aligned to a page.
#[derive(Debug)]
pub(crate) struct Pages(MmapRaw);

impl Pages {
    /// Private pages, which start as zeros.
    pub fn new(len: usize) -> io::Result<Self> {
        Ok(Self(MmapOptions::new().len(len.max(1)).map_anon()?.into()))
    }

    /// The whole of `file`, as every process that maps it sees it.
    pub fn shared(file: &File) -> io::Result<Self> {
        MmapOptions::new().map_raw(file).map(Self)
    }

    /// The whole of `file`, where each page is copied when this process first writes it.
    pub fn copy_on_write(file: &File) -> io::Result<Self> {
        // SAFETY: no reference to the bytes is made here, so it does not matter who changes the file.
        Ok(Self(unsafe { MmapOptions::new().map_copy(file) }?.into()))
    }

    pub fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Puts `other`, which is as long, at this mapping's address. Other threads see one mapping or the other, and no
    /// gap.
    ///
    /// # Safety
    /// `other` holds the same bytes as this mapping, as far as anything that borrows them can tell.
    pub unsafe fn replace_with(&self, other: Self) -> io::Result<()> {
        assert_eq!(self.len(), other.len());
        // SAFETY: both mappings are ours and equally long. The old address is then no longer `other`'s to unmap.
        unsafe { super::memory_file::move_mapping(other.start(), self.start(), self.len()) }?;
        std::mem::forget(other);
        Ok(())
    }
}
