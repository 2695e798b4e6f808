//! NCCL's arithmetic over raw buffers, with the same bits from every instruction set.
//!
//! Pointers may have any alignment. Counts are in elements.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod environment;
mod float;
mod integer;
mod kernel;
#[cfg(target_arch = "aarch64")]
mod neon;
mod operator;
mod pairing;
pub(crate) mod spans;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod vector;
#[cfg(target_arch = "x86_64")]
mod wide;

use crate::{DataType, Op};
use float::{Bfloat, Double, E4M3, E5M2, Extreme, Half, Rounded, Single};
use integer::{And, Max, Min, Or, Prod, Sum, Xor};
use kernel::InstructionSet;
pub(crate) use operator::Combine;
use operator::{ADD, Format, LARGER, MULTIPLY, SMALLER};
pub(crate) use pairing::Pairing;

/// One element's native-endian bytes, followed by padding.
pub(crate) type Scalar = [u8; 8];

/// Evaluates one of two expressions, with `$name` standing for the integer type or the float [`Format`].
macro_rules! by_type {
    ($data_type:expr, $name:ident, integer => $integer:expr, float => $float:expr $(,)?) => {
        by_type!(@arms $data_type, $name,
            [I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64] $integer,
            [F16 Half, Bf16 Bfloat, F32 Single, F64 Double, F8E4M3 E4M3, F8E5M2 E5M2] $float)
    };
    (@arms $data_type:expr, $name:ident, $([$($variant:ident $type:ty),*] $body:expr),*) => {
        match $data_type {
            $($(DataType::$variant => {
                #[allow(dead_code, reason = "an arm may ignore the type")]
                type $name = $type;
                $body
            })*)*
        }
    };
}

/// The kernel for `op`, or `None` for a bitwise operator on floats. [`Op::Avg`] gives the sum.
#[inline]
pub(crate) fn combine(data_type: DataType, op: Op) -> Option<Combine> {
    combine_with(InstructionSet::best(), data_type, op)
}

fn combine_with(set: InstructionSet, data_type: DataType, op: Op) -> Option<Combine> {
    Some(by_type!(data_type, T,
        integer => match op {
            Op::Sum | Op::Avg => set.pairwise::<Sum<T>>(),
            Op::Prod => set.pairwise::<Prod<T>>(),
            Op::Max => set.pairwise::<Max<T>>(),
            Op::Min => set.pairwise::<Min<T>>(),
            Op::BitAnd => set.pairwise::<And<T>>(),
            Op::BitOr => set.pairwise::<Or<T>>(),
            Op::BitXor => set.pairwise::<Xor<T>>(),
        },
        float => match op {
            Op::Sum | Op::Avg => set.pairwise::<Rounded<T, ADD>>(),
            Op::Prod => set.pairwise::<Rounded<T, MULTIPLY>>(),
            Op::Max => set.pairwise::<Extreme<T, LARGER>>(),
            Op::Min => set.pairwise::<Extreme<T, SMALLER>>(),
            Op::BitAnd | Op::BitOr | Op::BitXor => return None,
        },
    ))
}

/// Sets each `out[i]` to `input[i]` times `factor`.
///
/// # Safety
/// Both pointers cover `count` elements, and are equal or do not overlap.
pub(crate) unsafe fn scale(data_type: DataType, out: *mut u8, input: *const u8, factor: Scalar, count: usize) {
    // SAFETY: the caller vouches for the buffers, and `factor` covers one element of any type.
    unsafe { scale_with(InstructionSet::best(), data_type)(out, input, factor.as_ptr(), count) }
}

fn scale_with(set: InstructionSet, data_type: DataType) -> Combine {
    by_type!(data_type, T,
        integer => set.broadcast::<Prod<T>>(),
        float => set.broadcast::<Rounded<T, MULTIPLY>>(),
    )
}

/// `1 / ranks` rounded to `data_type`: what a float average scales its inputs by. For integers it is 1.
pub(crate) fn reciprocal(data_type: DataType, ranks: usize) -> Scalar {
    let mut scalar = Scalar::default();
    let out = &mut scalar[..data_type.size()];
    let _standard = environment::Standard::enter();
    // The two `black_box` calls keep the arithmetic inside the guard.
    let value = 1.0 / std::hint::black_box(ranks) as f64;
    by_type!(data_type, T,
        integer => out.copy_from_slice(&T::to_ne_bytes(1)),
        float => out.copy_from_slice(&T::narrow(value as _).to_ne_bytes()),
    );
    std::hint::black_box(scalar)
}

/// Divides each integer by `ranks`, toward zero: the last step of an integer average. Floats are left alone.
///
/// # Safety
/// `data` covers `count` elements.
pub(crate) unsafe fn divide(data_type: DataType, data: *mut u8, ranks: usize, count: usize) {
    // SAFETY: the caller vouches for the buffer.
    by_type!(data_type, T, integer => unsafe { <T as integer::Divide>::divide(data, ranks, count) }, float => ())
}
