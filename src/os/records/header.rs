//! What comes before a record's body.

use bytemuck::{Pod, Zeroable};

use super::{Records, packing};

/// The lengths of a record's parts, in the byte order that the handshake found both ends to have.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// How many of the writer's bytes the body starts with, as they are.
    pub literal: u32,
    /// How many more of the writer's bytes follow those, in packed form.
    pub unpacked: u32,
    /// The length of that packed form.
    pub packed: u32,
}

impl Header {
    pub const LEN: usize = size_of::<Self>();

    /// How many of the writer's bytes the record carries.
    pub fn carried(&self) -> usize {
        self.literal as usize + self.unpacked as usize
    }

    /// The length of the body, without any tag.
    pub fn body_len(&self) -> usize {
        self.literal as usize + self.packed as usize
    }

    /// Whether a writer could have made this header. A write's head and its data each take up to the limit, so a length
    /// may reach twice that.
    pub fn is_valid(&self) -> bool {
        let lengths = [self.literal, self.unpacked, self.packed];
        lengths.iter().all(|&len| len as usize <= 2 * Records::LONGEST_LIMIT)
            && self.carried() > 0
            && self.body_len() > 0
            && self.packed as usize <= packing::longest(self.unpacked as usize)
            && (self.packed == 0) == (self.unpacked == 0)
    }
}
