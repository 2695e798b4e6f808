//! Floats as integers, whose sums are the same in any order.

use super::Communicator;
use crate::{Error, Op, Result};

/// The most terms that one rank may declare, so that the total over all ranks cannot wrap.
const MAX_TERMS: u64 = 1 << 50;
/// The largest exponent whose power of two, and its reciprocal, are both normal floats.
const MAX_EXPONENT: i32 = 1022;
/// An `f64` stores its exponent plus this bias, above a mantissa of [`MANTISSA_BITS`].
const EXPONENT_BIAS: i32 = 1023;
const MANTISSA_BITS: u32 = 52;
/// Sums stay within 2^this, which leaves an `i64` one bit for the sign and one for the difference of two sums.
const SUM_BITS: i32 = 62;

/// A scale at which floats can be summed as `i64` without overflow. It is the same on every rank.
///
/// Float sums change with the number of ranks, because the terms are grouped differently. Integer sums do not.
///
/// ```
/// # use nccl_stub::{Communicator, Config, Op};
/// # let comm = Communicator::from_env(Config::new())?;
/// let gradients = [0.25f64, -3.5, 1.0];
/// let largest = gradients.iter().fold(0.0, |most: f64, each| most.max(each.abs()));
/// let fixed = comm.fixed_point(largest, gradients.len())?;
/// let own = gradients.iter().map(|&each| fixed.encode(each)).sum::<Result<i64, _>>()?;
/// assert_eq!(fixed.decode(comm.all_reduce_value(own, Op::Sum)?), -2.25 * comm.ranks() as f64);
/// # Ok::<(), nccl_stub::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FixedPoint {
    largest: f64,
    fraction_bits: i32,
}

impl Communicator {
    /// Agrees on the finest scale for sums to which this rank adds up to `terms` values, none beyond ±`largest`.
    ///
    /// The scale depends only on the largest value and the total number of terms, and so not on how they are shared
    /// out. Such a sum fits in an `i64`, as does the difference of two. If any rank's `largest` is not finite, the
    /// call is refused on all.
    pub fn fixed_point(&self, largest: f64, terms: usize) -> Result<FixedPoint> {
        // A bad value comes from one rank's data, so that rank cannot just return and leave its peers waiting. It sends
        // its number along with the value, and every rank refuses the call.
        let is_bad = !largest.is_finite() || terms as u64 > MAX_TERMS;
        let culprit = if is_bad { self.rank() as f64 } else { -1.0 };
        let [largest, culprit] = self.all_reduce_value([largest.abs(), culprit], Op::Max)?;
        if culprit >= 0.0 {
            let predicate = "gave a largest value that is not finite, or more than 2^50 terms";
            return Err(
                Error::argument(format_args!("fixed_point: rank {culprit} {predicate}")).blaming(culprit as usize)
            );
        }
        let terms = self.all_reduce_value(terms as u64, Op::Sum)?;
        // Each value is below 2^value_bits, and there are at most 2^term_bits of them.
        let value_bits = (largest.to_bits() >> MANTISSA_BITS) as i32 - EXPONENT_BIAS + 1;
        let term_bits = terms.next_power_of_two().ilog2() as i32;
        // So a scaled sum is below 2^(value_bits + term_bits + fraction_bits).
        let fraction_bits = SUM_BITS - value_bits - term_bits;
        Ok(FixedPoint { largest, fraction_bits: fraction_bits.min(MAX_EXPONENT) })
    }
}

impl FixedPoint {
    /// The largest magnitude that any rank declared.
    pub fn largest(self) -> f64 {
        self.largest
    }

    /// The scale, as a power of two: 1.0 is encoded as 2^`fraction_bits`.
    pub fn fraction_bits(self) -> i32 {
        self.fraction_bits
    }

    /// Returns a coarser scale, at which 1.0 is encoded as 2^`fraction_bits`. A fixed scale keeps results from changing
    /// when rows are added. A scale finer than this one could overflow, and is refused.
    pub fn with_fraction_bits(self, fraction_bits: i32) -> Result<Self> {
        if !(-MAX_EXPONENT..=self.fraction_bits).contains(&fraction_bits) {
            return Err(Error::argument(format_args!(
                "{fraction_bits} fraction bits could overflow: expected -{MAX_EXPONENT} to {}",
                self.fraction_bits
            )));
        }
        Ok(Self { fraction_bits, ..self })
    }

    /// Returns `value` at this scale, rounded toward zero. A NaN, or a value beyond the [largest](Self::largest), is
    /// refused.
    #[inline]
    pub fn encode(self, value: f64) -> Result<i64> {
        if value.abs() <= self.largest {
            return Ok((value * power_of_two(self.fraction_bits)) as i64);
        }
        Err(Error::argument(format_args!("{value} could overflow a fixed point for values up to {}", self.largest)))
    }

    /// Returns the float that `sum`, an encoded value or a sum of them, stands for.
    #[inline]
    pub fn decode(self, sum: i64) -> f64 {
        sum as f64 * power_of_two(-self.fraction_bits)
    }
}

/// Builds 2^`exponent` from its bits. That is exact on every platform, which `powi` does not promise.
#[inline]
fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((EXPONENT_BIAS + exponent) as u64) << MANTISSA_BITS)
}
