//! Labels. A call carries a label's hash, and the process keeps what each hash means, which only messages need.
//!
//! The number of calls that a rank has abandoned is a part of the label, so that its later calls pair only with
//! those of ranks that have abandoned as many.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};

use super::digest::{Hasher, digest};
use crate::os::lock;

/// Past this many texts, those that no view holds are forgotten.
const MAX_TEXTS: usize = 4096;

/// This process's labels, and those that its peers have told it.
static MEANINGS: Mutex<BTreeMap<LabelHash, Meaning>> = Mutex::new(BTreeMap::new());

/// What a label's hash stands for.
#[derive(Clone)]
struct Meaning {
    text: Arc<str>,
    abandoned: u64,
}

/// Stands for a label in a [`Call`](super::Call). It prints as what follows the call in a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct LabelHash(u64);

impl LabelHash {
    pub const NONE: Self = Self(0);
    /// The most of a label that is shown. All of it is hashed.
    pub const MAX_TEXT: usize = 256;

    /// The hash of the label `text`. An empty text is no label, and no other text has that hash.
    pub fn of(text: &str) -> Self {
        if text.is_empty() {
            return Self::NONE;
        }
        let mut hasher = Hasher::default();
        hasher.text(text);
        Self(hasher.finish()[0].max(1))
    }

    /// What this label becomes on a rank that has abandoned `calls` calls.
    pub fn after_abandoning(self, calls: u64) -> Self {
        // No text is this long, so the result is the hash of no plain label.
        let label = Self(digest([u64::MAX, self.0, calls]).max(1));
        label.remember(&self.text().unwrap_or_default(), calls);
        label
    }

    /// Keeps `text` and the count of `abandoned` calls for messages, at least while the result is held.
    pub fn remember(self, text: &str, abandoned: u64) -> Arc<str> {
        // A forked child may have inherited the lock, and joins without it.
        if self == Self::NONE {
            return "".into();
        }
        let mut meanings = lock(&MEANINGS);
        // Sweeping only at powers of two keeps the cost low when most texts are still held.
        if meanings.len() >= MAX_TEXTS && meanings.len().is_power_of_two() {
            meanings.retain(|_, meaning| Arc::strong_count(&meaning.text) > 1);
        }
        let end = (0..=Self::MAX_TEXT.min(text.len())).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
        meanings.entry(self).or_insert_with(|| Meaning { text: text[..end].into(), abandoned }).text.clone()
    }

    /// The label's text, if this process knows it.
    pub fn text(self) -> Option<Arc<str>> {
        self.meaning().map(|meaning| meaning.text)
    }

    /// How many calls the rank that uses this label has abandoned.
    pub fn abandoned(self) -> u64 {
        self.meaning().map_or(0, |meaning| meaning.abandoned)
    }

    fn meaning(self) -> Option<Meaning> {
        lock(&MEANINGS).get(&self).cloned()
    }
}

impl fmt::Display for LabelHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::NONE {
            return Ok(());
        }
        let Some(Meaning { text, abandoned }) = self.meaning() else { return write!(f, " labelled #{:016x}", self.0) };
        if !text.is_empty() {
            write!(f, " labelled {text:?}")?;
        }
        match abandoned {
            0 => Ok(()),
            1 => f.write_str(" after abandoning 1 request, batch or group"),
            _ => write!(f, " after abandoning {abandoned} requests, batches or groups"),
        }
    }
}
