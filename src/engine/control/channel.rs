//! How a communicator's control messages travel.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::engine::transport::{LinkRequests, MonitorWaker};
use crate::engine::wire::Framed;
use crate::protocol::ConnectionId;

/// A communicator's control connections, each with the number of the peer that it leads to.
pub type ControlConnections = BTreeMap<ConnectionId, (usize, Framed)>;

pub enum Channel {
    /// The rank's background thread makes and reads the `connections`. Calling `monitor` wakes that thread.
    Sockets { connections: ControlConnections, monitor: MonitorWaker },
    /// The ranks are threads, and the [`ThreadHub`](super::ThreadHub) carries their messages. It also hands each new
    /// link to these requests.
    Threads(Arc<LinkRequests>),
}

impl Channel {
    /// Sends `frame` on every control connection, without waiting. Threads have no such connections.
    pub(super) fn send(&mut self, frame: &[u8]) {
        let Self::Sockets { connections, monitor } = self else { return };
        for (_, connection) in connections.values_mut() {
            connection.send(frame);
        }
        // The background thread sends the rest when the socket can take it.
        if connections.values().any(|(_, connection)| connection.has_unsent()) {
            monitor();
        }
    }

    /// Has the background thread look at the communicator again, if the rank has such a thread.
    pub(super) fn wake_monitor(&self) {
        if let Self::Sockets { monitor, .. } = self {
            monitor();
        }
    }
}
