//! Boosts a step function of one feature under the absolute error.

#[pyo3::pymodule]
mod trainer {
    use nccl_stub::{Communicator, Op};
    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;

    /// Returns the edges of the bins, and the prediction for each bin.
    #[pyfunction]
    #[pyo3(signature = (x, y, rate=0.5, comm=None))]
    fn train(
        py: Python<'_>,
        x: Vec<f64>,
        y: Vec<f64>,
        rate: f64,
        comm: Option<Bound<'_, PyAny>>,
    ) -> PyResult<(Vec<f64>, Vec<f64>)> {
        nccl_stub::python::run(py, comm.as_ref(), |comm| {
            comm.agree("rate", &rate)?;
            let edges = comm.quantiles(&x, &[0.25, 0.5, 0.75], None)?;
            if y.iter().any(|target| target.is_infinite()) {
                return Err(PyValueError::new_err("a target is infinite"));
            }
            let bins = Vec::from_iter(x.iter().map(|value| edges.partition_point(|edge| edge < value)));
            let mut predictions = vec![0.0; 4];
            for _ in 0..5 {
                let residuals = y.iter().zip(&bins).map(|(target, &bin)| target - predictions[bin]);
                let medians = comm.group_quantiles(residuals, &bins, &[[0.5]; 4], None)?;
                for (prediction, median) in predictions.iter_mut().zip(medians) {
                    *prediction += rate * median[0];
                }
            }
            Ok((edges, predictions))
        })
    }

    /// Counts the ranks, from a thread of rayon's.
    #[pyfunction]
    #[pyo3(signature = (comm=None))]
    fn count_on_pool(py: Python<'_>, comm: Option<Bound<'_, PyAny>>) -> PyResult<usize> {
        nccl_stub::python::run(py, comm.as_ref(), |comm| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(comm.core_share()).build();
            let pool = pool.map_err(|cause| PyValueError::new_err(cause.to_string()))?;
            Ok(pool.install(|| comm.all_reduce_value(1, Op::Sum))?)
        })
    }

    /// A communicator that the extension keeps between calls.
    #[pyclass(frozen)]
    struct Kept(Communicator);

    #[pymethods]
    impl Kept {
        #[new]
        fn new(comm: Bound<'_, PyAny>) -> PyResult<Self> {
            nccl_stub::python::communicator(comm.py(), Some(&comm)).map(Self)
        }

        fn barrier(&self, py: Python<'_>) -> PyResult<()> {
            Ok(py.detach(|| self.0.barrier())?)
        }

        fn place(&self) -> (usize, Vec<usize>, Option<String>) {
            (self.0.rank(), self.0.original_ranks(), self.0.transport(1).map(|transport| transport.to_string()))
        }
    }
}
