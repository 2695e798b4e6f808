//! Borrows a Python array's memory in place, or says why it cannot be used as it is.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fmt;
use std::ptr;

use nccl_stub::{DataType, RawBuffer, RawBufferMut};
use pyo3::exceptions::{PyException, PyTypeError};
use pyo3::prelude::*;
use pyo3::{ffi, intern};

use crate::dlpack;
use crate::error::refusal;
use crate::export::{Export, HeldBuffer, Item, OnDevice, Owner};

/// What a call does with an array.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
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
        access: Access,
        device: Option<usize>,
        role: impl fmt::Display,
    ) -> PyResult<Self> {
        let export = export_of(object, &role)?;
        let refuse = |why: fmt::Arguments<'_>| refusal_of(object, &role, why);
        let item = export.item.map_err(|name| {
            refuse(format_args!(
                "holds {name}: expected integers, floats, complex numbers or bools in native byte order"
            ))
        })?;
        if !export.is_contiguous {
            return Err(refuse(format_args!("is not C-contiguous: pass a contiguous array, since none is copied")));
        }
        if access == Access::Write && export.is_read_only {
            return Err(refuse(format_args!("is read-only: pass a copy")));
        }
        if let Some(OnDevice { ordinal, .. }) = export.device
            && Some(ordinal) != device
        {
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

/// Asks `object` to describe its memory, through the buffer protocol or else through DLPack.
#[inline]
fn export_of(object: &Bound<'_, PyAny>, role: &impl fmt::Display) -> PyResult<Export> {
    let py = object.py();
    // SAFETY: the object is alive.
    let has_buffer = unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0;
    let from_buffer = if has_buffer { Some(HeldBuffer::export(object)) } else { None };
    let export = match from_buffer {
        Some(Ok(export)) => Ok(export),
        // Some device arrays offer a buffer, and then refuse to give it.
        _ if object.hasattr(intern!(py, "__dlpack__"))? => dlpack::export(object),
        Some(failure) => failure,
        None => {
            let found = object.get_type().name()?;
            let expected = "an array with the buffer protocol or DLPack";
            let message = format!("{role} is of type {found}: expected {expected}{}", advice(object));
            return Err(PyTypeError::new_err(message));
        }
    };
    export.map_err(|cause| {
        // `KeyboardInterrupt` and its kin say nothing of the array, and pass as they are.
        if cause.is_instance_of::<PyException>(py) {
            refusal_of(object, role, format_args!("cannot be used in place: {}", cause.value(py)))
        } else {
            cause
        }
    })
}

fn refusal_of(object: &Bound<'_, PyAny>, role: &impl fmt::Display, why: fmt::Arguments<'_>) -> PyErr {
    refusal(object.py(), format_args!("{role} {why}{}", advice(object)))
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

/// Declares a method that gives the array's memory to the crate, as a buffer of the type `$buffer`.
macro_rules! as_buffer {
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
    as_buffer!(as_source, RawBuffer);
    as_buffer!(as_target, RawBufferMut);
}
