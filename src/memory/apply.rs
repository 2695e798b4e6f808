//! Makes a closure that folds in place do the work of a kernel that has two inputs and an output.

use std::mem::MaybeUninit;
use std::slice;

use bytemuck::Pod;

use super::{Span, SpanMut};

/// The most that elements may be aligned to, which is what the engine's slots are.
pub const MAX_ALIGNMENT: usize = 64;
/// Few enough bytes to stay in vector registers.
const BLOCK: usize = 256;

#[repr(C, align(64))]
struct Block([MaybeUninit<u8>; BLOCK]);

/// Sets `out` to `left` combined with `right`, by a copy and one call of `fold`.
///
/// # Safety
/// `fold` holds no span, as is true of the caller's own code.
#[inline(always)]
pub unsafe fn whole<T: Pod>(fold: &mut impl FnMut(&mut [T], &[T]), out: SpanMut, left: Span, right: Span) {
    let count = count::<T>(out, left, right);
    if count == 0 {
        return;
    }
    let mut spare = Vec::<Block>::new();
    let total = if out.overlaps(right) {
        spare.reserve_exact(out.len().div_ceil(BLOCK));
        // SAFETY: the vector has that capacity, and outlives the span.
        unsafe { SpanMut::host(spare.as_mut_ptr().cast(), out.len()) }
    } else {
        out
    };
    total.copy_from(left);
    // SAFETY: both hold `count` aligned elements, `total` is apart from `right`, and any bytes make a valid `Pod`.
    unsafe {
        let total = slice::from_raw_parts_mut(total.as_mut_ptr().cast(), count);
        fold(total, slice::from_raw_parts(right.as_ptr().cast(), count));
    }
    out.copy_from(*total);
}

/// Like [`whole`], but a block at a time. Once a simple closure is inlined here, the copy disappears into
/// registers, and the loop gets the processor's wider instructions as the built-in kernels do.
///
/// # Safety
/// As for [`whole`].
pub unsafe fn in_blocks<T: Pod>(fold: &mut impl FnMut(&mut [T], &[T]), out: SpanMut, left: Span, right: Span) {
    if size_of::<T>() > BLOCK {
        // SAFETY: the contract is the same.
        return unsafe { whole(fold, out, left, right) };
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        unsafe fn wide<T: Pod>(fold: &mut impl FnMut(&mut [T], &[T]), out: SpanMut, left: Span, right: Span) {
            // SAFETY: the contract is the same.
            unsafe { blocks(fold, out, left, right) }
        }
        // SAFETY: the contract is the same, and the processor has AVX2.
        return unsafe { wide(fold, out, left, right) };
    }
    // SAFETY: the contract is the same.
    unsafe { blocks(fold, out, left, right) }
}

/// # Safety
/// As for [`whole`], and an element fits in a block.
#[inline(always)]
unsafe fn blocks<T: Pod>(fold: &mut impl FnMut(&mut [T], &[T]), out: SpanMut, left: Span, right: Span) {
    let (all, step, mut done) = (count::<T>(out, left, right), BLOCK / size_of::<T>(), 0);
    let (out, left, right) = (out.as_mut_ptr().cast::<T>(), left.as_ptr().cast::<T>(), right.as_ptr().cast::<T>());
    let mut block = {
        #[inline(always)]
        |done: usize, count: usize| {
            let mut block = Block([MaybeUninit::uninit(); BLOCK]);
            let total = block.0.as_mut_ptr().cast::<T>();
            // SAFETY: each span has `count` aligned elements from `done`, and the block has room for as many.
            unsafe {
                total.copy_from_nonoverlapping(left.add(done), count);
                fold(slice::from_raw_parts_mut(total, count), slice::from_raw_parts(right.add(done), count));
                total.copy_to_nonoverlapping(out.add(done), count);
            }
        }
    };
    while all - done >= step {
        block(done, step);
        done += step;
    }
    if done < all {
        block(done, all - done);
    }
}

/// How many elements each of the spans holds. They are equally long, and aligned unless they are empty.
#[inline(always)]
fn count<T>(out: SpanMut, left: Span, right: Span) -> usize {
    let is_aligned = (out.address() | left.address() | right.address()).is_multiple_of(align_of::<T>());
    assert!(align_of::<T>() <= MAX_ALIGNMENT && (is_aligned || out.is_empty()));
    assert!(left.len() == out.len() && right.len() == out.len());
    out.len() / size_of::<T>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_output_may_be_either_operand_or_neither() {
        let mut subtract = |total: &mut [i32], next: &[i32]| total.iter_mut().zip(next).for_each(|(a, b)| *a -= b);
        for (len, target, is_whole) in (0..150).flat_map(|len| (0..6).map(move |case| (len, case / 2, case % 2 == 0))) {
            let mut buffers = [3, 1, 0].map(|factor| Vec::from_iter((0..len).map(|index| index * factor)));
            let spans = buffers.each_mut().map(|buffer| SpanMut::of(buffer));
            let apply = if is_whole { whole } else { in_blocks };
            // SAFETY: the closure holds no span.
            unsafe { apply(&mut subtract, spans[target], *spans[0], *spans[1]) };
            assert_eq!(buffers[target], Vec::from_iter((0..len).map(|index| index * 2)));
        }
    }
}
