//! The files that may be NCCL, in the order in which they are tried.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::{Origin, Search, library};

const NAME: &str = "libnccl.so.2";
const PACKAGE_FOLDERS: [&str; 2] = ["site-packages", "dist-packages"];

/// Every file to try, with the reason to try it. A library that the user has named is the only candidate.
pub(super) fn candidates(search: &Search) -> Vec<(Origin, PathBuf)> {
    if let Some(path) = search.library.clone().or_else(named_by_variable) {
        return vec![(Origin::Explicit, explicit(&path))];
    }
    let loaded = library::loaded();
    let pip_folders = package_folders(search);
    let conda_prefixes = paths_in("CONDA_PREFIX");
    let system_folders = library::system_folders(NAME);

    let mut candidates = Vec::new();
    for path in loaded {
        if is_nccl(&path) {
            candidates.push((Origin::Process, path));
        }
    }
    for folder in pip_folders {
        candidates.push((Origin::Pip, file_in(&folder.join("nvidia/nccl/lib"))));
    }
    for prefix in conda_prefixes {
        candidates.push((Origin::Conda, file_in(&prefix.join("lib"))));
    }
    for folder in system_folders {
        if !folder.as_os_str().is_empty() {
            candidates.push((Origin::System, file_in(&folder)));
        }
    }

    // Links such as /lib to /usr/lib would otherwise have one file tried and reported twice.
    let mut seen = HashSet::new();
    candidates.retain(|(_, path)| seen.insert(fs::canonicalize(path).unwrap_or_else(|_| path.clone())));
    candidates
}

fn named_by_variable() -> Option<PathBuf> {
    let value = env::var_os("NCCL_STUB_LIBRARY")?;
    let path = OsStr::from_bytes(value.as_bytes().trim_ascii());
    if path.is_empty() { None } else { Some(path.into()) }
}

/// A bare file name means what it means to the system's loader, and failing that, a file in the current folder.
fn explicit(path: &Path) -> PathBuf {
    let Some(name) = path.to_str().filter(|text| !text.contains('/')) else { return path.to_owned() };
    let found = library::loaded()
        .into_iter()
        .find(|loaded| loaded.ends_with(name))
        .or_else(|| library::system_folders(name).into_iter().map(|at| at.join(name)).find(|file| file.exists()));
    // Joining leaves an absolute path as it is, and keeps the system's loader from searching for any other.
    Path::new(".").join(found.unwrap_or_else(|| path.to_owned()))
}

/// Whether a file has one of NCCL's names. Wheels that bundle NCCL rename it to `libnccl-HASH.so.2`, whereas plugins
/// such as `libnccl-net.so` have no such version.
fn is_nccl(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("libnccl.so") || name.starts_with("libnccl-") && name.contains(".so.2")
}

/// The NCCL library in `folder`, or if there is none, the path that it would have.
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
    let prefixes = installation_prefixes();
    let mut folders = search.search_paths.clone();
    folders.extend(paths_in("PYTHONPATH"));
    folders.extend(folders_in_use());
    for prefix in prefixes {
        folders.extend(site_packages(&prefix));
    }
    folders
}

/// The folders under which a Python may be installed: the active environments, the parents of the folders of this
/// program and of `python3`, and the user's own.
fn installation_prefixes() -> Vec<PathBuf> {
    let python_folder = paths_in("PATH").into_iter().find(|folder| folder.join("python3").is_file());
    let program = env::current_exe().ok();
    let program_folder = program.as_deref().and_then(Path::parent);

    let mut prefixes = paths_in("VIRTUAL_ENV");
    prefixes.extend(paths_in("CONDA_PREFIX"));
    for folder in [program_folder, python_folder.as_deref()] {
        if let Some(prefix) = folder.and_then(Path::parent) {
            prefixes.push(prefix.to_owned());
        }
    }
    if let Some(home) = env::home_dir() {
        prefixes.push(home.join(".local"));
    }
    prefixes
}

/// The package folders from which this process has loaded libraries. A Python that was started by its path, with no
/// environment activated, shows nowhere else.
fn folders_in_use() -> Vec<PathBuf> {
    let loaded = library::loaded();
    let mut folders: Vec<_> =
        loaded.iter().filter_map(|path| path.ancestors().find(|folder| is_package_folder(folder))).collect();
    folders.dedup();
    folders.into_iter().map(Path::to_owned).collect()
}

fn is_package_folder(folder: &Path) -> bool {
    PACKAGE_FOLDERS.iter().any(|name| folder.ends_with(name))
}

/// The package folders of every Python 3 under `prefix`.
fn site_packages(prefix: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    let pythons = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"));
    let folders = pythons.flat_map(|python| PACKAGE_FOLDERS.map(|name| python.path().join(name)));
    let mut folders: Vec<_> = folders.filter(|folder| folder.is_dir()).collect();
    folders.sort();
    folders
}
