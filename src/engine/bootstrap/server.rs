//! Runs the rendezvous's [`Registry`] for processes, on a thread of its own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::admission::{Desk, Doorkeeper};
use super::handshake::Acceptor;
use super::network;
use super::peer_info::PeerInfo;
use super::reactor::{Conversation, Reactor};
use super::rendezvous::Rendezvous;
use crate::Result;
use crate::config::{Encryption, Settings};
use crate::engine::wire::{self, Framed};
use crate::os::{self, JoinHandle, Socket};
use crate::protocol::rendezvous::{CallerId, Order, Registry, Terms};

/// Runs the rendezvous of an id, which may outlive any use of it.
pub fn serve_detached(listener: Socket, rendezvous: &Rendezvous, settings: &Settings) -> Result<()> {
    spawn(listener, rendezvous, settings, false, Arc::default()).map(drop)
}

fn spawn(
    listener: Socket,
    rendezvous: &Rendezvous,
    settings: &Settings,
    is_stand_in: bool,
    flags: Arc<Flags>,
) -> Result<JoinHandle<()>> {
    let terms = Terms {
        timeout: settings.timeout,
        process: Some(os::process_token()),
        is_for_id: rendezvous.named.is_none(),
        is_readmission: rendezvous.is_readmission,
        requires_encryption: rendezvous.named.is_none() && settings.encryption == Encryption::Always,
        rank_variable: rendezvous.named.as_ref().and_then(|named| named.rank_variable),
        room: (os::descriptor_limit() / 4).max(os::descriptor_limit().saturating_sub(512)),
    };
    let keeps_to_this_host = rendezvous.is_private && settings.advertise.is_none();
    let (doorkeeper, desk) = Doorkeeper::new(&rendezvous.admission, keeps_to_this_host, is_stand_in)?;
    let settings = settings.clone();
    os::spawn("nccl-stub-serve", move || serve(listener, &doorkeeper, desk, terms, &settings, &flags))
}

/// The rendezvous that a rank runs. Dropping it frees the port for the next job.
pub struct Server {
    flags: Arc<Flags>,
    thread: Option<JoinHandle<()>>,
}

/// They guard no data, so every access is relaxed.
#[derive(Default)]
struct Flags {
    /// The rank that runs the server is no longer joining.
    has_given_up: AtomicBool,
    must_stop: AtomicBool,
    has_had_caller: AtomicBool,
}

impl Server {
    /// A server that `is_stand_in` runs in the place of rank 0's.
    pub fn start(listener: Socket, rendezvous: &Rendezvous, settings: &Settings, is_stand_in: bool) -> Result<Self> {
        let flags = Arc::<Flags>::default();
        Ok(Self { thread: Some(spawn(listener, rendezvous, settings, is_stand_in, flags.clone())?), flags })
    }

    pub fn has_had_caller(&self) -> bool {
        self.flags.has_had_caller.load(Ordering::Relaxed)
    }

    /// After a failure, waits for as long as the server stays open to tell the ranks that are yet to come.
    pub fn wait_for_latecomers(&self, settings: &Settings) {
        self.flags.has_given_up.store(true, Ordering::Relaxed);
        while self.thread.as_ref().is_some_and(|thread| !thread.is_finished()) && !settings.interrupted() {
            os::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.flags.must_stop.store(true, Ordering::Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn serve(
    listener: Socket,
    doorkeeper: &Doorkeeper,
    desk: Option<Desk>,
    terms: Terms,
    settings: &Settings,
    flags: &Flags,
) {
    let reactor = &Reactor::default();
    let mut registry = Registry::<PeerInfo>::new(os::now(), terms);
    // A rank that is turned away here calls again, so none needs a place kept for it.
    let mut acceptor = Some(Acceptor::new(listener));
    let mut callers = BTreeMap::<CallerId, Framed>::new();
    let mut ids = 0..;
    let most_passing = (os::descriptor_limit() / 8).max(1);
    let greet = |socket: Socket| -> Conversation<'_, _> {
        Box::pin(async move {
            network::tune_for_rendezvous(&socket, settings)?;
            doorkeeper.check(reactor, &socket).await?;
            Ok(Framed::new(socket))
        })
    };
    loop {
        // Those who were told to call again must hang up before more come.
        let has_room = registry.passing_callers() < most_passing;
        let mut admitted = Vec::new();
        let admission = acceptor.as_mut().filter(|_| has_room).map(|it| it.admit(reactor, &mut admitted, greet));
        for error in [admission, desk.as_ref().map(|desk| desk.serve(reactor))].into_iter().filter_map(|it| it?.err()) {
            registry.fail(os::now(), error.context("the rendezvous failed"));
        }
        for (connection, id) in admitted.into_iter().zip(&mut ids) {
            flags.has_had_caller.store(true, Ordering::Relaxed);
            callers.insert(id, connection);
            registry.handle_connected(id);
        }

        let must_stop = flags.must_stop.load(Ordering::Relaxed);
        let has_given_up = must_stop || flags.has_given_up.load(Ordering::Relaxed);
        callers.retain(|&id, connection| attend(reactor, &mut registry, id, connection));
        if has_given_up {
            registry.give_up(os::now());
        }
        let is_done = registry.poll(os::now());
        while let Some(order) = registry.poll_order() {
            match order {
                Order::Send { to, message } => {
                    let frame = wire::encode(&message);
                    for id in to {
                        callers.get_mut(&id).into_iter().for_each(|connection| connection.send(&frame));
                    }
                }
                Order::HangUp(id) => drop(callers.remove(&id)),
                Order::StopListening => acceptor = None,
            }
        }
        if is_done || must_stop {
            return;
        }
        callers.values_mut().for_each(|connection| reactor.flush(connection));
        if !has_room {
            reactor.wake_at(os::now() + Duration::from_millis(1));
        }
        reactor.wait();
    }
}

/// Hears all that a caller has to say, and returns whether it is still there.
fn attend(reactor: &Reactor, registry: &mut Registry<PeerInfo>, id: CallerId, connection: &mut Framed) -> bool {
    while let Some(outcome) = reactor.receive(connection) {
        let Ok(message) = outcome else {
            registry.handle_hang_up(os::now(), id);
            return false;
        };
        registry.handle_message(os::now(), id, message);
    }
    true
}
