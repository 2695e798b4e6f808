//! The share of processor time that a container's control group allows.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct CpuQuota {
    /// The same for the processes under one kernel that share this quota.
    pub group: u64,
    /// How many processors the group may keep busy, rounded down.
    pub processors: usize,
}

/// The tightest quota on this process, if there is one.
pub(crate) fn cpu_quota() -> Option<CpuQuota> {
    quota_in(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").ok()?)
}

fn quota_in(mount: &Path, memberships: &str) -> Option<CpuQuota> {
    let hierarchies = memberships.lines().filter_map(|line| match line.split_once(':')?.1.split_once(':')? {
        ("", group) => Some((mount.to_owned(), group)),
        (controllers, group) => controllers.split(',').any(|name| name == "cpu").then(|| (mount.join("cpu"), group)),
    });
    // A container may see its own group as the root, while it is told the group's whole path.
    let folders = hierarchies.flat_map(|(root, group)| {
        Path::new(group.trim_start_matches('/')).ancestors().map(move |part| root.join(part))
    });
    folders.filter_map(|folder| quota_of(&folder)).min_by_key(|quota| quota.processors)
}

/// With no limit, version 2 says "max" and version 1 says -1.
fn quota_of(folder: &Path) -> Option<CpuQuota> {
    let read = |name| fs::read_to_string(folder.join(name)).ok();
    let text = read("cpu.max").or_else(|| Some(read("cpu.cfs_quota_us")? + &read("cpu.cfs_period_us")?))?;
    let mut numbers = text.split_whitespace().map(|number| number.parse::<usize>().ok());
    let processors = numbers.next()??.checked_div(numbers.next()??)?;
    // A group's path differs between containers' views, and its inode does not.
    #[cfg(unix)]
    let group = std::os::unix::fs::MetadataExt::ino(&folder.metadata().ok()?);
    #[cfg(not(unix))]
    let group = 0;
    Some(CpuQuota { group, processors })
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_quota_of_either_version_is_found() {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("pod/cpu.max", "250000 100000\n"),
            ("pod/a/cpu.max", "max 100000\n"),
            ("pod/b/cpu.max", "50000 100000\n"),
            ("cpu/cpu.cfs_quota_us", "400000\n"),
            ("cpu/cpu.cfs_period_us", "100000\n"),
        ] {
            let file = mount.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, text)).unwrap();
        }
        let quota = |memberships| quota_in(mount.path(), memberships);
        let groups = ["0::/pod/a", "0::/pod/b", "0::/other", "3:cpuset:/\n2:cpu,cpuacct:/docker/1\n0::/"];
        assert_eq!(groups.map(|group| Some(quota(group)?.processors)), [Some(2), Some(0), None, Some(4)]);
        assert_eq!(quota("0::/pod/a"), quota("0::/pod"));
        assert_ne!(quota("0::/pod/a").unwrap().group, quota("0::/pod/b").unwrap().group);
    }
}
