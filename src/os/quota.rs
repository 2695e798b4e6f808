//! The processor time and the memory that this process's control groups allow it.

use std::fs;
use std::path::{Path, PathBuf};

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

const MOUNT: &str = "/sys/fs/cgroup";
const MEMBERSHIPS: &str = "/proc/self/cgroup";

/// A bound on the processor time that some processes use together.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct CpuQuota {
    /// The same for the processes under one kernel that share this quota.
    pub group: u64,
    /// How many processors the group may keep busy, rounded down.
    pub processors: usize,
}

/// A bound on the memory that some processes use together.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct MemoryLimit {
    /// The same for the processes under one kernel that share this limit.
    pub group: u64,
    /// How many more bytes they can be given without swapping.
    pub available: u64,
}

impl MemoryLimit {
    /// The group that stands for the whole host. No folder has this inode.
    pub const HOST: u64 = 0;
}

/// The tightest quota on this process, if there is one.
pub(crate) fn cpu_quota() -> Option<CpuQuota> {
    quota_in(Path::new(MOUNT), &fs::read_to_string(MEMBERSHIPS).ok()?)
}

/// The host's limit and those of all the groups that hold this process, the tightest first. Only Linux tells of any.
pub(crate) fn memory_limits() -> Vec<MemoryLimit> {
    let mut limits = limits_in(Path::new(MOUNT), &fs::read_to_string(MEMBERSHIPS).unwrap_or_default());
    let kibibytes = field(&fs::read_to_string("/proc/meminfo").unwrap_or_default(), "MemAvailable:");
    limits.extend(kibibytes.map(|kibibytes| MemoryLimit { group: MemoryLimit::HOST, available: kibibytes << 10 }));
    limits.sort_by_key(|limit| limit.available);
    limits
}

/// The folders of the groups through which `controller` may bound this process: its own, and all above it.
fn folders(mount: &Path, memberships: &str, controller: &str) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    // Each line is `number:controllers:path`. Version 2 has one hierarchy, whose list of controllers is empty.
    for line in memberships.lines() {
        let Some((_number, rest)) = line.split_once(':') else { continue };
        let Some((controllers, group)) = rest.split_once(':') else { continue };
        let root = if controllers.is_empty() {
            mount.to_owned()
        } else if controllers.split(',').any(|name| name == controller) {
            mount.join(controller)
        } else {
            continue;
        };
        // A container may see its own group as the root, while it is told the group's whole path.
        let group = Path::new(group.trim_start_matches('/'));
        folders.extend(group.ancestors().map(|ancestor| root.join(ancestor)));
    }
    folders
}

fn quota_in(mount: &Path, memberships: &str) -> Option<CpuQuota> {
    let folders = folders(mount, memberships, "cpu");
    folders.iter().filter_map(|folder| quota_of(folder)).min_by_key(|quota| quota.processors)
}

fn limits_in(mount: &Path, memberships: &str) -> Vec<MemoryLimit> {
    folders(mount, memberships, "memory").iter().filter_map(|folder| limit_of(folder)).collect()
}

