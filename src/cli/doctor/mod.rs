//! `nccl-stub doctor`: what this machine offers, whether it works, and what to do if it does not.

mod network;

use std::fmt::Write;
use std::time::Duration;

use serde::Serialize;

use self::network::Network;
use super::bench::{Case, Collective, Workspace, on_threads};
use crate::config::launcher::{self, Placement};
use crate::config::variables::{self, UnknownVariable};
use crate::nccl::stub::{Attempt, Origin, Report};
use crate::{Backend, Communicator, Config, DataType, Error, ErrorKind, Op, Result, Transport, engine};

const SELF_TEST_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(super) struct Options {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Under a launcher, join the job and test the link between each pair of hosts. Only rank 0 prints, unless
    /// another has a problem of its own
    #[arg(long)]
    network: bool,
}

/// The fields are those of the JSON.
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
    network: Option<Network>,
    self_tests: Vec<SelfTest>,
    unknown_variables: Vec<UnknownVariable>,
    problems: Vec<String>,
    advice: Vec<&'static str>,
}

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

pub(super) fn run(options: &Options) -> Result<u8> {
    let mut findings =
        Findings { version: env!("CARGO_PKG_VERSION"), backend: Backend::Cpu.to_string(), ..Default::default() };
    if let Err(error) = findings.examine(options) {
        findings.reason = error.to_string();
        findings.problems.push(error.to_string());
    }
    let is_silent = findings.network.is_some() && findings.launcher.as_ref().is_some_and(|launched| launched.rank > 0);
    if is_silent && findings.problems.is_empty() {
        return Ok(0);
    }
    super::text::print(&match options.json {
        true => serde_json::to_string_pretty(&findings).map_err(|cause| Error::system("write JSON", cause.into()))?,
        false => findings.text(),
    })?;
    Ok((!findings.problems.is_empty()).into())
}

impl Findings {
    /// Fails only for a setting so bad that nothing can be tried.
    fn examine(&mut self, options: &Options) -> Result<()> {
        self.unknown_variables = variables::take_unknown();
        let (settings, report) = (Config::new().resolve()?, Report::new(&Config::new())?);
        self.library = report.library().map(|path| path.display().to_string());
        self.nccl_version = report.version.map(|version| version.to_string());
        self.driver_version = report.driver_version.map(|(major, minor)| format!("{major}.{minor}"));
        self.searched = report.attempts.iter().map(Searched::from).collect();
        (self.absent_entry_points, self.devices) = (report.absent_entry_points.clone(), report.devices.clone());
        let interfaces = self.or_problem(engine::interfaces()).into_iter();
        self.interfaces = interfaces.map(|it| Interface { name: it.name, address: it.address.to_string() }).collect();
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
        let on_host = config.clone().backend(Backend::Cpu);
        let transport = self.self_test("host buffers", vec![on_host.clone(); 2], |comm| comm.transport(1));
        if transport == Some(Some(Transport::Shm)) {
            self.self_test("host buffers", vec![on_host.transport(Transport::Tcp); 2], |_| ());
        } else if transport.is_some() && settings.transport == Transport::Auto {
            self.advice.push("Shared memory is not available, so ranks on this host use TCP, which is slower.");
        }

        // NCCL can load and still fail to start, so a communicator has the last word.
        let (mut backend, mut reason) = (report.backend, report.reason.clone());
        if !report.devices.is_empty() {
            let choice = |comm: &Communicator| (comm.backend(), comm.backend_reason().to_owned());
            let chosen = self.self_test("device buffers", vec![config.device(0)], choice);
            if backend == Backend::Nccl {
                (backend, reason) = chosen.unwrap_or((Backend::Cpu, "the self-test of device buffers failed".into()));
            }
        }
        if backend == Backend::Cpu && settings.backend != Backend::Cpu {
            self.advice.extend(advice_for_fallback(&report));
        }
        if backend == Backend::Cpu && settings.backend == Backend::Nccl {
            self.problems.push(format!("NCCL_STUB_BACKEND requires NCCL, but {reason}"));
        }
        (self.backend, self.reason) = (backend.to_string(), reason);
        Ok(())
    }

    fn examine_network(&mut self, placement: &Placement, config: Config) {
        let outcome = Network::examine(placement, config).map_err(|error| error.context("cannot test the network"));
        self.network = self.or_problem(outcome.map(Some));
        // A launcher may end the job at the first rank that fails, so only the one that prints the findings does.
        self.problems.extend(self.network.iter().filter(|_| placement.rank == 0).flat_map(Network::problems));
    }

    fn or_problem<T: Default>(&mut self, outcome: Result<T>) -> T {
        outcome.inspect_err(|error| self.problems.push(error.to_string())).unwrap_or_default()
    }

