//! The two collectives that `LGBM_NetworkInitWithFunctions` takes.
//!
//! They carry no context, and LightGBM keeps its network for each thread, so the communicator is kept that way too.
//! They cannot return an error either, and LightGBM would parse whatever they left in its buffers. So a failure
//! throws a C++ exception, as LightGBM's own sockets do at the same places, and its C API catches that.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::sync::Arc;
use std::{ptr, slice};

use nccl_stub::{DataType, Error, Op, RawBuffer, RawBufferMut, Result, bytemuck};
use pyo3::prelude::*;

use crate::communicator::Communicator;
use crate::error::refusal;
use crate::waiting::conclude;

/// Folds `bytes` bytes of the first buffer into the second.
type Reduce = unsafe extern "C-unwind" fn(next: *const u8, total: *mut u8, type_size: c_int, bytes: i32);
/// The C++ library's `std::__throw_runtime_error`.
type Throw = unsafe extern "C-unwind" fn(message: *const c_char) -> !;

struct Network {
    comm: Arc<nccl_stub::Communicator>,
    throw: Throw,
    failure: Option<Error>,
    /// Whether LightGBM has reduced a histogram, which only its distributed learners do.
    has_reduced: bool,
    /// What this rank sends in its next call, in place of its own rows' starting score.
    starting_score: Option<f64>,
    /// Reused, so that a call does not allocate it.
    counts: Vec<usize>,
    /// For each reducer's address and type size, the type whose sum it is.
    sums: Vec<((usize, usize), Option<DataType>)>,
}

thread_local! {
    static NETWORK: RefCell<Option<Network>> = const { RefCell::new(None) };
}

/// Gives this thread's callbacks a communicator, and returns their addresses. `throw` is the address of a [`Throw`].
#[pyfunction]
pub fn attach_lightgbm(py: Python<'_>, comm: &Communicator, throw: usize) -> PyResult<(usize, usize)> {
    if NETWORK.with(|network| !network.try_borrow().is_ok_and(|network| network.is_none())) {
        return Err(refusal(py, "this thread's LightGBM already runs over a communicator"));
    }
    // SAFETY: the package looked this function up by name, in a library that is never unloaded.
    let throw = unsafe { std::mem::transmute::<*const (), Option<Throw>>(ptr::with_exposed_provenance(throw)) };
    let throw = throw.ok_or_else(|| refusal(py, "the function that throws is null"))?;
    NETWORK.set(Some(Network {
        comm: comm.share(py)?,
        throw,
        failure: None,
        has_reduced: false,
        starting_score: None,
        counts: Vec::new(),
        sums: Vec::new(),
    }));
    Ok(((reduce_scatter as *const ()).expose_provenance(), (all_gather as *const ()).expose_provenance()))
}

/// Makes the model start from `score`. LightGBM's next call must be the one that averages the ranks' starting scores.
///
/// That average gives a shard of ten rows the same say as one of a million, and no parameter replaces it.
#[pyfunction]
pub fn set_lightgbm_starting_score(score: f64) {
    NETWORK.with_borrow_mut(|network| network.as_mut().map(|network| network.starting_score = Some(score)));
}

/// Lets go of the communicator, and says whether a histogram was reduced. Raises the first failure of a callback.
#[pyfunction]
pub fn detach_lightgbm(py: Python<'_>) -> PyResult<bool> {
    let network = NETWORK.take();
    conclude(
        py,
        py.detach(|| network.map_or(Ok(false), |network| network.failure.map_or(Ok(network.has_reduced), Err))),
    )
}

/// Runs one callback, and throws if it fails. With no network, LightGBM has none either, and makes no call.
#[inline]
fn serve(call: impl FnOnce(&mut Network) -> Result<()>) {
    let failed = NETWORK.with_borrow_mut(|network| {
        let network = network.as_mut()?;
        let error = call(network).err()?;
        // An argument that only this rank refused would leave the others waiting.
        network.comm.abort(&error.to_string());
        Some((network.throw, network.failure.get_or_insert(error).to_string()))
    });
    if let Some((throw, message)) = failed {
        let message = CString::new(message).unwrap_or_default();
        // SAFETY: the exception copies the message, and every frame up to LightGBM's may be unwound.
        unsafe { throw(message.as_ptr()) }
    }
}

