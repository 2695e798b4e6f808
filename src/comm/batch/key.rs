//! What pairs a batch's calls across ranks.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::operation::Hasher;

/// Names a call in a [`Batch`](super::Batch): an integer of any type, text, or a tuple or an array of keys, such as
/// `(node, feature)`. `7` and `"7"` are different keys.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub(super) KeyValue);

/// The contents of a [`Key`]. Ranks send these to each other to explain a mismatch.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) enum KeyValue {
    Integer(i128),
    Text(String),
    Parts(Vec<KeyValue>),
}

impl KeyValue {
    /// Adds this key to `hasher`. The first word tells the kinds of key apart: a text starts with its length, whose top
    /// bit is clear, and every other kind starts with a word whose top bit is set.
    pub fn hash_into(&self, hasher: &mut Hasher) {
        const SMALL_INTEGER_FLAG: u64 = 1 << 63;
        const LARGE_INTEGER_TAG: u64 = u64::MAX;
        const PARTS_TAG: u64 = u64::MAX - 1;
        match *self {
            // The usual key takes only one word.
            Self::Integer(small @ 0..=0xffff_ffff) => hasher.word(SMALL_INTEGER_FLAG | small as u64),
            Self::Integer(integer) => {
                hasher.word(LARGE_INTEGER_TAG);
                hasher.word(integer as u64);
                hasher.word((integer >> 64) as u64);
            }
            Self::Text(ref text) => hasher.text(text),
            Self::Parts(ref parts) => {
                hasher.word(PARTS_TAG);
                hasher.word(parts.len() as u64);
                for part in parts {
                    part.hash_into(hasher);
                }
            }
        }
    }

    fn text(&self) -> String {
        match self {
            Self::Integer(integer) => integer.to_string(),
            Self::Text(text) => format!("{text:?}"),
            Self::Parts(parts) => format!("({})", Vec::from_iter(parts.iter().map(Self::text)).join(", ")),
        }
    }
}

impl fmt::Display for KeyValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "key {}", self.text())
    }
}

impl<K: Into<Key>> FromIterator<K> for Key {
    fn from_iter<I: IntoIterator<Item = K>>(parts: I) -> Self {
        Self(KeyValue::Parts(parts.into_iter().map(|part| part.into().0).collect()))
    }
}

impl<K: Into<Key>, const N: usize> From<[K; N]> for Key {
    fn from(parts: [K; N]) -> Self {
        Self::from_iter(parts)
    }
}

macro_rules! keys_from_tuples {
    ($(($($part:ident: $type:ident),*))*) => {$(
        impl<$($type: Into<Key>),*> From<($($type,)*)> for Key {
            fn from(($($part,)*): ($($type,)*)) -> Self {
                Self(KeyValue::Parts(vec![$($part.into().0),*]))
            }
        }
    )*};
}

keys_from_tuples! { (a: A, b: B) (a: A, b: B, c: C) (a: A, b: B, c: C, d: D) }

/// Each line reads `Variant |key| conversion => types;`, and implements `From` for each of the types.
macro_rules! keys_from_scalars {
    ($($variant:ident |$key:ident| $name:expr => $($type:ty),*;)*) => {$($(
        impl From<$type> for Key {
            #[inline]
            fn from($key: $type) -> Self {
                Self(KeyValue::$variant($name))
            }
        }
    )*)*};
}

keys_from_scalars! {
    Integer |key| key as i128 => i8, u8, i16, u16, i32, u32, i64, u64, isize, usize;
    Integer |key| key => i128;
    Text |key| key.to_owned() => &str, &String;
    Text |key| key => String;
}
