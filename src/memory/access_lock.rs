//! Lets the threads of one process use each other's buffers, until one of them fails.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, Weak};

use super::SpanMut;
use crate::os::{lock, process_token};
use crate::{Error, Result};

/// A random name, by which a gate can be found in its own process and in no other.
pub type AccessLockName = [u8; 16];

static GATES: Mutex<BTreeMap<(u64, AccessLockName), Weak<AccessLock>>> = Mutex::new(BTreeMap::new());

/// Shared by all the ranks of a communicator. It holds why it was closed, once it is.
pub struct AccessLock {
    name: AccessLockName,
    closure: RwLock<Option<Error>>,
}

/// Keeps a gate from closing. Its holder runs none of the caller's code, and does not wait.
pub struct AccessGuard<'a>(#[expect(dead_code, reason = "held for its destructor")] RwLockReadGuard<'a, Option<Error>>);

impl AccessLock {
    pub fn new(name: AccessLockName) -> Arc<Self> {
        let gate = Arc::new(Self { name, closure: RwLock::new(None) });
        lock(&GATES).insert((process_token(), name), Arc::downgrade(&gate));
        gate
    }

    pub fn find(name: AccessLockName) -> Option<Arc<Self>> {
        let gate = lock(&GATES).get(&(process_token(), name)).cloned();
        gate?.upgrade()
    }

    #[inline]
    pub fn enter(&self) -> Result<AccessGuard<'_>> {
        let closure = self.closure.read().unwrap_or_else(PoisonError::into_inner);
        closure.clone().map_or(Ok(AccessGuard(closure)), Err)
    }

    /// Returns once every pass has ended. No more are given.
    pub fn close(&self, cause: Error) {
        self.closure.write().unwrap_or_else(PoisonError::into_inner).get_or_insert(cause);
    }
}

impl Drop for AccessLock {
    fn drop(&mut self) {
        lock(&GATES).remove(&(process_token(), self.name));
    }
}

impl AccessGuard<'_> {
    /// # Safety
    /// Another thread has exposed these bytes, and closes this gate before it lets go of them early. They are written
    /// only if it allowed that, and not while any other thread uses them.
    #[inline]
    pub unsafe fn span(&self, address: usize, len: usize) -> SpanMut<'_> {
        // SAFETY: the gate cannot close while the pass is borrowed.
        unsafe { SpanMut::host(std::ptr::with_exposed_provenance_mut(address), len) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::thread;
    use std::time::Duration;

    use super::*;

    #[test]
    fn closing_waits_for_a_pass_and_refuses_the_next() {
        let (gate, has_closed) = (AccessLock::new([1; 16]), AtomicBool::new(false));
        let same = AccessLock::find([1; 16]).unwrap();
        thread::scope(|scope| {
            let _pass = same.enter().unwrap();
            scope.spawn(|| {
                gate.close(Error::argument("why"));
                has_closed.store(true, Ordering::SeqCst);
            });
            thread::sleep(Duration::from_millis(50));
            assert!(!has_closed.load(Ordering::SeqCst));
        });
        assert_eq!(same.enter().err().unwrap().to_string(), "why");
        drop((gate, same));
        assert!(AccessLock::find([1; 16]).is_none());
    }
}
