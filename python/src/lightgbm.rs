//! The two collectives that `LGBM_NetworkInitWithFunctions` takes.
//!
//! They carry no context, and LightGBM keeps its network for each thread, so the communicator is kept that way too.
//! They cannot return an error either, and LightGBM would parse whatever they left in its buffers. So a failure
//! throws a C++ exception, as LightGBM's own sockets do at the same places, and its C API catches that.
//!
//! Under `train` and `fit`, a [`Follower`] sees each gathered message before LightGBM does, and corrects it.
#![allow(unsafe_code)]

mod binned;
mod draws;
mod failure;
mod follower;
mod partition;
mod split;

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, ptr, slice};

use nccl_stub::{DataType, ErrorKind, Op, RawBuffer, RawBufferMut, bytemuck};
use pyo3::prelude::*;

use self::binned::Binned;
pub use self::draws::LightgbmDraws;
use self::failure::Failure;
use self::follower::{Follower, Limits, Message, Sample};
use crate::communicator::Communicator;
use crate::error::{exception, refusal};
use crate::waiting::conclude;

/// Folds `bytes` bytes of the first buffer into the second.
type Reduce = unsafe extern "C-unwind" fn(next: *const u8, total: *mut u8, type_size: c_int, bytes: i32);
/// The C++ library's `std::__throw_runtime_error`.
type Throw = unsafe extern "C-unwind" fn(message: *const c_char) -> !;

/// What the callbacks of one thread's LightGBM share.
struct Network {
    comm: Arc<nccl_stub::Communicator>,
    throw: Throw,
    failure: Option<Failure>,
    /// Whether LightGBM has reduced a histogram, which only its distributed learners do.
    has_reduced: bool,
    /// What this rank sends in place of its own rows' starting score.
    starting_score: Option<f64>,
    follower: Option<Follower>,
    /// The size of the records that the last call reduced, if it was the first half of a large all-reduce.
    reduced_size: Option<usize>,
    /// The counts of one call's blocks. The vector is kept, so that a call does not allocate.
    counts: Vec<usize>,
    /// The reducers that LightGBM has passed so far.
    reducers: Vec<KnownReducer>,
}

/// One of LightGBM's reducers, with the type size that it was passed with.
struct KnownReducer {
    address: usize,
    type_size: usize,
    /// The type of which the reducer is the plain sum, if any.
    sum: Option<DataType>,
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
        follower: None,
        reduced_size: None,
        counts: Vec::new(),
        reducers: Vec::new(),
    }));
    Ok(((reduce_scatter as *const ()).expose_provenance(), (all_gather as *const ()).expose_provenance()))
}

/// Makes the model start from `score`, for an objective whose only 8-byte message between trees is each rank's own.
///
/// LightGBM's average of those gives a shard of ten rows the same say as one of a million.
#[pyfunction]
pub fn set_lightgbm_starting_score(score: f64) {
    NETWORK.with_borrow_mut(|network| {
        if let Some(network) = network {
            network.starting_score = Some(score);
        }
    });
}

/// Has the trees of this thread's network followed and corrected. `path` is the binary file of the training set.
#[pyfunction]
pub fn follow_lightgbm(py: Python<'_>, path: PathBuf, percentiles: Option<Py<PyAny>>) -> PyResult<()> {
    let Some(binned) = py.detach(|| fs::read(&path).map(Binned::parse))? else {
        let causes = "its disk may be full, so set TMPDIR, or this version of LightGBM has another format";
        let message = format!("cannot read the binned rows that LightGBM wrote to {}: {causes}", path.display());
        return Err(exception(py, ErrorKind::Unavailable, None, message));
    };
    NETWORK.with_borrow_mut(|network| {
        let network = network.as_mut().ok_or_else(|| refusal(py, "this thread's LightGBM has no network"))?;
        network.follower = Some(Follower::new(binned, percentiles));
        Ok(())
    })
}

/// Tells the follower how the next round's trees are grown. With no `is_drawn`, they are grown on all the rows.
#[pyfunction]
pub fn begin_lightgbm_round(py: Python<'_>, limits: Limits, is_drawn: Option<&[u8]>, is_exact: bool) -> PyResult<()> {
    with_follower(py, |follower| {
        if is_drawn.is_some_and(|is_drawn| is_drawn.len() != follower.rows()) {
            return Err(refusal(py, "the sample does not have a byte for each row"));
        }
        follower.begin_round(limits, is_drawn.map(|is_drawn| Sample { is_drawn: is_drawn.to_vec(), is_exact }));
        Ok(())
    })
}

/// Checks that the follower saw the round's last tree end, and says whether any of its trees has a split.
#[pyfunction]
pub fn end_lightgbm_round(py: Python<'_>) -> PyResult<bool> {
    with_follower(py, |follower| follower.end_round().or_else(|failure| failure.raise(py)))
}

fn with_follower<T>(py: Python<'_>, call: impl FnOnce(&mut Follower) -> PyResult<T>) -> PyResult<T> {
    NETWORK.with_borrow_mut(|network| {
        let follower = network.as_mut().and_then(|network| network.follower.as_mut());
        call(follower.ok_or_else(|| refusal(py, "this thread's LightGBM is not followed"))?)
    })
}

