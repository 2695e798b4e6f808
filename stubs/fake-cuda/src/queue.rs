//! Hardware queues. Each is a thread, which runs the work of its streams in the order that it came.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use crate::setting;

/// Set when a piece of work has been done.
pub type Mark = Arc<OnceLock<()>>;
pub type Work = Arc<dyn Fn() + Send + Sync>;

/// How much work may be waiting before whoever adds more has to wait too.
const DEPTH: usize = 4096;

pub struct Queue(mpsc::SyncSender<(Work, Mark)>);

impl Queue {
    pub fn for_new_stream(context: usize) -> Arc<Self> {
        static SHARED: Mutex<BTreeMap<usize, Arc<Queue>>> = Mutex::new(BTreeMap::new());
        match setting("FAKE_CUDA_ONE_QUEUE", 0) {
            0 => Self::new(),
            _ => SHARED.lock().unwrap().entry(context).or_insert_with(Self::new).clone(),
        }
    }

    fn new() -> Arc<Self> {
        let (sender, queue) = mpsc::sync_channel::<(Work, Mark)>(DEPTH);
        let delay = Duration::from_micros(setting("FAKE_CUDA_DELAY_US", 0).into());
        thread::spawn(move || {
            for (work, mark) in queue {
                thread::sleep(delay);
                work();
                mark.get_or_init(|| ());
            }
        });
        Arc::new(Self(sender))
    }

    pub fn push(&self, work: Work) -> Mark {
        let mark = Mark::default();
        self.0.send((work, mark.clone())).unwrap();
        mark
    }
}
