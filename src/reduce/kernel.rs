//! Chooses the kernel for an operator by the instructions that this processor has.

use super::environment;
use super::operator::{Combine, ElementOperator, elements};

/// Instructions that this processor is known to have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct InstructionSet(InstructionLevel);

/// The sets of instructions for which there are kernels. A processor that has one has all those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum InstructionLevel {
    /// The plain definitions, vectorised by the compiler with what the build target guarantees.
    #[cfg_attr(all(target_arch = "aarch64", not(test)), expect(dead_code, reason = "every processor has NEON"))]
    Baseline,
    #[cfg(target_arch = "aarch64")]
    Neon,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    /// AVX-512 of Ice Lake, Zen 4 or later, where 64-byte vectors cost little or none of the clock.
    #[cfg(target_arch = "x86_64")]
    Wide,
}

impl InstructionSet {
    #[cfg(test)]
    pub const BASELINE: Self = Self(InstructionLevel::Baseline);

    #[inline]
    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            let has_avx512 = is_x86_feature_detected!("avx512vl") && is_x86_feature_detected!("avx512dq");
            // No kernel uses VBMI2, but only recent processors have it.
            let is_recent = is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vbmi2");
            if !has_avx512 {
                return Self(InstructionLevel::Avx2);
            }
            return Self(if is_recent { InstructionLevel::Wide } else { InstructionLevel::Avx512 });
        }
        #[cfg(target_arch = "aarch64")]
        return Self(InstructionLevel::Neon);
        #[cfg(not(target_arch = "aarch64"))]
        Self(InstructionLevel::Baseline)
    }

    /// Every set that this processor can run. The first call tells whoever runs the tests which those are.
    #[cfg(test)]
    pub fn available() -> Vec<Self> {
        use std::io::Write;

        static TOLD: std::sync::Once = std::sync::Once::new();
        let all = [
            InstructionLevel::Baseline,
            #[cfg(target_arch = "aarch64")]
            InstructionLevel::Neon,
            #[cfg(target_arch = "x86_64")]
            InstructionLevel::Avx2,
            #[cfg(target_arch = "x86_64")]
            InstructionLevel::Avx512,
            #[cfg(target_arch = "x86_64")]
            InstructionLevel::Wide,
        ];
        let (present, absent): (Vec<_>, Vec<_>) = all.into_iter().partition(|&level| level <= Self::best().0);
        TOLD.call_once(|| {
            let line = format!("kernels tested: {present:?}; not tested, as this processor lacks them: {absent:?}\n");
            // The test harness would hide what `eprintln!` prints.
            std::io::stderr().write_all(line.as_bytes()).unwrap();
        });
        present.into_iter().map(Self).collect()
    }

    /// A kernel that combines each element of `left` with the matching element of `right`.
    pub fn pairwise<O: ElementOperator>(self) -> Combine {
        self.kernel::<O, false>()
    }

    /// A kernel whose `right` is a single element.
    pub fn broadcast<O: ElementOperator>(self) -> Combine {
        self.kernel::<O, true>()
    }

    fn kernel<O: ElementOperator, const BROADCAST: bool>(self) -> Combine {
        match self.0 {
            InstructionLevel::Baseline => baseline::<O, BROADCAST>,
            #[cfg(target_arch = "aarch64")]
            InstructionLevel::Neon => super::neon::kernel::<O, BROADCAST>,
            #[cfg(target_arch = "x86_64")]
            InstructionLevel::Wide if const { O::WIDE.is_some() && !BROADCAST } => super::wide::kernel::<O>,
            #[cfg(target_arch = "x86_64")]
            InstructionLevel::Avx512 | InstructionLevel::Wide => super::vector::best::<O, BROADCAST>(),
            #[cfg(target_arch = "x86_64")]
            InstructionLevel::Avx2 => super::vector::avx2::<O, BROADCAST>,
        }
    }
}

/// The kernel that needs no special instructions.
///
/// # Safety
/// As for [`elements`].
unsafe fn baseline<O: ElementOperator, const BROADCAST: bool>(
    out: *mut u8,
    left: *const u8,
    right: *const u8,
    count: usize,
) {
    let _standard = environment::Standard::enter_for::<O>();
    // SAFETY: the caller vouches for the buffers.
    unsafe { elements::<O, BROADCAST>(out, left, right, count) }
}
