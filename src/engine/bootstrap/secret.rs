//! The key that a job's processes share, and the keys and names that are derived from it.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::config::Encryption;

const KEY_BYTES: usize = 32;
const SHA256_BLOCK_BYTES: usize = 64;

/// A key for HMAC-SHA256. Knowing a derived secret tells nothing of the secret that it came from.
#[derive(Clone, Copy, PartialEq)]
pub struct Secret {
    key: [u8; KEY_BYTES],
    /// Which of the connections that this secret admits must be encrypted. Derived secrets inherit the rule.
    encryption: Encryption,
}

impl Secret {
    /// Makes a secret that is as hard to guess as `parts` are.
    pub fn from_text(parts: &[&str]) -> Self {
        let root = Self { key: [0; KEY_BYTES], encryption: Encryption::Never };
        parts.iter().fold(root, |secret, part| secret.derive(part.as_bytes()))
    }

    /// Returns the same key, with another rule for encryption.
    pub fn encrypting(self, encryption: Encryption) -> Self {
        Self { encryption, ..self }
    }

    pub fn encryption(&self) -> Encryption {
        self.encryption
    }

    /// Makes the secret that follows from this one and `bytes`.
    pub fn derive(&self, bytes: &[u8]) -> Self {
        let key = self.mac().chain_update(bytes).finalize().into_bytes().into();
        Self { key, ..*self }
    }

    /// The first bytes of the key. Call it only on a secret that was derived for that purpose.
    pub fn prefix<const N: usize>(&self) -> [u8; N] {
        debug_assert!(N <= KEY_BYTES);
        std::array::from_fn(|index| self.key[index])
    }

    /// The pre-shared key for a connection's key exchange.
    pub fn noise_key(&self) -> [u8; KEY_BYTES] {
        self.derive(b"noise key").key
    }

    /// Starts a message authentication code under this key.
    pub fn mac(&self) -> Hmac<Sha256> {
        // HMAC pads a key with zeros to a block, and the constructor that takes a whole block cannot fail.
        let mut block = [0u8; SHA256_BLOCK_BYTES];
        block[..KEY_BYTES].copy_from_slice(&self.key);
        Hmac::new(&block.into())
    }
}
