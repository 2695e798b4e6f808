//! Steps for x86-64 processors with AVX2 and F16C.

use std::arch::x86_64::*;

use bytemuck::Pod;

use super::operator::{ElementOperator, Format, Guess, LARGER, MULTIPLY};

#[inline]
#[target_feature(enable = "avx2")]
fn arithmetic<const KIND: bool>(left: __m256, right: __m256) -> __m256 {
    if KIND == MULTIPLY { _mm256_mul_ps(left, right) } else { _mm256_add_ps(left, right) }
}

/// A mask with all ones wherever either vector has a NaN.
#[inline]
#[target_feature(enable = "avx2")]
fn any_nan(left: __m256, right: __m256) -> __m256i {
    _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(left, right))
}

#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn single<const KIND: bool>(left: __m256i, right: __m256i) -> Guess {
    Guess::of(arithmetic::<KIND>(_mm256_castsi256_ps(left), _mm256_castsi256_ps(right)))
}

#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn double<const KIND: bool>(left: __m256i, right: __m256i) -> Guess {
    let left = _mm256_castsi256_pd(left);
    let right = _mm256_castsi256_pd(right);
    Guess::of(if KIND == MULTIPLY { _mm256_mul_pd(left, right) } else { _mm256_add_pd(left, right) })
}

/// The minimum or the maximum of `f64`.
///
/// Of two zeros, the instructions give the second. Asking both ways round gives both signs to choose from.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn double_extreme<const KIND: bool>(left: __m256i, right: __m256i) -> Guess {
    let left = _mm256_castsi256_pd(left);
    let right = _mm256_castsi256_pd(right);
    if KIND == LARGER {
        let doubt = _mm256_castpd_si256(_mm256_cmp_pd::<_CMP_UNORD_Q>(left, right));
        return Guess { doubt, ..Guess::of(_mm256_and_pd(_mm256_max_pd(left, right), _mm256_max_pd(right, left))) };
    }
    // The instructions also give the second if either is a NaN, so every NaN shows here.
    Guess::of(_mm256_or_pd(_mm256_min_pd(left, right), _mm256_min_pd(right, left)))
}

/// The sum, or the product times `factor`, of sixteen pairs of `f16`.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn halves<const KIND: bool>(left: __m256i, right: __m256i, factor: f32) -> Guess {
    let eight = |left, right| {
        let exact = arithmetic::<KIND>(_mm256_cvtph_ps(left), _mm256_cvtph_ps(right));
        if KIND == MULTIPLY && factor != 1.0 { _mm256_mul_ps(exact, _mm256_set1_ps(factor)) } else { exact }
    };
    let round = |exact| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(exact);
    let low = eight(_mm256_castsi256_si128(left), _mm256_castsi256_si128(right));
    let high = eight(_mm256_extracti128_si256::<1>(left), _mm256_extracti128_si256::<1>(right));
    Guess { values: _mm256_set_m128i(round(high), round(low)), doubt: any_nan(low, high) }
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
pub(super) fn half<const KIND: bool>(left: __m256i, right: __m256i) -> Guess {
    halves::<KIND>(left, right, 1.0)
}

/// Computes 8-bit floats as `f16`, whose last `SHIFT` fraction bits they lack.
///
/// That is exact for E5M2 (`SHIFT` 8). E4M3 (`SHIFT` 7) reads as 1/256 of its value, subnormals included.
#[inline]
#[target_feature(enable = "avx2,f16c")]
pub(super) fn quarter<F: Format<Bits = u8>, const SHIFT: i32, const KIND: bool>(
    left: __m256i,
    right: __m256i,
) -> Guess {
    let words = |value| _mm256_set1_epi16(value);
    let bytes = |value: u8| _mm256_set1_epi8(value as i8);
    // E4M3 has one exponent bit fewer than `f16`, so all but its sign moves down by one place.
    let widen = |high_bytes| match SHIFT {
        8 => high_bytes,
        _ => _mm256_and_si256(_mm256_srai_epi16::<1>(high_bytes), words(!0x4000)),
    };
    let sixteen = |left, right| halves::<KIND>(widen(left), widen(right), if SHIFT == 8 { 1.0 } else { 256.0 }).values;
    let zero = _mm256_setzero_si256();
    let low = sixteen(_mm256_unpacklo_epi8(zero, left), _mm256_unpacklo_epi8(zero, right));
    let high = sixteen(_mm256_unpackhi_epi8(zero, left), _mm256_unpackhi_epi8(zero, right));
    // Drops the last `SHIFT` bits of each magnitude, rounding to nearest even.
    let round = |halves| {
        let magnitude = _mm256_and_si256(halves, words(i16::MAX));
        let odd = _mm256_and_si256(_mm256_srli_epi16::<SHIFT>(magnitude), words(1));
        _mm256_srli_epi16::<SHIFT>(_mm256_add_epi16(_mm256_add_epi16(magnitude, odd), words((1 << (SHIFT - 1)) - 1)))
    };
    let magnitude = _mm256_packus_epi16(round(low), round(high));
    // These bytes are zero wherever the result is a number.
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
    Guess::of(_mm256_blendv_epi8(bytes(0x7f), number, _mm256_cmpeq_epi8(nan, zero)))
}

/// Applies `O` to four 64-bit lanes. In place, the plain loop would choose a masked store, which is slow on AMD.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn four_lanes<O: ElementOperator<Bits: Pod>>(left: __m256i, right: __m256i) -> Guess {
    let [left, right]: [[O::Bits; 4]; 2] = bytemuck::cast([left, right]);
    Guess::of([0, 1, 2, 3].map(|lane| O::apply(left[lane], right[lane])))
}

/// The step for `bf16`. It works on the even and the odd elements where they lie, and rounds all sixteen
/// results at once.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn bfloat<const KIND: bool>(left: __m256i, right: __m256i) -> Guess {
    let evens = |pairs| _mm256_castsi256_ps(_mm256_slli_epi32::<16>(pairs));
    let odds = |pairs| _mm256_castsi256_ps(_mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff)));
    let even = arithmetic::<KIND>(evens(left), evens(right));
    let odd = arithmetic::<KIND>(odds(left), odds(right));
    let doubt = any_nan(even, odd);
    let even = _mm256_castps_si256(even);
    let odd = _mm256_castps_si256(odd);
    let kept = _mm256_blend_epi16::<0xaa>(_mm256_srli_epi32::<16>(even), odd);
    let dropped = _mm256_blend_epi16::<0xaa>(even, _mm256_slli_epi32::<16>(odd));
    // Round up if what is dropped is over a half, or is a half and what is kept is odd.
    let tie_broken = _mm256_subs_epu16(dropped, _mm256_andnot_si256(kept, _mm256_set1_epi16(1)));
    Guess { values: _mm256_add_epi16(kept, _mm256_srli_epi16::<15>(tie_broken)), doubt }
}
