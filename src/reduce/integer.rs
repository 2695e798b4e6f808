//! Operators on integers, which wrap.

use std::marker::PhantomData;

use super::operator::{ElementOperator, Unaligned};

/// Defines each operator for every integer type.
macro_rules! operators {
    ($($name:ident $method:path, $selects:literal;)*) => {$(
        pub(super) struct $name<T>(PhantomData<T>);
        operators!(@each $name $method, $selects: i8 u8 i16 u16 i32 u32 i64 u64);
    )*};
    (@each $name:ident $method:path, $selects:literal: $($type:ty)*) => {$(
        const _: () = {
            #[allow(dead_code, reason = "methods of traits do not name the type")]
            type Integer = $type;
            impl ElementOperator for $name<$type> {
                type Bits = $type;
                #[cfg(target_arch = "x86_64")]
                const AVX2: Option<super::operator::Avx2Step> =
                    if $selects && <$type>::BITS == 64 { Some(super::avx2::four_lanes::<Self>) } else { None };
                #[cfg(target_arch = "x86_64")]
                const AVX512: Option<super::operator::Avx2Step> = Self::AVX2;
                #[cfg(target_arch = "x86_64")]
                const WIDE: Option<super::operator::WideStep> = Some(super::wide::lanes::<Self>);

                #[inline(always)]
                fn apply(left: $type, right: $type) -> $type {
                    $method(left, right)
                }
            }
        };
    )*};
}

// The last column says whether the result is one of the operands.
operators! {
    Sum Integer::wrapping_add, false;
    Prod Integer::wrapping_mul, false;
    Max Ord::max, true;
    Min Ord::min, true;
    And std::ops::BitAnd::bitand, false;
    Or std::ops::BitOr::bitor, false;
    Xor std::ops::BitXor::bitxor, false;
}

/// The last step of an average of integers.
pub(super) trait Divide {
    /// Divides each element by `ranks`, toward zero.
    ///
    /// # Safety
    /// `data` covers `count` elements.
    unsafe fn divide(data: *mut u8, ranks: usize, count: usize);
}

macro_rules! divide_as {
    ($($type:ident $wide:ident),*) => {$(
        impl Divide for $type {
            unsafe fn divide(data: *mut u8, ranks: usize, count: usize) {
                // The wider type holds a number of ranks that the element type cannot.
                let ranks = ranks.clamp(1, i32::MAX as usize) as $wide;
                let data = data.cast::<Unaligned<$type>>();
                for index in 0..count {
                    // SAFETY: the index is below `count`, and `Unaligned` needs no alignment.
                    unsafe { (*data.add(index)).0 = ($wide::from((*data.add(index)).0) / ranks) as $type };
                }
            }
        }
    )*};
}

divide_as!(i8 i32, u8 u32, i16 i32, u16 u32, i32 i32, u32 u32, i64 i64, u64 u64);
