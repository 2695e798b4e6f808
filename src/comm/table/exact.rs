//! Integers that stand for floats: keys that sort as values do, and weights whose sums have no rounding error.

use bytemuck::{Pod, Zeroable};

const SIGN: u64 = 1 << 63;
/// The weights of a whole column add up to less than 2^this, so that twice the sum still fits in an `i128`.
const TOTAL_BITS: i32 = 126;

/// Returns an integer that sorts as `value` does. `value` must not be NaN.
///
/// The bits of a positive float sort as its value does, and those of a negative float in reverse. So negative floats
/// have all their bits flipped, and positive ones have the sign bit set, which puts them above.
#[inline]
pub fn key_of(value: f64) -> u64 {
    debug_assert!(!value.is_nan());
    // Adding zero turns -0.0 into 0.0, so that both have one key.
    let bits = (value + 0.0).to_bits();
    if bits & SIGN == 0 { bits | SIGN } else { !bits }
}

/// The bits of the float that has this `key`.
#[inline]
pub fn bits_of(key: u64) -> u64 {
    if key & SIGN == 0 { !key } else { key ^ SIGN }
}

/// A finite float's magnitude, as `mantissa` × 2^`exponent`.
struct FloatParts {
    mantissa: u64,
    exponent: i32,
}

impl FloatParts {
    #[inline]
    fn of(value: f64) -> Self {
        // An `f64` has 52 bits of fraction, and an exponent with a bias of 1023. Taking the fraction as a whole number
        // lowers the exponent by 52 more. A biased exponent of 0 marks a subnormal, which has no implicit leading 1.
        let fraction = value.to_bits() & ((1 << 52) - 1);
        match (value.abs().to_bits() >> 52) as i32 {
            0 => Self { mantissa: fraction, exponent: -1074 },
            biased => Self { mantissa: fraction | 1 << 52, exponent: biased - 1075 },
        }
    }
}

/// Turns weights into whole units.
#[derive(Clone, Copy)]
pub struct WeightScale {
    /// A weight of 1 is 2^this units.
    exponent: i32,
}

impl WeightScale {
    /// The finest scale at which `rows` weights of up to `largest` cannot overflow. With fewer than 2^30 rows, the
    /// scale keeps every bit of a weight that is 2^43 times smaller than the largest.
    pub fn new(largest: f64, rows: u64) -> Self {
        let FloatParts { mantissa, exponent } = FloatParts::of(largest);
        let weight_bits = bit_length(mantissa) + exponent;
        Self { exponent: TOTAL_BITS - bit_length(rows) - weight_bits }
    }

    /// The units in `weight`, rounded up so that no row comes to weigh nothing.
    #[inline]
    pub fn units(self, weight: f64) -> u128 {
        let FloatParts { mantissa, exponent } = FloatParts::of(weight);
        let shift = exponent + self.exponent;
        if shift >= 0 {
            u128::from(mantissa) << shift
        } else {
            // A mantissa has 53 bits, so any longer shift gives the same result as one of 63.
            mantissa.div_ceil(1 << (-shift).min(63)).into()
        }
    }
}

fn bit_length(number: u64) -> i32 {
    (u64::BITS - number.leading_zeros()) as i32
}

/// The least weight whose ratio to `total`, rounded to a float, reaches `fraction`. It is at least 1.
///
/// NumPy compares rounded ratios too, so 1 of 10 reaches the float 0.1, which is a little more than a tenth.
pub fn weight_that_reaches(fraction: f64, total: u128) -> u128 {
    if fraction == 0.0 {
        return 1;
    }
    // A ratio rounds to `fraction` from half-way between it and the float below.
    let upper = FloatParts::of(fraction);
    let lower = FloatParts::of(fraction.next_down());
    // In units of 2^lower.exponent, the sum of the two floats is twice the point half-way between them.
    let twice_half_way = (upper.mantissa << (upper.exponent - lower.exponent)) + lower.mantissa;
    // The weight is total × twice_half_way × 2^lower.exponent / 2, rounded up.
    U256::product(total, twice_half_way.into()).div_ceil_by_power_of_two((1 - lower.exponent) as u32)
}

/// An unsigned integer of 256 bits, for products of weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct U256 {
    high: u128,
    low: u128,
}

impl U256 {
    /// Multiplies two numbers by their halves of 64 bits. Both must be below 2^127, so that the two middle terms can be
    /// added without overflow.
    #[inline]
    pub fn product(left: u128, right: u128) -> Self {
        debug_assert!(left < 1 << 127 && right < 1 << 127);
        let left_high = left >> 64;
        let left_low = left & u128::from(u64::MAX);
        let right_high = right >> 64;
        let right_low = right & u128::from(u64::MAX);
        let middle = left_high * right_low + left_low * right_high;
        let outer = Self { high: left_high * right_high, low: left_low * right_low };
        outer.plus(Self { high: middle >> 64, low: middle << 64 })
    }

    #[inline]
    pub fn plus(self, other: Self) -> Self {
        let (low, carry) = self.low.overflowing_add(other.low);
        Self { high: self.high + other.high + u128::from(carry), low }
    }

    /// Divides by 2^`power`, and rounds up. The quotient must fit in 128 bits.
    fn div_ceil_by_power_of_two(self, power: u32) -> u128 {
        debug_assert!(power > 0);
        if power >= 128 {
            let high = self.high + u128::from(self.low != 0);
            return high.div_ceil(1 << (power - 128).min(127));
        }
        (self.high << (128 - power)) + self.low.div_ceil(1 << power)
    }

    pub fn to_f64(self) -> f64 {
        // `u128::MAX` rounds to 2^128.
        self.high as f64 * u128::MAX as f64 + self.low as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_weight_that_reaches_a_fraction_is_the_first_whose_float_ratio_does() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let total = random.u64(1..=1000);
            let ratio = random.u64(0..=total) as f64 / total as f64;
            for fraction in [ratio, ratio.next_up().min(1.0), ratio.next_down().max(0.0), random.f64(), 1e-300] {
                let expected = (1..=total).find(|&weight| weight as f64 / total as f64 >= fraction).unwrap();
                assert_eq!(weight_that_reaches(fraction, total.into()), u128::from(expected), "{fraction} of {total}");
                let in_large_units = weight_that_reaches(fraction, u128::from(total) << 116);
                assert_eq!(in_large_units.div_ceil(1 << 116), u128::from(expected), "{fraction} of {total}");
            }
        }
    }

    #[test]
    fn weights_of_any_size_fit_and_none_vanishes() {
        for largest in [f64::MAX, 1.0, 0.1, f64::MIN_POSITIVE, 5e-324] {
            let scale = WeightScale::new(largest, 1000);
            assert!((1 << 115..1 << 116).contains(&scale.units(largest)), "{largest}");
            assert!(scale.units(5e-324) >= 1);
        }
    }
}
