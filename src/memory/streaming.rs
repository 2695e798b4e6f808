//! Copies that go to memory without first fetching the lines that they overwrite.
#![allow(unsafe_code)]

use crate::memory::Span;

/// Whether this is one of AMD's x86-64 processors, which alone have SSE4a.
#[inline]
pub fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Like [`Span::copy_from`], for spans that are the same or apart. It leaves the whole lines of `to` out of the
/// cache, where the processor can.
pub fn copy(to: Span, from: Span) {
    #[cfg(target_arch = "x86_64")]
    if to != from && is_x86_feature_detected!("avx") {
        let head = to.start().addr().wrapping_neg() % 64;
        let lines = to.len().min(from.len()).saturating_sub(head) / 64 * 64;
        to.part(0, head).copy_from(from.part(0, head));
        // SAFETY: both are host spans with that many bytes after `head`, where `to` reaches a line's start.
        unsafe { stream(to.part(head, lines).start(), from.part(head, lines).start(), lines) };
        return to.part(head + lines, usize::MAX).copy_from(from.part(head + lines, usize::MAX));
    }
    to.copy_from(from)
}

/// # Safety
/// Both pointers cover `len` bytes. That is a multiple of 32, and unless it is 0, so is the address of `to`.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream(to: *mut u8, from: *const u8, len: usize) {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    // SAFETY: the caller's promise.
    unsafe {
        for offset in (0..len).step_by(32) {
            _mm256_stream_si256(to.add(offset).cast(), _mm256_loadu_si256(from.add(offset).cast()));
        }
        // Nothing else would order these stores before whatever publishes them.
        _mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_writes_its_bytes_and_no_others_at_any_alignment() {
        let source: Vec<u8> = (1..=255).cycle().take(300).collect();
        for (start, len) in (0..64).flat_map(|start| (0..260).map(move |len| (start, len))) {
            let (mut found, mut expected) = (vec![0; 400], vec![0; 400]);
            expected[start..][..len].copy_from_slice(&source[3..][..len]);
            // SAFETY: both vectors are that long, and outlive the copy.
            unsafe { copy(Span::host(found.as_mut_ptr().add(start), len), Span::host(source[3..].as_ptr(), len)) };
            assert_eq!(found, expected);
        }
    }
}
