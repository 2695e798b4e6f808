//! Inputs that any rank can work out for every rank, and what a serial program makes of them.

use nccl_stub::{DataType, F8E4M3, F8E5M2, Op, bf16, f16};

/// splitmix64, over a case's seed, a rank and an index.
pub fn mix(seed: u64, rank: usize, index: usize) -> u64 {
    let mut z = (seed ^ (rank as u64) << 48).wrapping_add((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}

/// Long inputs repeat after this many elements. It is prime, so that no misplaced piece can go unnoticed.
const PERIOD: usize = 251;

fn repeated(count: usize, size: usize, element: impl Fn(usize) -> [u8; 8]) -> Vec<u8> {
    let period: Vec<u8> = (0..count.min(PERIOD)).flat_map(|index| element(index).into_iter().take(size)).collect();
    let mut bytes = period.repeat(count.div_ceil(PERIOD));
    bytes.truncate(count * size);
    bytes
}

pub fn noise(seed: u64, rank: usize, len: usize) -> Vec<u8> {
    repeated(len, 1, |index| mix(seed, rank, index).to_le_bytes())
}

/// One reduction's inputs and result.
#[derive(Clone, Copy)]
pub struct Reduction {
    pub seed: u64,
    pub data_type: DataType,
    pub op: Op,
    pub ranks: usize,
}

impl Reduction {
    pub fn input(self, rank: usize, count: usize) -> Vec<u8> {
        repeated(count, self.data_type.size(), |index| {
            if self.data_type.is_float() {
                encode(self.data_type, self.float(rank, index))
            } else {
                self.integer(rank, index).to_le_bytes()[..8].try_into().unwrap()
            }
        })
    }

    /// Checks `found` against the elements from `first` on.
    #[track_caller]
    pub fn check(self, found: &[u8], first: usize, what: &str) {
        let size = self.data_type.size();
        let expected = repeated(found.len() / size, size, |index| self.output((first + index) % PERIOD));
        if self.op == Op::Avg && self.data_type.is_float() {
            // The factor 1/n and every step round, in an order that is the backend's own.
            let tolerance = self.ranks as f64 * epsilon(self.data_type);
            let (head, rest) = found.split_at(found.len().min(PERIOD * size));
            for (index, (found, expected)) in head.chunks(size).zip(expected.chunks(size)).enumerate() {
                let found = decode(self.data_type, found);
                let expected = decode(self.data_type, expected);
                assert!((found - expected).abs() <= tolerance, "{what}: element {index} is {found}, not {expected}");
            }
            let close = |part: &[u8]| {
                let gap = |(a, b)| (decode(self.data_type, a) - decode(self.data_type, b)).abs();
                head.starts_with(part)
                    || part.chunks(size).zip(expected.chunks(size)).all(|pair| gap(pair) <= tolerance)
            };
            return assert!(rest.chunks(PERIOD * size).all(close), "{what}: a later part is wrong");
        }
        assert_same(found, &expected, what);
    }

    /// Small whole numbers, whose sums and products are exact in any order, even in fp8.
    fn float(self, rank: usize, index: usize) -> f64 {
        let pick = mix(self.seed, rank, index) as usize;
        match self.op {
            Op::Prod if rank < 6 => [1.0, -1.0, 2.0, 0.5][pick % 4],
            Op::Prod => [1.0, -1.0][pick % 2],
            Op::Sum | Op::Avg if rank >= 8 && self.data_type.size() == 1 => 0.0,
            Op::Sum | Op::Avg => [1.0, -1.0, 0.0][pick % 3],
            _ => (pick % 15) as f64 - 7.0,
        }
    }

    /// Any value of the type, so that sums and products wrap.
    fn integer(self, rank: usize, index: usize) -> i128 {
        // Some inputs are mostly zeros, which links between hosts leave out.
        let is_empty_bin = self.seed.is_multiple_of(4) && !(index / 16).is_multiple_of(4);
        if is_empty_bin { 0 } else { self.wrap(mix(self.seed, rank, index).into()) }
    }

    fn wrap(self, value: i128) -> i128 {
        let spare = 128 - 8 * self.data_type.size();
        let is_signed = matches!(self.data_type, DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64);
        if is_signed { value << spare >> spare } else { ((value as u128) << spare >> spare) as i128 }
    }

    fn output(self, index: usize) -> [u8; 8] {
        if self.data_type.is_float() {
            let operands = (0..self.ranks).map(|rank| self.float(rank, index));
            let value = match self.op {
                Op::Sum => operands.sum(),
                Op::Avg => operands.sum::<f64>() / self.ranks as f64,
                Op::Prod => operands.product(),
                Op::Max => operands.fold(f64::MIN, f64::max),
                _ => operands.fold(f64::MAX, f64::min),
            };
            return encode(self.data_type, value);
        }
        let total = (0..self.ranks).map(|rank| self.integer(rank, index)).reduce(|left, right| match self.op {
            Op::Sum | Op::Avg => self.wrap(left + right),
            Op::Prod => self.wrap(left.wrapping_mul(right)),
            Op::Max => left.max(right),
            Op::Min => left.min(right),
            Op::BitAnd => left & right,
            Op::BitOr => left | right,
            _ => left ^ right,
        });
        let divisor = if self.op == Op::Avg { self.ranks as i128 } else { 1 };
        (total.unwrap() / divisor).to_le_bytes()[..8].try_into().unwrap()
    }
}

fn encode(data_type: DataType, value: f64) -> [u8; 8] {
    let bits: u64 = match data_type {
        DataType::F8E4M3 => F8E4M3::from_f64(value).to_bits().into(),
        DataType::F8E5M2 => F8E5M2::from_f64(value).to_bits().into(),
        DataType::F16 => f16::from_f64(value).to_bits().into(),
        DataType::Bf16 => bf16::from_f64(value).to_bits().into(),
        DataType::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    };
    bits.to_le_bytes()
}

pub fn bits(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

pub fn decode(data_type: DataType, bytes: &[u8]) -> f64 {
    match data_type {
        DataType::F8E4M3 => F8E4M3::from_bits(bytes[0]).to_f64(),
        DataType::F8E5M2 => F8E5M2::from_bits(bytes[0]).to_f64(),
        DataType::F16 => f16::from_bits(bits(bytes) as u16).to_f64(),
        DataType::Bf16 => bf16::from_bits(bits(bytes) as u16).to_f64(),
        DataType::F32 => f32::from_bits(bits(bytes) as u32).into(),
        _ => f64::from_bits(bits(bytes)),
    }
}

/// The most that rounding moves a value of at most 1.
fn epsilon(data_type: DataType) -> f64 {
    let fraction_bits = match data_type {
        DataType::F8E5M2 => 2,
        DataType::F8E4M3 => 3,
        DataType::Bf16 => 7,
        DataType::F16 => 10,
        DataType::F32 => 23,
        _ => 52,
    };
    0.5f64.powi(fraction_bits + 1)
}

/// Compares long buffers without printing them.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8], what: &str) {
    if found != expected {
        let at = found.iter().zip(expected).position(|(found, expected)| found != expected);
        panic!("{what}: {} bytes against {} expected, first differing at {at:?}", found.len(), expected.len());
    }
}
