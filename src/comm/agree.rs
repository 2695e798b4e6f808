//! Checks that all ranks hold one value.

use rmpv::Value;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::{Communicator, objects};
use crate::{Error, ErrorKind, Result};

/// A mismatch shows at most this many values, characters of each, and runs of ranks, so that peers get all of it.
const SHOWN_VALUES: usize = 4;
const SHOWN_CHARACTERS: usize = 200;
const SHOWN_RUNS: usize = 8;

/// What some of the ranks hold.
struct Claim {
    name: String,
    text: String,
    ranks: Vec<usize>,
}

impl Communicator {
    /// Returns if every rank gives the same `name` and `value`. Otherwise the communicator fails with a
    /// [mismatch](ErrorKind::Mismatch) that shows the name, the values and their ranks, and blames a rank of the
    /// smallest party.
    ///
    /// Values are compared as serde writes them. The order of a map does not matter, and NaN equals NaN. A `HashSet`
    /// is written as a list in no fixed order, so give a `BTreeSet`. Only a hash is sent unless the ranks differ.
    ///
    /// ```
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new())?;
    /// comm.agree("learning rate", &0.3)?;
    /// comm.agree("features", &["age", "height"])?;
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    pub fn agree<T: Serialize + ?Sized>(&self, name: &str, value: &T) -> Result<()> {
        self.agree_on_text(name, &written(name, value)?)
    }

    /// [`agree`](Self::agree), for a binding that writes its language's values out itself.
    #[doc(hidden)]
    pub fn agree_on_text(&self, name: &str, text: &str) -> Result<()> {
        self.composed("agree", |comm| comm.compare_texts(name, text))
    }

    /// [`agree`](Self::agree), as a step of another call.
    pub(super) fn agree_as_step<T: Serialize + ?Sized>(&self, name: &str, value: &T) -> Result<()> {
        self.compare_texts(name, &written(name, value)?)
    }

    fn compare_texts(&self, name: &str, text: &str) -> Result<()> {
        let digest = Sha256::new().chain_update(Sha256::digest(name)).chain_update(text).finalize();
        let mut digests = vec![<[u8; 32]>::from(digest); self.ranks()];
        self.all_gather_in_place(&mut digests)?;
        if digests.iter().all(|digest| *digest == digests[0]) {
            return Ok(());
        }

        let mut ranks = Vec::from_iter(0..self.ranks());
        ranks.sort_by_key(|&rank| digests[rank]);
        let mut parties = Vec::from_iter(ranks.chunk_by(|&left, &right| digests[left] == digests[right]));
        parties.sort_by_key(|party| (usize::MAX - party.len(), party[0]));
        let culprit = parties[parties.len() - 1][0];
        let hidden = parties.len().saturating_sub(SHOWN_VALUES);
        // The culprit's party is the last, and is always shown.
        parties.drain(1..1 + hidden);

        let own = (name.to_owned(), text.to_owned());
        let mut claims = Vec::new();
        for party in parties {
            let (name, text) = self.broadcast_object(Some(&own), party[0])?;
            claims.push(Claim { name, text, ranks: party.to_vec() });
        }
        let mismatch = Error::new(ErrorKind::Mismatch, describe(&claims, hidden)).blaming(culprit);
        Err(self.dispatcher.engine().fail(mismatch))
    }
}

fn written<T: Serialize + ?Sized>(name: &str, value: &T) -> Result<String> {
    let bytes = objects::encode(value).map_err(|error| error.context(format_args!("agree on {name}")))?;
    let value = rmpv::decode::read_value(&mut &bytes[..]).map_err(Error::argument)?;
    Ok(text_of(&value))
}

/// The same text for equal values, and different text for all others of their type.
fn text_of(value: &Value) -> String {
    match value {
        // Adding zero makes both zeros one.
        Value::F32(number) => format!("{:?}", number + 0.0),
        Value::F64(number) => format!("{:?}", number + 0.0),
        Value::String(text) => format!("{:?}", text.as_str().unwrap_or_default()),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(text_of)).join(", ")),
        Value::Map(entries) => {
            let mut entries =
                Vec::from_iter(entries.iter().map(|(key, value)| format!("{}: {}", text_of(key), text_of(value))));
            entries.sort_unstable();
            format!("{{{}}}", entries.join(", "))
        }
        Value::Nil => "None".to_owned(),
        other => other.to_string(),
    }
}

fn describe(claims: &[Claim], hidden: usize) -> String {
    let first = &claims[0];
    let have_one_name = claims.iter().all(|claim| claim.name == first.name);
    let alike = |claim: &Claim| claim.text.chars().zip(first.text.chars()).take_while(|(a, b)| a == b).count();
    let first_difference = claims[1..].iter().map(alike).min().unwrap_or(0);

    let mut parts = Vec::new();
    for claim in claims {
        let name = if have_one_name { String::new() } else { format!("{} = ", excerpt(&claim.name, 0)) };
        parts.push(format!("{} {name}{}", ranks_have(&claim.ranks), excerpt(&claim.text, first_difference)));
    }
    if hidden > 0 {
        parts.push(format!("other values: {hidden}"));
    }
    let subject = if have_one_name { format!(" on {}", excerpt(&first.name, 0)) } else { String::new() };
    format!("ranks disagree{subject}: {}", parts.join("; "))
}

/// All of `text` if it is short, and otherwise the part around the character at `focus`.
fn excerpt(text: &str, focus: usize) -> String {
    let length = text.chars().count();
    let start = focus.saturating_sub(SHOWN_CHARACTERS / 2).min(length.saturating_sub(SHOWN_CHARACTERS));
    let before = if start > 0 { "..." } else { "" };
    let after = if start + SHOWN_CHARACTERS < length { "..." } else { "" };
    format!("{before}{}{after}", String::from_iter(text.chars().skip(start).take(SHOWN_CHARACTERS)))
}

/// "rank 2 has", or "ranks 0, 1, 3-7 have".
fn ranks_have(ranks: &[usize]) -> String {
    if let [rank] = ranks {
        return format!("rank {rank} has");
    }
    let runs = ranks.chunk_by(|left, right| left + 1 == *right).map(|run| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        short => Vec::from_iter(short.iter().map(usize::to_string)).join(", "),
    });
    let mut runs = Vec::from_iter(runs);
    if runs.len() > SHOWN_RUNS {
        runs.truncate(SHOWN_RUNS);
        runs.push(format!("... ({} in all)", ranks.len()));
    }
    format!("ranks {} have", runs.join(", "))
}
