//! One rank's part of a shared buffer, and its view of the other ranks' parts.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::SpanMut;
use crate::os::{self, CopiedAtFork, Pages, lock};

/// The smallest page of any system.
const PAGE: usize = 4096;

/// Zeroed memory, private until it is [shared](Self::share).
#[derive(Debug)]
pub struct Segment {
    /// Set while the memory is shared.
    backing: Mutex<Option<Backing>>,
    /// Set once the memory has been shared, and dropped before `pages`. It outlasts a detach, since a detached page
    /// that has not been written still shows the file's.
    copied_at_fork: OnceLock<CopiedAtFork>,
    pages: Pages,
}

/// The file behind a segment that is shared, and what it takes to leave that file again.
#[derive(Debug)]
struct Backing {
    /// The file is open only while someone may want to pass it on.
    file: Weak<File>,
    /// A copy-on-write view of the file. It is mapped ahead, so that detaching needs nothing that the system could
    /// refuse.
    private: Pages,
    /// Every [`Attachment`] holds for as long as this lives.
    attachment: Arc<()>,
}

/// Tells whether a segment is still on the pages that its peers were given.
#[derive(Debug)]
pub struct Attachment(Weak<()>);

impl Attachment {
    pub fn holds(&self) -> bool {
        self.0.strong_count() > 0
    }
}

impl Segment {
    pub fn new(len: usize) -> io::Result<Self> {
        Ok(Self { pages: Pages::new(len)?, backing: Mutex::new(None), copied_at_fork: OnceLock::new() })
    }

    /// Where the memory starts. It stays there for as long as the segment lasts.
    pub fn start(&self) -> *mut u8 {
        self.pages.start()
    }

    pub fn addresses(&self) -> Range<usize> {
        self.start().addr()..self.start().addr() + self.pages.len()
    }

    /// Has the system provide every page now, so that it counts as in use when more memory is asked for.
    ///
    /// # Safety
    /// The memory is still zeros, and nothing else uses it meanwhile.
    pub unsafe fn commit(&self) {
        for offset in (0..self.pages.len()).step_by(PAGE) {
            // SAFETY: the byte is within the pages, and the caller keeps others away.
            unsafe { self.start().add(offset).write_volatile(0) }
        }
    }

    /// Moves the memory to a file that other processes can map, unless it is in one. Memory that `is_blank` is all
    /// zeros, as a new file is, and so need not be copied.
    ///
    /// # Safety
    /// Nothing writes the memory meanwhile, and if it `is_blank`, nothing ever has.
    pub unsafe fn share(&self, is_blank: bool) -> io::Result<(Arc<File>, Attachment)> {
        let mut backing = lock(&self.backing);
        if let Some(backing) = &*backing
            && let Some(file) = backing.file.upgrade()
        {
            return Ok((file, Attachment(Arc::downgrade(&backing.attachment))));
        }
        let mut file = os::committed_memory_file(self.pages.len())?;
        if !is_blank {
            // SAFETY: the pages are ours, and the caller keeps writers away.
            file.write_all(unsafe { std::slice::from_raw_parts(self.start(), self.pages.len()) })?;
        }
        let private = Pages::copy_on_write(&file)?;
        // SAFETY: `copied_at_fork` is declared before `pages`, and so is dropped first.
        self.copied_at_fork.get_or_init(|| unsafe { CopiedAtFork::new(&self.pages) });
        // SAFETY: the file holds what the pages do.
        unsafe { self.pages.replace_with(Pages::shared(&file)?) }?;
        let file = Arc::new(file);
        let attachment = Arc::new(());
        let shared = (file.clone(), Attachment(Arc::downgrade(&attachment)));
        *backing = Some(Backing { file: Arc::downgrade(&file), private, attachment });
        Ok(shared)
    }

    /// Takes the memory back from its peers, whatever they are doing. From now on they see none of this process's
    /// writes, and it sees none of theirs to `exposed`, the one part that they may have been told to write.
    pub fn detach(&self, exposed: SpanMut) {
        let mut backing = lock(&self.backing);
        if let Some(Backing { private, attachment, .. }) = backing.take() {
            drop(attachment);
            // SAFETY: a page that has not been copied shows the file's, so the bytes are the same.
            if let Err(cause) = unsafe { self.pages.replace_with(private) } {
                crate::warning::warn(format_args!("a shared buffer could not be detached: {cause}"));
            }
        }
        if self.addresses().contains(&exposed.address()) {
            copy_pages_now(exposed);
        }
    }
}

/// Rewrites one byte of `span` in each page that it touches. That makes the kernel copy each copy-on-write page, which
/// until then would still show what peers write to the file.
fn copy_pages_now(span: SpanMut) {
    let first_byte = 0..span.len().min(1);
    let to_page_start = span.address().wrapping_neg() % PAGE;
    let page_starts = (to_page_start..span.len()).step_by(PAGE);
    for offset in first_byte.chain(page_starts) {
        debug_assert!(offset < span.len());
        // SAFETY: the byte is within the span.
        unsafe {
            let byte = span.as_mut_ptr().add(offset);
            byte.write_volatile(byte.read_volatile());
        }
    }
}

/// Another process's segment.
#[derive(Debug)]
pub struct PeerSegment(Pages);

impl PeerSegment {
    pub fn map(file: &File) -> io::Result<Self> {
        Pages::shared(file).map(Self)
    }

    /// # Safety
    /// Only those bytes are used that the owner has exposed for this call, and that no other rank is writing.
    pub unsafe fn span(&self) -> SpanMut<'_> {
        // SAFETY: the mapping outlives the borrow, and the caller keeps to its own bytes.
        unsafe { SpanMut::host(self.0.start(), self.0.len()) }
    }
}

#[cfg(all(test, target_os = "linux", not(nccl_stub_portable)))]
mod tests {
    use super::*;

    fn is_filled_with(span: SpanMut, value: u8) -> bool {
        span.read(|bytes| bytes.iter().all(|&byte| byte == value))
    }

    #[test]
    fn a_detached_segment_keeps_its_bytes_and_parts_from_its_peer() {
        let segment = Segment::new(5 * PAGE).unwrap();
        // SAFETY: one thread makes all the accesses, one after another.
        let own = unsafe { SpanMut::host(segment.start(), 5 * PAGE) };
        own.write(|bytes| bytes.fill(1));
        // SAFETY: no other thread uses the memory.
        let (file, attachment) = unsafe { segment.share(false) }.unwrap();
        let peer = PeerSegment::map(&file).unwrap();
        // SAFETY: no other thread uses the memory.
        let theirs = unsafe { peer.span() };
        assert!(is_filled_with(theirs, 1) && attachment.holds());
        theirs.write(|bytes| bytes.fill(2));
        assert!(is_filled_with(own, 2));

        let start = PAGE - 1;
        let len = 2 * PAGE + 2;
        segment.detach(own.part(start, len));
        theirs.part(start, len).write(|bytes| bytes.fill(3));
        assert!(is_filled_with(own, 2) && !attachment.holds());
        own.write(|bytes| bytes.fill(4));
        assert!(is_filled_with(theirs.part(0, start), 2) && is_filled_with(theirs.part(start, len), 3));
    }
}
