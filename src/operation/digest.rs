//! The hash by which ranks compare what is too long for a fingerprint.
//!
//! It is SHA-256, so that no pattern in labels, counts or keys makes two of them agree more often than chance does.

use sha2::{Digest, Sha256};

/// Hashes a sequence of fields, in the same way in every process and build.
#[derive(Default)]
pub(crate) struct Hasher(Sha256);

impl Hasher {
    #[inline]
    pub fn word(&mut self, word: u64) {
        self.0.update(word.to_le_bytes());
    }

    /// The length goes first, so that a text cannot run on into the next field.
    pub fn text(&mut self, text: &str) {
        self.word(text.len() as u64);
        self.0.update(text);
    }

    pub fn finish(self) -> [u64; 4] {
        let bytes: [u8; 32] = self.0.finalize().into();
        bytemuck::cast::<_, [[u8; 8]; 4]>(bytes).map(u64::from_le_bytes)
    }
}

/// The first 64 bits of the hash of `words`.
pub(crate) fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    let mut hasher = Hasher::default();
    for word in words {
        hasher.word(word);
    }
    hasher.finish()[0]
}