/// Lets go of the communicator, and says whether a histogram was reduced. Raises the first failure of a callback.
#[pyfunction]
pub fn detach_lightgbm(py: Python<'_>) -> PyResult<bool> {
    let Some(Network { comm, failure, has_reduced, .. }) = NETWORK.take() else {
        return Ok(false);
    };
    // Dropping the last handle of a communicator waits for its threads.
    py.detach(|| drop(comm));
    match failure {
        Some(failure) => failure.raise(py),
        None => conclude(py, Ok(has_reduced)),
    }
}

/// Runs one callback, and throws if it fails. With no network, LightGBM has none either, and makes no call.
#[inline]
fn serve(call: impl FnOnce(&mut Network) -> Result<(), Failure>) {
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
    serve(|Network { comm, counts, starting_score, follower, reduced_size, .. }| {
        let is_score =
            own_bytes as usize == size_of::<f64>() && !follower.as_ref().is_some_and(Follower::expects_leaves);
        let score = if is_score { starting_score.map(f64::to_ne_bytes) } else { None };
        let input = score.as_ref().map_or(input, |score| score.as_ptr());
        // SAFETY: LightGBM passes a length for each rank, and an output that can hold all the blocks. Its all-reduce
        // passes the start of the output as the input, which `copy` allows.
        let (lengths, whole) = unsafe {
            let lengths = slice::from_raw_parts(lengths, ranks as usize);
            ptr::copy(input, output.add(total(&lengths[..comm.rank()])), own_bytes as usize);
            (lengths, slice::from_raw_parts_mut(output, total(lengths)))
        };
        if lengths.iter().all(|&length| length == own_bytes) {
            comm.all_gather_in_place(whole)?;
        } else {
            comm.all_gather_v_in_place(whole, count(counts, lengths, 1))?;
        }
        let message = Message { bytes: whole, own_bytes: own_bytes as usize, reduced_size: reduced_size.take() };
        if let Some(follower) = follower {
            follower.correct(comm, message)?;
        }
        Ok(())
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
        // Histograms are doubles too, but only a percentile's leaves are gathered after they were reduced.
        let are_leaves = network.follower.as_ref().is_some_and(Follower::expects_leaves);
        network.reduced_size = (are_leaves || size > size_of::<f64>()).then_some(size);
        let fold = |total: &mut [u8], next: &[u8]| {
            debug_assert_eq!(total.len(), next.len());
            // SAFETY: the slices are equally long, and hold whole elements.
            unsafe { reduce(next.as_ptr(), total.as_mut_ptr(), type_size, total.len() as i32) }
        };
        let sum = network.sum_of(*reduce as usize, size, fold);
        // The reducers of quantised histograms take a gradient and its hessian together, as one integer.
        let are_pairs = lengths.iter().all(|&length| (length as usize).is_multiple_of(2 * size));
        let unit = match sum {
            Some(data_type) => data_type.size(),
            None if are_pairs && size <= 4 => 2 * size,
            None => size,
        };
        let Network { comm, counts, .. } = network;
        let counts = count(counts, lengths, unit);
        let data_type = sum.unwrap_or(DataType::U8);
        let bytes = total(lengths);
        let own_bytes = lengths[comm.rank()] as usize;

        // SAFETY: the input holds every block, and the output can hold this rank's. They are separate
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

/// Fills `counts` with each block's length in elements of `unit` bytes.
fn count<'a>(counts: &'a mut Vec<usize>, lengths: &[i32], unit: usize) -> &'a [usize] {
    counts.clear();
    counts.extend(lengths.iter().map(|&length| length as usize / unit));
    counts
}

impl Network {
    /// The type of which a reducer is the plain sum, if any. LightGBM's histogram reducers are such sums, but one
    /// is a scalar loop and the others start OpenMP, so our kernels give the same bits sooner.
    fn sum_of(&mut self, address: usize, size: usize, fold: impl Fn(&mut [u8], &[u8])) -> Option<DataType> {
        if let Some(known) = self.reducers.iter().find(|known| known.address == address && known.type_size == size) {
            return known.sum;
        }
        // The reducers have no names, so they are known by what they do. The integers carry between their halves.
        let sum = match size {
            8 => adds(fold, [0.1f64, -2.5e9], [0.7, 1e-3]).then_some(DataType::F64),
            4 => adds(fold, [0x1_ffff_fff0i64, -7], [0x2_0000_0123, 9]).then_some(DataType::I64),
            2 => adds(fold, [0x1_fff0i32, -7], [0x2_0123, 9]).then_some(DataType::I32),
            _ => None,
        };
        self.reducers.push(KnownReducer { address, type_size: size, sum });
        sum
    }
}

/// Whether `fold` adds `next` to `total`, element by element.
fn adds<T>(fold: impl Fn(&mut [u8], &[u8]), mut total: [T; 2], next: [T; 2]) -> bool
where
    T: bytemuck::Pod + PartialEq + std::ops::Add<Output = T>,
{
    let expected = [total[0] + next[0], total[1] + next[1]];
    fold(bytemuck::cast_slice_mut(&mut total), bytemuck::cast_slice(&next));
    total == expected
}
