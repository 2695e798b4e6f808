//! Makes a closure that folds in place do the work of a kernel that has two inputs and an output.

use std::mem::MaybeUninit;
use std::slice;

use bytemuck::Pod;

use super::{Span, SpanMut};

/// The most that elements may be aligned to, which is what the engine's slots are.
pub const MAX_ALIGNMENT: usize = 64;
/// How many bytes are folded at once: few enough to stay in vector registers.
const TILE: usize = 256;

#[repr(C, align(64))]
struct TileBuffer([MaybeUninit<u8>; TILE]);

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
    // Copying `left` into `out` would destroy a `right` that overlaps it, so the fold then runs in spare memory.
    let mut spare = Vec::<TileBuffer>::new();
    let total = if out.overlaps(right) {
        spare.reserve_exact(out.len().div_ceil(TILE));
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

/// Like [`whole`], but a tile at a time. Once a simple closure is inlined here, the copy disappears into
/// registers, and the loop gets the processor's wider instructions as the built-in kernels do.
///
/// # Safety
/// As for [`whole`].
pub unsafe fn in_tiles<T: Pod>(fold: &mut impl FnMut(&mut [T], &[T]), out: SpanMut, left: Span, right: Span) {
    if size_of::<T>() > TILE {
        // SAFETY: the caller vouches for `fold`.
        return unsafe { whole(fold, out, left, right) };
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        unsafe fn wide<T: Pod>(fold: &mut impl FnMut(&mut [T], &[T]), out: SpanMut, left: Span, right: Span) {
            // SAFETY: the caller vouches for `fold`, and an element fits in a tile.
            unsafe { fold_tiles(fold, out, left, right) }
        }
        // SAFETY: the caller vouches for `fold`, an element fits in a tile, and
        // the processor has AVX2.
        return unsafe { wide(fold, out, left, right) };
    }
    // SAFETY: the caller vouches for `fold`, and an element fits in a tile.
    unsafe { fold_tiles(fold, out, left, right) }
}

/// # Safety
/// As for [`whole`], and an element fits in a tile.
#[inline(always)]
unsafe fn fold_tiles<T: Pod>(fold: &mut impl FnMut(&mut [T], &[T]), out: SpanMut, left: Span, right: Span) {
    debug_assert!(size_of::<T>() <= TILE);
    let count = count::<T>(out, left, right);
    let per_tile = TILE / size_of::<T>();
    let out = out.as_mut_ptr().cast::<T>();
    let left = left.as_ptr().cast::<T>();
    let right = right.as_ptr().cast::<T>();
    let mut done = 0;
    // Whole tiles have a loop of their own, in which the compiler knows their length.
    while count - done >= per_tile {
        // SAFETY: each span has `count` aligned elements, of which at least `per_tile` follow `done`.
        unsafe { fold_tile(fold, out.add(done), left.add(done), right.add(done), per_tile) };
        done += per_tile;
    }
    if done < count {
        // SAFETY: each span has `count` aligned elements, of which fewer than a tile's follow `done`.
        unsafe { fold_tile(fold, out.add(done), left.add(done), right.add(done), count - done) };
    }
}

/// Folds `count` elements in a buffer on the stack, so that `out` may be either operand.
///
/// # Safety
/// As for [`whole`]. Each pointer covers `count` aligned elements, which fit in a tile.
#[inline(always)]
unsafe fn fold_tile<T: Pod>(
    fold: &mut impl FnMut(&mut [T], &[T]),
    out: *mut T,
    left: *const T,
    right: *const T,
    count: usize,
) {
    debug_assert!(count * size_of::<T>() <= TILE);
    debug_assert!(out.is_aligned() && left.is_aligned() && right.is_aligned());
    let mut buffer = TileBuffer([MaybeUninit::uninit(); TILE]);
    let total = buffer.0.as_mut_ptr().cast::<T>();
    // SAFETY: the pointers and the buffer each cover `count` aligned elements, and the buffer is apart from the rest.
    unsafe {
        total.copy_from_nonoverlapping(left, count);
        fold(slice::from_raw_parts_mut(total, count), slice::from_raw_parts(right, count));
        total.copy_to_nonoverlapping(out, count);
    }
}

/// How many elements each of the spans holds. It panics unless they are equally long, and aligned or empty.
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
            let apply = if is_whole { whole } else { in_tiles };
            // SAFETY: the closure holds no span.
            unsafe { apply(&mut subtract, spans[target], *spans[0], *spans[1]) };
            assert_eq!(buffers[target], Vec::from_iter((0..len).map(|index| index * 2)));
        }
    }
}
