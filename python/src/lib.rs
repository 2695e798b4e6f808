//! `nccl_stub._native`: what the Python package cannot do in Python. The package is the public API.

#![deny(unsafe_code)]

mod array;
mod batch;
mod bytes;
mod communicator;
mod config;
mod dlpack;
mod error;
mod export;
mod failure_seen;
mod hand_off;
mod lightgbm;
mod lock;
mod logging;
mod operation;
mod overlap;
mod request;
mod shared;
mod stats;
mod table;
mod waiting;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::communicator::Communicator;
    #[pymodule_export]
    use crate::config::{Config, check_id, new_id, parse_id};
    use crate::error::OrRaise;
    #[pymodule_export]
    use crate::hand_off::{adopt_guest, offer_to_guest};
    #[pymodule_export]
    use crate::lightgbm::{
        LightgbmDraws, attach_lightgbm, begin_lightgbm_round, detach_lightgbm, end_lightgbm_round, follow_lightgbm,
        set_lightgbm_starting_score,
    };
    #[pymodule_export]
    use crate::request::Request;
    #[pymodule_export]
    use crate::shared::{SharedBuffer, alloc_shared};
    #[pymodule_export]
    use crate::table::{agree, column_quantiles, group_quantiles, quantiles, roc_auc};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const HAND_OFF_PROTOCOL: u32 = nccl_stub::hand_off::PROTOCOL;

    #[pyfunction]
    fn local_rank(py: Python<'_>) -> PyResult<Option<usize>> {
        nccl_stub::local_rank().or_raise(py)
    }

    #[pyfunction]
    fn launched_ranks(py: Python<'_>) -> PyResult<usize> {
        nccl_stub::launched_ranks().or_raise(py)
    }

    #[pyfunction]
    fn main(py: Python<'_>, arguments: Vec<OsString>, drop_in_folder: std::path::PathBuf) -> u8 {
        py.detach(|| nccl_stub::cli::main(arguments, &drop_in_folder))
    }
}
