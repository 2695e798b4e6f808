//! Streams, which put their work on hardware queues or in a graph, and events.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use crate::capture::{self, Graph, Node};
use crate::device::{Context, current};
use crate::queue::{Mark, Queue};
use crate::{CAPTURE_ISOLATION, CAPTURED_EVENT, INVALID_HANDLE, INVALID_VALUE, NOT_READY, Status, require};

pub type Handle = usize;

pub struct Stream {
    pub context: Context,
    queue: Arc<Queue>,
    /// The mark of the latest work on the stream.
    last: Mutex<Mark>,
    /// The graph into which the stream is being captured.
    graph: Mutex<Option<Arc<Graph>>>,
}

/// What a handle means to the calling thread.
#[derive(PartialEq)]
enum Name {
    Legacy(Context),
    PerThread(Context, ThreadId),
    Created(Handle),
}

#[derive(Clone)]
struct Event {
    context: Context,
    mark: Mark,
    /// The capture in which the event was last recorded, if that was in a capture.
    graph: Option<Arc<Graph>>,
}

static STREAMS: Mutex<Vec<(Name, Arc<Stream>)>> = Mutex::new(Vec::new());
static EVENTS: Mutex<BTreeMap<Handle, Event>> = Mutex::new(BTreeMap::new());

pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(8, SeqCst)
}

impl Stream {
    fn new(context: Context) -> Arc<Self> {
        let last = Mutex::new(Arc::new(().into()));
        Arc::new(Self { context, queue: Queue::for_new_stream(context), last, graph: Mutex::default() })
    }

