//! Copies that go to memory without first fetching the lines that they overwrite.

use super::{Span, SpanMut};

/// Whether this is one of AMD's x86-64 processors, which alone have SSE4a.
#[inline]
pub fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Like [`SpanMut::copy_from`], for spans that are the same or apart. It leaves the whole lines of `to` out of the
/// cache, where the processor can.
pub fn copy(to: SpanMut, from: Span) {
    #[cfg(target_arch = "x86_64")]
    if *to != from && is_x86_feature_detected!("avx") {
        let head = to.address().wrapping_neg() % 64;
        let lines = to.len().min(from.len()).saturating_sub(head) / 64 * 64;
        to.part(0, head).copy_from(from.part(0, head));
        // SAFETY: both are host spans with that many bytes after `head`, where `to` reaches a line's start.
        unsafe { stream(to.part(head, lines).as_mut_ptr(), from.part(head, lines).as_ptr(), lines) };
        return to.part(head + lines, usize::MAX).copy_from(from.part(head + lines, usize::MAX));
    }
    to.copy_from(from)
}

/// Writes a zero to each cache line of a host span.
pub fn dirty_lines(span: SpanMut) {
    let start = span.as_mut_ptr();
    // SAFETY: each offset is within the span.
    (0..span.len()).step_by(64).for_each(|offset| unsafe { start.add(offset).write(0) });
}

/// Keeps the processor from starting later loads until the earlier instructions have ended. It is only a hint for speed.
#[inline(always)]
pub fn stop_speculation() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has this instruction, and it touches no memory.
    unsafe {
        std::arch::x86_64::_mm_lfence()
    };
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
            copy(SpanMut::of(&mut found[start..][..len]), Span::of(&source[3..][..len]));
            assert_eq!(found, expected);
        }
    }
}
