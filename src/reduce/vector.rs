//! The loop around the hand-written steps for x86-64.
//!
//! NCCL's rules for NaN would cost more than the arithmetic does. So a step may ignore them and say where it is in
//! doubt, and a batch of vectors with any doubt is done redo_doubtful by the operator's plain definition.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::environment;
use super::operator::{Combine, ElementOperator, Guess, elements};

/// Marks the bytes of two guesses that may be wrong. One comparison finds a NaN in either of two vectors.
#[inline]
#[target_feature(enable = "avx2")]
fn doubt_in<O: ElementOperator>(first: Guess, second: Guess) -> __m256i {
    let nans = match (O::ROUNDS, size_of::<O::Bits>()) {
        (true, 4) => cast(_mm256_cmp_ps::<_CMP_UNORD_Q>(cast(first.values), cast(second.values))),
        (true, 8) => cast(_mm256_cmp_pd::<_CMP_UNORD_Q>(cast(first.values), cast(second.values))),
        _ => _mm256_setzero_si256(),
    };
    _mm256_or_si256(nans, _mm256_or_si256(first.doubt, second.doubt))
}

/// Defines the kernel `$name`, which runs each operator's `$step` in batches of eight vectors and then of one.
macro_rules! kernel {
    ($name:ident, $features:literal, $step:ident) => {
        /// # Safety
        /// As for [`elements`], on a processor with these features.
        #[target_feature(enable = $features)]
        pub(super) unsafe fn $name<O: ElementOperator, const BROADCAST: bool>(
            mut out: *mut u8,
            mut left: *const u8,
            mut right: *const u8,
            mut count: usize,
        ) {
            let _standard = environment::Standard::enter_for::<O>();
            // SAFETY: the caller vouches for the buffers and the processor. A batch is taken only if all of
            // it is in the buffers.
            unsafe {
                let Some(step) = O::$step else { return plain_loop::<O, BROADCAST>(out, left, right, count) };
                // With `BROADCAST`, the right operand of every step is one element, repeated.
                let repeated = BROADCAST.then(|| [right.cast::<O::Bits>().read_unaligned(); 32]);
                let repeated = repeated.map(|elements| _mm256_loadu_si256(elements.as_ptr().cast()));
                macro_rules! batches_of {
                    ($vectors:literal) => {
                        let bytes = $vectors * 32;
                        let lanes = $vectors * 32 / size_of::<O::Bits>();
                        while count >= lanes {
                            let mut guesses = [Guess::of(_mm256_setzero_si256()); $vectors];
                            let mut doubt = _mm256_setzero_si256();
                            for (nth, guess) in guesses.iter_mut().enumerate() {
                                let load = |from: *const u8| _mm256_loadu_si256(from.add(32 * nth).cast());
                                *guess = step(load(left), repeated.unwrap_or_else(|| load(right)));
                            }
                            for two in guesses.chunks(2) {
                                doubt = _mm256_or_si256(doubt, doubt_in::<O>(two[0], two[two.len() - 1]));
                            }
                            if _mm256_movemask_epi8(doubt) == 0 {
                                for (nth, guess) in guesses.iter().enumerate() {
                                    _mm256_storeu_si256(out.add(32 * nth).cast(), guess.values);
                                }
                            } else {
                                redo_doubtful::<O, BROADCAST>(out, left, right, lanes);
                            }
                            out = out.add(bytes);
                            left = left.add(bytes);
                            count -= lanes;
                            right = right.add(if BROADCAST { 0 } else { bytes });
                        }
                    };
                }
                batches_of!(8);
                batches_of!(1);
                if count > 0 {
                    plain_loop::<O, BROADCAST>(out, left, right, count);
                }
            }
        }
    };
}

kernel!(avx2, "avx2,f16c", AVX2);
// These vectors are 32 bytes too, since wider ones lower the clock of early processors, for the host program as well.
kernel!(avx512, "avx2,f16c,avx512f,avx512vl,avx512dq", AVX512);

/// The better of the two kernels for `O`, on a processor that has the features of both.
pub(super) fn best<O: ElementOperator, const BROADCAST: bool>() -> Combine {
    if const { O::AVX512.is_some() } { avx512::<O, BROADCAST> } else { avx2::<O, BROADCAST> }
}

/// Applies the operator's plain definition. It is kept out of line, so that it is never compiled for wider vectors.
#[inline(never)]
#[target_feature(enable = "avx2,f16c")]
unsafe fn plain_loop<O: ElementOperator, const BROADCAST: bool>(
    out: *mut u8,
    left: *const u8,
    right: *const u8,
    count: usize,
) {
    // SAFETY: the caller vouches for the buffers and the processor.
    unsafe { elements::<O, BROADCAST>(out, left, right, count) }
}

/// Does a batch again by the plain definition. Being cold, it stays out of the way of the main loop.
#[cold]
#[target_feature(enable = "avx2,f16c")]
unsafe fn redo_doubtful<O: ElementOperator, const BROADCAST: bool>(
    out: *mut u8,
    left: *const u8,
    right: *const u8,
    count: usize,
) {
    // SAFETY: the caller vouches for the buffers and the processor.
    unsafe { plain_loop::<O, BROADCAST>(out, left, right, count) }
}
