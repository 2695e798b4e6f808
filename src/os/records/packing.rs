//! Leaves out the 8-byte words that are zero, as most of a histogram's are. Every other word keeps its bits.
//!
//! Data is cut into groups of 64 words, and the last is filled up with zeros. A packed group is a mask, with a bit set
//! for each word that is not zero, and then those words.

/// The bytes in a word.
const WORD: usize = 8;
/// The words in a group, one for each bit of its mask.
const WORDS: usize = 64;
/// The bytes in a group.
pub const GROUP: usize = WORDS * WORD;

/// The most that `len` bytes can take when they are packed.
pub fn longest(len: usize) -> usize {
    len.div_ceil(GROUP) * (WORD + GROUP)
}

/// Whether a sample of `data` has enough zeros. From one word in eight, packing costs less processor time than the
/// cipher and the kernel would spend on those words, so it pays on a link of any speed.
pub fn looks_sparse(data: &[u8]) -> bool {
    let (words, _) = data.as_chunks::<WORD>();
    if words.len() < WORDS {
        return false;
    }
    // An odd stride visits each field of a histogram's bin in turn.
    let stride = (words.len() / WORDS - 1) | 1;
    let zeros = words.iter().step_by(stride).take(WORDS).filter(|&&word| word == [0; WORD]).count();
    zeros >= WORDS / 8
}

/// Packs `data` into the start of `out`, which is long enough for the [`longest`] result, and returns the packed
/// length.
pub fn pack(data: &[u8], out: &mut [u8]) -> usize {
    debug_assert!(out.len() >= longest(data.len()));
    let (groups, rest) = data.as_chunks::<GROUP>();
    let mut len = 0;
    for group in groups {
        len += pack_group(group, &mut out[len..]);
    }
    if !rest.is_empty() {
        let mut last = [0; GROUP];
        last[..rest.len()].copy_from_slice(rest);
        len += pack_group(&last, &mut out[len..]);
    }
    len
}

/// Packs `group` into the start of `out`, and returns its packed length.
#[inline]
fn pack_group(group: &[u8; GROUP], out: &mut [u8]) -> usize {
    let (words, _) = group.as_chunks::<WORD>();
    let (packed_words, _) = out[..WORD + GROUP].as_chunks_mut::<WORD>();
    let mut mask = mask_of(group);
    packed_words[0] = mask.to_ne_bytes();
    let kept = mask.count_ones() as usize;
    for packed_word in &mut packed_words[1..=kept] {
        *packed_word = words[mask.trailing_zeros() as usize % WORDS];
        // This clears the lowest bit that is set.
        mask &= mask - 1;
    }
    (1 + kept) * WORD
}

/// A bit for each word of `group`, which is set if the word is not zero.
#[inline]
#[cfg_attr(target_arch = "x86_64", expect(unsafe_code))]
fn mask_of(group: &[u8; GROUP]) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { mask_with_avx2(group) };
    }
    portable_mask(group)
}

/// The compiler turns this into vector instructions.
fn portable_mask(group: &[u8; GROUP]) -> u64 {
    let (words, _) = group.as_chunks::<WORD>();
    let bits = words.iter().enumerate().map(|(index, &word)| u64::from(word != [0; WORD]) << index);
    bits.fold(0, |mask, bit| mask | bit)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn mask_with_avx2(group: &[u8; GROUP]) -> u64 {
    use std::arch::x86_64::*;

    let mut zeros = 0;
    for (index, vector) in group.as_chunks::<32>().0.iter().enumerate() {
        let is_zero = _mm256_cmpeq_epi64(bytemuck::cast(*vector), _mm256_setzero_si256());
        zeros |= (_mm256_movemask_pd(_mm256_castsi256_pd(is_zero)) as u64) << (4 * index);
    }
    !zeros
}

/// Gives out the bytes that packed groups stand for, a part at a time.
#[derive(Clone, Copy, Default)]
pub struct Unpacker {
    /// Where the current group starts in the packed form.
    group_start: usize,
    /// How many of the current group's bytes have been given out.
    given: usize,
}

impl Unpacker {
    /// `None` unless the masks in `packed` add up to its length, and to `len` bytes. Nothing later can then go wrong.
    pub fn new(packed: &[u8], len: usize) -> Option<Self> {
        let mut rest = packed;
        for _ in 0..len.div_ceil(GROUP) {
            let (mask, words) = rest.split_first_chunk::<WORD>()?;
            let kept = u64::from_ne_bytes(*mask).count_ones() as usize;
            rest = words.get(kept * WORD..)?;
        }
        if rest.is_empty() { Some(Self::default()) } else { None }
    }

    /// Fills `out` with the next bytes, of which there must be that many.
    pub fn fill(&mut self, packed: &[u8], mut out: &mut [u8]) {
        while !out.is_empty() {
            debug_assert!(self.given < GROUP);
            let len = out.len().min(GROUP - self.given);
            let (part, rest) = out.split_at_mut(len);
            let group = &packed[self.group_start..];
            let packed_len = match part.first_chunk_mut::<GROUP>() {
                Some(whole) => unpack_group(group, whole),
                None => {
                    let mut whole = [0; GROUP];
                    let packed_len = unpack_group(group, &mut whole);
                    part.copy_from_slice(&whole[self.given..self.given + len]);
                    packed_len
                }
            };
            self.given = (self.given + len) % GROUP;
            if self.given == 0 {
                self.group_start += packed_len;
            }
            out = rest;
        }
    }
}

/// Unpacks the group at the start of `packed`, and returns its packed length.
#[inline]
fn unpack_group(packed: &[u8], out: &mut [u8; GROUP]) -> usize {
    let (packed_words, _) = packed.as_chunks::<WORD>();
    let mut mask = u64::from_ne_bytes(packed_words[0]);
    let kept = mask.count_ones() as usize;
    out.fill(0);
    let (words, _) = out.as_chunks_mut::<WORD>();
    for &packed_word in &packed_words[1..=kept] {
        words[mask.trailing_zeros() as usize % WORDS] = packed_word;
        // This clears the lowest bit that is set.
        mask &= mask - 1;
    }
    (1 + kept) * WORD
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_words_whose_bits_are_all_zero_are_left_out() {
        let mut values = [0.0f64; WORDS];
        values[1] = -0.0;
        values[5] = f64::from_bits(0x7ff4_0000_0000_0001);
        values[63] = f64::from_bits(1);
        let group: [u8; GROUP] = bytemuck::cast(values);
        assert_eq!(mask_of(&group), 1 << 1 | 1 << 5 | 1 << 63);
        assert_eq!(portable_mask(&group), mask_of(&group));

        let mut packed = [0; WORD + GROUP];
        assert_eq!(pack(&group, &mut packed), 4 * WORD);
        let mut unpacked = [1; GROUP];
        Unpacker::new(&packed[..4 * WORD], GROUP).unwrap().fill(&packed, &mut unpacked);
        assert_eq!(unpacked, group);
    }

    #[test]
    fn a_mask_with_any_bit_flipped_is_refused() {
        let data: Vec<u64> = (0..3 * WORDS as u64).map(|index| u64::from(index % 9 == 0) * u64::MAX).collect();
        let data: &[u8] = bytemuck::cast_slice(&data);
        let mut packed = vec![0; longest(data.len())];
        let len = pack(data, &mut packed);
        for bit in 0..WORDS {
            let mut damaged = packed[..len].to_vec();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(Unpacker::new(&damaged, data.len()).is_none(), "bit {bit}");
        }
    }
}
