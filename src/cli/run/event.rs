//! What `run` waits for.

pub(super) enum RunEvent {
    /// A rank ended. `status` is what a shell would report, and `how` is the words that follow "rank N" in a message.
    Ended { rank: usize, status: u8, how: String },
    /// This process got a signal that asks it to end, and passed it on.
    #[cfg_attr(not(unix), allow(dead_code))]
    Interrupted { status: u8 },
}
