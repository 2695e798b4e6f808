//! The traits for operators and float formats, and the plain loop that defines every result.
//!
//! A *kernel* applies an operator to whole buffers. A *step* is hand-written code that applies it to one vector, and
//! must give the bits that the plain loop would.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::uint8x16_t;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m256i, __m512i, __mmask16, _mm256_setzero_si256};
use std::ops::{Add, Mul};

/// Sets each `out[i]` to `left[i]` combined with `right[i]`. Swapping the operands changes no bit.
///
/// # Safety
/// Each pointer covers `count` elements. `out` may equal `left` or `right`, and overlaps them in no other way.
pub(crate) type Combine = unsafe fn(out: *mut u8, left: *const u8, right: *const u8, count: usize);

/// The two kinds of rounding operator, and the two extremes, as const parameters.
pub(super) const ADD: bool = false;
pub(super) const MULTIPLY: bool = true;
pub(super) const SMALLER: bool = false;
pub(super) const LARGER: bool = true;

/// A function of two elements whose result does not depend on their order.
pub(super) trait ElementOperator {
    /// An integer as wide as an element.
    type Bits: Copy;

    /// Whether the result depends on the thread's floating-point settings.
    const ROUNDS: bool = false;

    /// Handles 32 bytes at once, where the compiler does not find the best instructions by itself.
    #[cfg(target_arch = "x86_64")]
    const AVX2: Option<Avx2Step> = None;
    /// Handles 32 bytes at once, where AVX-512 has better instructions than AVX2.
    #[cfg(target_arch = "x86_64")]
    const AVX512: Option<Avx2Step> = None;
    /// Handles 64 bytes at once.
    #[cfg(target_arch = "x86_64")]
    const WIDE: Option<WideStep> = None;
    /// Handles 16 bytes at once.
    #[cfg(target_arch = "aarch64")]
    const NEON: Option<NeonStep> = None;

    /// The operator's plain definition.
    fn apply(left: Self::Bits, right: Self::Bits) -> Self::Bits;
}

/// A binary floating-point format.
pub(super) trait Format {
    type Bits: Copy;
    /// The type that arithmetic is done in. For a narrower format it has over twice the precision,
    /// so that rounding twice gives what rounding once would.
    type Wide: Add<Output = Self::Wide> + Mul<Output = Self::Wide>;

    /// The largest bit pattern that is a number: infinity, where there is one.
    const TOP: Self::Bits;
    /// The largest magnitude that a result may have.
    const LIMIT: Self::Bits = Self::TOP;
    /// The steps for [`ADD`] and [`MULTIPLY`].
    #[cfg(target_arch = "x86_64")]
    const AVX2: [Option<Avx2Step>; 2];
    #[cfg(target_arch = "x86_64")]
    const WIDE: [Option<WideStep>; 2] = [None; 2];
    #[cfg(target_arch = "aarch64")]
    const NEON: [Option<NeonStep>; 2] = [None; 2];
    /// The steps for [`SMALLER`] and [`LARGER`]. They compare floats, so flush-to-zero would affect them.
    #[cfg(target_arch = "x86_64")]
    const EXTREME_AVX2: [Option<Avx2Step>; 2] = [None; 2];
    #[cfg(target_arch = "x86_64")]
    const EXTREME_AVX512: [Option<Avx2Step>; 2] = [None; 2];
    #[cfg(target_arch = "x86_64")]
    const EXTREME_WIDE: [Option<WideStep>; 2] = [None; 2];

    /// Converts exactly.
    fn widen(bits: Self::Bits) -> Self::Wide;
    /// Rounds to nearest even.
    fn narrow(value: Self::Wide) -> Self::Bits;
}

/// An operator on 32 bytes of elements.
#[cfg(target_arch = "x86_64")]
pub(super) type Avx2Step = unsafe fn(__m256i, __m256i) -> Guess;

/// A step's results. They are right unless a byte of `doubt` has its top bit set, or one is an `f32` or `f64` NaN.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub(super) struct Guess {
    pub values: __m256i,
    pub doubt: __m256i,
}

#[cfg(target_arch = "x86_64")]
impl Guess {
    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn of(values: impl bytemuck::NoUninit) -> Self {
        Self { values: bytemuck::cast(values), doubt: _mm256_setzero_si256() }
    }
}

/// An operator on 64 bytes of elements. If a result is a 16-bit NaN, it must clear a bit of the mask.
#[cfg(target_arch = "x86_64")]
pub(super) type WideStep = unsafe fn(__m512i, __m512i, &mut __mmask16) -> __m512i;

/// An operator on 16 bytes of elements.
#[cfg(target_arch = "aarch64")]
pub(super) type NeonStep = unsafe fn(uint8x16_t, uint8x16_t) -> uint8x16_t;

/// An element that may lie at any address.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub(super) struct Unaligned<T>(pub T);

/// Applies `O` to each element, in loops that the compiler vectorises for the calling function's instruction set.
///
/// # Safety
/// As for [`Combine`], but with `BROADCAST`, `right` covers one element.
#[inline(always)]
pub(super) unsafe fn elements<O: ElementOperator, const BROADCAST: bool>(
    out: *mut u8,
    left: *const u8,
    right: *const u8,
    count: usize,
) {
    let out = out.cast::<Unaligned<O::Bits>>();
    let left = left.cast::<Unaligned<O::Bits>>();
    let right = right.cast::<Unaligned<O::Bits>>();
    // The compiler's overlap check sends equal pointers to a scalar loop, so work in place gets a loop of its own.
    macro_rules! each {
        ($left:ident, |$index:ident| $right:expr) => {
            if $left == out {
                for $index in 0..count {
                    (*out.add($index)).0 = O::apply((*out.add($index)).0, $right);
                }
            } else {
                for $index in 0..count {
                    (*out.add($index)).0 = O::apply((*$left.add($index)).0, $right);
                }
            }
        };
    }
    // SAFETY: every index is below `count`, and `Unaligned` needs no alignment.
    unsafe {
        if BROADCAST {
            let factor = (*right).0;
            each!(left, |index| factor);
        } else {
            // The order of the operands changes no bit, so one loop serves for work in place on either side.
            let (left, right) = if right == out { (right, left) } else { (left, right) };
            each!(left, |index| (*right.add(index)).0);
        }
    }
}
