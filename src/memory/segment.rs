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
    backing: Mutex<Option<Backing>>,
    /// Set once the memory has been shared, and dropped before the pages. A detached page may still show the file's.
    copied_at_fork: OnceLock<CopiedAtFork>,
    pages: Pages,
}

#[derive(Debug)]
struct Backing {
    /// Open only while someone may want to pass it on.
    file: Weak<File>,
    /// Mapped ahead, so that detaching needs nothing that the system could refuse.
    private: Pages,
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

    /// Moves the memory to a file that other processes can map, unless it is in one. `is_blank` spares copying it.
    ///
    /// # Safety
    /// Nothing writes the memory meanwhile, and if it `is_blank`, nothing ever has.
    pub unsafe fn share(&self, is_blank: bool) -> io::Result<(Arc<File>, Attachment)> {
        let mut backing = lock(&self.backing);
        if let Some((file, backing)) = backing.as_ref().and_then(|backing| Some((backing.file.upgrade()?, backing))) {
            return Ok((file, Attachment(Arc::downgrade(&backing.attachment))));
        }
        let mut file = os::committed_memory_file(self.pages.len())?;
        if !is_blank {
            // SAFETY: the pages are ours, and the caller keeps writers away.
            file.write_all(unsafe { std::slice::from_raw_parts(self.start(), self.pages.len()) })?;
        }
        let private = Pages::copy_on_write(&file)?;
        // SAFETY: the field comes before the pages.
        self.copied_at_fork.get_or_init(|| unsafe { CopiedAtFork::new(&self.pages) });
        // SAFETY: the file holds what the pages do.
        unsafe { self.pages.replace_with(Pages::shared(&file)?) }?;
        let (file, attachment) = (Arc::new(file), Arc::new(()));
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
        if !self.addresses().contains(&exposed.address()) {
            return;
        }
        let next_page = exposed.address().wrapping_neg() % PAGE;
        for offset in (0..exposed.len().min(1)).chain((next_page..exposed.len()).step_by(PAGE)) {
            // SAFETY: the byte is within the span. Writing it makes the kernel copy its page.
            unsafe { exposed.as_mut_ptr().add(offset).write_volatile(exposed.as_ptr().add(offset).read_volatile()) }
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

    #[test]
    fn a_detached_segment_keeps_its_bytes_and_parts_from_its_peer() {
        let segment = Segment::new(5 * PAGE).unwrap();
        // SAFETY: one thread makes all the accesses, one after another.
        let own = unsafe { SpanMut::host(segment.start(), 5 * PAGE) };
        let all = |span: SpanMut, value: u8| span.read(|bytes| bytes.iter().all(|&byte| byte == value));
        own.write(|bytes| bytes.fill(1));
        // SAFETY: as above.
        let (file, attachment) = unsafe { segment.share(false) }.unwrap();
        let peer = PeerSegment::map(&file).unwrap();
        // SAFETY: as above.
        let theirs = unsafe { peer.span() };
        assert!(all(theirs, 1) && attachment.holds());
        theirs.write(|bytes| bytes.fill(2));
        assert!(all(own, 2));

        let (start, len) = (PAGE - 1, 2 * PAGE + 2);
        segment.detach(own.part(start, len));
        theirs.part(start, len).write(|bytes| bytes.fill(3));
        assert!(all(own, 2) && !attachment.holds());
        own.write(|bytes| bytes.fill(4));
        assert!(all(theirs.part(0, start), 2) && all(theirs.part(start, len), 3));
    }
}
