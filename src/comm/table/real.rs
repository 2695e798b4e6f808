//! The numbers that a table's columns hold.

use half::{bf16, f16};

/// A value of a table: any built-in float or integer of up to 64 bits, `f16`, `bf16` or `bool`, or a reference to one.
pub trait Real {
    /// The nearest `f64`. A `bool` is 0 or 1.
    fn into_f64(self) -> f64;
}

impl<T: Real + Copy> Real for &T {
    #[inline]
    fn into_f64(self) -> f64 {
        (*self).into_f64()
    }
}

macro_rules! real {
    (|$value:ident| $as_f64:expr; $($type:ty),*) => {$(
        impl Real for $type {
            #[inline]
            fn into_f64(self) -> f64 {
                let $value = self;
                $as_f64
            }
        }
    )*};
}

real!(|value| value; f64);
real!(|value| f64::from(value); f32, f16, bf16, i8, i16, i32, u8, u16, u32, bool);
real!(|value| value as f64; i64, u64, isize, usize);
