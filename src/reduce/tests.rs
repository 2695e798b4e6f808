//! Checks every kernel against results recorded from NCCL, and against a slow reference.

use std::collections::HashMap;

use half::{bf16, f16};

use super::*;

/// Elements at an odd address, between two bytes that must not change.
struct GuardedBuffer {
    data_type: DataType,
    bytes: Vec<u8>,
}

impl GuardedBuffer {
    fn new(data_type: DataType, values: impl IntoIterator<Item = u64>) -> Self {
        let bytes = values.into_iter().flat_map(|value| value.to_le_bytes().into_iter().take(data_type.size()));
        Self { data_type, bytes: [0xa5].into_iter().chain(bytes).chain([0xa5]).collect() }
    }

    fn pointer(&mut self) -> *mut u8 {
        self.bytes.as_mut_ptr().wrapping_add(1)
    }

    fn values(&self) -> Vec<u64> {
        let [0xa5, bytes @ .., 0xa5] = &self.bytes[..] else { panic!("written out of bounds") };
        bytes.chunks(self.data_type.size()).map(from_bytes).collect()
    }
}

fn from_bytes(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// Combines `pairs` out of place and in place on either side, and checks that all three agree.
fn combined(set: InstructionSet, data_type: DataType, op: Op, pairs: &[(u64, u64)]) -> Vec<u64> {
    let [apart, on_left, on_right] = [0, 1, 2].map(|target| {
        let mut buffers = [0, 1, 2]
            .map(|side| GuardedBuffer::new(data_type, pairs.iter().map(|&(left, right)| [0, left, right][side])));
        let pointers = buffers.each_mut().map(GuardedBuffer::pointer);
        // SAFETY: each buffer holds one element for each pair.
        unsafe { combine_with(set, data_type, op).unwrap()(pointers[target], pointers[1], pointers[2], pairs.len()) };
        buffers[target].values()
    });
    assert!(apart == on_left && apart == on_right, "{data_type} {op} depends on aliasing with {set:?}");
    apart
}

fn scaled(set: InstructionSet, data_type: DataType, values: impl Iterator<Item = u64>, factor: u64) -> Vec<u64> {
    let mut buffer = GuardedBuffer::new(data_type, values);
    let count = buffer.values().len();
    let data = buffer.pointer();
    // SAFETY: the buffer holds `count` elements.
    unsafe { scale_with(set, data_type)(data, data, factor.to_le_bytes().as_ptr(), count) };
    buffer.values()
}

fn divided(data_type: DataType, values: Vec<u64>, ranks: usize) -> Vec<u64> {
    let count = values.len();
    let mut buffer = GuardedBuffer::new(data_type, values);
    // SAFETY: the buffer holds `count` elements.
    unsafe { divide(data_type, buffer.pointer(), ranks, count) };
    buffer.values()
}

fn average_of_two(set: InstructionSet, data_type: DataType, pairs: &[(u64, u64)]) -> Vec<u64> {
    let factor = from_bytes(&reciprocal(data_type, 2));
    let left = scaled(set, data_type, pairs.iter().map(|&(left, _)| left), factor);
    let right = scaled(set, data_type, pairs.iter().map(|&(_, right)| right), factor);
    divided(data_type, combined(set, data_type, Op::Avg, &left.into_iter().zip(right).collect::<Vec<_>>()), 2)
}

fn sign_bit(data_type: DataType) -> u64 {
    1 << (8 * data_type.size() - 1)
}

fn decode(data_type: DataType, bits: u64) -> f64 {
    match data_type {
        DataType::F64 => f64::from_bits(bits),
        DataType::F32 => f32::from_bits(bits as u32).into(),
        DataType::F16 => f16::from_bits(bits as u16).into(),
        DataType::Bf16 => bf16::from_bits(bits as u16).into(),
        DataType::F8E5M2 => f16::from_bits((bits as u16) << 8).into(),
        DataType::F8E4M3 if bits & 0x7f == 0x7f => f64::NAN,
        DataType::F8E4M3 => f64::from(f16::from_bits(((bits & 0x80) << 8 | (bits & 0x7f) << 7) as u16)) * 256.0,
        _ => 0.0,
    }
}

fn encode(data_type: DataType, value: f64) -> u64 {
    match data_type {
        _ if value.is_nan() => sign_bit(data_type) - 1,
        DataType::F64 => value.to_bits(),
        DataType::F32 => (value as f32).to_bits().into(),
        DataType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DataType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        _ => {
            // NCCL rounds to f16 first. Then search for the nearest finite value.
            let magnitude = f64::from(f16::from_f32(value.abs() as f32));
            let mut low = 0;
            let mut high = if data_type == DataType::F8E4M3 { 0x7e } else { 0x7b };
            while low < high {
                let middle = (low + high) / 2;
                let border = (decode(data_type, middle) + decode(data_type, middle + 1)) / 2.0;
                if magnitude > border || (magnitude == border && middle % 2 == 1) {
                    low = middle + 1
                } else {
                    high = middle
                }
            }
            low | u64::from(value.is_sign_negative()) << 7
        }
    }
}

fn reference(data_type: DataType, op: Op, (left, right): (u64, u64)) -> u64 {
    let sign = sign_bit(data_type);
    if data_type.is_float() {
        let left = decode(data_type, left);
        let right = decode(data_type, right);
        let numbers = [left, right].into_iter().filter(|value| !value.is_nan());
        let exact = match op {
            Op::Prod => left * right,
            Op::Max => numbers.max_by(f64::total_cmp).unwrap_or(f64::NAN),
            Op::Min => numbers.min_by(f64::total_cmp).unwrap_or(f64::NAN),
            _ => left + right,
        };
        return encode(data_type, exact);
    }
    let bias = if matches!(data_type, DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64) { sign } else { 0 };
    let wrapped = match op {
        Op::Sum | Op::Avg => left.wrapping_add(right),
        Op::Prod => left.wrapping_mul(right),
        Op::Max => (left ^ bias).max(right ^ bias) ^ bias,
        Op::Min => (left ^ bias).min(right ^ bias) ^ bias,
        Op::BitAnd => left & right,
        Op::BitOr => left | right,
        Op::BitXor => left ^ right,
    };
    wrapped & (sign | (sign - 1))
}

fn same(data_type: DataType, left: u64, right: u64) -> bool {
    left == right || (decode(data_type, left).is_nan() && decode(data_type, right).is_nan())
}

/// Every pair of 8-bit floats. For other types, pairs of edge values, and random pairs both near and far apart.
fn samples(data_type: DataType) -> Vec<(u64, u64)> {
    let sign = sign_bit(data_type);
    let mut edges = vec![0, 1, 2, 3, sign / 2, sign - 2, sign - 1];
    if data_type.is_float() && data_type.size() == 1 {
        edges = (0..sign).collect();
    } else if data_type.is_float() {
        let infinity = encode(data_type, f64::INFINITY);
        let normal = 1 << infinity.trailing_zeros();
        edges.extend([normal - 1, normal, encode(data_type, 0.5), infinity - 1, infinity, infinity + 1]);
    }
    let edges: Vec<_> = edges.iter().flat_map(|edge| [*edge, edge | sign]).collect();
    let random = (1..1500u64).flat_map(|index| {
        let draw = |seed: u64| (index * index).wrapping_mul(seed) >> (64 - 8 * data_type.size());
        let left = draw(0x9e37_79b9_7f4a_7c15);
        let right = draw(0xd1b5_4a32_d192_ed03);
        [(left, right), (left, left ^ right >> 7)]
    });
    edges.iter().flat_map(|&left| edges.iter().map(move |&right| (left, right))).chain(random).collect()
}

fn every_kernel() -> impl Iterator<Item = (DataType, Op)> {
    let all = DataType::ALL.iter().flat_map(|&data_type| Op::ALL.iter().map(move |&op| (data_type, op)));
    all.filter(|&(data_type, op)| op != Op::Avg && combine(data_type, op).is_some())
}

#[test]
fn every_recorded_row_matches_alone_and_tiled() {
    let mut groups = HashMap::<(DataType, Op), Vec<_>>::new();
    for line in include_str!("../../tests/data/nccl-vectors.tsv").lines().filter(|line| !line.starts_with('#')) {
        let fields: Vec<_> = line.split('\t').collect();
        let [left, right, result] = [2, 3, 4].map(|column| u64::from_str_radix(fields[column], 16).unwrap());
        groups
            .entry((fields[0].parse().unwrap(), fields[1].parse().unwrap()))
            .or_default()
            .push(((left, right), result));
    }
    assert_eq!(groups.values().map(Vec::len).sum::<usize>(), 6780);
    for ((data_type, op), rows) in groups {
        let tiled = rows.repeat(3);
        for (set, rows) in InstructionSet::available()
            .into_iter()
            .flat_map(|set| rows.chunks(1).chain([&*tiled]).map(move |rows| (set, rows)))
        {
            let pairs: Vec<_> = rows.iter().map(|&(pair, _)| pair).collect();
            let results = if op == Op::Avg {
                average_of_two(set, data_type, &pairs)
            } else {
                combined(set, data_type, op, &pairs)
            };
            for (result, (pair, recorded)) in results.into_iter().zip(rows) {
                assert!(same(data_type, result, *recorded), "{data_type} {op} {pair:x?} gave {result:x} with {set:?}");
            }
        }
    }
}

#[test]
fn every_variant_gives_the_reference_bits() {
    for (data_type, op) in every_kernel() {
        let pairs = samples(data_type);
        let results = combined(InstructionSet::BASELINE, data_type, op, &pairs);
        for (&pair, &result) in pairs.iter().zip(&results) {
            let expected = reference(data_type, op, pair);
            // The extreme of two NaNs is one of them.
            let passes_on = matches!(op, Op::Min | Op::Max) && same(data_type, result, expected);
            assert!(result == expected || passes_on, "{data_type} {op} {pair:x?} gave {result:x}, not {expected:x}");
        }
        for set in InstructionSet::available() {
            assert!(combined(set, data_type, op, &pairs) == results, "{data_type} {op} with {set:?}");
        }
    }
}

#[test]
fn every_16_bit_float_gives_the_same_bits() {
    for data_type in [DataType::F16, DataType::Bf16] {
        // An odd multiplier also puts every value on the right, and the second partner is of a like size.
        let partners =
            |left: u64| [left * 40_503 % 0x1_0000, left ^ (left * 40_503 % 0x800)].map(|right| (left, right));
        let pairs: Vec<_> = (0..0x1_0000).flat_map(partners).collect();
        for op in [Op::Sum, Op::Prod] {
            let expected = combined(InstructionSet::BASELINE, data_type, op, &pairs);
            assert!(pairs.iter().zip(&expected).all(|(&pair, &result)| result == reference(data_type, op, pair)));
            for set in InstructionSet::available().into_iter().skip(1) {
                assert!(combined(set, data_type, op, &pairs) == expected, "{data_type} {op} with {set:?}");
            }
        }
    }
}

/// A NaN sends its whole batch another way, which would hide a fault in how its neighbours are treated.
#[test]
fn a_pair_alone_among_numbers_gives_the_same_bits() {
    for (data_type, op) in every_kernel().filter(|(data_type, _)| data_type.is_float() && data_type.size() > 1) {
        let one = encode(data_type, 1.0);
        let lanes = 256 / data_type.size();
        let surround = |(nth, &pair): (usize, &(u64, u64))| {
            (0..lanes).map(move |lane| if lane == nth % lanes { pair } else { (one, one) })
        };
        let pairs: Vec<_> = samples(data_type)[..800].iter().enumerate().flat_map(surround).collect();
        let expected = combined(InstructionSet::BASELINE, data_type, op, &pairs);
        for set in InstructionSet::available().into_iter().skip(1) {
            assert!(combined(set, data_type, op, &pairs) == expected, "{data_type} {op} with {set:?}");
        }
    }
}

#[test]
fn length_and_position_change_no_bit() {
    for (data_type, op) in every_kernel() {
        let pairs = &samples(data_type)[..700];
        let whole = combined(InstructionSet::BASELINE, data_type, op, pairs);
        for set in InstructionSet::available() {
            assert_eq!(combined(set, data_type, op, &[]), [0; 0]);
            for length in [3, 17, 167] {
                let pieces: Vec<_> =
                    pairs.chunks(length).flat_map(|piece| combined(set, data_type, op, piece)).collect();
                assert!(pieces == whole, "{data_type} {op} in pieces of {length} with {set:?}");
            }
        }
    }
}

#[test]
fn scaling_is_a_product_with_one_element() {
    for &data_type in DataType::ALL {
        let pairs = samples(data_type);
        let values = || pairs.iter().rev().take(301).map(|&(left, _)| left);
        for (_, factor) in pairs.iter().copied().take(26) {
            let expected: Vec<_> = values().map(|value| reference(data_type, Op::Prod, (value, factor))).collect();
            for set in InstructionSet::available() {
                assert!(
                    scaled(set, data_type, values(), factor) == expected,
                    "{data_type} times {factor:x} with {set:?}"
                );
            }
        }
    }
    let input = [1.5f32, -4.0];
    let mut out = [0f32; 2];
    // SAFETY: both arrays hold two elements.
    unsafe { scale(DataType::F32, out.as_mut_ptr().cast(), input.as_ptr().cast(), reciprocal(DataType::F32, 4), 2) };
    assert_eq!(out, [0.375, -1.0]);
}

#[test]
fn reciprocals_are_rounded_to_the_element_type() {
    for &data_type in DataType::ALL.iter().filter(|data_type| data_type.is_float()) {
        for ranks in 1..=300 {
            assert_eq!(
                from_bytes(&reciprocal(data_type, ranks)),
                encode(data_type, 1.0 / ranks as f64),
                "{data_type} {ranks}"
            );
        }
    }
}

#[test]
fn division_truncates_even_by_more_than_the_type_holds() {
    assert_eq!(divided(DataType::I8, vec![0x80, 0xf9, 7], 2), [0xc0, 0xfd, 3]);
    assert_eq!(divided(DataType::I8, vec![0x80, 0x7f], 128), [0xff, 0]);
    assert_eq!(divided(DataType::U8, vec![0xff], 256), [0]);
    assert_eq!(divided(DataType::U64, vec![u64::MAX], 3), [u64::MAX / 3]);
}

#[test]
fn only_bitwise_operators_on_floats_are_refused() {
    for &data_type in DataType::ALL {
        for &op in Op::ALL {
            assert_eq!(combine(data_type, op).is_none(), data_type.is_float() && op.is_bitwise());
        }
    }
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn the_hosts_floating_point_settings_are_ignored_and_kept() {
    // Flush to zero, and round toward zero. On AArch64 also the default NaN, and the other format of `f16`.
    let unusual = if cfg!(target_arch = "x86_64") { 0xffc0 } else { 0x07c0_0000 };
    for (data_type, op) in every_kernel().filter(|(data_type, _)| data_type.is_float()) {
        let pairs = &samples(data_type)[..1000];
        for set in InstructionSet::available() {
            let compute = || (combined(set, data_type, op, pairs), reciprocal(data_type, 3));
            let expected = compute();
            environment::write(unusual);
            let results = compute();
            let settings = environment::read() & !environment::STATUS;
            environment::write(environment::STANDARD);
            assert!(results == expected, "{data_type} {op} with {set:?}");
            assert_eq!(settings, unusual);
        }
    }
}
