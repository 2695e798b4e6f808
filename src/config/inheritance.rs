//! Keeps a rank's child process from taking itself for that rank.
//!
//! A child inherits the launcher's variables. If it joined, it would wait for the other ranks until the timeout.

use sha2::{Digest, Sha256};

use super::Settings;
use crate::os::Mark;
use crate::{Error, Result};

impl Settings {
    /// Claims `rank` of `job` for this process, and fails if one of its ancestors has that claim.
    ///
    /// The claim lasts for as long as these settings or a copy of them do, which is while a communicator from the join
    /// does.
    pub fn claim_rank(&mut self, job: &str, rank: usize) -> Result<()> {
        let token = self.token_or_empty();
        // Every user of the host can see the label. It tells them no more of the token than a handshake does.
        let label = hex::encode(&Sha256::digest(format!("{rank}\n{job}\n{token}"))[..16]);
        if let Some(ancestor) = Mark::find_in_ancestors(&label) {
            return Err(Error::config(format_args!(
                "process {ancestor} has already joined as rank {rank}, and this is its child, which only inherited its \
                 variables. Join in the parent alone (in Python, under `if __name__ == \"__main__\":`), and use \
                 Communicator::local for a world of one"
            )));
        }
        self.rank_mark = Mark::show(&label);
        Ok(())
    }
}
