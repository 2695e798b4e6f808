//! Reads the [format](super::format), by standing between a type and rmp-serde's deserializer.
//!
//! Nearly every method here passes its call on unchanged, and wraps whatever it hands out so that nested values come
//! through here too. The exceptions count the depth, or look ahead for a nil.

use std::cell::Cell;
use std::marker::PhantomData;
use std::{fmt, io};

use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor,
};

use super::format::{Depth, TooDeep, WRAPPED_NIL};

/// MessagePack's first bytes for nil, and for an extension value of one byte.
const NIL: u8 = 0xc0;
const FIXED_EXTENSION_1: u8 = 0xd4;

pub fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, rmp_serde::decode::Error> {
    let input = SharedInput { bytes, offset: Cell::new(0) };
    let position = DecodePosition { input: &input, depth: Depth::default() };
    T::deserialize(position.wrap(&mut rmp_serde::Deserializer::new(&input)))
}

/// The bytes being decoded. rmp-serde offers no way to look ahead, so it reads through a cursor that this file shares.
struct SharedInput<'a> {
    bytes: &'a [u8],
    offset: Cell<usize>,
}

impl SharedInput<'_> {
    #[inline]
    fn rest(&self) -> &[u8] {
        &self.bytes[self.offset.get()..]
    }

    #[inline]
    fn skip(&self, len: usize) {
        debug_assert!(len <= self.rest().len());
        self.offset.set(self.offset.get() + len);
    }

    /// If the next value is a nil, takes it, and returns how many `Some`s it lies in.
    #[inline]
    fn take_nil(&self) -> Option<u8> {
        match *self.rest() {
            [NIL, ..] => {
                self.skip(1);
                Some(0)
            }
            [FIXED_EXTENSION_1, kind, somes, ..] if kind as i8 == WRAPPED_NIL => {
                self.skip(3);
                Some(somes)
            }
            _ => None,
        }
    }
}

impl io::Read for &SharedInput<'_> {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.rest().read(buffer)?;
        self.skip(len);
        Ok(len)
    }

    #[inline]
    fn read_exact(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        self.rest().read_exact(buffer)?;
        self.skip(buffer.len());
        Ok(())
    }
}

/// Where a value is: in which input, and how deep in the object.
#[derive(Clone, Copy)]
struct DecodePosition<'a> {
    input: &'a SharedInput<'a>,
    depth: Depth,
}

impl<'a> DecodePosition<'a> {
    fn wrap<T>(self, inner: T) -> Decoding<'a, T> {
        Decoding { inner, position: self }
    }

    /// The position one `step` deeper, or an error if that is over the limit.
    fn entering<E: de::Error>(self, step: fn(Depth) -> Result<Depth, TooDeep>) -> Result<Self, E> {
        Ok(Self { depth: step(self.depth).map_err(E::custom)?, ..self })
    }
}

/// A deserializer, a visitor, a seed or an accessor of serde's, with the position of the value that it handles.
struct Decoding<'a, T> {
    inner: T,
    position: DecodePosition<'a>,
}

