//! The loader's declarations of NCCL's C interface, and what their numbers mean in this crate's types.
//!
//! The libraries under `stubs/` are built from this module, which is why it is reachable from outside
//! the crate. Only what `nccl_stub::stub` re-exports is stable.

use std::ffi::c_int;

pub use nccl_stub_loader::abi::*;

use crate::{DataType, Error, Op, Result};

/// The release whose interface the CPU table and the drop-in offer.
pub const INTERFACE_VERSION: Version = Version::new(2, 32, 7);

/// The bitwise operators, as `nccl_stub.h` numbers them.
pub const BITWISE: [(OpCode, Op); 3] =
    [(OpCode(0x100), Op::BitAnd), (OpCode(0x101), Op::BitOr), (OpCode(0x102), Op::BitXor)];

/// How many data types NCCL has. They are the first of [`DataType`]'s variants, in the same order.
const DATA_TYPES: usize = 12;

impl TryFrom<DataType> for TypeCode {
    type Error = Error;

    #[inline]
    fn try_from(data_type: DataType) -> Result<Self> {
        if (data_type as usize) < DATA_TYPES {
            Ok(Self(data_type as c_int))
        } else {
            Err(Error::argument(format_args!("NCCL has no data type for {data_type}")))
        }
    }
}

impl TryFrom<TypeCode> for DataType {
    type Error = Error;

    #[inline]
    fn try_from(TypeCode(code): TypeCode) -> Result<Self> {
        let found = Self::ALL[..DATA_TYPES].get(code as usize).copied();
        found.ok_or_else(|| Error::argument(format_args!("the data type is {code}: expected 0 to 11")))
    }
}

/// A reduction operator as NCCL numbers it (`ncclRedOp_t`): a built-in one, or a pre-multiplied sum
/// that belongs to one communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RedOp(pub c_int);

impl RedOp {
    /// [`Op::Sum`].
    pub const SUM: Self = Self(OpCode::SUM.0);
    /// [`Op::Prod`].
    pub const PROD: Self = Self(OpCode::PROD.0);
    /// [`Op::Max`].
    pub const MAX: Self = Self(OpCode::MAX.0);
    /// [`Op::Min`].
    pub const MIN: Self = Self(OpCode::MIN.0);
    /// [`Op::Avg`].
    pub const AVG: Self = Self(OpCode::AVG.0);

    /// How many operators NCCL has built in. They are the first of [`Op`]'s variants, in the same order.
    const BUILT_IN: usize = 5;

    /// The built-in operator that this is, if any.
    #[inline]
    pub fn built_in(self) -> Option<Op> {
        Op::ALL[..Self::BUILT_IN].get(self.0 as usize).copied()
    }
}

impl TryFrom<Op> for RedOp {
    type Error = Error;

    #[inline]
    fn try_from(op: Op) -> Result<Self> {
        if (op as usize) < Self::BUILT_IN {
            Ok(Self(op as c_int))
        } else {
            Err(Error::argument(format_args!("NCCL has no operator for {op}")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_and_operators_have_nccls_numbers() {
        use DataType::*;
        let data_types = [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8E4M3, F8E5M2];
        let codes = {
            type T = TypeCode;
            [T::I8, T::U8, T::I32, T::U32, T::I64, T::U64, T::F16, T::F32, T::F64, T::BF16, T::F8E4M3, T::F8E5M2]
        };
        assert_eq!(codes, std::array::from_fn(|code| TypeCode(code as c_int)));
        for (code, data_type) in codes.into_iter().zip(data_types) {
            assert_eq!(TypeCode::try_from(data_type).unwrap(), code);
            assert_eq!(DataType::try_from(code).unwrap(), data_type);
        }
        let constants = [RedOp::SUM, RedOp::PROD, RedOp::MAX, RedOp::MIN, RedOp::AVG];
        for (code, op) in (0..).zip([Op::Sum, Op::Prod, Op::Max, Op::Min, Op::Avg]) {
            assert_eq!([RedOp::try_from(op).unwrap(), constants[code as usize]], [RedOp(code); 2]);
            assert_eq!(RedOp(code).built_in(), Some(op));
        }
    }

    #[test]
    fn what_nccl_lacks_is_refused() {
        assert!(TypeCode::try_from(DataType::I16).is_err() && RedOp::try_from(Op::BitOr).is_err());
        assert!(DataType::try_from(TypeCode(12)).is_err() && DataType::try_from(TypeCode(-1)).is_err());
        assert_eq!((RedOp(5).built_in(), RedOp(-1).built_in()), (None, None));
    }
}
