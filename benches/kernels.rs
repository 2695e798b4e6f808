//! Times each reduce kernel beside a plain `f32` add loop over the same bytes.
//!
//! `cargo bench --bench kernels` runs it. The plain loop uses the widest vectors that the processor has.

// The kernels are private, so their source is compiled in, with the modules that it needs.
#[path = "../src"]
#[allow(dead_code, unused_imports, reason = "the benchmark uses a part")]
mod library {
    pub mod error;
    pub mod memory {
        mod span;
        pub use span::*;
    }
    pub mod reduce;
    pub mod types;
}

use std::hint::black_box;
use std::time::{Duration, Instant};
use std::{iter, slice};

use criterion::{Criterion, Throughput};
use library::error::{Error, Result};
use library::reduce::Combine;
use library::types::{DataType, Op};
use library::{memory, reduce};

#[inline(always)]
fn plain_add(out: &mut [f32], left: &[f32], right: &[f32]) {
    for ((out, left), right) in out.iter_mut().zip(left).zip(right) {
        *out = left + right;
    }
}

#[inline(never)]
fn tuned_add(out: &mut [f32], left: &[f32], right: &[f32]) {
    #[cfg(target_arch = "x86_64")]
    {
        macro_rules! add_with {
            ($feature:tt) => {
                if is_x86_feature_detected!($feature) {
                    #[target_feature(enable = $feature)]
                    fn wide_add(out: &mut [f32], left: &[f32], right: &[f32]) {
                        plain_add(out, left, right);
                    }
                    // SAFETY: the processor has the feature.
                    return unsafe { wide_add(out, left, right) };
                }
            };
        }
        add_with!("avx512f");
        add_with!("avx2");
    }
    plain_add(out, left, right);
}

/// [`tuned_add`] with a kernel's signature.
unsafe fn plain_kernel(out: *mut u8, left: *const u8, right: *const u8, count: usize) {
    // SAFETY: `Buffers` gives three aligned buffers that are apart.
    unsafe {
        let [left, right] = [left, right].map(|input| slice::from_raw_parts(input.cast(), count));
        tuned_add(slice::from_raw_parts_mut(out.cast(), count), left, right);
    }
}

/// Loops that make an `f16` sum's three conversions and nothing else, to show how much of its time they are.
#[cfg(target_arch = "x86_64")]
fn conversions() -> Vec<Kernel> {
    use std::arch::{asm, x86_64::*};

    macro_rules! converting {
        ($feature:tt, $class:ident, $half:ident, $bytes:literal, $widen:ident, $narrow:ident) => {{
            #[target_feature(enable = $feature)]
            unsafe fn convert(out: *mut u8, left: *const u8, right: *const u8, count: usize) {
                for block in 0..count * 2 / (4 * $bytes) {
                    for at in [0, 1, 2, 3].map(|nth| (4 * block + nth) * $bytes) {
                        // SAFETY: `Buffers` gives three aligned buffers, and the assembly is empty.
                        unsafe {
                            let mut kept = $widen(*left.add(at).cast());
                            let other = $widen(*right.add(at).cast());
                            asm!("/* {} {} */", inout($class) kept, in($class) other, options(pure, nomem, nostack));
                            // Converting straight to memory is slower.
                            let mut result = $narrow::<_MM_FROUND_TO_NEAREST_INT>(kept);
                            asm!("/* {} */", inout($half) result, options(pure, nomem, nostack));
                            *out.add(at).cast() = result;
                        }
                    }
                }
            }
            let name = format!("f16 casts x{}", $bytes / 2);
            is_x86_feature_detected!($feature).then_some(Kernel { name, data_type: DataType::F16, combine: convert })
        }};
    }
    let narrow = converting!("f16c", ymm_reg, xmm_reg, 16, _mm256_cvtph_ps, _mm256_cvtps_ph);
    narrow.into_iter().chain(converting!("avx512f", zmm_reg, ymm_reg, 32, _mm512_cvtph_ps, _mm512_cvtps_ph)).collect()
}

struct Kernel {
    name: String,
    data_type: DataType,
    combine: Combine,
}

