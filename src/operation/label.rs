//! Labels. A call carries a label's hash, and the process keeps the texts, which only messages need.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use super::digest::digest;
use crate::os::lock;

/// Past this many texts, those that no view holds are forgotten.
const MAX_TEXTS: usize = 4096;

/// This process's labels, and those that its peers have told it.
static TEXTS: Mutex<BTreeMap<LabelHash, Arc<str>>> = Mutex::new(BTreeMap::new());

/// Stands for a label in a [`Call`](super::Call). It prints as what follows the call in a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LabelHash(pub u32);

impl LabelHash {
    pub const NONE: Self = Self(0);
    /// The most of a label that is shown. All of it is hashed.
    pub const MAX_TEXT: usize = 256;

    /// The empty label is no label.
    pub fn of(text: &str) -> Self {
        if text.is_empty() { Self::NONE } else { Self((digest(text.bytes().map(u64::from)) as u32).max(1)) }
    }

    /// Keeps `text` for messages, at least while the result is held.
    pub fn remember(self, text: &str) -> Arc<str> {
        // A forked child may have inherited the lock, and joins without it.
        if self == Self::NONE {
            return "".into();
        }
        let mut texts = lock(&TEXTS);
        if texts.len() >= MAX_TEXTS && texts.len().is_power_of_two() {
            texts.retain(|_, text| Arc::strong_count(text) > 1);
        }
        let end = (0..=Self::MAX_TEXT.min(text.len())).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
        texts.entry(self).or_insert_with(|| text[..end].into()).clone()
    }

    pub fn text(self) -> Option<Arc<str>> {
        lock(&TEXTS).get(&self).cloned()
    }
}

impl fmt::Display for LabelHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::NONE {
            return Ok(());
        }
        match self.text() {
            Some(text) => write!(f, " labelled {text:?}"),
            None => write!(f, " labelled #{:08x}", self.0),
        }
    }
}
