//! Makes a closure that folds in place do the work of a kernel that has two inputs and an output.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::slice;

use bytemuck::Pod;

use crate::memory::Span;

/// Few enough bytes to stay in vector registers.
const BLOCK: usize = 256;

#[repr(C, align(64))]
struct Block([MaybeUninit<u8>; BLOCK]);

/// Sets `out` to `left` combined with `right`, by a copy and one call of `fold`.
///
/// # Safety
/// The spans are as [`Reduction::Closure`](crate::operation::Reduction::Closure) says, for elements of type `T`.
#[inline(always)]
pub(super) unsafe fn whole<T: Pod>(fold: &mut impl FnMut(&mut [T], &[T]), out: Span, left: Span, right: Span) {
    if out.is_empty() {
        return;
    }
    let (total, count) = (if out == right { left } else { out }, out.len() / size_of::<T>());
    total.copy_from(left);
    // SAFETY: `total` is writable and is not `right`, and any bytes make a valid `Pod`.
    unsafe {
        fold(slice::from_raw_parts_mut(total.start().cast(), count), slice::from_raw_parts(right.start().cast(), count))
    };
    out.copy_from(total);
}

/// Like [`whole`], but a block at a time. Once a simple closure is inlined here, the copy disappears into
/// registers, and the loop gets the processor's wider instructions as the built-in kernels do.
///
/// # Safety
/// As for [`whole`], and `T` is aligned to at most 64 bytes.
pub(super) unsafe fn in_blocks<T: Pod>(fold: &mut impl FnMut(&mut [T], &[T]), out: Span, left: Span, right: Span) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        unsafe fn wide<T: Pod>(fold: &mut impl FnMut(&mut [T], &[T]), out: Span, left: Span, right: Span) {
            // SAFETY: the contract is the same.
            unsafe { blocks(fold, out, left, right) }
        }
        // SAFETY: the contract is the same, and the processor has AVX2.
        return unsafe { wide(fold, out, left, right) };
    }
    // SAFETY: the contract is the same.
    unsafe { blocks(fold, out, left, right) }
}

#[inline(always)]
unsafe fn blocks<T: Pod>(fold: &mut impl FnMut(&mut [T], &[T]), out: Span, left: Span, right: Span) {
    let (count, mut done) = (BLOCK / size_of::<T>(), 0);
    let bytes = count * size_of::<T>();
    while count > 0 && out.len() - done >= bytes {
        let mut block = Block([MaybeUninit::uninit(); BLOCK]);
        let total = block.0.as_mut_ptr().cast::<T>();
        // SAFETY: each span has `bytes` more from `done`, and the block is large and aligned enough for `count`.
        unsafe {
            total.copy_from_nonoverlapping(left.start().add(done).cast(), count);
            fold(slice::from_raw_parts_mut(total, count), slice::from_raw_parts(right.start().add(done).cast(), count));
            total.copy_to_nonoverlapping(out.start().add(done).cast(), count);
        }
        done += bytes;
    }
    let [out, left, right] = [out, left, right].map(|span| span.part(done, usize::MAX));
    // SAFETY: what is left of the spans is whole elements too.
    unsafe { whole(fold, out, left, right) }
}
