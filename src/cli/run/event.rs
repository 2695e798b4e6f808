//! What `run` waits for.

pub(super) enum Event {
    /// A rank ended. `status` is what a shell would report.
    Ended { rank: usize, status: u8, how: String },
    /// This process got a signal that asks it to end, and passed it on.
    #[cfg_attr(not(unix), allow(dead_code))]
    Interrupted { status: u8 },
}
