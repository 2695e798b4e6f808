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
use crate::dlpack::{Tensor, Versioned};
use crate::error::{OrRaise, integer};
use crate::waiting::wait;

const HOST: i32 = 1;

/// A one-dimensional array in host memory that the other ranks can reach, from `Communicator.alloc_shared`.
///
/// `numpy.asarray`, `torch.from_dlpack` and `memoryview` use it with no copy, and keep it alive.
#[pyclass(frozen, module = "nccl_stub")]
pub struct SharedBuffer(Arc<Array>);

struct Array {
    /// No reference to the bytes is made after `start` is taken.
    _memory: nccl_stub::SharedBuffer<u8>,
    start: usize,
    data_type: DataType,
    /// The shape and the strides, as each protocol has them.
    axis: [isize; 2],
    dlpack_axis: [i64; 2],
}

#[pyfunction]
pub fn alloc_shared(
    py: Python<'_>,
    comm: &Communicator,
    count: &Bound<'_, PyAny>,
    dtype: &str,
) -> PyResult<SharedBuffer> {
    let (count, data_type): (usize, DataType) = (integer("count", count)?, dtype.parse().or_raise(py)?);
    let comm = comm.share(py)?;
    let mut memory = wait(py, move || comm.alloc_shared::<u8>(count.saturating_mul(data_type.size())))?;
    let (start, axis) = (memory.as_mut_ptr().expose_provenance(), [count as isize, data_type.size() as isize]);
    Ok(SharedBuffer(Arc::new(Array { _memory: memory, start, data_type, axis, dlpack_axis: [count as i64, 1] })))
}

/// The `struct` module's format, if it has one, and DLPack's code.
fn spellings(data_type: DataType) -> (Option<&'static CStr>, u8) {
    match data_type {
        I8 => (Some(c"b"), 0),
        I16 => (Some(c"h"), 0),
        I32 => (Some(c"i"), 0),
        I64 => (Some(c"q"), 0),
        U8 => (Some(c"B"), 1),
        U16 => (Some(c"H"), 1),
        U32 => (Some(c"I"), 1),
        U64 => (Some(c"Q"), 1),
        F16 => (Some(c"e"), 2),
        F32 => (Some(c"f"), 2),
        F64 => (Some(c"d"), 2),
        Bf16 => (None, 4),
        F8E4M3 => (None, 10),
        _ => (None, 12),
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
        self.0.axis[0] as usize
    }

    fn __repr__(&self) -> String {
        format!("SharedBuffer({} x {})", self.__len__(), self.0.data_type)
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let Array { start, data_type, axis: axis @ [count, size], .. } = &*this.get().0;
        let refusal = || PyBufferError::new_err(format!("the buffer protocol has no {data_type}: use DLPack"));
        let (format, wants) = (spellings(*data_type).0.ok_or_else(refusal)?, |flag| flags & flag == flag);
        // SAFETY: Python gives a writable view. It holds this object, and so the memory and the axis.
        unsafe {
            if ffi::PyBuffer_FillInfo(
                view,
                this.as_ptr(),
                ptr::with_exposed_provenance_mut(*start),
                count * size,
                0,
                flags,
            ) != 0
            {
                return Err(PyErr::fetch(this.py()));
            }
            // Whoever asks for no format takes bytes, as the view now says.
            if wants(ffi::PyBUF_FORMAT | ffi::PyBUF_ND) {
                ((*view).format, (*view).itemsize) = (format.as_ptr().cast_mut(), *size);
                (*view).shape = axis.as_ptr().cast_mut();
            }
        }
        Ok(())
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        (HOST, 0)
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
            || dl_device.is_some_and(|device| device != (HOST, 0))
            || copy == Some(true)
        {
            return Err(PyBufferError::new_err("a shared buffer is exported only as it is: on the host, with no copy"));
        }
        let array = &self.0;
        let tensor = Tensor {
            data: ptr::with_exposed_provenance_mut(array.start),
            device_type: HOST,
            device_id: 0,
            dimensions: 1,
            code: spellings(array.data_type).1,
            bits: 8 * array.data_type.size() as u8,
            lanes: 1,
            shape: &array.dlpack_axis[0],
            strides: &array.dlpack_axis[1],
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
struct Exported<H>(H, Arc<Array>);

fn export<'py, H: Header>(py: Python<'py>, array: &Arc<Array>, header: H) -> PyResult<Bound<'py, PyAny>> {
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
