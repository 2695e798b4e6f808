//! Processes, threads and the clock. Each thread is a coroutine, and the seed picks the one that runs next.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

use super::descriptors::Descriptors;
use super::network::{Network, Packet};

const STACK_BYTES: usize = 1 << 20;

/// How a run's threads are scheduled.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    /// Fixes every choice.
    pub seed: u64,
    /// The chance that a thread loses the processor at a system call.
    pub preemption: f32,
    /// The longest for which a thread that yields or is preempted stays off the processor.
    pub time_slice: Duration,
    /// A run that takes more turns than this is spinning, and panics.
    pub most_turns: u64,
}

/// A pretend process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Process(pub(in crate::os) usize);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProcessState {
    Running,
    Stopped,
    Dead,
}

pub struct ProcessRecord {
    pub host: usize,
    pub variables: BTreeMap<String, String>,
    pub mapped_bytes: usize,
    state: ProcessState,
}

pub type ThreadId = usize;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ThreadState {
    Ready,
    Blocked,
    /// The thread would be ready, if its process were running.
    Held,
    Finished,
}

struct Thread {
    process: Process,
    state: ThreadState,
    /// Counts the thread's waits, so that the timer of an earlier wait does not end a later wait.
    waits: u64,
    coroutine: Option<Coroutine<(), (), ()>>,
    yielder: *const Yielder<(), ()>,
    joiner: Option<ThreadId>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    EndWait { thread: ThreadId, wait: u64 },
    Packet(Packet),
}

/// An event to come. These sort by time, and then in the order in which they were set.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct TimedEvent {
    due: Duration,
    sequence: u64,
    event: Event,
}

/// The whole state of a run.
pub struct Kernel {
    pub now: Duration,
    pub random: fastrand::Rng,
    /// The source of the library's nonces and keys. It is apart from `random`, so that they do not change the schedule.
    pub entropy: fastrand::Rng,
    pub processes: Vec<ProcessRecord>,
    pub descriptors: Descriptors,
    pub network: Network,
    pub current: ThreadId,
    schedule: Schedule,
    threads: Vec<Thread>,
    ready: Vec<ThreadId>,
    /// The events to come, with the soonest on top.
    events: BinaryHeap<Reverse<TimedEvent>>,
    events_set: u64,
}

