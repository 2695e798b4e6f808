//! Numbers, and arrays of them, that are reduced by value.

use crate::{DataType, Element};

/// What the built-in operators take: an [`Element`], `usize`, `isize`, `bool`, or an array of values.
///
/// An array is reduced element by element. All but `bool` can also be the elements of a buffer.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is no number, `bool` or array of them, so an `Op` cannot reduce it",
    note = "for a struct, use `all_reduce_in_place` with a closure, or `all_reduce_object`"
)]
pub trait Value: Copy + sealed::Encode {}

#[diagnostic::do_not_recommend]
impl<T: Copy + sealed::Encode> Value for T {}

pub(super) mod sealed {
    /// How a [`Value`](super::Value) is turned into an element of a buffer, and back.
    pub trait Encode {
        /// The form that is sent, which consists of one or more numbers of the type `LANE`.
        type Wire: bytemuck::Pod + Encode;
        /// The data type that an operator works on: `f32` for both `f32` and `[f32; 2]`.
        const LANE: crate::DataType;
        /// Whether the numbers stand for `bool`s, which cannot be summed or averaged.
        const IS_BOOL: bool = false;

        fn to_wire(self) -> Self::Wire;
        fn from_wire(wire: Self::Wire) -> Self;
    }
}

use sealed::Encode;

macro_rules! sent_as_it_is {
    ($([$($generics:tt)*] $type:ty => $lane:expr;)*) => {$(
        impl<$($generics)*> Encode for $type {
            type Wire = Self;
            const LANE: DataType = $lane;

            fn to_wire(self) -> Self {
                self
            }

            fn from_wire(wire: Self) -> Self {
                wire
            }
        }
    )*};
}

sent_as_it_is! {
    [T: Element] T => T::DATA_TYPE;
    [] usize => if usize::BITS == 64 { DataType::U64 } else { DataType::U32 };
    [] isize => if isize::BITS == 64 { DataType::I64 } else { DataType::I32 };
}

impl Encode for bool {
    type Wire = u8;
    const LANE: DataType = DataType::U8;
    const IS_BOOL: bool = true;

    fn to_wire(self) -> u8 {
        self.into()
    }

    fn from_wire(wire: u8) -> Self {
        wire != 0
    }
}

impl<T: Encode, const N: usize> Encode for [T; N] {
    type Wire = [T::Wire; N];
    const LANE: DataType = T::LANE;
    const IS_BOOL: bool = T::IS_BOOL;

    fn to_wire(self) -> Self::Wire {
        self.map(T::to_wire)
    }

    fn from_wire(wire: Self::Wire) -> Self {
        wire.map(T::from_wire)
    }
}