macro_rules! forward_deserialize {
    ($($method:ident($($name:ident: $type:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $($name: $type,)* visitor: V) -> Result<V::Value, D::Error> {
            self.inner.$method($($name,)* self.position.wrap(visitor))
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Decoding<'_, D> {
    type Error = D::Error;

    forward_deserialize! {
        deserialize_bool() deserialize_char() deserialize_f32() deserialize_f64()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_str() deserialize_string() deserialize_bytes() deserialize_byte_buf()
        deserialize_unit() deserialize_seq() deserialize_map() deserialize_identifier() deserialize_ignored_any()
        deserialize_unit_struct(name: &'static str)
        deserialize_newtype_struct(name: &'static str)
        deserialize_tuple(len: usize)
        deserialize_tuple_struct(name: &'static str, len: usize)
        deserialize_struct(name: &'static str, fields: &'static [&'static str])
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        match self.position.input.take_nil() {
            Some(somes) => NilDeserializer::new(somes, self.position).deserialize_any(visitor),
            None => self.inner.deserialize_any(self.position.wrap(visitor)),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        match self.position.input.take_nil() {
            Some(somes) => NilDeserializer::new(somes, self.position).deserialize_option(visitor),
            None => visitor.visit_some(self.position.entering(Depth::in_wrapper)?.wrap(self.inner)),
        }
    }

    fn is_human_readable(&self) -> bool {
        self.inner.is_human_readable()
    }
}

/// Deserializes a nil that has been read already, and that lies inside `somes` `Some`s.
struct NilDeserializer<'a, E> {
    somes: u8,
    position: DecodePosition<'a>,
    error: PhantomData<E>,
}

impl<'a, E> NilDeserializer<'a, E> {
    fn new(somes: u8, position: DecodePosition<'a>) -> Self {
        Self { somes, position, error: PhantomData }
    }
}

impl<'de, E: de::Error> Deserializer<'de> for NilDeserializer<'_, E> {
    type Error = E;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, E> {
        if self.somes == 0 { visitor.visit_unit() } else { self.deserialize_option(visitor) }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, E> {
        let Some(somes) = self.somes.checked_sub(1) else { return visitor.visit_none() };
        visitor.visit_some(Self::new(somes, self.position.entering(Depth::in_wrapper)?))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _name: &'static str, visitor: V) -> Result<V::Value, E> {
        visitor.visit_newtype_struct(Self::new(self.somes, self.position.entering(Depth::in_wrapper)?))
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit unit_struct seq tuple
        tuple_struct map struct enum identifier ignored_any
    }
}

macro_rules! forward_visit {
    ($($method:ident($type:ty))*) => {$(
        fn $method<E: de::Error>(self, value: $type) -> Result<V::Value, E> {
            self.inner.$method(value)
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Decoding<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    forward_visit! {
        visit_bool(bool) visit_char(char) visit_f32(f32) visit_f64(f64)
        visit_i8(i8) visit_i16(i16) visit_i32(i32) visit_i64(i64) visit_i128(i128)
        visit_u8(u8) visit_u16(u16) visit_u32(u32) visit_u64(u64) visit_u128(u128)
        visit_str(&str) visit_bytes(&[u8])
    }

    fn visit_unit<E: de::Error>(self) -> Result<V::Value, E> {
        self.inner.visit_unit()
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, content: D) -> Result<V::Value, D::Error> {
        self.inner.visit_newtype_struct(self.position.entering(Depth::in_wrapper)?.wrap(content))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, elements: A) -> Result<V::Value, A::Error> {
        self.inner.visit_seq(self.position.entering(Depth::in_container)?.wrap(elements))
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.inner.visit_map(self.position.entering(Depth::in_container)?.wrap(entries))
    }

    fn visit_enum<A: EnumAccess<'de>>(self, variant: A) -> Result<V::Value, A::Error> {
        self.inner.visit_enum(self.position.wrap(variant))
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Decoding<'_, S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(self.position.wrap(deserializer))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Decoding<'_, A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_element_seed(self.position.wrap(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Decoding<'_, A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_key_seed(self.position.wrap(seed))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(self.position.wrap(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, 'a, A: EnumAccess<'de>> EnumAccess<'de> for Decoding<'a, A> {
    type Error = A::Error;
    type Variant = Decoding<'a, A::Variant>;

    /// The variant's name is left to rmp-serde unwrapped. It may have read the name's first byte already, so looking
    /// ahead here would see the wrong byte.
    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self::Variant), A::Error> {
        let (name, content) = self.inner.variant_seed(seed)?;
        Ok((name, self.position.wrap(content)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Decoding<'_, A> {
    type Error = A::Error;

    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(self.position.entering(Depth::in_container)?.wrap(seed))
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, A::Error> {
        self.inner.tuple_variant(len, self.position.wrap(visitor))
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, A::Error> {
        self.inner.struct_variant(fields, self.position.wrap(visitor))
    }
}
