//! The files that may be NCCL, in the order in which they are tried.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::{Origin, Search, library};

const NAME: &str = "libnccl.so.2";
const PACKAGE_FOLDERS: [&str; 2] = ["site-packages", "dist-packages"];

pub(super) fn candidates(search: &Search) -> Vec<(Origin, PathBuf)> {
    if let Some(path) = search.library.clone().or_else(named_by_variable) {
        return vec![(Origin::Explicit, explicit(&path))];
    }
    let held = library::loaded().into_iter().filter(|path| is_nccl(path));
    let pip = package_folders(search).into_iter().map(|folder| (Origin::Pip, folder.join("nvidia/nccl/lib")));
    let conda = paths_in("CONDA_PREFIX").into_iter().map(|prefix| (Origin::Conda, prefix.join("lib")));
    let system = library::system_folders(NAME).into_iter().filter(|folder| !folder.as_os_str().is_empty());
    let folders = pip.chain(conda).chain(system.map(|folder| (Origin::System, folder)));

    // Links such as /lib to /usr/lib would otherwise have one file tried and reported twice.
    let mut seen = HashSet::new();
    (held.map(|path| (Origin::Process, path)))
        .chain(folders.map(|(origin, folder)| (origin, file_in(&folder))))
        .filter(|(_, path)| seen.insert(fs::canonicalize(path).unwrap_or_else(|_| path.clone())))
        .collect()
}

fn named_by_variable() -> Option<PathBuf> {
    let value = env::var_os("NCCL_STUB_LIBRARY")?;
    let path = OsStr::from_bytes(value.as_bytes().trim_ascii());
    (!path.is_empty()).then(|| path.into())
}

/// A bare file name means what it means to the system's loader, and failing that, a file in the current folder.
fn explicit(path: &Path) -> PathBuf {
    let Some(name) = path.to_str().filter(|text| !text.contains('/')) else { return path.to_owned() };
    let held = library::loaded().into_iter().find(|held| held.ends_with(name));
    let installed = || library::system_folders(name).into_iter().map(|at| at.join(name)).find(|file| file.exists());
    Path::new(".").join(held.or_else(installed).unwrap_or_else(|| path.to_owned()))
}

/// Wheels that bundle NCCL rename it to `libnccl-HASH.so.2`. Plugins such as `libnccl-net.so` have no such version.
fn is_nccl(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("libnccl.so") || name.starts_with("libnccl-") && name.contains(".so.2")
}

fn file_in(folder: &Path) -> PathBuf {
    let names = [NAME, "libnccl.so"];
    names.map(|name| folder.join(name)).into_iter().find(|file| file.exists()).unwrap_or_else(|| folder.join(NAME))
}

fn paths_in(variable: &str) -> Vec<PathBuf> {
    let value = env::var_os(variable).unwrap_or_default();
    env::split_paths(&value).filter(|path| !path.as_os_str().is_empty()).collect()
}

/// Where pip may have installed packages.
fn package_folders(search: &Search) -> Vec<PathBuf> {
    let python = paths_in("PATH").into_iter().find(|folder| folder.join("python3").is_file());
    let programs = [env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned())), python];
    let prefixes = (paths_in("VIRTUAL_ENV").into_iter())
        .chain(paths_in("CONDA_PREFIX"))
        .chain(programs.into_iter().flatten().filter_map(|folder| Some(folder.parent()?.to_owned())))
        .chain(env::home_dir().map(|home| home.join(".local")));
    let named = search.search_paths.iter().cloned().chain(paths_in("PYTHONPATH"));
    named.chain(folders_in_use()).chain(prefixes.flat_map(|prefix| site_packages(&prefix))).collect()
}

/// The package folders from which this process has loaded libraries. A Python that was started by its path, with no
/// environment activated, shows nowhere else.
fn folders_in_use() -> Vec<PathBuf> {
    let is_for_packages = |folder: &&Path| PACKAGE_FOLDERS.iter().any(|name| folder.ends_with(name));
    let loaded = library::loaded();
    let mut folders: Vec<_> = loaded.iter().filter_map(|path| path.ancestors().find(is_for_packages)).collect();
    folders.dedup();
    folders.into_iter().map(Path::to_owned).collect()
}

fn site_packages(prefix: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    let pythons = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"));
    let folders = pythons.flat_map(|python| PACKAGE_FOLDERS.map(|name| python.path().join(name)));
    let mut folders: Vec<_> = folders.filter(|folder| folder.is_dir()).collect();
    folders.sort();
    folders
}
