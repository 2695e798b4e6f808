//! `nccl-stub doctor`: what this machine offers, whether it works, and what to do if it does not.

mod network;
mod summary;

use std::time::Duration;

use serde::Serialize;

use self::network::NetworkFindings;
use super::bench::{BenchBuffers, BenchCase, BufferMode, Collective, on_threads};
use crate::config::Settings;
use crate::config::launcher::{self, Placement};
use crate::config::variables::{self, UnknownVariable};
use crate::nccl::stub::{Attempt, Origin, Report};
use crate::{Backend, Communicator, Config, DataType, Error, ErrorKind, Op, Result, Transport, engine};

const SELF_TEST_TIMEOUT: Duration = Duration::from_secs(60);
/// The length of a self-test's all-reduce.
const SELF_TEST_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub(super) struct DoctorOptions {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Under a launcher, join the job and test the link between each pair of hosts. Only rank 0 prints, unless
    /// another has a problem of its own
    #[arg(long)]
    network: bool,
}

/// Everything that the doctor reports. The fields' names, here and in the structs below, are those of the JSON.
#[derive(Default, Serialize)]
struct Findings {
    version: &'static str,
    backend: String,
    reason: String,
    library: Option<String>,
    nccl_version: Option<String>,
    absent_entry_points: Vec<&'static str>,
    searched: Vec<Searched>,
    driver_version: Option<String>,
    devices: Vec<String>,
    interfaces: Vec<Interface>,
    launcher: Option<Launched>,
    network: Option<NetworkFindings>,
    self_tests: Vec<SelfTest>,
    unknown_variables: Vec<UnknownVariable>,
    problems: Vec<String>,
    advice: Vec<&'static str>,
}

/// A place where NCCL was looked for.
#[derive(Serialize)]
struct Searched {
    path: String,
    origin: String,
    failure: Option<String>,
}

#[derive(Serialize)]
struct Interface {
    name: String,
    address: String,
}

/// The launcher that started this process.
#[derive(Serialize)]
struct Launched {
    name: &'static str,
    rank: usize,
    ranks: usize,
}

#[derive(Serialize)]
struct SelfTest {
    name: &'static str,
    passed: bool,
    detail: String,
}

/// The backend that a communicator gets, and why.
struct ChosenBackend {
    backend: Backend,
    reason: String,
}

/// What rank 0 of a self-test that passed has to tell.
struct PassedTest {
    detail: String,
    /// How rank 0 reached rank 1, if there was one.
    transport: Option<Transport>,
    chosen: ChosenBackend,
}

/// Examines this machine and prints the findings. Returns the exit status: 1 if there is a problem.
pub(super) fn run(options: &DoctorOptions) -> Result<u8> {
    let mut findings =
        Findings { version: env!("CARGO_PKG_VERSION"), backend: Backend::Cpu.to_string(), ..Default::default() };
    if let Err(error) = findings.examine(options) {
        findings.reason = error.to_string();
        findings.problems.push(error.to_string());
    }
    // After a test of the network, rank 0 prints for the whole job.
    let is_silent = findings.network.is_some() && findings.launcher.as_ref().is_some_and(|launched| launched.rank > 0);
    if is_silent && findings.problems.is_empty() {
        return Ok(0);
    }
    let output = if options.json {
        serde_json::to_string_pretty(&findings).map_err(|cause| Error::system("write JSON", cause.into()))?
    } else {
        findings.text()
    };
    super::text::print(&output)?;
    Ok(if findings.problems.is_empty() { 0 } else { 1 })
}

impl Findings {
    /// Fills in the findings. Fails only for a setting so bad that nothing can be tried.
    fn examine(&mut self, options: &DoctorOptions) -> Result<()> {
        self.unknown_variables = variables::take_unknown();
        let settings = Config::new().resolve()?;
        let report = Report::new(&Config::new())?;
        self.note_libraries(&report);
        for interface in self.or_problem(engine::interfaces()) {
            self.interfaces.push(Interface { name: interface.name, address: interface.address.to_string() });
        }
        let placement = self.or_problem(launcher::placement());
        self.launcher =
            placement.as_ref().map(|found| Launched { name: found.launcher, rank: found.rank, ranks: found.ranks });

        let config = Config::new().timeout(settings.timeout.min(SELF_TEST_TIMEOUT));
        match placement.filter(|placement| placement.ranks > 1) {
            Some(placement) if options.network => self.examine_network(&placement, config.clone()),
            Some(_) => self.advice.push("To test the network too, give every rank --network."),
            None if options.network => {
                self.problems.push("--network needs a launcher that starts 2 or more ranks".into())
            }
            None => {}
        }
        self.test_host_buffers(config.clone(), &settings);
        let chosen = self.test_device_buffers(config, &report);
        self.note_backend(chosen, &settings, &report);
        Ok(())
    }

    /// Records what the search for NCCL and the CUDA driver found.
    fn note_libraries(&mut self, report: &Report) {
        self.library = report.library().map(|path| path.display().to_string());
        self.nccl_version = report.version.map(|version| version.to_string());
        self.driver_version = report.driver_version.map(|(major, minor)| format!("{major}.{minor}"));
        self.searched = report.attempts.iter().map(Searched::from).collect();
        self.absent_entry_points = report.absent_entry_points.clone();
        self.devices = report.devices.clone();
    }

