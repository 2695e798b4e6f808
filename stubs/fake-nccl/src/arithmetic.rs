//! NCCL's arithmetic, an element at a time.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

const PROD: i32 = 1;
const MAX: i32 = 2;
const MIN: i32 = 3;
const AVG: i32 = 4;

trait Number: Copy {
    fn read(bytes: &[u8]) -> Self;
    fn write(self, bytes: &mut [u8]);
    fn combine(self, other: Self, op: i32) -> Self;
    /// An average scales floats before the sum, and divides integers after it.
    fn before_average(self, _ranks: usize) -> Self {
        self
    }
    fn after_average(self, _ranks: usize) -> Self {
        self
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            fn read(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(bytes.try_into().unwrap())
            }
            fn write(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_ne_bytes());
            }
            fn combine(self, other: Self, op: i32) -> Self {
                match op {
                    PROD => self.wrapping_mul(other),
                    MAX => self.max(other),
                    MIN => self.min(other),
                    _ => self.wrapping_add(other),
                }
            }
            fn after_average(self, ranks: usize) -> Self {
                (i128::from(self) / ranks as i128) as Self
            }
        }
    )*};
}
integers!(i8, u8, u16, i32, u32, i64, u64);

macro_rules! floats {
    ($($type:ident $bits:ty, $widen:expr, $narrow:expr;)*) => {$(
        impl Number for $type {
            fn read(bytes: &[u8]) -> Self {
                Self::from_bits(<$bits>::read(bytes))
            }
            fn write(self, bytes: &mut [u8]) {
                self.to_bits().write(bytes);
            }
            fn combine(self, other: Self, op: i32) -> Self {
                let [a, b]: [f64; 2] = [self, other].map($widen);
                $narrow(match op {
                    PROD => a * b,
                    MAX | MIN if a.is_nan() || !b.is_nan() && a.total_cmp(&b).is_lt() == (op == MAX) => b,
                    MAX | MIN => a,
                    _ => a + b,
                })
            }
            fn before_average(self, ranks: usize) -> Self {
                self.combine($narrow(1.0 / ranks as f64), PROD)
            }
        }
    )*};
}
floats! {
    f64 u64, f64::from, f64::from;
    f32 u32, f64::from, |wide| wide as f32;
    f16 u16, f64::from, |wide| f16::from_f32(wide as f32);
    bf16 u16, f64::from, |wide| bf16::from_f32(wide as f32);
    F8E4M3 u8, |narrow| narrow.to_f64(), F8E4M3::from_f64;
    F8E5M2 u8, |narrow| narrow.to_f64(), F8E5M2::from_f64;
}

macro_rules! with_type {
    ($data_type:expr, $function:ident $arguments:tt) => {
        with_type!($data_type, $function $arguments,
            0 i8 1 u8 2 i32 3 u32 4 i64 5 u64 6 f16 7 f32 8 f64 9 bf16 10 F8E4M3 11 F8E5M2)
    };
    ($data_type:expr, $function:ident $arguments:tt, $($code:literal $type:ident)*) => {
        match $data_type {
            $($code => $function::<$type> $arguments,)*
            other => unreachable!("data type {other} was not checked"),
        }
    };
}

pub fn size(data_type: i32) -> usize {
    with_type!(data_type, size_of())
}

fn map<T: Number>(bytes: &mut [u8], change: impl Fn(usize, T) -> T) {
    for (index, element) in bytes.chunks_exact_mut(size_of::<T>()).enumerate() {
        change(index * size_of::<T>(), T::read(element)).write(element);
    }
}

/// Scales a rank's input, for the operators that do.
pub fn prepare(mut input: Vec<u8>, data_type: i32, op: i32, scalar: Option<&[u8]>, ranks: usize) -> Vec<u8> {
    fn typed<T: Number>(input: &mut [u8], op: i32, scalar: Option<&[u8]>, ranks: usize) {
        match scalar {
            Some(scalar) => map(input, |_, value: T| value.combine(T::read(scalar), PROD)),
            None if op == AVG => map(input, |_, value: T| value.before_average(ranks)),
            None => {}
        }
    }
    with_type!(data_type, typed(&mut input, op, scalar, ranks));
    input
}

/// Combines the ranks' inputs from first to last.
pub fn reduce(inputs: &[Vec<u8>], data_type: i32, op: i32) -> Vec<u8> {
    fn typed<T: Number>(inputs: &[Vec<u8>], op: i32) -> Vec<u8> {
        let mut result = inputs[0].clone();
        for input in &inputs[1..] {
            map(&mut result, |at, value: T| value.combine(T::read(&input[at..at + size_of::<T>()]), op));
        }
        if op == AVG {
            map(&mut result, |_, value: T| value.after_average(inputs.len()));
        }
        result
    }
    with_type!(data_type, typed(inputs, op))
}
