//! Checks that all ranks hold one value.

use std::cmp::Reverse;

use rmpv::Value;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::{Communicator, objects};
use crate::{Error, ErrorKind, Result};

// A failure's text is cut short on its way to the peers. These limits keep a mismatch short enough to arrive whole.
/// The most distinct values that a mismatch shows.
const SHOWN_VALUES: usize = 4;
/// The most characters of one name or value that a mismatch shows.
const SHOWN_CHARACTERS: usize = 200;
/// The most runs of consecutive ranks, such as "3-7", that a mismatch lists for one value.
const SHOWN_RUNS: usize = 8;

/// One name and value, and the ranks that gave them.
struct HeldValue {
    name: String,
    text: String,
    ranks: Vec<usize>,
}

impl Communicator {
    /// Checks that every rank gives the same `name` and `value`.
    ///
    /// If they do not, the communicator fails with a [mismatch](ErrorKind::Mismatch). The error shows the name, the
    /// values and which ranks hold each, and blames a rank that holds the rarest value.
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
        self.agree_on_text(name, &canonical_text(name, value)?)
    }

    /// Checks that every rank gives the same `name` and `text`. This is [`agree`](Self::agree) for a binding that
    /// turns its language's values into text itself.
    #[doc(hidden)]
    pub fn agree_on_text(&self, name: &str, text: &str) -> Result<()> {
        self.composed("agree", |comm| comm.compare_texts(name, text))
    }

    /// Does the work of [`agree`](Self::agree) inside another [composed](Self::composed) call.
    pub(super) fn agree_as_step<T: Serialize + ?Sized>(&self, name: &str, value: &T) -> Result<()> {
        self.compare_texts(name, &canonical_text(name, value)?)
    }

    fn compare_texts(&self, name: &str, text: &str) -> Result<()> {
        // The name is hashed first, so that no part of it can pass for a part of the text.
        let digest = Sha256::new().chain_update(Sha256::digest(name)).chain_update(text).finalize();
        let mut digests = vec![<[u8; 32]>::from(digest); self.ranks()];
        self.all_gather_in_place(&mut digests)?;
        if digests.iter().all(|digest| *digest == digests[0]) {
            return Ok(());
        }
        self.fail_with_values(name, text, &digests)
    }

    /// Collects the values behind the ranks' differing `digests`, and fails the communicator with them.
    fn fail_with_values(&self, name: &str, text: &str, digests: &[[u8; 32]]) -> Result<()> {
        // A party is the ranks that hold one value. Every rank puts the parties in the same order, largest first.
        let mut ranks = Vec::from_iter(0..self.ranks());
        ranks.sort_by_key(|&rank| digests[rank]);
        let mut parties = Vec::from_iter(ranks.chunk_by(|&left, &right| digests[left] == digests[right]));
        parties.sort_by_key(|party| (Reverse(party.len()), party[0]));
        let smallest_party = parties[parties.len() - 1];
        let culprit = smallest_party[0];
        let hidden = parties.len().saturating_sub(SHOWN_VALUES);
        // The largest party and the culprit's are always shown, so the hidden ones are taken from between them.
        parties.drain(1..1 + hidden);

        let own = (name.to_owned(), text.to_owned());
        let mut values = Vec::new();
        for party in parties {
            let (name, text) = self.broadcast_object(Some(&own), party[0])?;
            values.push(HeldValue { name, text, ranks: party.to_vec() });
        }
        let mismatch = Error::new(ErrorKind::Mismatch, describe(&values, hidden)).blaming(culprit);
        Err(self.dispatcher.engine().fail(mismatch))
    }
}

/// Serialises `value`, and returns the text by which the ranks compare it. `name` is only for the error.
fn canonical_text<T: Serialize + ?Sized>(name: &str, value: &T) -> Result<String> {
    let bytes = objects::encode(value).map_err(|error| error.context(format_args!("agree on {name}")))?;
    let value = rmpv::decode::read_value(&mut &bytes[..]).map_err(Error::argument)?;
    Ok(text_of(&value))
}

/// Writes `value` so that equal values have the same text, and different values of one type have different texts.
fn text_of(value: &Value) -> String {
    match value {
        // Adding zero turns -0.0 into 0.0, which it equals.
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

/// The message of a mismatch between `values`. `hidden` is the number of further values that are not shown.
fn describe(values: &[HeldValue], hidden: usize) -> String {
    debug_assert!(values.len() >= 2, "a mismatch takes two values");
    let first = &values[0];
    let have_one_name = values.iter().all(|held| held.name == first.name);
    let first_difference = values[1..].iter().map(|held| common_prefix_len(&held.text, &first.text)).min().unwrap_or(0);

    let mut parts = Vec::new();
    for held in values {
        let name = if have_one_name { String::new() } else { format!("{} = ", excerpt(&held.name, 0)) };
        parts.push(format!("{} {name}{}", ranks_have(&held.ranks), excerpt(&held.text, first_difference)));
    }
    if hidden > 0 {
        parts.push(format!("other values: {hidden}"));
    }
    let subject = if have_one_name { format!(" on {}", excerpt(&first.name, 0)) } else { String::new() };
    format!("ranks disagree{subject}: {}", parts.join("; "))
}

/// The number of leading characters that two texts have in common.
fn common_prefix_len(left: &str, right: &str) -> usize {
    left.chars().zip(right.chars()).take_while(|(left, right)| left == right).count()
}

/// Returns all of `text` if it is short, and otherwise the part around the character at `focus`.
fn excerpt(text: &str, focus: usize) -> String {
    let length = text.chars().count();
    let start = focus.saturating_sub(SHOWN_CHARACTERS / 2).min(length.saturating_sub(SHOWN_CHARACTERS));
    let before = if start > 0 { "..." } else { "" };
    let after = if start + SHOWN_CHARACTERS < length { "..." } else { "" };
    format!("{before}{}{after}", String::from_iter(text.chars().skip(start).take(SHOWN_CHARACTERS)))
}

/// Names `ranks`, which ascend, as the subject of a sentence: "rank 2 has", or "ranks 0, 1, 3-7 have".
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
