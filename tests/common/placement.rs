//! Processes that pass for being on other hosts, though they meet over loopback. It needs root.

/// The words that run a program, in the same process, under the boot id of the host called `name`.
pub fn on_host(name: &str) -> [&str; 6] {
    const SCRIPT: &str = r#"id=$(mktemp) && echo "$0" >"$id" && mount --bind "$id" /proc/sys/kernel/random/boot_id \
        && rm "$id" && exec "$@""#;
    ["unshare", "--mount", "sh", "-c", SCRIPT, name]
}
