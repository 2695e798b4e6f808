//! A file that holds a random key, which only its owner can read.
//!
//! The file is one line of text. Spaces, line ends and a byte order mark around the key do not count.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

/// As hexadecimal digits, this many characters hold 128 bits.
const SHORTEST_KEY: usize = 32;
const LARGEST_FILE: u64 = 4096;

/// The key in the file at `path`, which is made if there is none. An error's text is a clause about that file.
pub(crate) fn read_or_create_key(path: &Path) -> io::Result<String> {
    if fs::symlink_metadata(path).is_err_and(|cause| cause.kind() == ErrorKind::NotFound) {
        create(path).map_err(|cause| io::Error::other(format!("it cannot be made: {}", cause.kind())))?;
    }
    read(path)
}

/// The key is written under another name and then linked into place, which is atomic on NFS too. So of many
/// processes that race, one wins, and none sees half a key. Adding a name to the folder also makes an NFS client
/// forget that it had found no such file.
fn create(path: &Path) -> io::Result<()> {
    let mut key = [0; 32];
    getrandom::fill(&mut key)?;
    let folder = path.parent().ok_or(ErrorKind::InvalidInput)?;
    let mut draft = tempfile::Builder::new().prefix(".nccl-stub-draft-").tempfile_in(folder)?;
    writeln!(draft, "{}", hex::encode(key))?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(refusal) if refusal.error.kind() != ErrorKind::AlreadyExists => Err(refusal.error),
        _ => Ok(()),
    }
}

fn read(path: &Path) -> io::Result<String> {
    // Opening a named pipe would block.
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    #[cfg(unix)]
    check_private(&metadata)?;
    let file = File::open(path).map_err(unreadable)?;
    // Whoever can write to the folder could have swapped the file meanwhile.
    #[cfg(unix)]
    check_private(&file.metadata().map_err(unreadable)?)?;
    let mut bytes = Vec::new();
    file.take(LARGEST_FILE + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(io::Error::other(format!("it is larger than {LARGEST_FILE} bytes")));
    }
    let text = str::from_utf8(&bytes).map_err(|_| io::Error::other("it is not UTF-8 text"))?;
    let key = text.trim_start_matches('\u{feff}').trim();
    match key.chars().count() {
        0 => Err(io::Error::other("it is empty: delete it, and a new one is made")),
        length @ ..SHORTEST_KEY => Err(io::Error::other(format!(
            "its key is too short, with {length} characters of the {SHORTEST_KEY} needed: delete it, and a new one \
             is made"
        ))),
        _ => Ok(key.replace("\r\n", "\n")),
    }
}

fn unreadable(cause: io::Error) -> io::Error {
    io::Error::other(format!("it cannot be read: {cause}"))
}

/// Fails unless the file is this user's, and closed to all others.
#[cfg(unix)]
fn check_private(metadata: &fs::Metadata) -> io::Result<()> {
    use std::os::unix::fs::MetadataExt;

    let user = rustix::process::geteuid().as_raw();
    if metadata.uid() != user {
        return Err(io::Error::other(format!("its owner is user {}, and this is user {user}", metadata.uid())));
    }
    let mode = metadata.mode() & 0o777;
    if mode & 0o077 != 0 {
        return Err(io::Error::other(format!(
            "other users can read or write it (mode {mode:03o}): delete it, or run `chmod 600` on it"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    const KEY: &str = "5f1d0c6e9a7b48e3b2c4d6f8091a3b5c";

    /// A private file that holds `contents`.
    fn saved(contents: &[u8]) -> tempfile::NamedTempFile {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(contents).unwrap();
        file
    }

    #[track_caller]
    fn assert_refused(path: &Path, cause: &str) {
        let error = read_or_create_key(path).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }

    #[test]
    fn all_who_race_to_make_the_file_get_one_key_and_leave_nothing_else() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("key");
        let start = Barrier::new(32);
        let keys: Vec<_> = thread::scope(|scope| {
            let race = || {
                start.wait();
                read_or_create_key(&path).unwrap()
            };
            let racers: Vec<_> = (0..32).map(|_| scope.spawn(race)).collect();
            racers.into_iter().map(|racer| racer.join().unwrap()).collect()
        });
        assert!(keys.iter().all(|key| *key == keys[0]));
        assert_eq!(hex::decode(&keys[0]).unwrap().len(), 32);
        assert_eq!(fs::read_to_string(&path).unwrap(), format!("{}\n", keys[0]));
        assert_eq!(fs::read_dir(home.path()).unwrap().count(), 1);
        assert_ne!(read_or_create_key(&home.path().join("another")).unwrap(), keys[0]);
    }

    #[test]
    fn a_file_that_an_editor_saved_holds_the_same_key() {
        for text in [KEY.to_owned(), format!("{KEY}\n"), format!("\u{feff}{KEY}\r\n"), format!("\n  {KEY} \n\n")] {
            assert_eq!(read_or_create_key(saved(text.as_bytes()).path()).unwrap(), KEY);
        }
    }

    #[test]
    fn a_bad_file_is_refused_with_the_cause_and_left_as_it_is() {
        for (contents, cause) in [
            (&b""[..], "empty"),
            (b"\xef\xbb\xbf\r\n", "empty"),
            (b"hunter2\n", "too short, with 7 characters"),
            (b"\xff\xfea\0b\0", "not UTF-8"),
            (&[b'a'; 5000], "larger than 4096 bytes"),
        ] {
            let file = saved(contents);
            assert_refused(file.path(), cause);
            assert_eq!(fs::read(file.path()).unwrap(), contents);
        }
        let home = tempfile::tempdir().unwrap();
        assert_refused(home.path(), "not a plain file");
        assert_refused(&home.path().join("absent/key"), "cannot be made");
    }

    #[test]
    #[cfg(unix)]
    fn a_file_that_is_open_to_others_is_refused() {
        use std::os::unix::fs::PermissionsExt;

        let file = saved(KEY.as_bytes());
        for mode in [0o640, 0o604, 0o620] {
            fs::set_permissions(file.path(), fs::Permissions::from_mode(mode)).unwrap();
            assert_refused(file.path(), &format!("other users can read or write it (mode {mode:o})"));
        }
    }
}
