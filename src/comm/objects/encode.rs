//! Writes the [format](super::format), by standing between a value and rmp-serde's serializer.
//!
//! Nearly every method here passes its call on unchanged, and wraps any nested value so that it comes through here too.
//! The exceptions count the depth, or write a nil that lies inside `Some`s.

use serde::ser::{self, Error as _, Serialize, Serializer};

use super::format::{Depth, WRAPPED_NIL};

pub fn to_bytes<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>, rmp_serde::encode::Error> {
    rmp_serde::to_vec_named(&Encoding::new(value, Depth::default()))
}

/// A value, or the serializer for one, with how deep in the object the value lies.
struct Encoding<T> {
    inner: T,
    depth: Depth,
    /// How many `Some`s have been entered since anything was written.
    somes: u8,
}

impl<T> Encoding<T> {
    fn new(inner: T, depth: Depth) -> Self {
        Self { inner, depth, somes: 0 }
    }
}

impl<T: Serialize + ?Sized> Serialize for Encoding<&T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.inner.serialize(Encoding { inner: serializer, depth: self.depth, somes: self.somes })
    }
}

/// The data of a [`WRAPPED_NIL`].
struct SomeCount(u8);

impl Serialize for SomeCount {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&[self.0])
    }
}

/// Passes on the methods for values that have nothing inside them.
macro_rules! forward_scalars {
    ($($method:ident($($name:ident: $type:ty),*);)*) => {$(
        fn $method(self, $($name: $type),*) -> Result<S::Ok, S::Error> {
            self.inner.$method($($name),*)
        }
    )*};
}

/// Passes on the methods that open a container, whose members lie one level deeper.
macro_rules! forward_containers {
    ($($container:ident $method:ident($($name:ident: $type:ty),*);)*) => {$(
        type $container = Encoding<S::$container>;

        fn $method(self, $($name: $type),*) -> Result<Self::$container, S::Error> {
            let depth = self.depth.in_container().map_err(S::Error::custom)?;
            Ok(Encoding::new(self.inner.$method($($name),*)?, depth))
        }
    )*};
}

impl<S: Serializer> Serializer for Encoding<S> {
    type Ok = S::Ok;
    type Error = S::Error;

    forward_scalars! {
        serialize_bool(value: bool);
        serialize_i8(value: i8);
        serialize_i16(value: i16);
        serialize_i32(value: i32);
        serialize_i64(value: i64);
        serialize_i128(value: i128);
        serialize_u8(value: u8);
        serialize_u16(value: u16);
        serialize_u32(value: u32);
        serialize_u64(value: u64);
        serialize_u128(value: u128);
        serialize_f32(value: f32);
        serialize_f64(value: f64);
        serialize_char(value: char);
        serialize_str(value: &str);
        serialize_bytes(value: &[u8]);
        serialize_unit_struct(name: &'static str);
        serialize_unit_variant(name: &'static str, index: u32, variant: &'static str);
    }

    forward_containers! {
        SerializeSeq serialize_seq(len: Option<usize>);
        SerializeTuple serialize_tuple(len: usize);
        SerializeTupleStruct serialize_tuple_struct(name: &'static str, len: usize);
        SerializeTupleVariant serialize_tuple_variant(name: &'static str, index: u32, variant: &'static str, len: usize);
        SerializeMap serialize_map(len: Option<usize>);
        SerializeStruct serialize_struct(name: &'static str, len: usize);
        SerializeStructVariant serialize_struct_variant(name: &'static str, index: u32, variant: &'static str, len: usize);
    }

    fn serialize_unit(self) -> Result<S::Ok, S::Error> {
        if self.somes == 0 {
            return self.inner.serialize_unit();
        }
        self.inner.serialize_newtype_struct(rmp_serde::MSGPACK_EXT_STRUCT_NAME, &(WRAPPED_NIL, SomeCount(self.somes)))
    }

    fn serialize_none(self) -> Result<S::Ok, S::Error> {
        self.serialize_unit()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<S::Ok, S::Error> {
        let depth = self.depth.in_wrapper().map_err(S::Error::custom)?;
        value.serialize(Encoding { inner: self.inner, depth, somes: self.somes + 1 })
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &'static str, value: &T) -> Result<S::Ok, S::Error> {
        let depth = self.depth.in_wrapper().map_err(S::Error::custom)?;
        self.inner.serialize_newtype_struct(name, &Encoding { inner: value, depth, somes: self.somes })
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        index: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<S::Ok, S::Error> {
        let depth = self.depth.in_container().map_err(S::Error::custom)?;
        self.inner.serialize_newtype_variant(name, index, variant, &Encoding::new(value, depth))
    }

    fn is_human_readable(&self) -> bool {
        self.inner.is_human_readable()
    }
}

/// Implements serde's traits for writing the members of an open container.
macro_rules! forward_members {
    ($($container:ident: $($method:ident($($key:ident)?)),*;)*) => {$(
        impl<S: ser::$container> ser::$container for Encoding<S> {
            type Ok = S::Ok;
            type Error = S::Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($key: &'static str,)? value: &T) -> Result<(), S::Error> {
                self.inner.$method($($key,)? &Encoding::new(value, self.depth))
            })*

            fn end(self) -> Result<S::Ok, S::Error> {
                self.inner.end()
            }
        }
    )*};
}

forward_members! {
    SerializeSeq: serialize_element();
    SerializeTuple: serialize_element();
    SerializeTupleStruct: serialize_field();
    SerializeTupleVariant: serialize_field();
    SerializeMap: serialize_key(), serialize_value();
    SerializeStruct: serialize_field(key);
    SerializeStructVariant: serialize_field(key);
}