thread_local! {
    static KERNEL: RefCell<Option<Kernel>> = const { RefCell::new(None) };
    static CURRENT_PROCESS: Cell<Option<Process>> = const { Cell::new(None) };
    static SPARE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

/// Runs `action` on the kernel of this run. Calls do not nest.
pub fn with_kernel<T>(action: impl FnOnce(&mut Kernel) -> T) -> T {
    // What the kernel allocates is not the process's own.
    let process = CURRENT_PROCESS.take();
    let output =
        KERNEL.with_borrow_mut(|kernel| action(kernel.as_mut().expect("this build runs only in the simulator")));
    CURRENT_PROCESS.set(process);
    output
}

pub fn current_process() -> Option<Process> {
    CURRENT_PROCESS.get()
}

/// Runs `main` in a first process on a first host, until every thread has ended. Returns how many turns that took.
///
/// # Panics
/// If a thread panics, or if the threads that are left can never run again.
pub fn run(schedule: Schedule, main: impl FnOnce() + 'static) -> u64 {
    // The threads of a run that panicked cannot be unwound safely, so they are leaked.
    let _leak = scopeguard::guard((), |()| std::mem::forget(KERNEL.take()));
    KERNEL.set(Some(Kernel::new(schedule)));
    with_kernel(|kernel| {
        let host = kernel.network.add_host(Default::default());
        let process = kernel.add_process(host, &[]);
        kernel.spawn(process, Box::new(main));
    });
    let mut turns = 0;
    while let Some(mut coroutine) = with_kernel(Kernel::next_turn) {
        turns += 1;
        assert!(turns <= schedule.most_turns, "the run is spinning: it has taken {turns} turns");
        CURRENT_PROCESS.set(Some(with_kernel(|kernel| kernel.process())));
        let outcome = coroutine.resume(());
        CURRENT_PROCESS.set(None);
        match outcome {
            CoroutineResult::Yield(()) => {
                with_kernel(|kernel| kernel.threads[kernel.current].coroutine = Some(coroutine))
            }
            CoroutineResult::Return(()) => {
                SPARE_STACKS.with_borrow_mut(|stacks| stacks.push(coroutine.into_stack()));
                with_kernel(Kernel::finish_current);
            }
        }
    }
    let left = with_kernel(|kernel| kernel.threads.iter().filter(|it| it.state != ThreadState::Finished).count());
    assert!(left == 0, "{left} threads wait for ever");
    drop(KERNEL.take());
    turns
}

/// Waits until the thread is [woken](Kernel::wake) or `timeout` has passed. It may be woken for nothing.
pub fn block(timeout: Duration) {
    let yielder = with_kernel(|kernel| {
        let id = kernel.current;
        let thread = &mut kernel.threads[id];
        thread.state = ThreadState::Blocked;
        thread.waits += 1;
        let event = Event::EndWait { thread: id, wait: thread.waits };
        if timeout.is_zero() {
            kernel.wake(id);
        } else if timeout != Duration::MAX {
            kernel.set_event(timeout, event);
        }
        kernel.threads[id].yielder
    });
    // SAFETY: a yielder lives on its coroutine's stack, and this is that coroutine.
    unsafe { &*yielder }.suspend(());
}

/// Gives up the processor for up to `longest`. The cube of a uniform draw makes short absences the commonest.
pub fn give_way(longest: Duration) {
    block(with_kernel(|kernel| longest.mul_f32(kernel.random.f32().powi(3))));
}

pub fn yield_now() {
    give_way(with_kernel(|kernel| kernel.schedule.time_slice));
}

/// Marks a system call, at which the thread may lose the processor.
pub fn preempt() {
    if with_kernel(|kernel| kernel.random.f32() < kernel.schedule.preemption) {
        yield_now();
    }
}

impl Kernel {
    fn new(schedule: Schedule) -> Self {
        Self {
            now: Duration::ZERO,
            random: fastrand::Rng::with_seed(schedule.seed),
            entropy: fastrand::Rng::with_seed(!schedule.seed),
            processes: Vec::new(),
            descriptors: Descriptors::default(),
            network: Network::default(),
            current: 0,
            schedule,
            threads: Vec::new(),
            ready: Vec::new(),
            events: BinaryHeap::new(),
            events_set: 0,
        }
    }

    pub fn add_process(&mut self, host: usize, variables: &[(&str, &str)]) -> Process {
        let variables = variables.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
        self.processes.push(ProcessRecord { host, variables, mapped_bytes: 0, state: ProcessState::Running });
        Process(self.processes.len() - 1)
    }

    /// The process of the thread that is running.
    pub fn process(&self) -> Process {
        self.threads[self.current].process
    }

    /// The host of the thread that is running.
    pub fn host(&self) -> usize {
        self.processes[self.process().0].host
    }

    pub fn spawn(&mut self, process: Process, work: Box<dyn FnOnce()>) -> ThreadId {
        let stack = SPARE_STACKS.with_borrow_mut(Vec::pop);
        let stack = stack.unwrap_or_else(|| DefaultStack::new(STACK_BYTES).expect("no memory for a stack"));
        let coroutine = Coroutine::with_stack(stack, |yielder: &Yielder<(), ()>, ()| {
            with_kernel(|kernel| kernel.threads[kernel.current].yielder = yielder);
            work();
        });
        self.threads.push(Thread {
            process,
            state: ThreadState::Blocked,
            waits: 0,
            coroutine: Some(coroutine),
            yielder: std::ptr::null(),
            joiner: None,
        });
        let id = self.threads.len() - 1;
        self.wake(id);
        id
    }

    /// Whether `thread` has ended. If not, its end wakes the caller.
    pub fn watch_thread(&mut self, thread: ThreadId) -> bool {
        self.threads[thread].joiner = Some(self.current);
        self.threads[thread].state == ThreadState::Finished
    }

    pub fn wake(&mut self, thread: ThreadId) {
        if self.threads[thread].state == ThreadState::Blocked {
            self.threads[thread].state = ThreadState::Ready;
            self.ready.push(thread);
        }
    }

    pub fn set_event(&mut self, delay: Duration, event: Event) {
        self.events_set += 1;
        self.events.push(Reverse(TimedEvent { due: self.now + delay, sequence: self.events_set, event }));
    }

    pub fn change_state(&mut self, process: Process, from: ProcessState, to: ProcessState) {
        if self.processes[process.0].state == from {
            self.set_state(process, to);
        }
    }

    pub fn set_state(&mut self, process: Process, state: ProcessState) {
        self.processes[process.0].state = state;
        for (id, thread) in self.threads.iter_mut().enumerate() {
            if thread.process == process && thread.state == ThreadState::Held {
                thread.state = ThreadState::Ready;
                self.ready.push(id);
            }
        }
    }

    /// Picks the thread that runs next. The clock jumps to the next event when no thread is ready.
    fn next_turn(&mut self) -> Option<Coroutine<(), (), ()>> {
        // Every turn takes a little time, so that a thread which spins still reaches its deadline.
        self.now += Duration::from_nanos(self.random.u64(..2000));
        loop {
            self.fire_events();
            if self.ready.is_empty() {
                let Reverse(soonest) = self.events.peek()?;
                self.now = soonest.due;
                continue;
            }
            let id = self.ready.swap_remove(self.random.usize(..self.ready.len()));
            let thread = &mut self.threads[id];
            if self.processes[thread.process.0].state == ProcessState::Running {
                self.current = id;
                return thread.coroutine.take();
            }
            thread.state = ThreadState::Held;
        }
    }

    fn fire_events(&mut self) {
        while let Some(&Reverse(TimedEvent { due, event, .. })) = self.events.peek()
            && due <= self.now
        {
            self.events.pop();
            match event {
                Event::EndWait { thread, wait } if self.threads[thread].waits == wait => self.wake(thread),
                Event::EndWait { .. } => {}
                Event::Packet(packet) => self.handle_packet(packet),
            }
        }
    }

    fn finish_current(&mut self) {
        let thread = &mut self.threads[self.current];
        thread.state = ThreadState::Finished;
        if let Some(joiner) = thread.joiner {
            self.wake(joiner);
        }
    }
}
