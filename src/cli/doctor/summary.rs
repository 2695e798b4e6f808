//! The doctor's findings as text for people.

use std::fmt::{Display, Write};

use super::{Findings, Searched, SelfTest};

impl Findings {
    /// The findings in titled sections. A section that has no lines is left out.
    pub(super) fn text(&self) -> String {
        let mut text = format!("nccl-stub {}", self.version);
        add_section(&mut text, "backend:", [&self.backend, &self.reason]);
        add_section(&mut text, "NCCL:", [self.library_line()]);
        add_section(&mut text, "lacks:", self.absent_entry_points.chunks(4).map(|names| names.join(", ")));
        add_section(&mut text, "searched:", self.searched.iter().map(Searched::line));
        add_section(&mut text, "driver:", [self.driver_line()]);
        let devices = self.devices.iter().enumerate().map(|(ordinal, name)| format!("{ordinal}: {name}"));
        add_section(&mut text, "devices:", devices);
        let interfaces = self.interfaces.iter().map(|found| format!("{} {}", found.name, found.address));
        add_section(&mut text, "interfaces:", interfaces);
        if let Some(launcher) = &self.launcher {
            let line = format!("{}, rank {} of {}", launcher.name, launcher.rank, launcher.ranks);
            add_section(&mut text, "launcher:", [line]);
        }
        if let Some(network) = &self.network {
            add_section(&mut text, "hosts:", network.host_lines());
            add_section(&mut text, "links:", network.link_lines());
        }
        add_section(&mut text, "self-test:", self.self_tests.iter().map(SelfTest::line));
        add_section(&mut text, "warnings:", &self.unknown_variables);
        add_section(&mut text, "problems:", &self.problems);
        add_section(&mut text, "advice:", &self.advice);
        text
    }

    fn library_line(&self) -> String {
        match (&self.nccl_version, &self.library) {
            (Some(version), Some(path)) => format!("{version} at {path}"),
            _ => "none".into(),
        }
    }

    fn driver_line(&self) -> String {
        match &self.driver_version {
            Some(version) => format!("CUDA {version}"),
            None => "none".into(),
        }
    }
}

impl Searched {
    fn line(&self) -> String {
        format!("{} ({}): {}", self.path, self.origin, self.failure.as_deref().unwrap_or("loaded"))
    }
}

impl SelfTest {
    fn line(&self) -> String {
        let verdict = if self.passed { "passed" } else { "FAILED" };
        format!("{}: {verdict} ({})", self.name, self.detail)
    }
}

/// Adds `lines` to `text`, with `title` in the margin of the first.
fn add_section(text: &mut String, title: &str, lines: impl IntoIterator<Item: Display>) {
    for (index, line) in lines.into_iter().enumerate() {
        let margin = if index == 0 { title } else { "" };
        // Writing to a `String` cannot fail.
        let _ = write!(text, "\n{margin:<11} {line}");
    }
}
