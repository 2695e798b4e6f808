//! An array as the object that owns it describes it, and how the buffer protocol gives that description.
//!
//! The `dlpack` module gives the same description for DLPack, and `array` decides whether the array can be used.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::fmt;

use nccl_stub::DataType;
use pyo3::ffi;
use pyo3::prelude::*;

/// What an array holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Item {
    Number(DataType),
    /// Bools and complex numbers can be moved, but have no operators. They travel as records, and since no bool has the
    /// size of a complex number, ranks cannot confuse the two.
    Bool,
    /// The size in bytes of both parts together.
    Complex(usize),
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(data_type) => data_type.fmt(f),
            Self::Bool => f.write_str("bool"),
            Self::Complex(size) => write!(f, "complex{}", size * 8),
        }
    }
}

impl Item {
    /// The number whose name is `prefix` and its width in bits, such as `i32`.
    pub fn number(prefix: char, size: usize) -> Option<Self> {
        use DataType::*;
        let family: &[_] = match prefix {
            'i' => &[I8, I16, I32, I64],
            'u' => &[U8, U16, U32, U64],
            _ => &[F16, F32, F64],
        };
        family.iter().copied().find(|data_type| data_type.size() == size).map(Self::Number)
    }

    /// Reads a format of the `struct` module, in this machine's byte order.
    fn from_format(format: &[u8], size: usize) -> Option<Self> {
        let native: &[u8] = if cfg!(target_endian = "little") { b"@=^<" } else { b"@=^>!" };
        match format {
            [order, rest @ ..] if native.contains(order) => Self::from_format(rest, size),
            [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => Self::number('i', size),
            [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => Self::number('u', size),
            [b'e' | b'f' | b'd'] => Self::number('f', size),
            b"?" => Some(Self::Bool),
            b"Zf" | b"Zd" | b"F" | b"D" => Some(Self::Complex(size)),
            _ => None,
        }
    }

    pub fn size(self) -> usize {
        match self {
            Self::Number(data_type) => data_type.size(),
            Self::Bool => 1,
            Self::Complex(size) => size,
        }
    }
}

/// Where a device array is, and the stream that orders its use.
#[derive(Clone, Copy)]
pub struct OnDevice {
    pub ordinal: usize,
    pub stream: usize,
    /// Whether the array's library goes on using this stream, so that its later work waits for ours.
    pub is_own_stream: bool,
}

/// An array as its exporter describes it.
pub struct Export {
    /// The item, or the name of a type that is none of ours.
    pub item: Result<Item, String>,
    pub address: usize,
    pub bytes: usize,
    pub is_contiguous: bool,
    pub is_read_only: bool,
    pub device: Option<OnDevice>,
    pub owner: Owner,
}

/// Keeps an array's memory alive, and at its address.
#[expect(dead_code, reason = "kept for their destructors")]
pub enum Owner {
    Nobody,
    Buffer(HeldBuffer),
    Object(Py<PyAny>),
}

/// A hold on an object's buffer. pyo3's own refuses zero-dimensional arrays and those of `ctypes`.
// The view is boxed because exporters may point its fields at each other.
pub struct HeldBuffer(Box<ffi::Py_buffer>);

// SAFETY: the view is not changed after it is filled, and is released with the GIL held.
unsafe impl Send for HeldBuffer {}
// SAFETY: a shared reference gives access to nothing.
unsafe impl Sync for HeldBuffer {}

impl HeldBuffer {
    /// Describes an object that has the buffer protocol.
    pub fn export(object: &Bound<'_, PyAny>) -> PyResult<Export> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: the object is alive and the view is writable.
        if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_RECORDS_RO) } != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        // SAFETY: the view is filled, and its format is null, which means bytes, or a C string.
        let (format, is_contiguous) = unsafe {
            let format = if view.format.is_null() { c"B" } else { CStr::from_ptr(view.format) };
            (format, ffi::PyBuffer_IsContiguous(&*view, b'C' as c_char) != 0)
        };
        Ok(Export {
            item: Item::from_format(format.to_bytes(), view.itemsize as usize)
                .ok_or_else(|| object.getattr("dtype").map_or(format!("format {format:?}"), |dtype| dtype.to_string())),
            address: view.buf.expose_provenance(),
            bytes: view.len as usize,
            is_contiguous,
            is_read_only: view.readonly != 0,
            device: None,
            owner: Owner::Buffer(Self(view)),
        })
    }
}

impl Drop for HeldBuffer {
    fn drop(&mut self) {
        // SAFETY: the view was filled, and is released once. If Python has shut down, there is nothing to release.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}
