//! NCCL's version numbers.

use std::ffi::c_int;
use std::fmt;

/// A version of NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    /// The 2 of 2.28.9.
    pub major: u32,
    /// The 28 of 2.28.9.
    pub minor: u32,
    /// The 9 of 2.28.9.
    pub patch: u32,
}

impl Version {
    /// The version `major.minor.patch`.
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self { major, minor, patch }
    }

    /// Decodes what `ncclGetVersion` gives. Up to 2.8 the code had only one digit for the minor version.
    pub fn from_code(code: c_int) -> Self {
        let code = u32::try_from(code).unwrap_or(0);
        let scale = if code < 10_000 { 1000 } else { 10_000 };
        Self::new(code / scale, code % scale / 100, code % 100)
    }

    /// The code of a version from 2.9 on.
    pub const fn code(self) -> u32 {
        self.major * 10_000 + self.minor * 100 + self.patch
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_encodings_are_read() {
        for (code, text) in [(2804, "2.8.4"), (20906, "2.9.6"), (23207, "2.32.7"), (30001, "3.0.1"), (-1, "0.0.0")] {
            assert_eq!(Version::from_code(code).to_string(), text);
        }
    }
}
