//! Lets the threads of one process use each other's buffers, until one of them fails.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, Weak};

use super::SpanMut;
use crate::os::{lock, process_token};
use crate::{Error, Result};

/// A random name, by which an access lock can be found in its own process and in no other.
pub type AccessLockName = [u8; 16];

/// The locks of this process, by process token and name. The token keeps a forked child from finding its parent's.
static LOCKS: Mutex<BTreeMap<(u64, AccessLockName), Weak<AccessLock>>> = Mutex::new(BTreeMap::new());

/// A lock that all the ranks of a communicator share. A rank enters it while it uses its peers' buffers, and a rank
/// that fails closes it before it lets go of its own.
pub struct AccessLock {
    name: AccessLockName,
    /// The failure that closed the lock, once one has.
    closed_by: RwLock<Option<Error>>,
}

/// Keeps an [`AccessLock`] from closing. Its holder runs none of the caller's code, and does not wait.
pub struct AccessGuard<'a>(#[expect(dead_code, reason = "held for its destructor")] RwLockReadGuard<'a, Option<Error>>);

impl AccessLock {
    pub fn new(name: AccessLockName) -> Arc<Self> {
        let access_lock = Arc::new(Self { name, closed_by: RwLock::new(None) });
        lock(&LOCKS).insert((process_token(), name), Arc::downgrade(&access_lock));
        access_lock
    }

    pub fn find(name: AccessLockName) -> Option<Arc<Self>> {
        let access_lock = lock(&LOCKS).get(&(process_token(), name)).cloned();
        access_lock?.upgrade()
    }

    /// Keeps the lock open until the guard is dropped. If it is closed, this fails with the error that closed it.
    #[inline]
    pub fn enter(&self) -> Result<AccessGuard<'_>> {
        let closed_by = self.closed_by.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(cause) = &*closed_by {
            return Err(cause.clone());
        }
        Ok(AccessGuard(closed_by))
    }

    /// Closes the lock for good, and returns once every guard has been dropped.
    pub fn close(&self, cause: Error) {
        self.closed_by.write().unwrap_or_else(PoisonError::into_inner).get_or_insert(cause);
    }
}

impl Drop for AccessLock {
    fn drop(&mut self) {
        lock(&LOCKS).remove(&(process_token(), self.name));
    }
}

impl AccessGuard<'_> {
    /// The `len` bytes of another thread's buffer at `address`.
    ///
    /// # Safety
    /// Another thread has exposed these bytes, and closes this lock before it lets go of them early. They are written
    /// only if it allowed that, and not while any other thread uses them.
    #[inline]
    pub unsafe fn span(&self, address: usize, len: usize) -> SpanMut<'_> {
        // SAFETY: the lock cannot close while the guard is borrowed.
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
    fn closing_waits_for_a_guard_and_refuses_the_next() {
        let access_lock = AccessLock::new([1; 16]);
        let has_closed = AtomicBool::new(false);
        let same = AccessLock::find([1; 16]).unwrap();
        thread::scope(|scope| {
            let _guard = same.enter().unwrap();
            scope.spawn(|| {
                access_lock.close(Error::argument("why"));
                has_closed.store(true, Ordering::SeqCst);
            });
            thread::sleep(Duration::from_millis(50));
            assert!(!has_closed.load(Ordering::SeqCst));
        });
        assert_eq!(same.enter().err().unwrap().to_string(), "why");
        drop((access_lock, same));
        assert!(AccessLock::find([1; 16]).is_none());
    }
}
