//! How the ranks tell each other their part in the choice of a backend, so that all decide alike and give one reason.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::engine::Engine;
use crate::operation::Operation;
use crate::{Error, ErrorKind, Result};

/// The most that one rank's answer may take when it is serialized.
const ANSWER_BYTES: usize = 1024;
/// The longest text in an answer, which leaves space for the answer's other fields.
const TEXT_BYTES: usize = ANSWER_BYTES - 128;

/// Why NCCL is not used, and the rank that it is down to.
pub(super) struct NcclObstacle {
    pub rank: usize,
    pub reason: String,
}

/// Why a step towards starting NCCL has not succeeded.
pub(super) enum NcclStartError {
    /// All the ranks have found this, and can go on without NCCL.
    Obstacle(NcclObstacle),
    /// The communicator itself has failed.
    Failed(Error),
}

impl From<Error> for NcclStartError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Every rank's value. If any rank has an error instead, and so cannot do `action`, the first such is the obstacle.
pub(super) fn poll<T: Serialize + DeserializeOwned>(
    engine: &Engine,
    action: &str,
    own: Result<&T, &Error>,
) -> Result<Vec<T>, NcclStartError> {
    let answers: Vec<Result<T, String>> = gather(engine, &own.map_err(|error| shortened(&error.to_string())))?;
    let others = match answers.iter().filter(|answer| answer.is_err()).count() {
        0 | 1 => String::new(),
        2 => " (nor can 1 other rank)".into(),
        count => format!(" (nor can {} other ranks)", count - 1),
    };
    let all_fail_alike = answers.iter().all(|answer| answer.as_ref().err() == answers[0].as_ref().err());
    let mut values = Vec::new();
    for (rank, answer) in answers.into_iter().enumerate() {
        match answer {
            Ok(value) => values.push(value),
            Err(cause) => {
                let reason = if all_fail_alike {
                    format!("no rank can {action}: {cause}")
                } else {
                    format!("rank {rank} cannot {action}{others}: {cause}")
                };
                return Err(NcclStartError::Obstacle(NcclObstacle { rank, reason }));
            }
        }
    }
    Ok(values)
}

/// As much of `text` as fits in an answer.
pub(super) fn shortened(text: &str) -> String {
    text.char_indices().take_while(|(at, _)| *at < TEXT_BYTES).map(|(_, character)| character).collect()
}

/// Every rank's value.
pub(super) fn gather<T: DeserializeOwned>(engine: &Engine, own: &impl Serialize) -> Result<Vec<T>> {
    let mut answer = [0_u8; ANSWER_BYTES];
    postcard::to_slice(own, &mut answer).map_err(garbled)?;
    let answers = engine.all_gather(Operation::Join, answer)?;
    answers.iter().map(|answer| postcard::from_bytes(answer).map_err(garbled)).collect()
}

fn garbled(cause: postcard::Error) -> Error {
    Error::new(ErrorKind::Protocol, format_args!("a note is garbled: {cause}"))
}
