//! MessagePack, with two things that rmp-serde lacks: a limit on every kind of nesting, and options within options.
//!
//! MessagePack writes `Some(x)` as `x`, and both `None` and `()` as nil. So a nil that lies directly inside one or
//! more `Some`s goes as an extension value, whose one byte says how many. All other values are written as usual.

use std::fmt;

/// The extension type that stands for a nil inside `Some`s.
pub const WRAPPED_NIL: i8 = 0x53;

/// The most sequences, maps, structs and variants that may lie within each other.
const MAX_CONTAINERS: u16 = 256;
/// The most `Some`s and newtypes that may lie directly within each other. They take no bytes, so the input's length
/// does not bound them.
const MAX_WRAPPERS: u8 = 32;

/// How deep in an object a value lies.
#[derive(Clone, Copy, Default)]
pub struct Depth {
    /// How many sequences, maps, structs and variants lie around the value.
    containers: u16,
    /// How many `Some`s and newtypes lie between the value and the innermost container.
    wrappers: u8,
}

/// The error for a value that is nested over either limit.
pub struct TooDeep;

impl Depth {
    pub fn in_container(self) -> Result<Self, TooDeep> {
        if self.containers == MAX_CONTAINERS {
            return Err(TooDeep);
        }
        Ok(Self { containers: self.containers + 1, wrappers: 0 })
    }

    pub fn in_wrapper(self) -> Result<Self, TooDeep> {
        if self.wrappers == MAX_WRAPPERS {
            return Err(TooDeep);
        }
        Ok(Self { wrappers: self.wrappers + 1, ..self })
    }
}

impl fmt::Display for TooDeep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "it is nested over the limit of {MAX_CONTAINERS} levels, or of {MAX_WRAPPERS} options and newtypes in a row"
        )
    }
}
