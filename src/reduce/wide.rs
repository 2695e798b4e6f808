//! 16-bit floats in 64-byte vectors, which halves the conversions that take most of their time.

use std::arch::x86_64::*;

use super::float::MULTIPLY;
use super::kernel::Operator;
use super::{environment, vector};

/// An operator on 64 bytes of elements. It is given a mask, and must clear a bit of it if a result is a NaN.
pub(super) type Step = unsafe fn(__m512i, __m512i, &mut __mmask16) -> __m512i;

/// Leaves blocks with a NaN, and the end, to the AVX2 kernel.
///
/// # Safety
/// As for [`Combine`](super::Combine), on a processor with these features.
#[target_feature(enable = "avx2,f16c,avx512f,avx512bw")]
pub(super) unsafe fn kernel<O: Operator>(out: *mut u8, left: *const u8, right: *const u8, count: usize) {
    const VECTORS: usize = 4;
    let (_standard, lanes) = (environment::Standard::enter(), VECTORS * 64 / size_of::<O::Bits>());
    let (mut out, mut left, mut right, mut count) = (out, left, right, count);
    // SAFETY: the contract is the same. A block is taken only if all of it is in the buffers.
    unsafe {
        while let Some(step) = O::WIDE
            && count >= lanes
        {
            let (mut results, mut numbers) = ([_mm512_setzero_si512(); VECTORS], !0);
            for (nth, result) in results.iter_mut().enumerate() {
                let load = |from: *const u8| _mm512_loadu_si512(from.add(64 * nth).cast());
                *result = step(load(left), load(right), &mut numbers);
            }
            if numbers == !0 {
                out.cast::<[__m512i; VECTORS]>().write_unaligned(results);
            } else {
                narrowly::<O>(out, left, right, lanes);
            }
            let bytes = VECTORS * 64;
            (out, left, right, count) = (out.add(bytes), left.add(bytes), right.add(bytes), count - lanes);
        }
        if count > 0 {
            narrowly::<O>(out, left, right, count);
        }
    }
}

#[cold]
unsafe fn narrowly<O: Operator>(out: *mut u8, left: *const u8, right: *const u8, count: usize) {
    // SAFETY: the contract is the same.
    unsafe { vector::avx2::<O, false>(out, left, right, count) }
}

/// Two vectors of sums or products.
#[inline]
#[target_feature(enable = "avx512f")]
fn arithmetic<const KIND: bool>(left: [__m512; 2], right: [__m512; 2], numbers: &mut __mmask16) -> [__m512; 2] {
    let one = |left, right| if KIND == MULTIPLY { _mm512_mul_ps(left, right) } else { _mm512_add_ps(left, right) };
    let (first, second) = (one(left[0], right[0]), one(left[1], right[1]));
    *numbers = _mm512_mask_cmp_ps_mask::<_CMP_ORD_Q>(*numbers, first, second);
    [first, second]
}

#[inline]
#[target_feature(enable = "avx512f")]
pub(super) fn half<const KIND: bool>(left: __m512i, right: __m512i, numbers: &mut __mmask16) -> __m512i {
    let widen =
        |all| [_mm512_cvtph_ps(_mm512_castsi512_si256(all)), _mm512_cvtph_ps(_mm512_extracti64x4_epi64::<1>(all))];
    let round = |exact| _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(exact);
    let [low, high] = arithmetic::<KIND>(widen(left), widen(right), numbers);
    _mm512_inserti64x4::<1>(_mm512_castsi256_si512(round(low)), round(high))
}

/// As [`avx2::bfloat`](super::avx2::bfloat). The processor's own conversion would flush subnormals.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
pub(super) fn bfloat<const KIND: bool>(left: __m512i, right: __m512i, numbers: &mut __mmask16) -> __m512i {
    let high = _mm512_set1_epi32(!0xffff);
    let widen = |pairs| {
        [_mm512_castsi512_ps(_mm512_slli_epi32::<16>(pairs)), _mm512_castsi512_ps(_mm512_and_si512(pairs, high))]
    };
    let [even, odd] = arithmetic::<KIND>(widen(left), widen(right), numbers);
    let (even, odd) = (_mm512_castps_si512(even), _mm512_castps_si512(odd));
    let kept = _mm512_mask_blend_epi16(0xaaaa_aaaa, _mm512_srli_epi32::<16>(even), odd);
    let dropped = _mm512_mask_blend_epi16(0xaaaa_aaaa, even, _mm512_slli_epi32::<16>(odd));
    let tie_broken = _mm512_subs_epu16(dropped, _mm512_andnot_si512(kept, _mm512_set1_epi16(1)));
    _mm512_add_epi16(kept, _mm512_srli_epi16::<15>(tie_broken))
}
