//! Borrows a Python array's memory in place, or says why it cannot be used as it is.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::fmt;
use std::ptr;

use nccl_stub::{DataType, RawBuffer, RawBufferMut};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::{ffi, intern};

use crate::dlpack;
use crate::error::refusal;

/// What an array holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Item {
    Number(DataType),
    /// These two can be moved, but have no operators. Each has sizes of its own, so ranks cannot confuse them.
    Bool,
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

/// Keeps the memory where it is.
#[expect(dead_code, reason = "kept for their destructors")]
pub enum Owner {
    Nobody,
    Buffer(HeldBuffer),
    Object(Py<PyAny>),
}

/// Contiguous memory of a known type.
pub struct Array {
    pub item: Item,
    pub device: Option<OnDevice>,
    address: usize,
    bytes: usize,
    _owner: Owner,
}

impl Array {
    /// Borrows `object` for a communicator on `device`. `role` opens any refusal.
    pub fn new(
        object: &Bound<'_, PyAny>,
        writes: bool,
        device: Option<usize>,
        role: impl fmt::Display,
    ) -> PyResult<Self> {
        let py = object.py();
        let refuse = |why: fmt::Arguments<'_>| refusal(py, format_args!("{role} {why}{}", advice(object)));
        // SAFETY: the object is alive.
        let has_buffer = unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0;
        let export = match has_buffer.then(|| HeldBuffer::export(object)) {
            Some(Ok(export)) => Ok(export),
            // Some device arrays offer a buffer, and then refuse to give it.
            _ if object.hasattr(intern!(py, "__dlpack__"))? => dlpack::export(object),
            Some(failure) => failure,
            None => {
                let (found, expected) = (object.get_type().name()?, "an array with the buffer protocol or DLPack");
                return Err(PyTypeError::new_err(format!(
                    "{role} is of type {found}: expected {expected}{}",
                    advice(object)
                )));
            }
        };
        let export = export.map_err(|cause| match cause.is_instance_of::<pyo3::exceptions::PyException>(py) {
            true => refuse(format_args!("cannot be used in place: {}", cause.value(py))),
            false => cause,
        })?;
        let item = export.item.map_err(|name| {
            refuse(format_args!(
                "holds {name}: expected integers, floats, complex numbers or bools in native byte order"
            ))
        })?;
        if !export.is_contiguous {
            return Err(refuse(format_args!("is not C-contiguous: pass a contiguous array, since none is copied")));
        }
        if writes && export.is_read_only {
            return Err(refuse(format_args!("is read-only: pass a copy")));
        }
        if let Some(OnDevice { ordinal, .. }) = export.device.filter(|place| Some(place.ordinal) != device) {
            let named = device.map_or("no device".into(), |device| format!("device={device}"));
            return Err(refuse(format_args!("is on CUDA device {ordinal}, but the communicator joined with {named}")));
        }
        Ok(Self { item, device: export.device, address: export.address, bytes: export.bytes, _owner: export.owner })
    }

    pub fn addresses(&self) -> std::ops::Range<usize> {
        self.address..self.address + self.bytes
    }

    /// Stands for a buffer that this rank does not use.
    pub fn empty_like(&self) -> Self {
        Self { item: self.item, device: self.device, address: 0, bytes: 0, _owner: Owner::Nobody }
    }
}

/// What to pass in place of a table library's column or table, as the end of a refusal.
#[cold]
fn advice(object: &Bound<'_, PyAny>) -> &'static str {
    let module = object.get_type().module().map(|name| name.to_string()).unwrap_or_default();
    let is_table = || object.getattr("shape").and_then(|shape| shape.len()).is_ok_and(|dimensions| dimensions > 1);
    match module.split('.').next() {
        Some("pandas" | "pyarrow" | "polars") if is_table() => {
            ". In place of a table, pass `numpy.array(table, order=\"C\")`, and read the result from that array"
        }
        Some("pandas") => {
            ". In place of a pandas column, pass `column.to_numpy(copy=True)`, and read the result from that array"
        }
        Some("pyarrow" | "polars") => {
            ". In place of an Arrow column, pass `column.to_numpy(zero_copy_only=False).copy()` or \
             `numpy.array(column)`, and read the result from that array"
        }
        _ => "",
    }
}

macro_rules! lend {
    ($name:ident, $buffer:ident) => {
        pub fn $name(&self) -> nccl_stub::Result<$buffer<'_>> {
            let data_type = if let Item::Number(data_type) = self.item { data_type } else { DataType::U8 };
            let pointer = ptr::with_exposed_provenance_mut::<c_void>;
            // SAFETY: the owner keeps the memory, and `new` checked its device and that what is written may be.
            // As with any call that releases the GIL, the user keeps other threads off it meanwhile.
            let buffer = unsafe {
                match self.device {
                    None => $buffer::host(data_type, pointer(self.address), self.bytes),
                    Some(place) => $buffer::device(data_type, self.address as u64, self.bytes, pointer(place.stream)),
                }
            }?;
            if matches!(self.item, Item::Number(_)) { Ok(buffer) } else { buffer.records(self.item.size()) }
        }
    };
}

impl Array {
    lend!(source, RawBuffer);
    lend!(target, RawBufferMut);
}

/// A hold on an object's buffer. pyo3's own refuses zero-dimensional arrays and those of `ctypes`.
// The view is boxed because exporters may point its fields at each other.
pub struct HeldBuffer(Box<ffi::Py_buffer>);

// SAFETY: the view is not changed after it is filled, and is released with the GIL held.
unsafe impl Send for HeldBuffer {}
// SAFETY: a shared reference gives access to nothing.
unsafe impl Sync for HeldBuffer {}

impl HeldBuffer {
    fn export(object: &Bound<'_, PyAny>) -> PyResult<Export> {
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
