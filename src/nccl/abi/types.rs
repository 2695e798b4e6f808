//! NCCL's enums, handles and id. The enums are integers, because a library may use values that we do not know.

use std::ffi::{CStr, c_int, c_void};
use std::{fmt, ptr};

use crate::{DataType, Error, Op, Result};

/// `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
#[must_use]
pub struct ResultCode(pub c_int);

macro_rules! result_codes {
    ($($name:ident $code:literal $text:literal,)*) => {
        impl ResultCode {
            $(#[doc = concat!("Code ", $code, ".")] pub const $name: Self = Self($code);)*

            /// A few words on what the code means.
            pub const fn describe(self) -> &'static CStr {
                match self.0 {
                    $($code => $text,)*
                    _ => c"unknown result code",
                }
            }
        }
    };
}

result_codes! {
    SUCCESS 0 c"no error",
    UNHANDLED_CUDA_ERROR 1 c"a CUDA call failed",
    SYSTEM_ERROR 2 c"a system call failed",
    INTERNAL_ERROR 3 c"internal error",
    INVALID_ARGUMENT 4 c"invalid argument",
    INVALID_USAGE 5 c"invalid usage",
    REMOTE_ERROR 6 c"another rank failed or was lost",
    IN_PROGRESS 7 c"in progress",
    TIMEOUT 8 c"timed out",
}

/// `ncclDataType_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct TypeCode(pub c_int);

impl TypeCode {
    const COUNT: usize = 12;
}

impl TryFrom<DataType> for TypeCode {
    type Error = Error;

    #[inline]
    fn try_from(data_type: DataType) -> Result<Self> {
        if (data_type as usize) < Self::COUNT {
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
        let found = Self::ALL[..TypeCode::COUNT].get(code as usize).copied();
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
    pub const SUM: Self = Self(0);
    /// [`Op::Prod`].
    pub const PROD: Self = Self(1);
    /// [`Op::Max`].
    pub const MAX: Self = Self(2);
    /// [`Op::Min`].
    pub const MIN: Self = Self(3);
    /// [`Op::Avg`].
    pub const AVG: Self = Self(4);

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

/// Where the scalar of a pre-multiplied sum is (`ncclScalarResidence_t`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Residence(pub c_int);

impl Residence {
    /// In device memory, and read each time that the operator is used.
    pub const DEVICE: Self = Self(0);
    /// In host memory, and copied when the operator is made.
    pub const HOST_IMMEDIATE: Self = Self(1);
}

/// `ncclComm_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RawComm(pub *mut c_void);

impl RawComm {
    /// `NCCL_COMM_NULL`.
    pub const NULL: Self = Self(ptr::null_mut());
}

/// A registered window (`ncclWindow_t`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct RawWindow(pub *mut c_void);

/// A CUDA stream (`cudaStream_t` or `CUstream`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RawStream(pub *mut c_void);

impl RawStream {
    /// The default stream, which is also what goes with host buffers.
    pub const DEFAULT: Self = Self(ptr::null_mut());
}

/// `ncclSimInfo_t`, which is only ever pointed to.
#[derive(Debug)]
#[repr(C)]
pub struct SimInfo([u8; 0]);

/// What the ranks of a new communicator must all be given (`ncclUniqueId`). It holds a secret, so `Debug`
/// does not show it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct NcclId(pub [u8; 128]);

impl fmt::Debug for NcclId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("NcclId(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_and_operators_have_nccls_numbers() {
        use DataType::*;
        for (code, data_type) in (0..).zip([I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8E4M3, F8E5M2]) {
            assert_eq!(TypeCode::try_from(data_type).unwrap(), TypeCode(code));
            assert_eq!(DataType::try_from(TypeCode(code)).unwrap(), data_type);
        }
        for (code, op) in (0..).zip([Op::Sum, Op::Prod, Op::Max, Op::Min, Op::Avg]) {
            assert_eq!(RedOp::try_from(op).unwrap(), RedOp(code));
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