    pub fn find(handle: Handle) -> Status<Arc<Self>> {
        // The driver gives handles 0 and 1 to the legacy stream, and 2 to the per-thread one.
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

    fn graph(&self) -> Option<Arc<Graph>> {
        self.graph.lock().unwrap().clone()
    }

    /// Adds work, which a graph may run many times. The mark is set when it has run here.
    pub fn push(&self, work: impl Fn() + Send + Sync + 'static) -> Mark {
        self.add(Node::Work(Arc::new(work)));
        self.end()
    }

    fn add(&self, node: Node) {
        match self.graph() {
            Some(graph) => graph.add(node),
            None => self.run(&node),
        }
    }

    fn run(&self, node: &Node) {
        match node {
            Node::Work(work) => {
                let mut last = self.last.lock().unwrap();
                *last = self.queue.push(work.clone());
            }
            Node::Wait(handle) => {
                let mark = event(*handle).expect("a graph's event was destroyed").mark;
                if mark.get().is_none() {
                    self.run(&Node::Work(Arc::new(move || *mark.wait())));
                }
            }
            Node::Record(handle) => {
                let recorded = Event { context: self.context, mark: self.end(), graph: None };
                assert!(EVENTS.lock().unwrap().insert(*handle, recorded).is_some(), "a graph's event was destroyed");
            }
        }
    }

    fn end(&self) -> Mark {
        self.last.lock().unwrap().clone()
    }
}

fn all_streams() -> Vec<Arc<Stream>> {
    STREAMS.lock().unwrap().iter().map(|(_, stream)| stream.clone()).collect()
}

/// Waits for every stream of a context.
pub fn finish_all(context: Context) {
    for stream in all_streams().iter().filter(|stream| stream.context == context) {
        stream.end().wait();
    }
}

fn event(handle: Handle) -> Status<Event> {
    EVENTS.lock().unwrap().get(&handle).cloned().ok_or(INVALID_HANDLE)
}

fn mark_of(handle: Handle) -> Status<Mark> {
    capture::permit_unsafe_call()?;
    let event = event(handle)?;
    require(event.graph.is_none(), CAPTURED_EVENT)?;
    Ok(event.mark)
}

/// The flag by which a record or a wait in a capture refers to an event outside the graph.
const EXTERNAL: u32 = 1;

fn record(handle: Handle, stream: Handle, flags: u32) -> Status {
    let stream = Stream::find(stream)?;
    let old = event(handle)?;
    require(old.context == stream.context, INVALID_HANDLE)?;
    match stream.graph() {
        None if flags == EXTERNAL => return Err(INVALID_VALUE),
        Some(graph) if flags != EXTERNAL => {
            EVENTS.lock().unwrap().insert(handle, Event { graph: Some(graph), ..old });
        }
        _ => stream.add(Node::Record(handle)),
    }
    Ok(())
}

fn wait(stream: Handle, handle: Handle, flags: u32) -> Status {
    let stream = Stream::find(stream)?;
    match (stream.graph(), event(handle)?.graph) {
        (None, None) if flags != EXTERNAL => stream.add(Node::Wait(handle)),
        (Some(_), None) if flags == EXTERNAL => stream.add(Node::Wait(handle)),
        // A graph runs its nodes in the order of their capture, so an edge adds nothing.
        (Some(own), Some(theirs)) if Arc::ptr_eq(&own, &theirs) => {}
        (None, Some(graph)) if graph.is_open() => *stream.graph.lock().unwrap() = Some(graph),
        _ => return Err(CAPTURE_ISOLATION),
    }
    Ok(())
}

exports! {
    fn cuStreamCreate(handle: *mut Handle, _flags: u32) {
        let stream = Stream::new(current()?);
        *handle = new_handle();
        STREAMS.lock().unwrap().push((Name::Created(*handle), stream))
    }
    fn cuStreamDestroy_v2(handle: Handle) { STREAMS.lock().unwrap().retain(|(name, _)| *name != Name::Created(handle)) }
    fn cuStreamGetCtx(handle: Handle, context: *mut Context) { *context = Stream::find(handle)?.context }
    fn cuStreamQuery(handle: Handle) { Stream::find(handle)?.end().get().ok_or(NOT_READY)? }
    fn cuStreamSynchronize(handle: Handle) { Stream::find(handle)?.end().wait() }
    fn cuStreamWaitEvent(handle: Handle, waited: Handle, flags: u32) { wait(handle, waited, flags)? }
    fn cuLaunchHostFunc(handle: Handle, function: extern "C" fn(usize), data: usize) {
        Stream::find(handle)?.push(move || function(data))
    }
    fn cuEventCreate(handle: *mut Handle, _flags: u32) {
        let event = Event { context: current()?, mark: Arc::new(().into()), graph: None };
        *handle = new_handle();
        EVENTS.lock().unwrap().insert(*handle, event)
    }
    fn cuEventDestroy_v2(handle: Handle) { EVENTS.lock().unwrap().remove(&handle).ok_or(INVALID_HANDLE)? }
    fn cuEventRecord(handle: Handle, stream: Handle) { record(handle, stream, 0)? }
    fn cuEventRecordWithFlags(handle: Handle, stream: Handle, flags: u32) { record(handle, stream, flags)? }
    fn cuEventQuery(handle: Handle) { mark_of(handle)?.get().ok_or(NOT_READY)? }
    fn cuEventSynchronize(handle: Handle) { mark_of(handle)?.wait() }

    fn cuStreamBeginCapture_v2(handle: Handle, mode: u32) {
        *Stream::find(handle)?.graph.lock().unwrap() = Some(Graph::begin(new_handle(), mode))
    }
    fn cuStreamEndCapture(handle: Handle, made: *mut Handle) {
        let graph = Stream::find(handle)?.graph().ok_or(INVALID_VALUE)?;
        for stream in all_streams() {
            stream.graph.lock().unwrap().take_if(|own| Arc::ptr_eq(own, &graph));
        }
        *made = graph.end()?
    }
    fn cuStreamGetCaptureInfo_v2(
        handle: Handle, status: *mut u32, id: *mut u64, graph: *mut Handle, _nodes: usize, _count: usize
    ) {
        *status = 0;
        if let Some(open) = Stream::find(handle)?.graph() {
            *status = 1;
            *id = open.handle as u64;
            *graph = open.handle;
        }
    }
    fn cuGraphLaunch(graph: Handle, stream: Handle) {
        let stream = Stream::find(stream)?;
        let contents = capture::contents(graph)?;
        for node in &contents.nodes {
            stream.run(node);
        }
        // What the graph owns lasts until its launches have ended.
        stream.push(move || _ = &contents)
    }
}
