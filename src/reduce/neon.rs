//! The loop and the steps for AArch64, for the formats that the processor has no arithmetic in.
//!
//! They need only what every AArch64 processor has. For the other types the compiler finds the instructions itself.

use std::arch::aarch64::*;
use std::arch::asm;

use super::environment;
use super::operator::{ElementOperator, Format, MULTIPLY, elements};

/// Runs the operator's step on each whole vector, and its plain definition on the rest.
///
/// # Safety
/// As for [`elements`].
#[target_feature(enable = "neon")]
pub(super) unsafe fn kernel<O: ElementOperator, const BROADCAST: bool>(
    mut out: *mut u8,
    mut left: *const u8,
    mut right: *const u8,
    mut count: usize,
) {
    let _standard = environment::Standard::enter_for::<O>();
    let lanes = 16 / size_of::<O::Bits>();
    // SAFETY: the caller vouches for the buffers. A vector is taken only if all of it is in them.
    unsafe {
        let repeated = BROADCAST.then(|| [right.cast::<O::Bits>().read_unaligned(); 16]);
        let repeated = repeated.map(|elements| vld1q_u8(elements.as_ptr().cast()));
        while let Some(step) = O::NEON
            && count >= lanes
        {
            vst1q_u8(out, step(vld1q_u8(left), repeated.unwrap_or_else(|| vld1q_u8(right))));
            out = out.add(16);
            left = left.add(16);
            count -= lanes;
            right = right.add(if BROADCAST { 0 } else { 16 });
        }
        elements::<O, BROADCAST>(out, left, right, count);
    }
}

#[inline]
#[target_feature(enable = "neon")]
fn arithmetic<const KIND: bool>(left: [float32x4_t; 2], right: [float32x4_t; 2]) -> [float32x4_t; 2] {
    let one = |left, right| if KIND == MULTIPLY { vmulq_f32(left, right) } else { vaddq_f32(left, right) };
    [one(left[0], right[0]), one(left[1], right[1])]
}

/// Puts NCCL's NaN wherever `unrounded` has any.
#[inline]
#[target_feature(enable = "neon")]
fn with_standard_nan(infinity: u16, unrounded: uint16x8_t, rounded: uint16x8_t) -> uint8x16_t {
    let nan = vdupq_n_u16(0x7fff);
    vreinterpretq_u8_u16(vbslq_u16(vcgtq_u16(vandq_u16(unrounded, nan), vdupq_n_u16(infinity)), nan, rounded))
}

/// The sum, or the product times `factor`, of eight pairs of `f16`. Rust 1.90 has no intrinsics for that type.
#[inline]
#[target_feature(enable = "neon")]
fn halves<const KIND: bool>(left: uint16x8_t, right: uint16x8_t, factor: f32) -> uint16x8_t {
    let widen = |halves: uint16x8_t| {
        let (low, high);
        // SAFETY: these instructions only convert registers.
        unsafe {
            asm!("fcvtl {low:v}.4s, {halves:v}.4h", "fcvtl2 {high:v}.4s, {halves:v}.8h",
                halves = in(vreg) halves, low = out(vreg) low, high = lateout(vreg) high,
                options(pure, nomem, nostack));
        }
        [low, high]
    };
    let scale = |exact| if KIND == MULTIPLY && factor != 1.0 { vmulq_n_f32(exact, factor) } else { exact };
    let [low, high] = arithmetic::<KIND>(widen(left), widen(right));
    let rounded;
    // SAFETY: these instructions only convert registers.
    unsafe {
        asm!("fcvtn {rounded:v}.4h, {low:v}.4s", "fcvtn2 {rounded:v}.8h, {high:v}.4s",
            low = in(vreg) scale(low), high = in(vreg) scale(high), rounded = out(vreg) rounded,
            options(pure, nomem, nostack));
    }
    rounded
}

