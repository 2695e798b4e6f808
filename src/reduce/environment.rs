//! Shields arithmetic from a host program that changed the thread's floating-point settings.
//!
//! Loading a library built with `-ffast-math`, or `torch.set_flush_denormal`, turns on flush-to-zero.

use super::operator::ElementOperator;

/// While this lives, the thread rounds to nearest even, keeps subnormals and traps nothing.
///
/// The register accesses count as memory accesses, so arithmetic between a load and a store stays inside.
pub(super) struct Standard {
    /// The host program's settings, if they differ from the standard ones and must be put back.
    changed: Option<Register>,
}

impl Standard {
    #[inline(always)]
    pub fn enter() -> Self {
        let found = read();
        if found & !STATUS == STANDARD {
            return Self { changed: None };
        }
        write(STANDARD);
        Self { changed: Some(found) }
    }

    /// Enters the standard settings only if the results of `O` depend on them.
    #[inline(always)]
    pub fn enter_for<O: ElementOperator>() -> Option<Self> {
        if O::ROUNDS { Some(Self::enter()) } else { None }
    }
}

impl Drop for Standard {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(found) = self.changed {
            write(found);
        }
    }
}

pub(super) use register::*;

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub type Register = u32;
    pub const STANDARD: Register = 0x1f80;
    /// The bits that record exceptions and control nothing.
    pub const STATUS: Register = 0x3f;

    #[inline(always)]
    pub fn read() -> Register {
        let mut value = 0;
        // SAFETY: this stores MXCSR in a local variable.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut value, options(nostack, preserves_flags)) };
        value
    }

    #[inline(always)]
    pub fn write(value: Register) {
        // SAFETY: the value is either what Rust expects or what the host had set.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const value, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Register = u64;
    pub const STANDARD: Register = 0;
    pub const STATUS: Register = 0;

    #[inline(always)]
    pub fn read() -> Register {
        let value;
        // SAFETY: this only reads FPCR.
        unsafe { asm!("mrs {}, fpcr", out(reg) value, options(nostack, preserves_flags)) };
        value
    }

    #[inline(always)]
    pub fn write(value: Register) {
        // SAFETY: the value is either what Rust expects or what the host had set.
        unsafe { asm!("msr fpcr, {}", in(reg) value, options(nostack, preserves_flags)) };
    }
}

/// Other processors' settings are left as they are.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Register = u8;
    pub const STANDARD: Register = 0;
    pub const STATUS: Register = 0;

    pub fn read() -> Register {
        STANDARD
    }

    pub fn write(_: Register) {}
}
