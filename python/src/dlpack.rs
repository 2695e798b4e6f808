//! Reads the tensor in a DLPack capsule. The capsule is kept and not consumed, so it frees the tensor itself.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::slice;

use nccl_stub::DataType;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyCapsule;

use crate::export::{Export, Item, OnDevice, Owner};

// The flags of a versioned tensor.
const READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;

// The values of `DLDeviceType`.
pub const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;

/// The values of `DLDataTypeCode`.
pub mod code {
    pub const INT: u8 = 0;
    pub const UINT: u8 = 1;
    pub const FLOAT: u8 = 2;
    pub const BFLOAT: u8 = 4;
    pub const COMPLEX: u8 = 5;
    pub const BOOL: u8 = 6;
    /// The e4m3 format with no infinities, which is the one that NCCL has.
    pub const FLOAT8_E4M3FN: u8 = 10;
    pub const FLOAT8_E5M2: u8 = 12;
}

/// `DLTensor`, which is also how the unversioned `DLManagedTensor` starts.
#[repr(C)]
pub struct Tensor {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: i32,
    pub dimensions: i32,
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
pub struct Versioned {
    pub major: u32,
    pub minor: u32,
    pub manager: *mut c_void,
    pub deleter: *mut c_void,
    pub flags: u64,
    pub tensor: Tensor,
}

/// Describes an object that has DLPack. The package's `_dlpack.export` gets the capsule and the stream.
pub fn export(object: &Bound<'_, PyAny>) -> PyResult<Export> {
    static EXPORT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let exported = EXPORT.import(object.py(), "nccl_stub._dlpack", "export")?.call1((object,))?;
    let capsule = exported.getattr("capsule")?.cast_into::<PyCapsule>()?;
    let is_familiar: bool = exported.getattr("is_familiar")?.extract()?;
    let (tensor, flags) = if capsule.is_valid_checked(Some(c"dltensor")) {
        // SAFETY: DLPack gives this name to a capsule that holds a live tensor.
        let tensor = unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref() };
        // The old format cannot say that an array is immutable, as JAX's are.
        (tensor, if is_familiar { 0 } else { READ_ONLY })
    } else {
        let pointer = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
        // SAFETY: every version starts with its major number, and the rest is read only if that is ours.
        let versioned = match unsafe { pointer.cast::<u32>().read() } {
            // SAFETY: as above.
            1 => unsafe { pointer.cast::<Versioned>().as_ref() },
            major => return Err(PyBufferError::new_err(format!("its DLPack version is {major}: expected 1"))),
        };
        (&versioned.tensor, versioned.flags)
    };
    if flags & IS_COPY != 0 {
        return Err(PyBufferError::new_err("its library exported a copy"));
    }
    let device = match tensor.device_type {
        CPU | CUDA_HOST => None,
        CUDA | CUDA_MANAGED => Some(OnDevice {
            ordinal: tensor.device_id as usize,
            stream: exported.getattr("stream")?.extract()?,
            is_own_stream: is_familiar,
        }),
        other => {
            return Err(PyBufferError::new_err(format!(
                "its DLPack device type is {other}: expected the host or CUDA"
            )));
        }
    };
    let count = tensor.axes(tensor.shape).iter().product::<i64>() as usize;
    let item = tensor.item();
    Ok(Export {
        address: tensor.data.expose_provenance() + tensor.byte_offset as usize,
        bytes: count * item.map_or(0, Item::size),
        item: item.ok_or_else(|| format!("DLPack type {} of {} x {} bits", tensor.code, tensor.lanes, tensor.bits)),
        is_contiguous: count == 0 || tensor.is_row_major(),
        is_read_only: flags & READ_ONLY != 0,
        device,
        owner: Owner::Object(exported.unbind()),
    })
}

impl Tensor {
    fn axes(&self, numbers: *const i64) -> &[i64] {
        if numbers.is_null() || self.dimensions <= 0 {
            return &[];
        }
        // SAFETY: the shape and the strides each have a number for each dimension, and live as long as the tensor.
        unsafe { slice::from_raw_parts(numbers, self.dimensions as usize) }
    }

    /// Whether the elements lie end to end in C's order, as they do if there are no strides.
    fn is_row_major(&self) -> bool {
        let mut expected_stride = 1;
        for (&length, &stride) in self.axes(self.shape).iter().zip(self.axes(self.strides)).rev() {
            // An axis of one element may have any stride.
            if length != 1 && stride != expected_stride {
                return false;
            }
            expected_stride *= length;
        }
        true
    }

    fn item(&self) -> Option<Item> {
        if self.lanes != 1 || !self.bits.is_multiple_of(8) {
            return None;
        }
        let size = usize::from(self.bits / 8);
        match (self.code, size) {
            (code::INT, _) => Item::number('i', size),
            (code::UINT, _) => Item::number('u', size),
            (code::FLOAT, _) => Item::number('f', size),
            (code::BFLOAT, 2) => Some(Item::Number(DataType::Bf16)),
            (code::COMPLEX, 4 | 8 | 16) => Some(Item::Complex(size)),
            (code::BOOL, 1) => Some(Item::Bool),
            (code::FLOAT8_E4M3FN, 1) => Some(Item::Number(DataType::F8E4M3)),
            (code::FLOAT8_E5M2, 1) => Some(Item::Number(DataType::F8E5M2)),
            _ => None,
        }
    }
}
