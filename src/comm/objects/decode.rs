//! Reads the [format](super::format), by standing between a type and rmp-serde's deserializer.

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
    let input = Input { bytes, position: Cell::new(0) };
    let place = Place { input: &input, depth: Depth::default() };
    T::deserialize(place.holding(&mut rmp_serde::Deserializer::new(&input)))
}

/// Shared with rmp-serde, which offers no way to look ahead.
struct Input<'a> {
    bytes: &'a [u8],
    position: Cell<usize>,
}

impl Input<'_> {
    #[inline]
    fn rest(&self) -> &[u8] {
        &self.bytes[self.position.get()..]
    }

    #[inline]
    fn skip(&self, len: usize) {
        self.position.set(self.position.get() + len);
    }

    /// If the next value is a nil, takes it, and says how many `Some`s it lies in.
    #[inline]
    fn take_nil(&self) -> Option<u8> {
        let (len, somes) = match *self.rest() {
            [NIL, ..] => (1, 0),
            [FIXED_EXTENSION_1, kind, somes, ..] if kind as i8 == WRAPPED_NIL => (3, somes),
            _ => return None,
        };
        self.skip(len);
        Some(somes)
    }
}

impl io::Read for &Input<'_> {
    #[inline]
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        self.rest().read(room).inspect(|&len| self.skip(len))
    }

    #[inline]
    fn read_exact(&mut self, room: &mut [u8]) -> io::Result<()> {
        self.rest().read_exact(room).inspect(|()| self.skip(room.len()))
    }
}

#[derive(Clone, Copy)]
struct Place<'a> {
    input: &'a Input<'a>,
    depth: Depth,
}

impl<'a> Place<'a> {
    fn holding<T>(self, inner: T) -> At<'a, T> {
        At { inner, place: self }
    }

    fn entering<E: de::Error>(self, step: fn(Depth) -> Result<Depth, TooDeep>) -> Result<Self, E> {
        Ok(Self { depth: step(self.depth).map_err(E::custom)?, ..self })
    }
}

/// Any of serde's parties to a deserialization, with its place in the object.
struct At<'a, T> {
    inner: T,
    place: Place<'a>,
}

macro_rules! requests {
    ($($method:ident($($name:ident: $type:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $($name: $type,)* visitor: V) -> Result<V::Value, D::Error> {
            self.inner.$method($($name,)* self.place.holding(visitor))
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for At<'_, D> {
    type Error = D::Error;

    requests! {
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
        match self.place.input.take_nil() {
            Some(somes) => Nil::new(somes, self.place).deserialize_any(visitor),
            None => self.inner.deserialize_any(self.place.holding(visitor)),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        match self.place.input.take_nil() {
            Some(somes) => Nil::new(somes, self.place).deserialize_option(visitor),
            None => visitor.visit_some(self.place.entering(Depth::in_wrapper)?.holding(self.inner)),
        }
    }

    fn is_human_readable(&self) -> bool {
        self.inner.is_human_readable()
    }
}

/// A nil that has been read, inside that many `Some`s.
struct Nil<'a, E> {
    somes: u8,
    place: Place<'a>,
    error: PhantomData<E>,
}

impl<'a, E> Nil<'a, E> {
    fn new(somes: u8, place: Place<'a>) -> Self {
        Self { somes, place, error: PhantomData }
    }
}

impl<'de, E: de::Error> Deserializer<'de> for Nil<'_, E> {
    type Error = E;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, E> {
        if self.somes == 0 { visitor.visit_unit() } else { self.deserialize_option(visitor) }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, E> {
        let Some(somes) = self.somes.checked_sub(1) else { return visitor.visit_none() };
        visitor.visit_some(Self::new(somes, self.place.entering(Depth::in_wrapper)?))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _name: &'static str, visitor: V) -> Result<V::Value, E> {
        visitor.visit_newtype_struct(Self::new(self.somes, self.place.entering(Depth::in_wrapper)?))
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit unit_struct seq tuple
        tuple_struct map struct enum identifier ignored_any
    }
}

macro_rules! scalars {
    ($($method:ident($type:ty))*) => {$(
        fn $method<E: de::Error>(self, value: $type) -> Result<V::Value, E> {
            self.inner.$method(value)
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for At<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    scalars! {
        visit_bool(bool) visit_char(char) visit_f32(f32) visit_f64(f64)
        visit_i8(i8) visit_i16(i16) visit_i32(i32) visit_i64(i64) visit_i128(i128)
        visit_u8(u8) visit_u16(u16) visit_u32(u32) visit_u64(u64) visit_u128(u128)
        visit_str(&str) visit_bytes(&[u8])
    }

    fn visit_unit<E: de::Error>(self) -> Result<V::Value, E> {
        self.inner.visit_unit()
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, content: D) -> Result<V::Value, D::Error> {
        self.inner.visit_newtype_struct(self.place.entering(Depth::in_wrapper)?.holding(content))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, elements: A) -> Result<V::Value, A::Error> {
        self.inner.visit_seq(self.place.entering(Depth::in_container)?.holding(elements))
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.inner.visit_map(self.place.entering(Depth::in_container)?.holding(entries))
    }

    fn visit_enum<A: EnumAccess<'de>>(self, variant: A) -> Result<V::Value, A::Error> {
        self.inner.visit_enum(self.place.holding(variant))
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for At<'_, S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(self.place.holding(deserializer))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for At<'_, A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_element_seed(self.place.holding(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for At<'_, A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_key_seed(self.place.holding(seed))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(self.place.holding(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, 'a, A: EnumAccess<'de>> EnumAccess<'de> for At<'a, A> {
    type Error = A::Error;
    type Variant = At<'a, A::Variant>;

    /// The name is left to rmp-serde, which may have read its first byte already.
    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self::Variant), A::Error> {
        let (name, content) = self.inner.variant_seed(seed)?;
        Ok((name, self.place.holding(content)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for At<'_, A> {
    type Error = A::Error;

    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(self.place.entering(Depth::in_container)?.holding(seed))
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, A::Error> {
        self.inner.tuple_variant(len, self.place.holding(visitor))
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, A::Error> {
        self.inner.struct_variant(fields, self.place.holding(visitor))
    }
}