    /// Checks an all-reduce on one rank for each of `configs`. If it is right, returns what `ask` says of rank 0.
    fn self_test<T: Send>(
        &mut self,
        name: &'static str,
        configs: Vec<Config>,
        ask: impl Fn(&Communicator) -> T + Sync,
    ) -> Option<T> {
        const BYTES: usize = 1 << 20;
        let outcome = on_threads(configs, |comm| {
            let case = Case::new(Collective::AllReduce, DataType::F32, Op::Sum, 0, BYTES, comm.ranks());
            let wrong = Workspace::new(comm, BYTES)?.check(&case, false)?;
            if wrong > 0 {
                return Err(Error::new(ErrorKind::Mismatch, format_args!("an all-reduce gave {wrong} wrong elements")));
            }
            let detail = match comm.transport(1) {
                Some(transport) => format!("all-reduce on 2 ranks over {transport}"),
                None => format!("all-reduce on 1 rank with the {} backend", comm.backend()),
            };
            Ok((detail, ask(comm)))
        });
        let detail = outcome.as_ref().map_or_else(Error::to_string, |(detail, _)| detail.clone());
        if outcome.is_err() {
            self.problems.push(format!("the self-test of {name} failed: {detail}"));
        }
        self.self_tests.push(SelfTest { name, passed: outcome.is_ok(), detail });
        outcome.ok().map(|(_, answer)| answer)
    }

    fn text(&self) -> String {
        let mut text = format!("nccl-stub {}", self.version);
        let mut section = |title: &str, lines: &mut dyn Iterator<Item = String>| {
            for (index, line) in lines.enumerate() {
                let _infallible = write!(text, "\n{:<11} {line}", if index == 0 { title } else { "" });
            }
        };
        let or_none = |line: Option<String>| [line.unwrap_or("none".into())].into_iter();
        section("backend:", &mut [self.backend.clone(), self.reason.clone()].into_iter());
        let library = self.nccl_version.as_ref().zip(self.library.as_ref());
        section("NCCL:", &mut or_none(library.map(|(version, path)| format!("{version} at {path}"))));
        section("lacks:", &mut self.absent_entry_points.chunks(4).map(|names| names.join(", ")));
        section(
            "searched:",
            &mut self.searched.iter().map(|Searched { path, origin, failure }| {
                format!("{path} ({origin}): {}", failure.as_deref().unwrap_or("loaded"))
            }),
        );
        section("driver:", &mut or_none(self.driver_version.as_ref().map(|version| format!("CUDA {version}"))));
        section("devices:", &mut self.devices.iter().enumerate().map(|(ordinal, name)| format!("{ordinal}: {name}")));
        section("interfaces:", &mut self.interfaces.iter().map(|found| format!("{} {}", found.name, found.address)));
        section(
            "launcher:",
            &mut self.launcher.iter().map(|found| format!("{}, rank {} of {}", found.name, found.rank, found.ranks)),
        );
        section("hosts:", &mut self.network.iter().flat_map(Network::host_lines));
        section("links:", &mut self.network.iter().flat_map(Network::link_lines));
        section(
            "self-test:",
            &mut self.self_tests.iter().map(|test| {
                format!("{}: {} ({})", test.name, if test.passed { "passed" } else { "FAILED" }, test.detail)
            }),
        );
        section("warnings:", &mut self.unknown_variables.iter().map(ToString::to_string));
        section("problems:", &mut self.problems.iter().cloned());
        section("advice:", &mut self.advice.iter().map(|&line| line.into()));
        text
    }
}

impl From<&Attempt> for Searched {
    fn from(attempt: &Attempt) -> Self {
        let path = attempt.path.display().to_string();
        Self { path, origin: attempt.origin.to_string(), failure: attempt.failure.clone() }
    }
}

fn advice_for_fallback(report: &Report) -> Vec<&'static str> {
    if !cfg!(all(feature = "nccl", target_os = "linux")) {
        return vec!["NCCL needs Linux, and a build with the `nccl` feature."];
    }
    let for_library = match report.attempts.first() {
        _ if report.library().is_some() => None,
        Some(Attempt { origin: Origin::Explicit, .. }) => {
            Some("NCCL_STUB_LIBRARY names the only library that is tried: correct it, or unset it to search.")
        }
        _ => {
            Some("To get NCCL, install nvidia-nccl-cu12 or -cu13 with pip, or set NCCL_STUB_LIBRARY to a libnccl.so.2.")
        }
    };
    let for_device = report.devices.is_empty().then_some(
        "With no GPU, the CPU engine does everything. If there is one, check nvidia-smi, CUDA_VISIBLE_DEVICES and \
         the container's GPU options.",
    );
    let for_start =
        (report.backend == Backend::Nccl).then_some("NCCL loads but does not work: NCCL_DEBUG=INFO shows why.");
    [for_device, for_library, for_start].into_iter().flatten().collect()
}
