//! NCCL's enums, handles and id. The enums are integers, because a library may use values that we do not know.

use std::ffi::{CStr, c_int, c_void};
use std::{fmt, ptr};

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

macro_rules! constants {
    ($type:ident: $($name:ident $c_name:ident $code:literal,)*) => {
        impl $type {
            $(#[doc = concat!("`", stringify!($c_name), "`.")] pub const $name: Self = Self($code);)*
        }
    };
}

constants! { TypeCode:
    I8 ncclInt8 0,
    U8 ncclUint8 1,
    I32 ncclInt32 2,
    U32 ncclUint32 3,
    I64 ncclInt64 4,
    U64 ncclUint64 5,
    F16 ncclFloat16 6,
    F32 ncclFloat32 7,
    F64 ncclFloat64 8,
    BF16 ncclBfloat16 9,
    F8E4M3 ncclFloat8e4m3 10,
    F8E5M2 ncclFloat8e5m2 11,
}

/// `ncclRedOp_t`: a built-in operator, or a pre-multiplied sum that belongs to one communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct OpCode(pub c_int);

constants! { OpCode:
    SUM ncclSum 0,
    PROD ncclProd 1,
    MAX ncclMax 2,
    MIN ncclMin 3,
    AVG ncclAvg 4,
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

/// A CUDA stream (`cudaStream_t` or `CUstream`). Any thread may use it, but a default stream means that thread's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RawStream(pub *mut c_void);

impl RawStream {
    /// The default stream, which is also what goes with host buffers.
    pub const DEFAULT: Self = Self(ptr::null_mut());
}

// SAFETY: the pointer is a name that only the driver follows, and the driver's streams belong to no thread.
#[allow(unsafe_code)]
unsafe impl Send for RawStream {}
// SAFETY: as for `Send`.
#[allow(unsafe_code)]
unsafe impl Sync for RawStream {}

/// `ncclSimInfo_t`, which is only ever pointed to.
#[derive(Debug)]
#[repr(C)]
pub struct SimInfo([u8; 0]);

/// Some of a communicator's ranks, in the device API (`ncclTeam_t`).
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs, reason = "the fields are NCCL's")]
pub struct Team {
    pub ranks: c_int,
    pub rank: c_int,
    pub stride: c_int,
}

/// `ncclMultimemHandle_t`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Multimem(pub *mut c_void);

/// What a rank waits for from one peer (`ncclWaitSignalDesc_t`).
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs, reason = "the fields are NCCL's")]
pub struct AwaitedSignal {
    pub count: c_int,
    pub peer: c_int,
    pub signal: c_int,
    pub context: c_int,
}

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

/// An id is its bytes in hexadecimal, in every format.
#[cfg(feature = "serde")]
impl serde::Serialize for NcclId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&hex::encode(self.0))
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for NcclId {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        hex::FromHex::from_hex(String::deserialize(deserializer)?).map(Self).map_err(serde::de::Error::custom)
    }
}
