//! Streams, each a thread that works through a queue, and events.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread::{self, ThreadId};
use std::time::Duration;

use crate::device::{Context, current};
use crate::{INVALID_HANDLE, NOT_READY, Status, require, setting};

pub type Handle = usize;

/// Set when a piece of work has been done.
pub type Mark = Arc<OnceLock<()>>;
type Work = (Box<dyn FnOnce() + Send>, Mark);

pub struct Stream {
    context: Context,
    queue: Mutex<(mpsc::Sender<Work>, Mark)>,
    capturing: AtomicBool,
}

/// What a handle means to the calling thread.
#[derive(PartialEq)]
enum Name {
    Legacy(Context),
    PerThread(Context, ThreadId),
    Created(Handle),
}

static STREAMS: Mutex<Vec<(Name, Arc<Stream>)>> = Mutex::new(Vec::new());
static EVENTS: Mutex<BTreeMap<Handle, (Context, Mark)>> = Mutex::new(BTreeMap::new());
static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(0x1000);

impl Stream {
    fn new(context: Context) -> Arc<Self> {
        let (sender, queue) = mpsc::channel::<Work>();
        let delay = Duration::from_micros(setting("FAKE_CUDA_DELAY_US", 0).into());
        thread::spawn(move || {
            for (work, mark) in queue {
                thread::sleep(delay);
                work();
                mark.get_or_init(|| ());
            }
        });
        Arc::new(Self { context, queue: Mutex::new((sender, Arc::new(().into()))), capturing: false.into() })
    }

    pub fn find(handle: Handle) -> Status<Arc<Self>> {
        let name = match handle {
            0 | 1 => Name::Legacy(current()?),
            2 => Name::PerThread(current()?, thread::current().id()),
            _ => Name::Created(handle),
        };
        let mut streams = STREAMS.lock().unwrap();
        if let Some((_, stream)) = streams.iter().find(|(known, _)| *known == name) {
            return Ok(stream.clone());
        }
        require(handle <= 2, INVALID_HANDLE)?;
        let stream = Self::new(current()?);
        streams.push((name, stream.clone()));
        Ok(stream)
    }

    pub fn push(&self, work: impl FnOnce() + Send + 'static) -> Mark {
        let (sender, last) = &mut *self.queue.lock().unwrap();
        *last = Mark::default();
        sender.send((Box::new(work), last.clone())).unwrap();
        last.clone()
    }

    fn end(&self) -> Mark {
        self.queue.lock().unwrap().1.clone()
    }
}

/// Waits for every stream of a context.
pub fn finish_all(context: Context) {
    let streams: Vec<_> = STREAMS.lock().unwrap().iter().map(|(_, stream)| stream.clone()).collect();
    for stream in streams.iter().filter(|stream| stream.context == context) {
        stream.end().wait();
    }
}

fn event(handle: Handle) -> Status<(Context, Mark)> {
    EVENTS.lock().unwrap().get(&handle).cloned().ok_or(INVALID_HANDLE)
}

exports! {
    fn cuStreamCreate(handle: *mut Handle, _flags: u32) {
        let stream = Stream::new(current()?);
        *handle = NEXT_HANDLE.fetch_add(8, SeqCst);
        STREAMS.lock().unwrap().push((Name::Created(*handle), stream))
    }
    fn cuStreamDestroy_v2(handle: Handle) { STREAMS.lock().unwrap().retain(|(name, _)| *name != Name::Created(handle)) }
    fn cuStreamGetCtx(handle: Handle, context: *mut Context) { *context = Stream::find(handle)?.context }
    fn cuStreamQuery(handle: Handle) { Stream::find(handle)?.end().get().ok_or(NOT_READY)? }
    fn cuStreamSynchronize(handle: Handle) { Stream::find(handle)?.end().wait() }
    fn cuStreamWaitEvent(handle: Handle, waited: Handle, _flags: u32) {
        let (_, mark) = event(waited)?;
        Stream::find(handle)?.push(move || *mark.wait())
    }
    fn cuStreamBeginCapture_v2(handle: Handle, _mode: u32) { Stream::find(handle)?.capturing.store(true, SeqCst) }
    fn cuStreamEndCapture(handle: Handle, graph: *mut Handle) {
        Stream::find(handle)?.capturing.store(false, SeqCst);
        *graph = 0
    }
    fn cuStreamIsCapturing(handle: Handle, status: *mut u32) {
        *status = Stream::find(handle)?.capturing.load(SeqCst).into()
    }
    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) { *mode = 0 }
    fn cuLaunchHostFunc(handle: Handle, function: extern "C" fn(usize), data: usize) {
        Stream::find(handle)?.push(move || function(data))
    }
    fn cuEventCreate(handle: *mut Handle, _flags: u32) {
        let context = current()?;
        *handle = NEXT_HANDLE.fetch_add(8, SeqCst);
        EVENTS.lock().unwrap().insert(*handle, (context, Arc::new(().into())))
    }
    fn cuEventDestroy_v2(handle: Handle) { EVENTS.lock().unwrap().remove(&handle).ok_or(INVALID_HANDLE)? }
    fn cuEventRecord(handle: Handle, stream: Handle) {
        let stream = Stream::find(stream)?;
        require(event(handle)?.0 == stream.context, INVALID_HANDLE)?;
        EVENTS.lock().unwrap().insert(handle, (stream.context, stream.end()))
    }
    fn cuEventQuery(handle: Handle) { event(handle)?.1.get().ok_or(NOT_READY)? }
    fn cuEventSynchronize(handle: Handle) { event(handle)?.1.wait() }
}
