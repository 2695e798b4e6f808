//! One direction's AES-256-GCM, with the nonces and the change of keys of the Noise protocol framework.

#[cfg(not(feature = "ring"))]
use self::in_rust::Gcm;
#[cfg(feature = "ring")]
use self::with_ring::Gcm;

/// The length of the tag with which a sealed message ends.
pub const TAG: usize = 16;
/// The key changes after this many bytes, which keeps it far inside the limits of GCM.
const BYTES_PER_KEY: u64 = 1 << 36;

/// The length of the tag in a direction that has `cipher`, or that is not encrypted.
pub fn tag_len(cipher: Option<&Cipher>) -> usize {
    if cipher.is_some() { TAG } else { 0 }
}

/// Seals or opens one direction's messages, in order.
pub struct Cipher {
    gcm: Gcm,
    /// How many messages have been sealed or opened.
    messages: u64,
    bytes_under_key: u64,
}

impl Cipher {
    pub fn new(key: &[u8; 32]) -> Self {
        Self { gcm: Gcm::new(key), messages: 0, bytes_under_key: 0 }
    }

    /// Encrypts all but the last [`TAG`] bytes of `message` in place, and writes the tag to those.
    pub fn seal(&mut self, message: &mut [u8]) {
        debug_assert!(message.len() >= TAG);
        self.gcm.seal(nonce(self.messages), message);
        self.count(message.len());
    }

    /// Undoes [`seal`](Self::seal), and returns whether the message was intact.
    pub fn open(&mut self, message: &mut [u8]) -> bool {
        let is_intact = self.gcm.open(nonce(self.messages), message);
        self.count(message.len());
        is_intact
    }

    fn count(&mut self, bytes: usize) {
        self.messages += 1;
        self.bytes_under_key += bytes as u64;
        if self.bytes_under_key >= BYTES_PER_KEY {
            self.change_key();
        }
    }

    /// As in Noise, the next key is 32 zeros encrypted with the highest nonce, which no message uses.
    fn change_key(&mut self) {
        let mut sealed_zeros = [0; 32 + TAG];
        self.gcm.seal(nonce(u64::MAX), &mut sealed_zeros);
        self.gcm = Gcm::new(&std::array::from_fn(|index| sealed_zeros[index]));
        self.bytes_under_key = 0;
    }
}

fn nonce(number: u64) -> [u8; 12] {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&number.to_be_bytes());
    nonce
}

#[cfg(any(test, not(feature = "ring")))]
mod in_rust {
    use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};

    use super::TAG;

    pub struct Gcm(Aes256Gcm);

    impl Gcm {
        pub fn new(key: &[u8; 32]) -> Self {
            Self(Aes256Gcm::new(key.into()))
        }

        pub fn seal(&self, nonce: [u8; 12], message: &mut [u8]) {
            let (text, tag) = message.split_at_mut(message.len() - TAG);
            let made = self.0.encrypt_inout_detached(&nonce.into(), &[], text.into());
            tag.copy_from_slice(&made.expect("a record is far shorter than GCM's limit"));
        }

        pub fn open(&self, nonce: [u8; 12], message: &mut [u8]) -> bool {
            let Some((text, tag)) = message.split_last_chunk_mut::<TAG>() else { return false };
            self.0.decrypt_inout_detached(&nonce.into(), &[], text.into(), &(*tag).into()).is_ok()
        }
    }
}

#[cfg(feature = "ring")]
mod with_ring {
    use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

    use super::TAG;

    pub struct Gcm(LessSafeKey);

    impl Gcm {
        pub fn new(key: &[u8; 32]) -> Self {
            Self(LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("AES-256 takes 32 bytes")))
        }

        pub fn seal(&self, nonce: [u8; 12], message: &mut [u8]) {
            let (text, tag) = message.split_at_mut(message.len() - TAG);
            let made = self.0.seal_in_place_separate_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), text);
            tag.copy_from_slice(made.expect("a record is far shorter than GCM's limit").as_ref());
        }

        pub fn open(&self, nonce: [u8; 12], message: &mut [u8]) -> bool {
            self.0.open_in_place(Nonce::assume_unique_for_key(nonce), Aad::empty(), message).is_ok()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(feature = "ring")]
    fn builds_with_and_without_ring_open_each_others_messages() {
        let key = std::array::from_fn(|index| index as u8);
        let in_rust = in_rust::Gcm::new(&key);
        let with_ring = with_ring::Gcm::new(&key);
        for len in [0, 1, 16, 100, 5000] {
            let plain: Vec<_> = (0..len + TAG).map(|index| index as u8).collect();
            let mut message = plain.clone();
            in_rust.seal(nonce(7), &mut message);
            assert!(with_ring.open(nonce(7), &mut message));
            with_ring.seal(nonce(8), &mut message);
            assert!(in_rust.open(nonce(8), &mut message));
            assert_eq!(message[..len], plain[..len]);
        }
    }

    #[test]
    fn both_ends_change_their_key_at_the_same_message() {
        let [mut sender, mut receiver, mut unchanged] = [(); 3].map(|()| Cipher::new(&[1; 32]));
        sender.bytes_under_key = BYTES_PER_KEY - 1;
        receiver.bytes_under_key = BYTES_PER_KEY - 1;
        for has_first_key in [true, false] {
            let mut message = [9; 4 + TAG];
            sender.seal(&mut message);
            assert_eq!(unchanged.open(&mut message.clone()), has_first_key);
            assert!(receiver.open(&mut message));
            assert_eq!(message[..4], [9; 4]);
        }
    }
}
