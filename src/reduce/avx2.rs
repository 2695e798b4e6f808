//! Kernels for x86-64 processors with AVX2 and F16C.

use std::arch::x86_64::*;

use bytemuck::Pod;

use super::environment;
use super::float::{Format, MULTIPLY};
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

/// The sum, or the product times `factor`, of sixteen pairs of `f16`.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn halves<const KIND: bool>(left: __m256i, right: __m256i, factor: f32) -> __m256i {
    let eight = |left, right| {
        let mut exact = arithmetic::<KIND>(_mm256_cvtph_ps(left), _mm256_cvtph_ps(right));
        if KIND == MULTIPLY && factor != 1.0 {
            exact = _mm256_mul_ps(exact, _mm256_set1_ps(factor));
        }
        _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(exact)
    };
    let low = eight(_mm256_castsi256_si128(left), _mm256_castsi256_si128(right));
    let high = eight(_mm256_extracti128_si256::<1>(left), _mm256_extracti128_si256::<1>(right));
    _mm256_set_m128i(high, low)
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
pub(super) fn half<const KIND: bool>(left: __m256i, right: __m256i) -> __m256i {
    one_nan(halves::<KIND>(left, right, 1.0), 0x7c00)
}

/// Computes 8-bit floats as `f16`, whose last `SHIFT` fraction bits they lack.
///
/// That is exact for E5M2 (`SHIFT` 8). E4M3 (`SHIFT` 7) reads as 1/256 of its value, subnormals included.
#[inline]
#[target_feature(enable = "avx2,f16c")]
pub(super) fn quarter<F: Format<Bits = u8>, const SHIFT: i32, const KIND: bool>(
    left: __m256i,
    right: __m256i,
) -> __m256i {
    let (words, bytes) = (|value| _mm256_set1_epi16(value), |value: u8| _mm256_set1_epi8(value as i8));
    let widen = |high_bytes| match SHIFT {
        8 => high_bytes,
        _ => _mm256_and_si256(_mm256_srai_epi16::<1>(high_bytes), words(!0x4000)),
    };
    let sixteen = |left, right| halves::<KIND>(widen(left), widen(right), if SHIFT == 8 { 1.0 } else { 256.0 });
    let zero = _mm256_setzero_si256();
    let low = sixteen(_mm256_unpacklo_epi8(zero, left), _mm256_unpacklo_epi8(zero, right));
    let high = sixteen(_mm256_unpackhi_epi8(zero, left), _mm256_unpackhi_epi8(zero, right));
    let round = |halves| {
        let magnitude = _mm256_and_si256(halves, words(i16::MAX));
        let odd = _mm256_and_si256(_mm256_srli_epi16::<SHIFT>(magnitude), words(1));
        _mm256_srli_epi16::<SHIFT>(_mm256_add_epi16(_mm256_add_epi16(magnitude, odd), words((1 << (SHIFT - 1)) - 1)))
    };
    let magnitude = _mm256_packus_epi16(round(low), round(high));
    let nan = match SHIFT {
        8 => _mm256_subs_epu8(magnitude, bytes(F::TOP)),
        // E4M3's NaN reads as a number, so look for it in the operands.
        _ => {
            let is_nan = |operand| _mm256_cmpeq_epi8(_mm256_or_si256(operand, bytes(0x80)), bytes(0xff));
            _mm256_or_si256(is_nan(left), is_nan(right))
        }
    };
    let sign = _mm256_and_si256(_mm256_packs_epi16(low, high), bytes(0x80));
    let number = _mm256_or_si256(_mm256_min_epu8(magnitude, bytes(F::LIMIT)), sign);
    _mm256_blendv_epi8(bytes(0x7f), number, _mm256_cmpeq_epi8(nan, zero))
}

/// Applies `O` to four 64-bit lanes. In place, the plain loop would choose a masked store, which is slow on AMD.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn four_lanes<O: Operator<Bits: Pod>>(left: __m256i, right: __m256i) -> __m256i {
    let [left, right]: [[O::Bits; 4]; 2] = bytemuck::cast([left, right]);
    bytemuck::cast([0, 1, 2, 3].map(|lane| O::apply(left[lane], right[lane])))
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
    // Round up if what is dropped is over a half, or is a half and what is kept is odd.
    // A NaN comes from an operand or is the default one, so it drops only zeros.
    let tie_broken = _mm256_subs_epu16(dropped, _mm256_andnot_si256(kept, _mm256_set1_epi16(1)));
    one_nan(_mm256_add_epi16(kept, _mm256_srli_epi16::<15>(tie_broken)), 0x7f80)
}
