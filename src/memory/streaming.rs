//! Control over the processor's cache, chiefly copies that go to memory without first fetching the lines that they
//! overwrite.

use super::{Span, SpanMut};

const CACHE_LINE: usize = 64;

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
        // Only whole lines are streamed. The head before the first and the tail after the last are copied as usual.
        let head_len = to.address().wrapping_neg() % CACHE_LINE;
        let body_len = to.len().min(from.len()).saturating_sub(head_len) / CACHE_LINE * CACHE_LINE;
        let tail_start = head_len + body_len;
        to.part(0, head_len).copy_from(from.part(0, head_len));
        // SAFETY: the processor has AVX. Both are host spans with `body_len` bytes after the head, where `to` reaches
        // the start of a line.
        unsafe { stream(to.part(head_len, body_len).as_mut_ptr(), from.part(head_len, body_len).as_ptr(), body_len) };
        to.part(tail_start, usize::MAX).copy_from(from.part(tail_start, usize::MAX));
        return;
    }
    to.copy_from(from)
}

/// Writes a zero to each cache line of a host span.
pub fn dirty_lines(span: SpanMut) {
    let start = span.as_mut_ptr();
    // SAFETY: each offset is within the span.
    (0..span.len()).step_by(CACHE_LINE).for_each(|offset| unsafe { start.add(offset).write(0) });
}

/// Keeps the processor from starting later loads until the earlier instructions have ended. It is only a hint for
/// speed.
#[inline(always)]
pub fn stop_speculation() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has this instruction, and it touches no memory.
    unsafe {
        std::arch::x86_64::_mm_lfence()
    };
}

/// Copies `len` bytes with stores that bypass the cache.
///
/// # Safety
/// Both pointers cover `len` bytes. `len` is a multiple of 32, and unless it is 0, so is the address of `to`.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream(to: *mut u8, from: *const u8, len: usize) {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    debug_assert!(len.is_multiple_of(32));
    debug_assert!(len == 0 || to.addr().is_multiple_of(32));
    // SAFETY: each vector lies within both runs of bytes, and is aligned in `to`, as the caller promises.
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
            let mut found = vec![0; 400];
            let mut expected = vec![0; 400];
            expected[start..][..len].copy_from_slice(&source[3..][..len]);
            copy(SpanMut::of(&mut found[start..][..len]), Span::of(&source[3..][..len]));
            assert_eq!(found, expected);
        }
    }
}
