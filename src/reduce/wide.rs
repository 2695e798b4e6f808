//! The loop and the steps in 64-byte vectors, for recent x86-64 processors.

use std::arch::asm;
use std::arch::x86_64::*;

use super::operator::{ElementOperator, LARGER, MULTIPLY, elements};
use super::{avx512, environment, vector};

/// How many vectors are computed before one check for NaN.
const VECTORS: usize = 4;
const BATCH: usize = VECTORS * 64;

/// The kernel in 64-byte vectors. It leaves batches with a NaN, and the buffers' end, to the 32-byte kernel.
///
/// # Safety
/// As for [`Combine`](super::operator::Combine), on a processor with the features of [`batches`].
pub(super) unsafe fn kernel<O: ElementOperator>(out: *mut u8, left: *const u8, right: *const u8, count: usize) {
    let kernel = if count < BATCH / size_of::<O::Bits>() { vector::best::<O, false>() } else { batches::<O> };
    // SAFETY: the caller vouches for the buffers and the processor.
    unsafe { kernel(out, left, right, count) }
}

#[target_feature(enable = "avx2,f16c,avx512f,avx512bw,avx512dq")]
unsafe fn batches<O: ElementOperator>(mut out: *mut u8, mut left: *const u8, mut right: *const u8, mut count: usize) {
    let _standard = environment::Standard::enter_for::<O>();
    let lanes = BATCH / size_of::<O::Bits>();
    // SAFETY: the caller vouches for the buffers and the processor. A batch is taken only if all of it is in the
    // buffers.
    unsafe {
        while count > 0 {
            // With no call in this loop, a step's constants stay in registers.
            while let Some(step) = O::WIDE
                && count >= lanes
            {
                let mut results = [_mm512_setzero_si512(); VECTORS];
                // A step clears a bit of this mask if it gives a 16-bit NaN.
                let mut numbers = !0;
                for (nth, result) in results.iter_mut().enumerate() {
                    let load = |from: *const u8| _mm512_loadu_si512(from.add(64 * nth).cast());
                    *result = step(load(left), load(right), &mut numbers);
                }
                if numbers != !0 || has_nan::<O>(results) {
                    break;
                }
                out.cast::<[__m512i; VECTORS]>().write_unaligned(results);
                out = out.add(BATCH);
                left = left.add(BATCH);
                right = right.add(BATCH);
                count -= lanes;
            }
            if count > 0 {
                let taken = count.min(lanes);
                let bytes = taken * size_of::<O::Bits>();
                narrow_kernel::<O>(out, left, right, taken);
                out = out.add(bytes);
                left = left.add(bytes);
                right = right.add(bytes);
                count -= taken;
            }
        }
    }
}

/// Runs the 32-byte kernel, out of the way of the main loop.
#[cold]
#[inline(never)]
unsafe fn narrow_kernel<O: ElementOperator>(out: *mut u8, left: *const u8, right: *const u8, count: usize) {
    // SAFETY: the caller vouches for the buffers and the processor.
    unsafe { vector::best::<O, false>()(out, left, right, count) }
}

/// Whether the results are `f32` or `f64`, with a NaN among them.
#[inline]
#[target_feature(enable = "avx512f")]
fn has_nan<O: ElementOperator>(results: [__m512i; VECTORS]) -> bool {
    match (O::ROUNDS, size_of::<O::Bits>()) {
        (true, 4) => {
            let [a, b, c, d] = results.map(|result| _mm512_castsi512_ps(result));
            _mm512_mask_cmp_ps_mask::<_CMP_ORD_Q>(_mm512_cmp_ps_mask::<_CMP_ORD_Q>(a, b), c, d) != !0
        }
        (true, 8) => {
            let [a, b, c, d] = results.map(|result| _mm512_castsi512_pd(result));
            _mm512_mask_cmp_pd_mask::<_CMP_ORD_Q>(_mm512_cmp_pd_mask::<_CMP_ORD_Q>(a, b), c, d) != !0
        }
        _ => false,
    }
}

/// The operator's plain definition, which the compiler vectorises.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512dq")]
pub(super) fn lanes<O: ElementOperator>(mut left: __m512i, right: __m512i, _: &mut __mmask16) -> __m512i {
    let out = (&raw mut left).cast();
    // SAFETY: both variables hold 64 bytes.
    unsafe { elements::<O, false>(out, out, (&raw const right).cast(), 64 / size_of::<O::Bits>()) };
    left
}

