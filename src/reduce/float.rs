//! Operators on floats, written on their bit patterns and without branches, so that they vectorise.
//!
//! Which operand's NaN the hardware passes on depends on the instructions chosen. So a sum or product that is
//! not a number is always the positive NaN with every other bit set, as on NVIDIA's GPUs.

use std::marker::PhantomData;

use super::operator::{ADD, ElementOperator, Format, LARGER, MULTIPLY};
#[cfg(target_arch = "x86_64")]
use super::{
    avx2, avx512,
    operator::{Avx2Step, WideStep},
    wide,
};
#[cfg(target_arch = "aarch64")]
use super::{neon, operator::NeonStep};

/// Defines a format in which the processor has arithmetic, with the steps that are listed for it.
macro_rules! native_format {
    ($name:ident, $float:ident, $bits:ident, $($steps:ident: $type:ident = $module:ident::$step:ident),*) => {
        pub(super) struct $name;

        impl Format for $name {
            type Bits = $bits;
            type Wide = $float;
            const TOP: $bits = $float::INFINITY.to_bits();
            $(
                #[cfg(target_arch = "x86_64")]
                const $steps: [Option<$type>; 2] =
                    [Some($module::$step::<false>), Some($module::$step::<true>)];
            )*

            #[inline(always)]
            fn widen(bits: $bits) -> $float {
                $float::from_bits(bits)
            }

            #[inline(always)]
            fn narrow(value: $float) -> $bits {
                if value.is_nan() { $bits::MAX >> 1 } else { value.to_bits() }
            }
        }
    };
}

native_format!(
    Single,
    f32,
    u32,
    AVX2: Avx2Step = avx2::single,
    WIDE: WideStep = wide::single,
    EXTREME_AVX512: Avx2Step = avx512::single_extreme,
    EXTREME_WIDE: WideStep = wide::single_extreme
);
native_format!(
    Double,
    f64,
    u64,
    AVX2: Avx2Step = avx2::double,
    WIDE: WideStep = wide::double,
    EXTREME_AVX2: Avx2Step = avx2::double_extreme,
    EXTREME_AVX512: Avx2Step = avx512::double_extreme,
    EXTREME_WIDE: WideStep = wide::double_extreme
);

/// `bf16`, which is the high half of an `f32`.
pub(super) struct Bfloat;

impl Format for Bfloat {
    type Bits = u16;
    type Wide = f32;
    const TOP: u16 = 0x7f80;
    #[cfg(target_arch = "x86_64")]
    const AVX2: [Option<Avx2Step>; 2] = [Some(avx2::bfloat::<ADD>), Some(avx2::bfloat::<MULTIPLY>)];
    #[cfg(target_arch = "x86_64")]
    const WIDE: [Option<WideStep>; 2] = [Some(wide::bfloat::<ADD>), Some(wide::bfloat::<MULTIPLY>)];
    #[cfg(target_arch = "aarch64")]
    const NEON: [Option<NeonStep>; 2] = [Some(neon::bfloat::<ADD>), Some(neon::bfloat::<MULTIPLY>)];

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        f32::from_bits(u32::from(bits) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> u16 {
        if value.is_nan() { 0x7fff } else { shift_to_nearest_even(value.to_bits(), 16) as u16 }
    }
}

/// Shifts right, and rounds to nearest even. Adding just under a half, and one more if what is kept is odd, carries
/// exactly when the result must go up.
#[inline(always)]
fn shift_to_nearest_even(bits: u32, shift: u32) -> u32 {
    let just_under_half = (1 << (shift - 1)) - 1;
    let last_kept_bit = (bits >> shift) & 1;
    bits.wrapping_add(just_under_half + last_kept_bit) >> shift
}

/// An `f32` has 23 bits of fraction, and above them its exponent with a bias of 127.
const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

/// A format with fewer exponent bits than `f32`.
macro_rules! small_format {
    ($name:ident, $bits:ident, fraction $fraction:literal, bias $bias:literal, $($constants:tt)*) => {
        pub(super) struct $name;

        impl Format for $name {
            type Bits = $bits;
            type Wide = f32;
            $($constants)*

            #[inline(always)]
            fn widen(bits: $bits) -> f32 {
                let magnitude = i32::from(bits & $bits::MAX >> 1);
                let top = i32::from(Self::TOP);
                let has_infinity = Self::TOP.trailing_zeros() >= $fraction;
                let value = if magnitude > top {
                    f32::NAN
                } else if has_infinity && magnitude == top {
                    f32::INFINITY
                } else if magnitude < 1 << $fraction {
                    // A subnormal is a multiple of the smallest one.
                    magnitude as f32 * const { power_of_two(1 - $bias - $fraction) }
                } else {
                    // Move the fields to their places in an `f32`, and change the exponent's bias.
                    f32::from_bits(((magnitude << (23 - $fraction)) + ((127 - $bias) << 23)) as u32)
                };
                let sign = u32::from(bits) >> ($bits::BITS - 1);
                f32::from_bits(value.to_bits() | (sign << 31))
            }

            #[inline(always)]
            fn narrow(value: f32) -> $bits {
                // A float this large has the format's smallest subnormal as its last place, so adding it rounds.
                const ALIGNER: f32 = power_of_two(24 - $bias - $fraction);
                let magnitude = value.abs();
                let rounded = if magnitude < const { power_of_two(1 - $bias) } {
                    (magnitude + ALIGNER).to_bits() - ALIGNER.to_bits()
                } else {
                    shift_to_nearest_even(magnitude.to_bits() - ((127 - $bias) << 23), 23 - $fraction)
                };
                let sign = value.to_bits() >> 31;
                let signed = rounded.min(Self::LIMIT.into()) | (sign << ($bits::BITS - 1));
                if value.is_nan() { $bits::MAX >> 1 } else { signed as $bits }
            }
        }
    };
}

small_format! {
    Half, u16, fraction 10, bias 15,
    const TOP: u16 = 0x7c00;
    #[cfg(target_arch = "x86_64")]
    const AVX2: [Option<Avx2Step>; 2] = [Some(avx2::half::<ADD>), Some(avx2::half::<MULTIPLY>)];
    #[cfg(target_arch = "x86_64")]
    const WIDE: [Option<WideStep>; 2] = [Some(wide::half::<ADD>), Some(wide::half::<MULTIPLY>)];
    #[cfg(target_arch = "aarch64")]
    const NEON: [Option<NeonStep>; 2] = [Some(neon::half::<ADD>), Some(neon::half::<MULTIPLY>)];
}
small_format! {
    E4M3, u8, fraction 3, bias 7,
    const TOP: u8 = 0x7e;
    #[cfg(target_arch = "x86_64")]
    const AVX2: [Option<Avx2Step>; 2] =
        [Some(avx2::quarter::<Self, 7, ADD>), Some(avx2::quarter::<Self, 7, MULTIPLY>)];
    #[cfg(target_arch = "aarch64")]
    const NEON: [Option<NeonStep>; 2] =
        [Some(neon::quarter::<Self, 7, ADD>), Some(neon::quarter::<Self, 7, MULTIPLY>)];
}
small_format! {
    E5M2, u8, fraction 2, bias 15,
    const TOP: u8 = 0x7c;
    const LIMIT: u8 = 0x7b;
    #[cfg(target_arch = "x86_64")]
    const AVX2: [Option<Avx2Step>; 2] =
        [Some(avx2::quarter::<Self, 8, ADD>), Some(avx2::quarter::<Self, 8, MULTIPLY>)];
    #[cfg(target_arch = "aarch64")]
    const NEON: [Option<NeonStep>; 2] =
        [Some(neon::quarter::<Self, 8, ADD>), Some(neon::quarter::<Self, 8, MULTIPLY>)];
}

/// The sum or the product, rounded to the format.
pub(super) struct Rounded<F, const KIND: bool>(PhantomData<F>);

impl<F: Format, const KIND: bool> ElementOperator for Rounded<F, KIND> {
    type Bits = F::Bits;
    const ROUNDS: bool = true;
    #[cfg(target_arch = "x86_64")]
    const AVX2: Option<Avx2Step> = F::AVX2[KIND as usize];
    #[cfg(target_arch = "x86_64")]
    const WIDE: Option<WideStep> = F::WIDE[KIND as usize];
    #[cfg(target_arch = "aarch64")]
    const NEON: Option<NeonStep> = F::NEON[KIND as usize];

