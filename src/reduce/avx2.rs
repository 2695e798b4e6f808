//! Kernels for x86-64 processors with AVX2 and F16C.

use std::arch::x86_64::*;

use super::environment;
use super::float::MULTIPLY;
use super::kernel::{Operator, elements};

/// An operator on 32 bytes of elements. It needs AVX2 and F16C.
pub(super) type Step = unsafe fn(__m256i, __m256i) -> __m256i;

/// # Safety
/// As for [`elements`], on a processor with AVX2 and F16C.
#[target_feature(enable = "avx2,f16c")]
pub(super) unsafe fn kernel<O: Operator, const BROADCAST: bool>(
    mut out: *mut u8,
    mut left: *const u8,
    mut right: *const u8,
    mut count: usize,
) {
    let _standard = O::ROUNDS.then(environment::Standard::enter);
    let lanes = 32 / size_of::<O::Bits>();
    // SAFETY: a step is taken only while `lanes` elements remain, and loads and stores need no alignment.
    unsafe {
        if let Some(step) = O::AVX2 {
            let repeated = BROADCAST.then(|| [right.cast::<O::Bits>().read_unaligned(); 32]);
            let repeated = repeated.map(|elements| _mm256_loadu_si256(elements.as_ptr().cast()));
            while count >= lanes {
                let operand = repeated.unwrap_or_else(|| _mm256_loadu_si256(right.cast()));
                _mm256_storeu_si256(out.cast(), step(_mm256_loadu_si256(left.cast()), operand));
                (out, left, count) = (out.add(32), left.add(32), count - lanes);
                right = right.add(if BROADCAST { 0 } else { 32 });
            }
        }
        elements::<O, BROADCAST>(out, left, right, count);
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn arithmetic<const KIND: bool>(left: __m256, right: __m256) -> __m256 {
    if KIND == MULTIPLY { _mm256_mul_ps(left, right) } else { _mm256_add_ps(left, right) }
}

/// Replaces each 16-bit NaN with `0x7fff`.
#[inline]
#[target_feature(enable = "avx2")]
fn one_nan(values: __m256i, infinity: i16) -> __m256i {
    let nan = _mm256_set1_epi16(i16::MAX);
    _mm256_blendv_epi8(values, nan, _mm256_cmpgt_epi16(_mm256_and_si256(values, nan), _mm256_set1_epi16(infinity)))
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
pub(super) fn half<const KIND: bool>(left: __m256i, right: __m256i) -> __m256i {
    let eight = |left, right| {
        _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(arithmetic::<KIND>(_mm256_cvtph_ps(left), _mm256_cvtph_ps(right)))
    };
    let low = eight(_mm256_castsi256_si128(left), _mm256_castsi256_si128(right));
    let high = eight(_mm256_extracti128_si256::<1>(left), _mm256_extracti128_si256::<1>(right));
    one_nan(_mm256_set_m128i(high, low), 0x7c00)
}

/// Works on the even and the odd elements where they lie, and rounds all sixteen results at once.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn bfloat<const KIND: bool>(left: __m256i, right: __m256i) -> __m256i {
    let evens = |pairs| _mm256_castsi256_ps(_mm256_slli_epi32::<16>(pairs));
    let odds = |pairs| _mm256_castsi256_ps(_mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff)));
    let even = _mm256_castps_si256(arithmetic::<KIND>(evens(left), evens(right)));
    let odd = _mm256_castps_si256(arithmetic::<KIND>(odds(left), odds(right)));
    let kept = _mm256_blend_epi16::<0xaa>(_mm256_srli_epi32::<16>(even), odd);
    let dropped = _mm256_blend_epi16::<0xaa>(even, _mm256_slli_epi32::<16>(odd));
    // The average's top bit is the carry out of `dropped + 0x7fff + (kept & 1)`: round to nearest even.
    // A NaN comes from an operand or is the default one, so it drops only zeros and never carries.
    let carry = _mm256_avg_epu16(
        dropped,
        _mm256_or_si256(_mm256_and_si256(kept, _mm256_set1_epi16(1)), _mm256_set1_epi16(0x7ffe)),
    );
    one_nan(_mm256_add_epi16(kept, _mm256_srli_epi16::<15>(carry)), 0x7f80)
}
