//! The whole table's statistics, and `agree`. A column arrives as the bytes of its `f64`s.

use pyo3::prelude::*;

use crate::communicator::Communicator;

fn floats(bytes: &[u8]) -> impl Iterator<Item = f64> {
    bytes.as_chunks().0.iter().copied().map(f64::from_ne_bytes)
}

fn weights_of(bytes: Option<&[u8]>) -> Option<Vec<f64>> {
    bytes.map(|bytes| floats(bytes).collect())
}

#[pyfunction]
pub fn agree(py: Python<'_>, comm: &Communicator, name: &str, text: &str) -> PyResult<()> {
    comm.call(py, |comm| comm.agree_on_text(name, text))
}

#[pyfunction]
pub fn quantiles(
    py: Python<'_>,
    comm: &Communicator,
    values: &[u8],
    fractions: Vec<f64>,
    weights: Option<&[u8]>,
) -> PyResult<Vec<f64>> {
    comm.call(py, |comm| comm.quantiles(floats(values), &fractions, weights_of(weights).as_deref()))
}

#[pyfunction]
pub fn column_quantiles(
    py: Python<'_>,
    comm: &Communicator,
    columns: Vec<pyo3::pybacked::PyBackedBytes>,
    fractions: Vec<f64>,
    weights: Option<&[u8]>,
) -> PyResult<Vec<Vec<f64>>> {
    let columns = columns.iter().map(|column| floats(column));
    comm.call(py, |comm| comm.column_quantiles(columns, &fractions, weights_of(weights).as_deref()))
}

#[pyfunction]
pub fn group_quantiles(
    py: Python<'_>,
    comm: &Communicator,
    values: &[u8],
    groups: &[u8],
    fractions: Vec<Vec<f64>>,
    weights: Option<&[u8]>,
) -> PyResult<Vec<Vec<f64>>> {
    comm.call(py, |comm| {
        comm.group_quantiles(floats(values), floats(groups), &fractions, weights_of(weights).as_deref())
    })
}

#[pyfunction]
pub fn roc_auc(
    py: Python<'_>,
    comm: &Communicator,
    scores: &[u8],
    labels: &[u8],
    weights: Option<&[u8]>,
) -> PyResult<f64> {
    comm.call(py, |comm| comm.roc_auc(floats(scores), floats(labels), weights_of(weights).as_deref()))
}
