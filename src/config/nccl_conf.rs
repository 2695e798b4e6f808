//! The files from which NCCL takes the variables that the environment does not set.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs};

/// A variable's value, and the file that gives it.
pub(super) struct ConfValue {
    pub value: &'static str,
    pub file: &'static Path,
}

struct ConfFile {
    path: PathBuf,
    text: String,
}

/// Finds the variable `name` in the first file that sets it.
pub(super) fn get(name: &str) -> Option<ConfValue> {
    // NCCL too reads the files only once.
    static FILES: LazyLock<Vec<ConfFile>> = LazyLock::new(read_files);
    FILES.iter().find_map(|file| Some(ConfValue { value: value_in(&file.text, name)?, file: &file.path }))
}

/// Reads the user's file and then the system's. Like NCCL, it passes over a file that it cannot read.
fn read_files() -> Vec<ConfFile> {
    let mut files = Vec::new();
    for path in users_file().into_iter().chain(["/etc/nccl.conf".into()]) {
        if let Ok(bytes) = fs::read(&path) {
            files.push(ConfFile { path, text: String::from_utf8_lossy(&bytes).into_owned() });
        }
    }
    files
}

fn users_file() -> Option<PathBuf> {
    match env::var_os("NCCL_CONF_FILE") {
        Some(named) if !named.is_empty() => Some(named.into()),
        _ => Some(PathBuf::from(env::var_os("HOME")?).join(".nccl.conf")),
    }
}

/// As in NCCL, the first assignment wins, and one with `export` or a space before the `=` sets another name.
fn value_in<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
}

#[cfg(test)]
mod tests {
    #[test]
    fn lines_mean_what_they_mean_to_nccl() {
        let text = "#A=0\nexport A=1\nA =2\nAB=3\nA==eth0\r\nA=5\nB";
        assert_eq!(["A", "AB", "B"].map(|name| super::value_in(text, name)), [Some("=eth0"), Some("3"), None]);
    }
}