/// Blocks lie end to end in rank order at every place where LightGBM calls, so their starts say nothing more.
unsafe extern "C-unwind" fn all_gather(
    input: *const u8,
    own_bytes: i32,
    _starts: *const i32,
    lengths: *const i32,
    ranks: c_int,
    output: *mut u8,
    _capacity: i32,
) {
    serve(|Network { comm, counts, starting_score, .. }| {
        let score = starting_score.take().filter(|_| own_bytes as usize == size_of::<f64>()).map(f64::to_ne_bytes);
        let input = score.as_ref().map_or(input, |score| score.as_ptr());
        // SAFETY: LightGBM passes a length for each rank, and an output with room for them all. Its all-reduce
        // passes the start of the output as the input, which `copy` allows.
        let (lengths, mut whole) = unsafe {
            let lengths = slice::from_raw_parts(lengths, ranks as usize);
            ptr::copy(input, output.add(total(&lengths[..comm.rank()])), own_bytes as usize);
            (lengths, RawBufferMut::host(DataType::U8, output.cast(), total(lengths))?)
        };
        match lengths.iter().all(|&length| length == own_bytes) {
            true => comm.all_gather_in_place(&mut whole),
            false => comm.all_gather_v_in_place(&mut whole, count(counts, lengths, 1)),
        }
    })
}

unsafe extern "C-unwind" fn reduce_scatter(
    input: *mut u8,
    _bytes: i32,
    type_size: c_int,
    _starts: *const i32,
    lengths: *const i32,
    ranks: c_int,
    output: *mut u8,
    _capacity: i32,
    reduce: &Reduce,
) {
    serve(|network| {
        network.has_reduced = true;
        // SAFETY: LightGBM passes a length for each rank.
        let lengths = unsafe { slice::from_raw_parts(lengths, ranks as usize) };
        let size = type_size as usize;
        let fold = |total: &mut [u8], next: &[u8]| {
            // SAFETY: the slices are equally long, and hold whole elements.
            unsafe { reduce(next.as_ptr(), total.as_mut_ptr(), type_size, total.len() as i32) }
        };
        let sum = network.sum_of(*reduce as usize, size, fold);
        // The reducers of quantised histograms take a gradient and its hessian together, as one integer.
        let are_pairs = lengths.iter().all(|&length| (length as usize).is_multiple_of(2 * size));
        let unit = sum.map_or(if are_pairs && size <= 4 { 2 * size } else { size }, DataType::size);
        let Network { comm, counts, .. } = network;
        let (counts, data_type) = (count(counts, lengths, unit), sum.unwrap_or(DataType::U8));
        let (bytes, own_bytes) = (total(lengths), lengths[comm.rank()] as usize);

        // SAFETY: the input holds every block, and the output has room for this rank's. They are separate
        // buffers or the same one, and then the result is reduced in its own block and moved afterwards.
        unsafe {
            let result = if input == output { input.add(total(&lengths[..comm.rank()])) } else { output };
            let send = RawBuffer::host(data_type, input.cast(), bytes)?;
            let mut recv = RawBufferMut::host(data_type, result.cast(), own_bytes)?;
            match sum {
                Some(_) => comm.reduce_scatter_v(&send, &mut recv, counts, Op::Sum)?,
                None => comm.reduce_scatter_v(&send.records(unit)?, &mut recv.records(unit)?, counts, fold)?,
            }
            if result != output {
                ptr::copy(result, output, own_bytes);
            }
        }
        Ok(())
    })
}

fn total(lengths: &[i32]) -> usize {
    lengths.iter().map(|&length| length as usize).sum()
}

fn count<'a>(counts: &'a mut Vec<usize>, lengths: &[i32], unit: usize) -> &'a [usize] {
    counts.clear();
    counts.extend(lengths.iter().map(|&length| length as usize / unit));
    counts
}

impl Network {
    /// The type of which a reducer is the plain sum, if any. LightGBM's histogram reducers are such sums, but one
    /// is a scalar loop and the others start OpenMP, so our kernels give the same bits sooner.
    fn sum_of(&mut self, address: usize, size: usize, fold: impl Fn(&mut [u8], &[u8])) -> Option<DataType> {
        if let Some(&(_, sum)) = self.sums.iter().find(|(reducer, _)| *reducer == (address, size)) {
            return sum;
        }
        // The reducers have no names, so they are known by what they do. The integers carry between their halves.
        let sum = match size {
            8 => adds(fold, [0.1f64, -2.5e9], [0.7, 1e-3]).then_some(DataType::F64),
            4 => adds(fold, [0x1_ffff_fff0i64, -7], [0x2_0000_0123, 9]).then_some(DataType::I64),
            2 => adds(fold, [0x1_fff0i32, -7], [0x2_0123, 9]).then_some(DataType::I32),
            _ => None,
        };
        self.sums.push(((address, size), sum));
        sum
    }
}

fn adds<T>(fold: impl Fn(&mut [u8], &[u8]), mut total: [T; 2], next: [T; 2]) -> bool
where
    T: bytemuck::Pod + PartialEq + std::ops::Add<Output = T>,
{
    let expected = [total[0] + next[0], total[1] + next[1]];
    fold(bytemuck::cast_slice_mut(&mut total), bytemuck::cast_slice(&next));
    total == expected
}
