//! The flags of `nccl-stub bench`, which have the names that nccl-tests gives them.

use std::iter;

use clap::builder::RangedU64ValueParser;

use super::case::Collective;
use crate::{Config, DataType, Error, Op, Result};

/// The largest size that may be asked for. Each rank holds two buffers of it.
const MAX_BYTES: f64 = (16_u64 << 30) as f64;

#[derive(clap::Args)]
pub(in crate::cli) struct BenchOptions {
    /// The operation to time
    #[arg(value_enum, ignore_case = true, default_value_t = Collective::AllReduce)]
    pub(super) collective: Collective,
    /// The first size, in bytes or with K, M or G for powers of 1024
    #[arg(short = 'b', long, default_value = "8", value_parser = size)]
    pub(super) minbytes: usize,
    /// The last size [default: 32M, or the first size if that is larger]
    #[arg(short = 'e', long, value_parser = size)]
    maxbytes: Option<usize>,
    /// Multiply the size by this at each step
    #[arg(short = 'f', long, default_value_t = 2, value_parser = at_least(2))]
    stepfactor: usize,
    /// Add this to the size at each step, instead of multiplying
    #[arg(short = 'i', long, value_parser = size, conflicts_with = "stepfactor")]
    stepbytes: Option<usize>,
    /// Calls in each timed batch
    #[arg(short = 'n', long, default_value_t = 20, value_parser = at_least(1))]
    pub(super) iters: usize,
    /// Calls before timing starts
    #[arg(short = 'w', long = "warmup_iters", default_value_t = 5)]
    pub(super) warmup_iters: usize,
    /// sum, prod, max, min, avg, bit_and, bit_or, bit_xor, or all
    #[arg(short = 'o', long, default_value = "sum", value_parser = operators)]
    op: &'static [Op],
    /// A data type such as f32, float, i64 or bfloat16, or all
    #[arg(short = 'd', long, default_value = "f32", value_parser = data_types)]
    datatype: &'static [DataType],
    /// The root rank
    #[arg(short = 'r', long, default_value_t = 0)]
    pub(super) root: usize,
    /// How many times to check the results at each size
    #[arg(short = 'c', long, default_value_t = 1)]
    pub(super) check: usize,
    /// Run this many ranks as threads [default: the launcher's ranks, or else 2]
    #[arg(short = 't', long, value_parser = crate::cli::text::rank_count)]
    pub(super) nthreads: Option<usize>,
    /// GPUs for each rank: 1 for device buffers, 0 for host buffers
    #[arg(short = 'g', long, default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=1))]
    pub(super) ngpus: u8,
    /// 1 or 2 for shared host buffers, 0 for ordinary ones
    #[arg(short = 'R', long = "local_register", default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=2))]
    pub(super) local_register: u8,
}

fn at_least(least: u64) -> RangedU64ValueParser<usize> {
    (least..=u32::MAX.into()).into()
}

/// Parses a size such as "4096", "64K" or "1.5 GiB".
fn size(text: &str) -> Result<usize, String> {
    const EXPECTED: &str = "expected a size from 1 to 16G, such as 4096 or 64K";
    let text = text.trim().to_ascii_lowercase();
    let unit_start = text.find(char::is_alphabetic).unwrap_or(text.len());
    let (number, unit) = text.split_at(unit_start);
    let unit_bytes: u32 = match unit {
        "" | "b" => 1,
        "k" | "kb" | "kib" => 1 << 10,
        "m" | "mb" | "mib" => 1 << 20,
        "g" | "gb" | "gib" => 1 << 30,
        _ => return Err(EXPECTED.into()),
    };
    let number: f64 = number.trim().parse().map_err(|_| EXPECTED)?;
    let bytes = number * f64::from(unit_bytes);
    if !(1.0..=MAX_BYTES).contains(&bytes) {
        return Err(EXPECTED.into());
    }
    Ok(bytes as usize)
}

/// Returns the whole list `all` for the name "all", and otherwise the one item of it that `name` parses as.
fn one_or_all<T: PartialEq + std::str::FromStr<Err = Error>>(name: &str, all: &'static [T]) -> Result<&'static [T]> {
    if name.trim().eq_ignore_ascii_case("all") {
        return Ok(all);
    }
    let chosen: T = name.parse()?;
    Ok(all.chunks(1).find(|one| one[0] == chosen).unwrap_or_default())
}

fn operators(name: &str) -> Result<&'static [Op]> {
    one_or_all(name, Op::ALL)
}

fn data_types(name: &str) -> Result<&'static [DataType]> {
    // The names that nccl-tests gives the first ten of `DataType::ALL`, in their order.
    const ALIASES: [&str; 10] =
        ["int8", "uint8", "int32", "uint32", "int64", "uint64", "half", "float", "double", "bfloat16"];
    match ALIASES.iter().position(|alias| alias.eq_ignore_ascii_case(name.trim())) {
        Some(index) => Ok(&DataType::ALL[index..=index]),
        None => one_or_all(name, DataType::ALL),
    }
}

impl BenchOptions {
    pub(super) fn last_size(&self) -> usize {
        self.maxbytes.unwrap_or(self.minbytes.max(32 << 20))
    }

    /// Each size to measure, in bytes.
    pub(super) fn sizes(&self) -> impl Iterator<Item = usize> {
        iter::successors(Some(self.minbytes), |&size| self.size_after(size))
            .take_while(|&size| size <= self.last_size())
    }

    fn size_after(&self, size: usize) -> Option<usize> {
        match self.stepbytes {
            Some(step) => size.checked_add(step),
            None => size.checked_mul(self.stepfactor),
        }
    }

    /// Each data type and operator to measure together. Floats have no bitwise operators.
    pub(super) fn kinds(&self) -> impl Iterator<Item = (DataType, Op)> {
        let operators = if self.collective.reduces() { self.op } else { &[Op::Sum] };
        let pairs = self.datatype.iter().flat_map(move |&data_type| operators.iter().map(move |&op| (data_type, op)));
        pairs.filter(|(data_type, op)| !(data_type.is_float() && op.is_bitwise()))
    }

    /// The settings of the rank that is number `local_rank` on its host. With `-g 1`, ranks take the GPUs in turn.
    pub(super) fn config(&self, local_rank: usize) -> Result<Config> {
        if self.ngpus == 0 {
            return Ok(Config::new());
        }
        let devices = crate::cuda::probe(0)?.device_count;
        Ok(Config::new().device(local_rank % devices))
    }
}
