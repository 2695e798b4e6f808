//! The hash by which ranks compare what is too long for a fingerprint.

/// A hash that is the same in every process and build.
#[inline]
pub(crate) fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    let mix = |hash: u64| (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let hash = mix(words.into_iter().fold(1, |hash, word| mix(hash ^ word).wrapping_add(1)));
    hash ^ hash >> 32
}
