//! Operations on serde values, which travel as bytes.

mod decode;
mod encode;
mod format;

use std::any::type_name;

use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Communicator;
use crate::{Error, ErrorKind, Result, UniqueId};

/// Operations on any serde value. Each encodes its value and makes the matching `_bytes` call, and so is bounded by
/// [`Config::max_bytes`](crate::Config::max_bytes).
///
/// Values travel as MessagePack, with their field names, so untagged enums and flattened or skipped fields work. They
/// may be nested 256 levels deep. If a rank cannot decode what it gets, the communicator fails.
impl Communicator {
    /// Returns on every rank a copy of the `value` given at `root`. On other ranks `value` is not used, and may be
    /// `None`.
    ///
    /// ```
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new())?;
    /// let names = (comm.rank() == 0).then(|| vec!["age".to_owned(), "height".to_owned()]);
    /// assert_eq!(comm.broadcast_object(names.as_ref(), 0)?, ["age", "height"]);
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    pub fn broadcast_object<T: Serialize + DeserializeOwned>(&self, value: Option<&T>, root: usize) -> Result<T> {
        let bytes = match self.at_root("broadcast_object", value, root)? {
            Some(value) => encode(value)?,
            None => Vec::new(),
        };
        self.decode(&self.broadcast_bytes(&bytes, root)?)
    }

    /// Returns a copy of every rank's `value`, in rank order.
    pub fn all_gather_object<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        self.decode_each(self.all_gather_bytes(&encode(value)?)?)
    }

    /// Returns a copy of every rank's `value` at `root`, in rank order, and `None` elsewhere.
    pub fn gather_object<T: Serialize + DeserializeOwned>(&self, value: &T, root: usize) -> Result<Option<Vec<T>>> {
        let Some(all) = self.gather_bytes(&encode(value)?, root)? else { return Ok(None) };
        self.decode_each(all).map(Some)
    }

    /// Returns to rank `r` a copy of the `values[r]` given at `root`. On other ranks `values` is not used, and may be
    /// `None`.
    pub fn scatter_object<T: Serialize + DeserializeOwned>(&self, values: Option<&[T]>, root: usize) -> Result<T> {
        let values = self.at_root("scatter_object", values, root)?.unwrap_or_default();
        let blocks = values.iter().map(encode).collect::<Result<Vec<_>>>()?;
        self.decode(&self.scatter_bytes(&blocks, root)?)
    }

    /// Merges every rank's `value`, and returns the result on all.
    ///
    /// `merge` must be associative. Its first argument always comes from lower ranks than its second.
    /// If it panics, the operation fails on every rank.
    ///
    /// ```
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new())?;
    /// let own = (0.75, "age".to_owned());
    /// let (gain, feature) = comm.all_reduce_object(&own, |best, next| if next.0 > best.0 { next } else { best })?;
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    pub fn all_reduce_object<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        mut merge: impl FnMut(T, T) -> T,
    ) -> Result<T> {
        let merged = self.all_reduce_bytes(&encode(value)?, |low, high| {
            self.merge_encoded(&low, &high, &mut merge).unwrap_or_else(|error| {
                // The failure ends every later step, so no rank receives the empty result.
                let _ = self.dispatcher.engine().fail(error);
                Vec::new()
            })
        })?;
        self.decode(&merged)
    }

    /// Decodes two operands, merges them, and encodes the result.
    fn merge_encoded<T: Serialize + DeserializeOwned>(
        &self,
        low: &[u8],
        high: &[u8],
        merge: &mut impl FnMut(T, T) -> T,
    ) -> Result<Vec<u8>> {
        let low = self.decode(low)?;
        let high = self.decode(high)?;
        encode(&merge(low, high))
    }

    /// Sends a copy of `value` to `peer`. This may wait until the peer [receives](Self::recv_object) it.
    pub fn send_object<T: Serialize + ?Sized>(&self, value: &T, peer: usize) -> Result<()> {
        self.send_bytes(&encode(value)?, peer)
    }

    /// Returns the value that `peer` [sends](Self::send_object).
    pub fn recv_object<T: DeserializeOwned>(&self, peer: usize) -> Result<T> {
        self.decode(&self.recv_bytes(peer)?)
    }

    /// Returns `given` at the root, where `method` requires it, and `None` on other ranks, whatever they gave.
    fn at_root<T>(&self, method: &str, given: Option<T>, root: usize) -> Result<Option<T>> {
        if self.rank() != root {
            return Ok(None);
        }
        if given.is_none() {
            return Err(Error::argument(format_args!("{method}: the root gave None")));
        }
        Ok(given)
    }

    /// Decodes a value that has been received. An error fails the communicator, because the peers have gone on as if
    /// this rank had the value.
    fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T> {
        let engine = self.dispatcher.engine();
        engine.fail_on_panic(|| decode::from_bytes(bytes)).map_err(|cause| {
            let predicate = format_args!("received an object that is no {}: {cause}", type_name::<T>());
            engine.fail(Error::of_rank(ErrorKind::Mismatch, self.rank(), predicate))
        })
    }

    fn decode_each<T: DeserializeOwned>(&self, all: Vec<Vec<u8>>) -> Result<Vec<T>> {
        all.into_iter().map(|bytes| self.decode(&bytes)).collect()
    }
}

pub(super) fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>> {
    encode::to_bytes(value)
        .map_err(|cause| Error::argument(format_args!("cannot encode a {}: {cause}", type_name::<T>())))
}

/// An id is serialised as its text, in every format.
impl Serialize for UniqueId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for UniqueId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