    #[inline(always)]
    fn apply(left: F::Bits, right: F::Bits) -> F::Bits {
        let left = F::widen(left);
        let right = F::widen(right);
        F::narrow(if KIND == MULTIPLY { left * right } else { left + right })
    }
}

/// The smaller or the larger operand. A NaN loses to a number, and -0 is below +0.
pub(super) struct Extreme<F, const KIND: bool>(PhantomData<F>);

macro_rules! extreme {
    ($($format:ident $bits:ident $signed:ident),*) => {$(
        impl<const KIND: bool> ElementOperator for Extreme<$format, KIND> {
            type Bits = $bits;
            #[cfg(target_arch = "x86_64")]
            const ROUNDS: bool = Self::AVX2.is_some() || Self::AVX512.is_some();
            #[cfg(target_arch = "x86_64")]
            const AVX2: Option<Avx2Step> = $format::EXTREME_AVX2[KIND as usize];
            #[cfg(target_arch = "x86_64")]
            const AVX512: Option<Avx2Step> = $format::EXTREME_AVX512[KIND as usize];
            #[cfg(target_arch = "x86_64")]
            const WIDE: Option<WideStep> = $format::EXTREME_WIDE[KIND as usize];

            // Read as signed integers, bit patterns run from -0 through -infinity and the negative NaNs, then from
            // +0 through +infinity and the positive NaNs. So the later one is the maximum if it is a positive
            // number, and otherwise the earlier one is. Read as unsigned, the same holds for the minimum.
            #[inline(always)]
            fn apply(left: $bits, right: $bits) -> $bits {
                const SIGN: $bits = !($bits::MAX >> 1);
                let winner = if KIND == LARGER {
                    let left = left as $signed;
                    let right = right as $signed;
                    let later = left.max(right) as $bits;
                    if later <= $format::TOP { later } else { left.min(right) as $bits }
                } else {
                    let later = left.max(right);
                    if later as $signed <= (SIGN | $format::TOP) as $signed { later } else { left.min(right) }
                };
                let saturates = $format::LIMIT != $format::TOP && winner & !SIGN == $format::TOP;
                if saturates { winner & SIGN | $format::LIMIT } else { winner }
            }
        }
    )*};
}

extreme!(Half u16 i16, Bfloat u16 i16, Single u32 i32, Double u64 i64, E4M3 u8 i8, E5M2 u8 i8);
