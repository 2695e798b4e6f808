//! What a job's secret comes from: the token, an id, a launcher's random key, or else the user's own key.

use std::path::PathBuf;

use super::{Hidden, Settings};
use crate::os;

/// The name of the key file, which is in the user's home folder.
const KEY_FILE: &str = ".nccl-stub-key";

/// What to do about ranks that share no secret.
pub(crate) const REMEDY: &str = "set NCCL_STUB_TOKEN to the same long random text on every rank";

/// What a rank holds to show that it belongs to its job.
#[derive(Clone, Debug)]
pub(crate) enum Credential {
    /// The token that the user set.
    Token(Hidden<String>),
    /// The random bytes in an id, and nothing more.
    Id,
    /// The random key that the launcher drew for this job.
    LauncherKey(Hidden<String>),
    /// Being the user who opened the rendezvous. On that host the kernel vouches for it, and elsewhere the key file.
    User,
}

impl Credential {
    /// The credential of ranks that meet at an address, whether the user or a launcher named it.
    pub fn at_address(settings: &Settings, launcher_key: Option<&str>) -> Self {
        match (&settings.token, launcher_key) {
            (Some(token), _) => Self::Token(token.clone()),
            (None, Some(key)) => Self::LauncherKey(Hidden(key.to_owned())),
            (None, None) => Self::User,
        }
    }

    /// The credential of ranks that join by id. The rendezvous can ask for a token only if the id's maker has one.
    pub fn with_id(settings: &Settings, maker_has_token: bool) -> Self {
        match &settings.token {
            Some(token) if maker_has_token => Self::Token(token.clone()),
            _ => Self::Id,
        }
    }
}

/// The key in this user's key file, which is made if there is none. An error is a clause that says why there is no key.
pub(crate) fn user_key() -> Result<Hidden<String>, String> {
    let path = key_file().ok_or("this user has no home folder for a key file")?;
    match os::read_or_create_key(&path) {
        Ok(key) => Ok(Hidden(key)),
        Err(cause) => Err(format!("the key file {} cannot be used, because {cause}", path.display())),
    }
}

/// Where this user's key file is or would be, if the user has a home folder.
pub(crate) fn key_file() -> Option<PathBuf> {
    // A relative path would put the key wherever the program happens to run.
    let home = std::env::home_dir().filter(|home| home.is_absolute())?;
    Some(home.join(KEY_FILE))
}
