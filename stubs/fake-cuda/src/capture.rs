//! Graphs, what they own, and the calls that a capture forbids.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::queue::Work;
use crate::{CAPTURE_INVALIDATED, CAPTURE_UNSUPPORTED, INVALID_VALUE, Status, require};

/// One step of a stream or a graph. Events are named by their handles, and looked up at each launch.
pub enum Node {
    Work(Work),
    Wait(usize),
    Record(usize),
}

/// A graph that is being captured.
pub struct Graph {
    pub handle: usize,
    /// Whether the capture is in the global mode, which forbids some calls on every thread.
    is_strict: bool,
    /// Whether a forbidden call was made, so that the capture ends with an error.
    is_spoiled: AtomicBool,
    contents: Mutex<Contents>,
}

#[derive(Default)]
pub struct Contents {
    pub nodes: Vec<Node>,
    objects: Vec<UserObject>,
}

/// Something that a graph owns. As with the driver, its destructor runs on a thread of its own.
struct UserObject {
    destroy: extern "C" fn(usize),
    data: usize,
}

impl Drop for UserObject {
    fn drop(&mut self) {
        let Self { destroy, data } = *self;
        thread::spawn(move || destroy(data));
    }
}

/// `CU_STREAM_CAPTURE_MODE_GLOBAL`.
const GLOBAL: u32 = 0;

/// The graphs that are being captured, by handle.
static OPEN: Mutex<BTreeMap<usize, Arc<Graph>>> = Mutex::new(BTreeMap::new());
/// Each graph under its handle, and each of its instances under the next number that is free.
static MADE: Mutex<BTreeMap<usize, Arc<Contents>>> = Mutex::new(BTreeMap::new());

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

impl Graph {
    pub fn begin(handle: usize, mode: u32) -> Arc<Self> {
        let graph = Arc::new(Self {
            handle,
            is_strict: mode == GLOBAL,
            is_spoiled: AtomicBool::new(false),
            contents: Mutex::default(),
        });
        OPEN.lock().unwrap().insert(handle, graph.clone());
        graph
    }

    pub fn is_open(&self) -> bool {
        OPEN.lock().unwrap().contains_key(&self.handle)
    }

    pub fn add(&self, node: Node) {
        self.contents.lock().unwrap().nodes.push(node);
    }

    pub fn end(&self) -> Status<usize> {
        OPEN.lock().unwrap().remove(&self.handle);
        let contents = std::mem::take(&mut *self.contents.lock().unwrap());
        require(!self.is_spoiled.load(SeqCst), CAPTURE_INVALIDATED)?;
        MADE.lock().unwrap().insert(self.handle, Arc::new(contents));
        Ok(self.handle)
    }
}

/// Fails, and spoils the captures, if a capture forbids this thread to allocate or to wait for the device.
pub fn permit_unsafe_call() -> Status {
    let open = OPEN.lock().unwrap();
    let mut status = Ok(());
    for graph in open.values() {
        if graph.is_strict && MODE.get() == GLOBAL {
            graph.is_spoiled.store(true, SeqCst);
            status = Err(CAPTURE_UNSUPPORTED);
        }
    }
    status
}

pub fn contents(handle: usize) -> Status<Arc<Contents>> {
    MADE.lock().unwrap().get(&handle).cloned().ok_or(INVALID_VALUE)
}

fn destroy(handle: usize) -> Status {
    MADE.lock().unwrap().remove(&handle).map(drop).ok_or(INVALID_VALUE)
}

exports! {
    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) { *mode = MODE.replace(*mode) }
    fn cuUserObjectCreate(object: *mut usize, data: usize, destroy: extern "C" fn(usize), _count: u32, _flags: u32) {
        *object = Box::into_raw(Box::new(UserObject { destroy, data })).expose_provenance()
    }
    fn cuGraphRetainUserObject(graph: usize, object: *mut u8, _count: u32, flags: u32) {
        const MOVE: u32 = 1;
        require(flags == MOVE, INVALID_VALUE)?;
        let graph = OPEN.lock().unwrap().get(&graph).cloned().ok_or(INVALID_VALUE)?;
        graph.contents.lock().unwrap().objects.push(*Box::from_raw(object.cast()))
    }
    fn cuGraphInstantiateWithFlags(instance: *mut usize, graph: usize, _flags: u64) {
        let contents = contents(graph)?;
        let mut made = MADE.lock().unwrap();
        *instance = (graph..graph + 8).find(|handle| !made.contains_key(handle)).ok_or(INVALID_VALUE)?;
        made.insert(*instance, contents)
    }
    fn cuGraphDestroy(graph: usize) { destroy(graph)? }
    fn cuGraphExecDestroy(instance: usize) { destroy(instance)? }
}
