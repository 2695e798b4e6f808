//! Times each reduce kernel beside a plain `f32` add loop over the same bytes.
//!
//! `cargo bench --bench kernels` runs it. The plain loop uses AVX2 where there is one; set
//! `RUSTFLAGS="-C target-cpu=native"` to tune it further.

// The kernels are private, so their source is compiled in, with the modules that it needs.
#[path = "../src"]
#[allow(dead_code, unused_imports, reason = "the benchmark uses a part")]
mod library {
    pub mod error;
    pub mod reduce;
    pub mod text;
    pub mod types;
}

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, Throughput};
use library::error::{Error, Result};
use library::types::{DataType, Op};
use library::{reduce, text};

#[inline(always)]
fn plain_add(out: &mut [f32], left: &[f32], right: &[f32]) {
    for ((out, left), right) in out.iter_mut().zip(left).zip(right) {
        *out = left + right;
    }
}

#[inline(never)]
fn tuned_add(out: &mut [f32], left: &[f32], right: &[f32]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide_add(out: &mut [f32], left: &[f32], right: &[f32]) {
            plain_add(out, left, right);
        }
        // SAFETY: the processor has AVX2.
        return unsafe { wide_add(out, left, right) };
    }
    plain_add(out, left, right);
}

fn kernels(criterion: &mut Criterion, bytes: usize) {
    use DataType::*;
    let mut group = criterion.benchmark_group(format!("{bytes} bytes"));
    group.throughput(Throughput::Bytes(bytes as u64));
    // These bytes are an ordinary number in every type. The gaps keep the three buffers in different cache sets.
    let (floats, stride) = (bytes / 4, bytes.next_multiple_of(4096) / 4 + 256);
    let mut memory = vec![f32::from_bits(0x3c3c_3c3c); 3 * stride + 16];
    let start = memory.as_ptr().align_offset(64);
    let (inputs, out) = memory[start..].split_at_mut(2 * stride);
    let (out, left, right) = (&mut out[..floats], &inputs[..floats], &inputs[stride..][..floats]);

    group.bench_function("plain f32 add", |bencher| bencher.iter(|| tuned_add(black_box(out), left, right)));
    let wide = [F32, F64, I32, I64].into_iter().flat_map(|wide| [Op::Sum, Op::Min, Op::Max].map(|op| (wide, op)));
    for (data_type, op) in wide.chain([F16, Bf16, F8E4M3, F8E5M2].map(|narrow| (narrow, Op::Sum))) {
        let (kernel, count) = (reduce::combine(data_type, op).unwrap(), bytes / data_type.size());
        group.bench_function(format!("{data_type} {op}"), |bencher| {
            // SAFETY: the three buffers are apart, and each holds `bytes` bytes.
            bencher
                .iter(|| unsafe { kernel(out.as_mut_ptr().cast(), left.as_ptr().cast(), right.as_ptr().cast(), count) })
        });
    }
}

fn main() {
    let brief =
        Criterion::default().warm_up_time(Duration::from_millis(100)).measurement_time(Duration::from_millis(500));
    let mut criterion = brief.sample_size(20).configure_from_args();
    criterion.bench_function("choose a kernel", |bencher| {
        bencher.iter(|| reduce::combine(black_box(DataType::F32), black_box(Op::Sum)))
    });
    for bytes in [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20] {
        kernels(&mut criterion, bytes);
    }
    criterion.final_summary();
}
