//! Element types and reduction operators.

use std::any::TypeId;
use std::fmt;
use std::str::FromStr;

use bytemuck::Pod;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::{Error, Result};

/// A type that the built-in operators can reduce: one for each [`DataType`].
///
/// Any [`Pod`] type can be moved between ranks, or reduced with a closure.
pub trait Element: Pod + Send + Sync + sealed::Sealed {
    /// This type, named at run time.
    const DATA_TYPE: DataType;
}

mod sealed {
    pub trait Sealed {}
}

/// Defines [`DataType`] and implements [`Element`], from each type's variant, Rust name and printed name.
macro_rules! data_types {
    ($($variant:ident $rust:ident $name:literal,)*) => {
        /// An element type, named at run time: NCCL's twelve, and the 16-bit integers.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DataType {
            $(#[doc = concat!("The [`Element`] type `", stringify!($rust), "`.")] $variant,)*
        }

        impl DataType {
            /// Every data type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The size of one element in bytes.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$rust>(),)*
                }
            }

            /// The data type that `T` is, if any. This folds to a constant.
            #[inline]
            pub(crate) fn of<T: 'static>() -> Option<Self> {
                $(if TypeId::of::<T>() == TypeId::of::<$rust>() {
                    return Some(Self::$variant);
                })*
                None
            }
        }

        impl fmt::Display for DataType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }

        $(impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DATA_TYPE: DataType = DataType::$variant;
        })*
    };
}

// The first twelve stand in the order of NCCL's numbers.
data_types! {
    I8 i8 "i8",
    U8 u8 "u8",
    I32 i32 "i32",
    U32 u32 "u32",
    I64 i64 "i64",
    U64 u64 "u64",
    F16 f16 "f16",
    F32 f32 "f32",
    F64 f64 "f64",
    Bf16 bf16 "bf16",
    F8E4M3 F8E4M3 "f8e4m3",
    F8E5M2 F8E5M2 "f8e5m2",
    I16 i16 "i16",
    U16 u16 "u16",
}

impl DataType {
    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::F32 | Self::F64 | Self::Bf16 | Self::F8E4M3 | Self::F8E5M2)
    }
}

impl FromStr for DataType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        choice("a data type", name, Self::ALL)
    }
}

/// A built-in reduction operator. The arithmetic is NCCL's on every backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Prod,
    /// The largest value. A NaN loses to any number.
    Max,
    /// The smallest value. A NaN loses to any number.
    Min,
    /// The mean. Integers are summed, then divided toward zero. Floats are scaled by 1/n, then summed.
    Avg,
    /// Bitwise and, for integers.
    BitAnd,
    /// Bitwise or, for integers.
    BitOr,
    /// Bitwise exclusive or, for integers.
    BitXor,
}

impl Op {
    /// Every operator.
    // The first five stand in the order of NCCL's numbers.
    pub const ALL: &[Self] =
        &[Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg, Self::BitAnd, Self::BitOr, Self::BitXor];

    pub(crate) const fn is_bitwise(self) -> bool {
        matches!(self, Self::BitAnd | Self::BitOr | Self::BitXor)
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Prod => "prod",
            Self::Max => "max",
            Self::Min => "min",
            Self::Avg => "avg",
            Self::BitAnd => "bit_and",
            Self::BitOr => "bit_or",
            Self::BitXor => "bit_xor",
        })
    }
}

impl FromStr for Op {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        choice("an operator", name, Self::ALL)
    }
}

/// Returns the one of `choices` that prints as `text`, in any letter case. The error says that `text` is not `what`.
pub(crate) fn choice<T: Copy + fmt::Display>(what: &str, text: &str, choices: &[T]) -> Result<T> {
    if let Some(&choice) = choices.iter().find(|choice| choice.to_string().eq_ignore_ascii_case(text.trim())) {
        return Ok(choice);
    }
    let names = choices.iter().map(T::to_string).collect::<Vec<_>>().join(", ");
    Err(Error::argument(format_args!("{text:?} is not {what}: expected one of {names}")))
}

/// The bit patterns of three values of a data type. Only as many low bits count as the type has.
struct SpecialValues {
    one: u64,
    /// The type's far ends, which are infinities where it has them.
    lowest: u64,
    highest: u64,
}

impl SpecialValues {
    fn of(data_type: DataType) -> Self {
        let sign = 1u64 << (8 * data_type.size() - 1);
        match data_type {
            DataType::U8 | DataType::U16 | DataType::U32 | DataType::U64 => {
                Self { one: 1, lowest: 0, highest: u64::MAX }
            }
            DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64 => {
                Self { one: 1, lowest: sign, highest: sign - 1 }
            }
            // This format has no infinity. Its largest number is 448.
            DataType::F8E4M3 => Self::of_float(0x38, 0x7e, sign),
            DataType::F8E5M2 => Self::of_float(0x3c, 0x7c, sign),
            DataType::F16 => Self::of_float(0x3c00, 0x7c00, sign),
            DataType::Bf16 => Self::of_float(0x3f80, 0x7f80, sign),
            DataType::F32 => Self::of_float(1f32.to_bits().into(), f32::INFINITY.to_bits().into(), sign),
            DataType::F64 => Self::of_float(1f64.to_bits(), f64::INFINITY.to_bits(), sign),
        }
    }

    /// A float's lowest value is its highest with the `sign` bit set.
    fn of_float(one: u64, highest: u64, sign: u64) -> Self {
        Self { one, lowest: sign | highest, highest }
    }
}

/// The identity of `op`: the value that leaves any other unchanged. It is given as native-endian bytes, followed by
/// zeros.
pub(crate) fn identity(data_type: DataType, op: Op) -> [u8; 8] {
    let special = SpecialValues::of(data_type);
    let bits = match op {
        Op::Sum | Op::Avg | Op::BitOr | Op::BitXor => 0,
        Op::Prod => special.one,
        Op::Max => special.lowest,
        Op::Min => special.highest,
        Op::BitAnd => u64::MAX,
    };
    let size = data_type.size();
    // The value is in the low bytes of `bits`, which come last on a big-endian machine.
    let start = if cfg!(target_endian = "little") { 0 } else { 8 - size };
    let mut bytes = [0; 8];
    bytes[..size].copy_from_slice(&bits.to_ne_bytes()[start..start + size]);
    bytes
}
