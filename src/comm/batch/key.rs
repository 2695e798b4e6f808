//! What pairs a batch's calls across ranks.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::operation::Hasher;

/// Names a call in a [`Batch`](super::Batch): an integer of any type, or text. `7` and `"7"` are different keys.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub(super) Name);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) enum Name {
    Integer(i128),
    Text(String),
}

impl Name {
    pub fn hash_into(&self, hasher: &mut Hasher) {
        match *self {
            // A text starts with its length, whose top bit is clear.
            Self::Integer(small @ 0..=0xffff_ffff) => hasher.word(1 << 63 | small as u64),
            Self::Integer(integer) => {
                hasher.word(u64::MAX);
                hasher.word(integer as u64);
                hasher.word((integer >> 64) as u64);
            }
            Self::Text(ref text) => hasher.text(text),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(integer) => write!(f, "key {integer}"),
            Self::Text(text) => write!(f, "key {text:?}"),
        }
    }
}

macro_rules! keys {
    ($($variant:ident |$key:ident| $name:expr => $($type:ty),*;)*) => {$($(
        impl From<$type> for Key {
            #[inline]
            fn from($key: $type) -> Self {
                Self(Name::$variant($name))
            }
        }
    )*)*};
}

keys! {
    Integer |key| key as i128 => i8, u8, i16, u16, i32, u32, i64, u64, isize, usize;
    Integer |key| key => i128;
    Text |key| key.to_owned() => &str, &String;
    Text |key| key => String;
}