    fn examine_network(&mut self, placement: &Placement, config: Config) {
        match NetworkFindings::examine(placement, config) {
            Ok(network) => {
                // A launcher may end the job at the first rank that fails. So a bad link fails only rank 0, which
                // prints the findings.
                if placement.rank == 0 {
                    self.problems.extend(network.problems());
                }
                self.network = Some(network);
            }
            Err(error) => self.problems.push(error.context("cannot test the network").to_string()),
        }
    }

    /// Tests two ranks on the transport that they choose, and if that is shared memory, on TCP as well.
    fn test_host_buffers(&mut self, config: Config, settings: &Settings) {
        let config = config.backend(Backend::Cpu);
        let Some(passed) = self.self_test("host buffers", vec![config.clone(); 2]) else { return };
        if passed.transport == Some(Transport::Shm) {
            self.self_test("host buffers", vec![config.transport(Transport::Tcp); 2]);
        } else if settings.transport == Transport::Auto {
            self.advice.push("Shared memory is not available, so ranks on this host use TCP, which is slower.");
        }
    }

    /// Tests the first device, if there is one, and returns the backend that device buffers would get.
    fn test_device_buffers(&mut self, config: Config, report: &Report) -> ChosenBackend {
        let expected = ChosenBackend { backend: report.backend, reason: report.reason.clone() };
        if report.devices.is_empty() {
            return expected;
        }
        let passed = self.self_test("device buffers", vec![config.device(0)]);
        if expected.backend != Backend::Nccl {
            return expected;
        }
        // NCCL can load and still fail to start, so a communicator has the last word.
        match passed {
            Some(passed) => passed.chosen,
            None => ChosenBackend { backend: Backend::Cpu, reason: "the self-test of device buffers failed".into() },
        }
    }

    /// Records the backend. If it is the CPU engine and the user did not ask for that, this says how to get NCCL.
    fn note_backend(&mut self, chosen: ChosenBackend, settings: &Settings, report: &Report) {
        let ChosenBackend { backend, reason } = chosen;
        if backend == Backend::Cpu && settings.backend != Backend::Cpu {
            self.advice.extend(advice_for_fallback(report));
        }
        if backend == Backend::Cpu && settings.backend == Backend::Nccl {
            self.problems.push(format!("NCCL_STUB_BACKEND requires NCCL, but {reason}"));
        }
        self.backend = backend.to_string();
        self.reason = reason;
    }

    /// Returns the value in `outcome`. An error is recorded as a problem, and gives an empty value.
    fn or_problem<T: Default>(&mut self, outcome: Result<T>) -> T {
        outcome.unwrap_or_else(|error| {
            self.problems.push(error.to_string());
            T::default()
        })
    }

    /// Checks an all-reduce on one rank for each of `configs`, and records the result. Returns `None` if it failed.
    fn self_test(&mut self, name: &'static str, configs: Vec<Config>) -> Option<PassedTest> {
        match on_threads(configs, check_all_reduce) {
            Ok(passed) => {
                self.self_tests.push(SelfTest { name, passed: true, detail: passed.detail.clone() });
                Some(passed)
            }
            Err(error) => {
                self.problems.push(format!("the self-test of {name} failed: {error}"));
                self.self_tests.push(SelfTest { name, passed: false, detail: error.to_string() });
                None
            }
        }
    }
}

/// One rank's part in a self-test.
fn check_all_reduce(comm: &Communicator) -> Result<PassedTest> {
    let case = BenchCase::new(Collective::AllReduce, DataType::F32, Op::Sum, 0, SELF_TEST_BYTES, comm.ranks());
    let wrong = BenchBuffers::new(comm, SELF_TEST_BYTES)?.check(&case, BufferMode::OutOfPlace)?;
    if wrong > 0 {
        return Err(Error::new(ErrorKind::Mismatch, format_args!("an all-reduce gave {wrong} wrong elements")));
    }
    let transport = comm.transport(1);
    let detail = match transport {
        Some(transport) => format!("all-reduce on 2 ranks over {transport}"),
        None => format!("all-reduce on 1 rank with the {} backend", comm.backend()),
    };
    let chosen = ChosenBackend { backend: comm.backend(), reason: comm.backend_reason().to_owned() };
    Ok(PassedTest { detail, transport, chosen })
}

impl From<&Attempt> for Searched {
    fn from(attempt: &Attempt) -> Self {
        let path = attempt.path.display().to_string();
        Self { path, origin: attempt.origin.to_string(), failure: attempt.failure.clone() }
    }
}

/// Says what keeps this machine from using NCCL, and what to do about it.
fn advice_for_fallback(report: &Report) -> Vec<&'static str> {
    if !cfg!(all(feature = "nccl", target_os = "linux")) {
        return vec!["NCCL needs Linux, and a build with the `nccl` feature."];
    }
    let mut advice = Vec::new();
    if report.devices.is_empty() {
        advice.push(
            "With no GPU, the CPU engine does everything. If there is one, check nvidia-smi, CUDA_VISIBLE_DEVICES and \
             the container's GPU options.",
        );
    }
    if report.library().is_none() {
        let was_named = matches!(report.attempts.first(), Some(Attempt { origin: Origin::Explicit, .. }));
        advice.push(if was_named {
            "NCCL_STUB_LIBRARY names the only library that is tried: correct it, or unset it to search."
        } else {
            "To get NCCL, install nvidia-nccl-cu12 or -cu13 with pip, or set NCCL_STUB_LIBRARY to a libnccl.so.2."
        });
    }
    if report.backend == Backend::Nccl {
        advice.push("NCCL loads but does not work: NCCL_DEBUG=INFO shows why.");
    }
    advice
}