/// Defines the steps for `f32` or `f64`, from that type's casts and instructions.
macro_rules! native_steps {
    ($rounded:ident, $extreme:ident, $from:ident, $to:ident, $add:ident, $multiply:ident, $range:ident) => {
        #[inline]
        #[target_feature(enable = "avx512f")]
        pub(super) fn $rounded<const KIND: bool>(left: __m512i, right: __m512i, _: &mut __mmask16) -> __m512i {
            let left = $from(left);
            let right = $from(right);
            $to(if KIND == MULTIPLY { $multiply(left, right) } else { $add(left, right) })
        }

        #[inline]
        #[target_feature(enable = "avx512dq")]
        pub(super) fn $extreme<const KIND: bool>(left: __m512i, right: __m512i, _: &mut __mmask16) -> __m512i {
            $to(match KIND {
                LARGER => $range::<{ avx512::MAXIMUM }>($from(left), $from(right)),
                _ => $range::<{ avx512::MINIMUM }>($from(left), $from(right)),
            })
        }
    };
}

native_steps! {
    single, single_extreme, _mm512_castsi512_ps, _mm512_castps_si512, _mm512_add_ps, _mm512_mul_ps, _mm512_range_ps
}
native_steps! {
    double, double_extreme, _mm512_castsi512_pd, _mm512_castpd_si512, _mm512_add_pd, _mm512_mul_pd, _mm512_range_pd
}

#[inline]
#[target_feature(enable = "avx512f")]
fn sum_or_product<const KIND: bool>(left: __m512, right: __m512) -> __m512 {
    if KIND == MULTIPLY { _mm512_mul_ps(left, right) } else { _mm512_add_ps(left, right) }
}

/// Two vectors of sums or products. A NaN among them clears a bit of `numbers`.
#[inline]
#[target_feature(enable = "avx512f")]
fn arithmetic<const KIND: bool>(left: [__m512; 2], right: [__m512; 2], numbers: &mut __mmask16) -> [__m512; 2] {
    let first = sum_or_product::<KIND>(left[0], right[0]);
    let second = sum_or_product::<KIND>(left[1], right[1]);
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

/// The step for `bf16`, which works as [`avx2::bfloat`](super::avx2::bfloat) does.
/// The processor's own conversion would flush subnormals.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
pub(super) fn bfloat<const KIND: bool>(left: __m512i, right: __m512i, numbers: &mut __mmask16) -> __m512i {
    let high = _mm512_set1_epi32(!0xffff);
    let widen = |pairs| {
        [_mm512_castsi512_ps(_mm512_slli_epi32::<16>(pairs)), _mm512_castsi512_ps(_mm512_and_si512(pairs, high))]
    };
    let [even, odd] = arithmetic::<KIND>(widen(left), widen(right), numbers);
    let mut rounded = _mm512_castps_si512(odd);
    // The compiler would trade these five instructions for more and slower ones.
    // SAFETY: they touch only the registers named, and need only this function's features.
    unsafe {
        asm!(
            // Gather each result's high half, which is kept, and its low half, which is dropped.
            "vpshufb {kept}{{{low}}}, {even}, {swap}",
            "vpshufb {even}{{{high}}}, {odd}, {swap}",
            // `even | kept & one` is over a half just if rounding to nearest even goes up.
            "vpternlogd {even}, {kept}, {one}, 0xf8",
            "vpcmpnleuw {up}, {even}, {half}",
            "vpaddw {kept}{{{up}}}, {kept}, {one}",
            kept = inout(zmm_reg) rounded,
            even = inout(zmm_reg) even => _,
            odd = in(zmm_reg) odd,
            swap = in(zmm_reg) _mm512_set4_epi32(0x0d0c_0f0e, 0x0908_0b0a, 0x0504_0706, 0x0100_0302),
            one = in(zmm_reg) _mm512_set1_epi16(1),
            half = in(zmm_reg) _mm512_set1_epi16(i16::MIN),
            low = in(kreg) 0x3333_3333_3333_3333_u64,
            high = in(kreg) 0xcccc_cccc_cccc_cccc_u64,
            up = out(kreg) _,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    rounded
}