#[inline]
#[target_feature(enable = "neon")]
pub(super) fn half<const KIND: bool>(left: uint8x16_t, right: uint8x16_t) -> uint8x16_t {
    let rounded = halves::<KIND>(vreinterpretq_u16_u8(left), vreinterpretq_u16_u8(right), 1.0);
    with_standard_nan(half::f16::INFINITY.to_bits(), rounded, rounded)
}

#[inline]
#[target_feature(enable = "neon")]
pub(super) fn bfloat<const KIND: bool>(left: uint8x16_t, right: uint8x16_t) -> uint8x16_t {
    let widen = |bytes| {
        let values = vreinterpretq_u16_u8(bytes);
        let low = vshll_n_u16::<16>(vget_low_u16(values));
        let high = vshll_high_n_u16::<16>(values);
        [vreinterpretq_f32_u32(low), vreinterpretq_f32_u32(high)]
    };
    let [low, high] = arithmetic::<KIND>(widen(left), widen(right));
    let low = vreinterpretq_u16_f32(low);
    let high = vreinterpretq_u16_f32(high);
    let dropped = vuzp1q_u16(low, high);
    let kept = vuzp2q_u16(low, high);
    // Round up if what is dropped is over a half, or is a half and what is kept is odd.
    let tie_broken = vqsubq_u16(dropped, vbicq_u16(vdupq_n_u16(1), kept));
    // Arithmetic gives only quiet NaNs, which show in the half that is kept.
    with_standard_nan(half::bf16::INFINITY.to_bits(), kept, vsraq_n_u16::<15>(kept, tie_broken))
}

/// Computes 8-bit floats as `f16`, whose last `SHIFT` fraction bits they lack.
///
/// That is exact for E5M2 (`SHIFT` 8). E4M3 (`SHIFT` 7) reads as 1/256 of its value, subnormals included.
#[inline]
#[target_feature(enable = "neon")]
pub(super) fn quarter<F: Format<Bits = u8>, const SHIFT: i32, const KIND: bool>(
    left: uint8x16_t,
    right: uint8x16_t,
) -> uint8x16_t {
    // E4M3 has one exponent bit fewer than `f16`, so all but its sign moves down by one place.
    let widen = |high_bytes: uint16x8_t| match SHIFT {
        8 => high_bytes,
        _ => {
            vandq_u16(vreinterpretq_u16_s16(vshrq_n_s16::<1>(vreinterpretq_s16_u16(high_bytes))), vdupq_n_u16(!0x4000))
        }
    };
    let eight = |left, right| halves::<KIND>(widen(left), widen(right), if SHIFT == 8 { 1.0 } else { 256.0 });
    let low = eight(vshll_n_u8::<8>(vget_low_u8(left)), vshll_n_u8::<8>(vget_low_u8(right)));
    let high = eight(vshll_high_n_u8::<8>(left), vshll_high_n_u8::<8>(right));
    // Drops the last `SHIFT` bits of each magnitude, rounding to nearest even.
    let round = |halves| {
        let magnitude = vandq_u16(halves, vdupq_n_u16(0x7fff));
        let odd = vandq_u16(vshrq_n_u16::<SHIFT>(magnitude), vdupq_n_u16(1));
        vqshrn_n_u16::<SHIFT>(vaddq_u16(vaddq_u16(magnitude, odd), vdupq_n_u16((1 << (SHIFT - 1)) - 1)))
    };
    let magnitude = vcombine_u8(round(low), round(high));
    let nan = vdupq_n_u8(0x7f);
    let above_top = |magnitude| vcgtq_u8(magnitude, vdupq_n_u8(F::TOP));
    let is_nan = match SHIFT {
        8 => above_top(magnitude),
        // E4M3's NaN reads as a number, so look for it in the operands.
        _ => above_top(vmaxq_u8(vandq_u8(left, nan), vandq_u8(right, nan))),
    };
    let sign = vbicq_u8(vuzp2q_u8(vreinterpretq_u8_u16(low), vreinterpretq_u8_u16(high)), nan);
    vbslq_u8(is_nan, nan, vorrq_u8(vminq_u8(magnitude, vdupq_n_u8(F::LIMIT)), sign))
}
