//! What joining takes: the settings, and ids.

use std::path::PathBuf;
use std::time::Duration;

use nccl_stub::{ErrorKind, UniqueId};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::{OrRaise, exception, integer};
use crate::logging;
use crate::waiting::{ctrl_c_check, interrupt_check, wait};

const NAMES: &str = "device, backend, library, transport, order, timeout, host_timeout, token, encrypt, pack, ports, advertise, max_bytes, min_survivors, interrupt";

#[pyclass(frozen, module = "nccl_stub._native")]
pub struct Config(pub nccl_stub::Config);

#[pymethods]
impl Config {
    #[new]
    fn new(py: Python<'_>, options: &Bound<'_, PyDict>) -> PyResult<Self> {
        logging::start(py)?;
        let mut config = nccl_stub::Config::new();
        let mut interrupt = None;
        for folder in py.import("sys")?.getattr("path")?.try_iter()? {
            // Import ignores entries that are not paths too.
            if let Ok(folder) = folder?.extract::<PathBuf>() {
                config = config.search_path(PathBuf::from(".").join(folder));
            }
        }
        for (name, value) in options {
            let name: &str = name.extract()?;
            if name == "interrupt" && value.is_callable() {
                interrupt = Some(value.unbind());
                continue;
            }
            config = match apply(config, name, &value) {
                Ok(Some(config)) => config,
                Ok(None) => {
                    return Err(PyTypeError::new_err(format!("there is no setting {name:?}: expected one of {NAMES}")));
                }
                Err(cause) => {
                    let message = format_args!("{name}={value:?} is not valid: {}", cause.value(py));
                    return Err(exception(py, ErrorKind::InvalidConfig, None, message));
                }
            };
        }
        Ok(Self(config.interrupt(interrupt_check(py, interrupt)?)))
    }

    /// These settings, with waits inside which the main thread runs no Python code. Ctrl-C still ends them.
    fn deferring_signal_handlers(&self, py: Python<'_>) -> PyResult<Self> {
        Ok(Self(self.0.clone().interrupt(ctrl_c_check(py)?)))
    }
}

/// `config` with one more setting, or `None` if there is no setting of that name.
fn apply(config: nccl_stub::Config, name: &str, value: &Bound<'_, PyAny>) -> PyResult<Option<nccl_stub::Config>> {
    let py = value.py();
    Ok(Some(match name {
        _ if value.is_none() && NAMES.split(", ").any(|known| known == name) => config,
        "device" => config.device(integer(name, value)?),
        "backend" => config.backend(value.extract::<&str>()?.parse().or_raise(py)?),
        "library" => config.library(value.extract::<PathBuf>()?),
        "transport" => config.transport(value.extract::<&str>()?.parse().or_raise(py)?),
        "order" => config.order(value.extract::<&str>()?.parse().or_raise(py)?),
        "timeout" => config.timeout(duration(value)?),
        "host_timeout" => config.host_timeout(duration(value)?),
        "token" => config.token(value.extract::<&str>()?),
        "encrypt" => config.encrypt(value.extract()?),
        "pack" => config.pack(value.extract()?),
        "ports" => value.extract().map(|[first, last]: [u16; 2]| config.ports(first..=last))?,
        "advertise" => config.advertise(value.extract::<&str>()?),
        "max_bytes" => config.max_bytes(integer(name, value)?),
        "min_survivors" => config.min_survivors(integer(name, value)?),
        "interrupt" => return Err(PyTypeError::new_err("expected a function")),
        _ => return Ok(None),
    }))
}

/// A positive number of seconds. A number that is too large for a `Duration` means forever.
fn duration(value: &Bound<'_, PyAny>) -> PyResult<Duration> {
    let seconds: f64 = value.extract()?;
    if seconds > 0.0 {
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    } else {
        Err(PyTypeError::new_err("expected a positive number of seconds"))
    }
}

#[pyfunction]
pub fn new_id(py: Python<'_>, config: &Config) -> PyResult<[u8; 128]> {
    wait(py, || UniqueId::with_config(&config.0)).map(|id| *id.as_bytes())
}

#[pyfunction]
pub fn check_id(py: Python<'_>, bytes: &[u8]) -> PyResult<[u8; 128]> {
    UniqueId::from_bytes(bytes).or_raise(py).map(|id| *id.as_bytes())
}

#[pyfunction]
pub fn parse_id(py: Python<'_>, text: &str) -> PyResult<[u8; 128]> {
    text.parse().or_raise(py).map(|id: UniqueId| *id.as_bytes())
}