/// Where one version of control groups keeps a group's figures. All of them take in the groups below it.
struct MemoryFiles {
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` that count what the kernel frees before it kills a process.
    reclaimable: &'static [&'static str],
}

const MEMORY_FILES: [MemoryFiles; 2] = [
    MemoryFiles {
        limit: "memory.max",
        usage: "memory.current",
        reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
    },
    MemoryFiles {
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        reclaimable: &["total_active_file", "total_inactive_file"],
    },
];

/// The memory limit of the group at `folder`. With no limit, version 2 says "max" and version 1 gives a number near
/// 2^63.
fn limit_of(folder: &Path) -> Option<MemoryLimit> {
    let (files, limit) = MEMORY_FILES.iter().find_map(|files| Some((files, number_in(folder, files.limit)?)))?;
    let statistics = text_in(folder, "memory.stat").unwrap_or_default();
    let reclaimable: u64 = files.reclaimable.iter().filter_map(|name| field(&statistics, name)).sum();
    let used = number_in(folder, files.usage).unwrap_or(0).saturating_sub(reclaimable);
    Some(MemoryLimit { group: identity(folder)?, available: limit.saturating_sub(used) })
}

fn text_in(folder: &Path, file: &str) -> Option<String> {
    fs::read_to_string(folder.join(file)).ok()
}

fn number_in(folder: &Path, file: &str) -> Option<u64> {
    text_in(folder, file)?.trim().parse().ok()
}

/// The number that follows `name` at the start of a line.
fn field(text: &str, name: &str) -> Option<u64> {
    let line = text.lines().find(|line| line.split_whitespace().next() == Some(name))?;
    line.split_whitespace().nth(1)?.parse().ok()
}

/// The processor quota of the group at `folder`. With no quota, version 2 says "max" and version 1 says -1.
fn quota_of(folder: &Path) -> Option<CpuQuota> {
    // Version 2 has the allowed time and its period in one file, and version 1 in two.
    let text = match text_in(folder, "cpu.max") {
        Some(text) => text,
        None => text_in(folder, "cpu.cfs_quota_us")? + &text_in(folder, "cpu.cfs_period_us")?,
    };
    let mut words = text.split_whitespace();
    let allowed: usize = words.next()?.parse().ok()?;
    let period: usize = words.next()?.parse().ok()?;
    let processors = allowed.checked_div(period)?;
    Some(CpuQuota { group: identity(folder)?, processors })
}

/// The inode of a group's folder. A group's path differs between containers' views, and its inode does not.
#[cfg(unix)]
fn identity(folder: &Path) -> Option<u64> {
    Some(std::os::unix::fs::MetadataExt::ino(&folder.metadata().ok()?))
}

#[cfg(not(unix))]
fn identity(_folder: &Path) -> Option<u64> {
    None
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    fn mount_with(files: &[(&str, &str)]) -> tempfile::TempDir {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in files {
            let file = mount.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, text)).unwrap();
        }
        mount
    }

    #[test]
    fn every_memory_limit_of_either_version_is_found_less_what_cannot_be_reclaimed() {
        let mount = mount_with(&[
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "900\n"),
            ("job/memory.stat", "anon 500\nfile 400\nshmem 100\ninactive_file 200\nactive_file 100\n"),
            ("job/step/memory.max", "max\n"),
            ("job/step/task/memory.max", "700\n"),
            ("job/step/task/memory.current", "800\n"),
            ("memory/slurm/memory.limit_in_bytes", "5000\n"),
            ("memory/slurm/memory.usage_in_bytes", "3000\n"),
            ("memory/slurm/memory.stat", "inactive_file 1\ntotal_inactive_file 600\ntotal_active_file 400\n"),
        ]);
        let available = |groups| Vec::from_iter(limits_in(mount.path(), groups).iter().map(|limit| limit.available));
        assert_eq!(available("0::/job/step\n"), [400]);
        assert_eq!(available("0::/job/step/task\n"), [0, 400]);
        assert_eq!(available("5:cpu:/other\n4:memory:/slurm/job_1\n0::/\n"), [3000]);
        assert_eq!(available("0::/other\n"), [0; 0]);
    }

    #[test]
    fn the_tightest_quota_of_either_version_is_found() {
        let mount = mount_with(&[
            ("pod/cpu.max", "250000 100000\n"),
            ("pod/a/cpu.max", "max 100000\n"),
            ("pod/b/cpu.max", "50000 100000\n"),
            ("cpu/cpu.cfs_quota_us", "400000\n"),
            ("cpu/cpu.cfs_period_us", "100000\n"),
        ]);
        let quota = |memberships| quota_in(mount.path(), memberships);
        let groups = ["0::/pod/a", "0::/pod/b", "0::/other", "3:cpuset:/\n2:cpu,cpuacct:/docker/1\n0::/"];
        assert_eq!(groups.map(|group| Some(quota(group)?.processors)), [Some(2), Some(0), None, Some(4)]);
        assert_eq!(quota("0::/pod/a"), quota("0::/pod"));
        assert_ne!(quota("0::/pod/a").unwrap().group, quota("0::/pod/b").unwrap().group);
    }
}
