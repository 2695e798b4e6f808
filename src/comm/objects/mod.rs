//! Operations on serde values, which travel as bytes.

mod decode;
mod encode;
mod format;

use std::any::type_name;

use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Communicator;
use crate::{Error, ErrorKind, Result, UniqueId};

/// Operations on any serde value: each is its `_bytes` twin, and so is bounded by
/// [`Config::max_bytes`](crate::Config::max_bytes).
///
/// Values travel as MessagePack, with their field names, so untagged enums and flattened or skipped fields work. They
/// may be nested 256 levels deep. If a rank cannot decode what it gets, the communicator fails.
impl Communicator {
    /// Returns a copy of `value` as given at `root`. Elsewhere it is not used, and may be `None`.
    ///
    /// ```
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new())?;
    /// let names = (comm.rank() == 0).then(|| vec!["age".to_owned(), "height".to_owned()]);
    /// assert_eq!(comm.broadcast_object(names.as_ref(), 0)?, ["age", "height"]);
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    pub fn broadcast_object<T: Serialize + DeserializeOwned>(&self, value: Option<&T>, root: usize) -> Result<T> {
        let bytes = self.at_root("broadcast_object", value, root)?.map(encode).transpose()?;
        self.decode(&self.broadcast_bytes(&bytes.unwrap_or_default(), root)?)
    }

    /// Returns a copy of every rank's `value`, in rank order.
    pub fn all_gather_object<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        self.decode_each(self.all_gather_bytes(&encode(value)?)?)
    }

    /// Returns a copy of every rank's `value` at `root`, in rank order, and `None` elsewhere.
    pub fn gather_object<T: Serialize + DeserializeOwned>(&self, value: &T, root: usize) -> Result<Option<Vec<T>>> {
        self.gather_bytes(&encode(value)?, root)?.map(|all| self.decode_each(all)).transpose()
    }

    /// Returns to rank `r` a copy of `values[r]` as given at `root`. Elsewhere they are not used, and may be `None`.
    pub fn scatter_object<T: Serialize + DeserializeOwned>(&self, values: Option<&[T]>, root: usize) -> Result<T> {
        let values = self.at_root("scatter_object", values, root)?.unwrap_or_default();
        self.decode(&self.scatter_bytes(&values.iter().map(encode).collect::<Result<Vec<_>>>()?, root)?)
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
            let merged = self.decode(&low).and_then(|low| encode(&merge(low, self.decode(&high)?)));
            // The failure ends every later step, so no rank receives the empty result.
            merged.map_err(|error| self.dispatcher.engine().fail(error)).unwrap_or_default()
        })?;
        self.decode(&merged)
    }

    /// Sends a copy of `value` to `peer`. This may wait until the peer [receives](Self::recv_object) it.
    pub fn send_object<T: Serialize + ?Sized>(&self, value: &T, peer: usize) -> Result<()> {
        self.send_bytes(&encode(value)?, peer)
    }

    /// Returns the value that `peer` [sends](Self::send_object).
    pub fn recv_object<T: DeserializeOwned>(&self, peer: usize) -> Result<T> {
        self.decode(&self.recv_bytes(peer)?)
    }

    /// `given` at the root, where it is required, and `None` elsewhere.
    fn at_root<T>(&self, method: &str, given: Option<T>, root: usize) -> Result<Option<T>> {
        match given {
            None if self.rank() == root => Err(Error::argument(format_args!("{method}: the root gave None"))),
            _ => Ok(given.filter(|_| self.rank() == root)),
        }
    }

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

/// An id is its text, in every format.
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