/// The plain loop, and then ours.
fn kernels() -> Vec<Kernel> {
    use DataType::*;
    let wide = [F32, F64, I32, I64].into_iter().flat_map(|wide| [Op::Sum, Op::Min, Op::Max].map(|op| (wide, op)));
    let ours = wide.chain([F16, Bf16, F8E4M3, F8E5M2].map(|narrow| (narrow, Op::Sum))).map(|(data_type, op)| Kernel {
        name: format!("{data_type} {op}"),
        data_type,
        combine: reduce::combine(data_type, op).unwrap(),
    });
    iter::once(Kernel { name: "plain f32 add".into(), data_type: F32, combine: plain_kernel }).chain(ours).collect()
}

/// Two operands and a result.
struct Buffers {
    memory: Vec<u8>,
    bytes: usize,
    /// The gaps keep the three in different cache sets.
    stride: usize,
}

impl Buffers {
    fn new(bytes: usize) -> Self {
        let stride = bytes.next_multiple_of(4096) + 1024;
        // This byte, repeated, is an ordinary number in every type.
        Self { memory: vec![0x3c; 3 * stride + 64], bytes, stride }
    }

    fn run(&mut self, kernel: &Kernel, times: u64) -> Duration {
        let start = self.memory.as_mut_ptr();
        let [left, right, out] = [0, 1, 2].map(|nth| start.wrapping_add(start.align_offset(64) + nth * self.stride));
        let count = self.bytes / kernel.data_type.size();
        let began = Instant::now();
        for _ in 0..times {
            // SAFETY: the three buffers are apart, and each holds `bytes` bytes.
            unsafe { black_box(kernel.combine)(out, left, right, count) };
        }
        began.elapsed()
    }

    /// The median ratio of two kernels' times, taken turn by turn so that a drifting machine cancels out.
    fn ratio(&mut self, kernel: &Kernel, base: &Kernel) -> f64 {
        let times = (4 << 20) / self.bytes as u64 + 1;
        let mut ratios: Vec<_> =
            (0..101).map(|_| self.run(kernel, times).div_duration_f64(self.run(base, times))).collect();
        *ratios.select_nth_unstable_by(50, f64::total_cmp).1
    }
}

const SIZES: [usize; 4] = [4 << 10, 64 << 10, 1 << 20, 16 << 20];

/// Compares the narrow floats with our `f32` sum, and the others with the plain loop.
fn print_ratios(kernels: &[Kernel]) {
    println!("\n{:16}{:16}{}", "kernel", "against", SIZES.map(|bytes| format!("{:>6} KiB", bytes >> 10)).concat());
    let mut buffers = SIZES.map(Buffers::new);
    for kernel in &kernels[1..] {
        let base = &kernels[usize::from(kernel.data_type.size() < 4)];
        let ratios = buffers.each_mut().map(|buffers| format!("{:10.2}", buffers.ratio(kernel, base)));
        println!("{:16}{:16}{}", kernel.name, base.name, ratios.concat());
    }
}

fn main() {
    let brief =
        Criterion::default().warm_up_time(Duration::from_millis(100)).measurement_time(Duration::from_millis(500));
    let mut criterion = brief.sample_size(20).configure_from_args();
    criterion.bench_function("choose a kernel", |bencher| {
        bencher.iter(|| reduce::combine(black_box(DataType::F32), black_box(Op::Sum)))
    });
    let kernels = kernels();
    for bytes in iter::once(8).chain(SIZES) {
        let mut group = criterion.benchmark_group(format!("{bytes} bytes"));
        let mut buffers = Buffers::new(bytes);
        group.throughput(Throughput::Bytes(bytes as u64));
        for kernel in &kernels {
            group.bench_function(&kernel.name, |bencher| bencher.iter_custom(|times| buffers.run(kernel, times)));
        }
    }
    criterion.final_summary();
    // `cargo test --benches` runs this file unoptimised.
    if !cfg!(debug_assertions) {
        #[cfg(target_arch = "x86_64")]
        let kernels: Vec<_> = kernels.into_iter().chain(conversions()).collect();
        print_ratios(&kernels);
    }
}
