//! The files from which NCCL takes the variables that the environment does not set.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs};

/// The value that the files give `name`, and the file that gives it.
pub(super) fn get(name: &str) -> Option<(&'static str, &'static PathBuf)> {
    // NCCL too reads them once, and passes over a file that it cannot read.
    static FILES: LazyLock<Vec<(PathBuf, String)>> = LazyLock::new(|| {
        let named = env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()).map(PathBuf::from);
        let users = named.or_else(|| env::var_os("HOME").map(|home| PathBuf::from(home).join(".nccl.conf")));
        let read = |path| fs::read(&path).ok().map(|bytes| (path, String::from_utf8_lossy(&bytes).into_owned()));
        users.into_iter().chain(["/etc/nccl.conf".into()]).filter_map(read).collect()
    });
    FILES.iter().find_map(|(path, text)| Some((value_in(text, name)?, path)))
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
