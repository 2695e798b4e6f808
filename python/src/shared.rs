//! Shared buffers, offered through the buffer protocol and DLPack.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use nccl_stub::DataType::{self, *};
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::communicator::Communicator;
use crate::dlpack::{CPU, Tensor, Versioned, code};
use crate::error::{OrRaise, integer};
use crate::waiting::wait;

/// A one-dimensional array in host memory that the other ranks can reach, from `Communicator.alloc_shared`.
///
/// `numpy.asarray`, `torch.from_dlpack` and `memoryview` use it with no copy, and keep it alive.
#[pyclass(frozen, module = "nccl_stub")]
pub struct SharedBuffer(Arc<SharedArray>);

struct SharedArray {
    /// No reference to the bytes is made after `start` is taken.
    _memory: nccl_stub::SharedBuffer<u8>,
    start: usize,
    data_type: DataType,
    /// The number of elements. The buffer protocol's views point to this field as their shape.
    len: isize,
    /// DLPack's tensors point to these two fields. Its strides count elements.
    dlpack_len: i64,
    dlpack_stride: i64,
}

#[pyfunction]
pub fn alloc_shared(
    py: Python<'_>,
    comm: &Communicator,
    count: &Bound<'_, PyAny>,
    dtype: &str,
) -> PyResult<SharedBuffer> {
    let count: usize = integer("count", count)?;
    let data_type: DataType = dtype.parse().or_raise(py)?;
    let comm = comm.share(py)?;
    let mut memory = wait(py, move || comm.alloc_shared::<u8>(count.saturating_mul(data_type.size())))?;
    let start = memory.as_mut_ptr().expose_provenance();
    Ok(SharedBuffer(Arc::new(SharedArray {
        _memory: memory,
        start,
        data_type,
        len: count as isize,
        dlpack_len: count as i64,
        dlpack_stride: 1,
    })))
}

/// The format of the `struct` module for a type, if it has one.
fn struct_format(data_type: DataType) -> Option<&'static CStr> {
    Some(match data_type {
        I8 => c"b",
        I16 => c"h",
        I32 => c"i",
        I64 => c"q",
        U8 => c"B",
        U16 => c"H",
        U32 => c"I",
        U64 => c"Q",
        F16 => c"e",
        F32 => c"f",
        F64 => c"d",
        _ => return None,
    })
}

fn dlpack_code(data_type: DataType) -> u8 {
    match data_type {
        I8 | I16 | I32 | I64 => code::INT,
        U8 | U16 | U32 | U64 => code::UINT,
        F16 | F32 | F64 => code::FLOAT,
        Bf16 => code::BFLOAT,
        F8E4M3 => code::FLOAT8_E4M3FN,
        _ => code::FLOAT8_E5M2,
    }
}

#[pymethods]
impl SharedBuffer {
    /// The type of the elements, such as "f32".
    #[getter]
    fn dtype(&self) -> String {
        self.0.data_type.to_string()
    }

    fn __len__(&self) -> usize {
        self.0.len as usize
    }

    fn __repr__(&self) -> String {
        format!("SharedBuffer({} x {})", self.__len__(), self.0.data_type)
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        const TYPED: c_int = ffi::PyBUF_FORMAT | ffi::PyBUF_ND;
        let SharedArray { start, data_type, len, .. } = &*this.get().0;
        let Some(format) = struct_format(*data_type) else {
            return Err(PyBufferError::new_err(format!("the buffer protocol has no {data_type}: use DLPack")));
        };
        let start = ptr::with_exposed_provenance_mut(*start);
        let item_size = data_type.size() as isize;
        let is_read_only = 0;
        // SAFETY: Python gives a writable view. The view holds this object, and so the memory and the length.
        unsafe {
            if ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len * item_size, is_read_only, flags) != 0 {
                return Err(PyErr::fetch(this.py()));
            }
            // The view now describes bytes, which is right for a consumer that asks for no format.
            if flags & TYPED == TYPED {
                (*view).format = format.as_ptr().cast_mut();
                (*view).itemsize = item_size;
                (*view).shape = ptr::from_ref(len).cast_mut();
            }
        }
        Ok(())
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        (CPU, 0)
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if stream.is_some_and(|stream| stream != -1)
            || dl_device.is_some_and(|device| device != (CPU, 0))
            || copy == Some(true)
        {
            return Err(PyBufferError::new_err("a shared buffer is exported only as it is: on the host, with no copy"));
        }
        let array = &self.0;
        let tensor = Tensor {
            data: ptr::with_exposed_provenance_mut(array.start),
            device_type: CPU,
            device_id: 0,
            dimensions: 1,
            code: dlpack_code(array.data_type),
            bits: 8 * array.data_type.size() as u8,
            lanes: 1,
            shape: &array.dlpack_len,
            strides: &array.dlpack_stride,
            byte_offset: 0,
        };
        let manager = ptr::null_mut();
        match max_version {
            Some((1.., _)) => export(
                py,
                array,
                Versioned { major: 1, minor: 1, manager, deleter: delete::<Versioned> as _, flags: 0, tensor },
            ),
            _ => export(py, array, Unversioned { tensor, manager, deleter: delete::<Unversioned> as _ }),
        }
    }
}

/// `DLManagedTensor`.
#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    manager: *mut c_void,
    deleter: *mut c_void,
}

/// One of DLPack's two headers, and the name of a capsule that holds one.
trait Header {
    const CAPSULE: &CStr;
}

impl Header for Unversioned {
    const CAPSULE: &CStr = c"dltensor";
}

impl Header for Versioned {
    const CAPSULE: &CStr = c"dltensor_versioned";
}

/// A header, followed by what it points into.
#[repr(C)]
struct Exported<H>(H, Arc<SharedArray>);

fn export<'py, H: Header>(py: Python<'py>, array: &Arc<SharedArray>, header: H) -> PyResult<Bound<'py, PyAny>> {
    let exported = Box::into_raw(Box::new(Exported(header, array.clone())));
    // SAFETY: the name is static, and the capsule or its consumer frees the box.
    unsafe {
        Bound::from_owned_ptr_or_err(
            py,
            ffi::PyCapsule_New(exported.cast(), H::CAPSULE.as_ptr(), Some(delete_unused::<H>)),
        )
    }
}

unsafe extern "C" fn delete<H>(exported: *mut Exported<H>) {
    // SAFETY: DLPack calls this once, with the pointer that `export` made.
    drop(unsafe { Box::from_raw(exported) });
}

/// A consumer renames the capsule, and then calls the deleter itself.
unsafe extern "C" fn delete_unused<H: Header>(capsule: *mut ffi::PyObject) {
    // SAFETY: a capsule that still has its name still owns the pointer.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, H::CAPSULE.as_ptr()) == 1 {
            delete::<H>(ffi::PyCapsule_GetPointer(capsule, H::CAPSULE.as_ptr()).cast());
        }
    }
}
