//! Steps for what AVX2 lacks: a minimum and a maximum that know -0 and NaN.
//!
//! The range instructions let a quiet NaN lose to a number. In every other case with a NaN they give one.

use std::arch::x86_64::*;

use super::operator::{Guess, LARGER};

/// The range instructions' codes for which operand to choose. Either keeps its own sign.
pub(super) const MINIMUM: i32 = 0b0100;
pub(super) const MAXIMUM: i32 = 0b0101;

#[inline]
#[target_feature(enable = "avx512vl,avx512dq")]
pub(super) fn single_extreme<const KIND: bool>(left: __m256i, right: __m256i) -> Guess {
    let left = _mm256_castsi256_ps(left);
    let right = _mm256_castsi256_ps(right);
    Guess::of(match KIND {
        LARGER => _mm256_range_ps::<MAXIMUM>(left, right),
        _ => _mm256_range_ps::<MINIMUM>(left, right),
    })
}

#[inline]
#[target_feature(enable = "avx512vl,avx512dq")]
pub(super) fn double_extreme<const KIND: bool>(left: __m256i, right: __m256i) -> Guess {
    let left = _mm256_castsi256_pd(left);
    let right = _mm256_castsi256_pd(right);
    Guess::of(match KIND {
        LARGER => _mm256_range_pd::<MAXIMUM>(left, right),
        _ => _mm256_range_pd::<MINIMUM>(left, right),
    })
}
