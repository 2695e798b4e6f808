//! Every time that the protocol waits for, in one place so that their order can be checked.

use std::time::Duration;

const fn milliseconds(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// The longest outage of the network that is promised to pass without a failure.
fn longest_outage(host_timeout: Duration) -> Duration {
    host_timeout / 3
}

/// The times that follow from a communicator's settings and size. The fixed ones are its constants.
#[derive(Clone, Copy, Debug)]
pub struct Timers {
    /// How long any wait may last.
    pub timeout: Duration,
    /// How soon a host that vanishes is noticed.
    pub host_timeout: Duration,
    /// How long a running rank may take to answer on a busy host.
    pub answer: Duration,
    /// A suspect that has not spoken up by then is excluded. Being wrong about a member costs more than naming it in
    /// an error, so this is longer than [`CONFIRMATION`](Self::CONFIRMATION).
    pub exclusion: Duration,
    /// The least time between two sendings to the neighbours, so that changes travel together.
    pub relay: Duration,
    /// How often the kernel probes an idle connection to another host. That also keeps a firewall from forgetting it.
    pub keep_alive: Duration,
    /// A control connection that has been silent for this long is given up, and the peer is dialled afresh. The kernel
    /// sends a lost packet again ever more rarely, so an old connection may stay silent long after an outage has ended.
    pub quiet: Duration,
    /// How often each end of a proxied control connection speaks, since the proxy answers the kernel's probes.
    pub heartbeat: Duration,
    /// How long a peer is dialled before it counts as unreachable. It outlasts any outage that is promised to pass.
    pub dial: Duration,
    /// How long a peer is dialled after its connection has gone quiet, when a part of the outage is over already.
    pub redial: Duration,
    /// How often a dial starts another attempt, in place of waiting for the kernel to try again.
    pub dial_attempt: Duration,
    /// How long a connection that cannot be made again may be silent: a data link, or one to the rendezvous. The
    /// kernel's next try can come twice as late as the end of an outage.
    pub silence: Duration,
    /// How often a stalled call has the paths to the peers that it waits for checked.
    pub path_check: Duration,
}

impl Timers {
    /// The longest gap between two readings of a deadline that counts in full.
    pub const LONGEST_GAP: Duration = milliseconds(250);
    /// The longest that anything with a deadline sleeps.
    pub const LONGEST_SLEEP: Duration = milliseconds(200);
    /// How often a wait looks for the answers to a probe.
    pub const ANSWER_POLL: Duration = milliseconds(5);

    /// How long a request that holds up later calls waits before it first looks for a deadlock, and at most between looks.
    pub const CYCLE_SEARCH: std::ops::Range<Duration> = milliseconds(20)..milliseconds(1000);
    /// How long a send or a receive may stall once any rank is lost.
    pub const SUSPICION: Duration = milliseconds(50);
    /// How long the control channel is given to explain why a data link ended.
    pub const LINK_EXPLANATION: Duration = milliseconds(100);
    /// A peer that cannot be reached has this long to speak up through other ranks before it counts as lost.
    pub const CONFIRMATION: Duration = milliseconds(200);
    /// Ranks mostly leave together, so their places in the overlay are not filled at once.
    pub const REPAIR_DELAY: Duration = milliseconds(200);
    /// A rank that is still in a call fills those places this soon, so that it learns of a death in time.
    pub const REPAIR_DELAY_IN_CALL: Duration = milliseconds(10);
    /// When both ends dial a link, the loser waits this long for the winner's call.
    pub const REDIAL_DELAY: Duration = milliseconds(200);
    /// A large packet that takes this much longer than a small one is taken for lost.
    pub const LARGE_PACKET_DELAY: Duration = milliseconds(200);
    /// A peer that turns a new communicator away may only be giving up because of another rank. The true cause has this
    /// long to arrive.
    pub const REFUSAL_EXPLANATION: Duration = milliseconds(300);
    /// How long a rank that has failed in a related communicator has to come back to a call that waits for it.
    pub const RETURN: Duration = milliseconds(500);
    /// How long a call that may yet finish is given once something else has gone wrong.
    pub const GRACE: Duration = milliseconds(2000);

    /// How long a running rendezvous can take to answer.
    pub const REPLY: Duration = milliseconds(1000);
    /// How long a join that has found a mismatch stays open, so that the ranks just behind are shown it too.
    pub const MISMATCH_LINGER: Duration = milliseconds(1000);
    /// How long a join stays open after finding that two jobs have one identity. Their ranks were not started together,
    /// so they may be far behind.
    pub const DUPLICATE_LINGER: Duration = milliseconds(5000);
    /// How long a failed join with an id stays open. It can be long, because the id's maker does not wait for it.
    pub const ID_LINGER: Duration = milliseconds(10_000);
    /// How long the ranks that call again are waited for, after the last one came, to be told how the join ended.
    pub const CALL_LINGER: Duration = milliseconds(5000);
    /// A join that has waited this long warns, and names the ranks that it waits for.
    pub const SLOW_JOIN: Duration = milliseconds(30_000);

    pub fn new(timeout: Duration, host_timeout: Duration, ranks: usize) -> Self {
        // The kernel counts the times of its keep-alive probes in whole seconds, and takes no very long times.
        let second = Duration::from_secs(1);
        let host_timeout = host_timeout.min(24 * 3600 * second);
        let keep_alive = Duration::from_secs(host_timeout.as_secs() / 30).max(second);
        let quiet = (host_timeout / 6).max(second);
        let outage = longest_outage(host_timeout);
        // A dial goes on for this long after such an outage has ended, which is time for four attempts.
        let margin = (host_timeout / 8).max(second / 2);
        // Every rank answers a probe at once, so a larger world takes longer.
        let answer = milliseconds(500 + 4 * ranks as u64);
        let timers = Self {
            timeout,
            host_timeout,
            answer,
            exclusion: 2 * answer,
            relay: Duration::from_micros(40 * ranks as u64),
            keep_alive,
            quiet,
            heartbeat: quiet / 4,
            dial: outage + margin,
            // The last answer may have come a probe's period before the outage began.
            redial: (outage + margin).saturating_sub((quiet / 2).max(second)).max(margin),
            dial_attempt: margin / 4,
            silence: (host_timeout * 4 / 5).max(outage + 2 * keep_alive),
            path_check: outage,
        };
        timers.assert_order();
        timers
    }

    /// Asserts the relations between the times on which the protocol relies.
    fn assert_order(&self) {
        let outage = longest_outage(self.host_timeout);
        debug_assert!(Self::LONGEST_SLEEP < Self::LONGEST_GAP);
        // A death is named before its data link's end is put down to the path.
        debug_assert!(Self::CONFIRMATION < Self::LINK_EXPLANATION + self.answer);
        // A rank is named before it is excluded, and a refusal waits for the report that explains it.
        debug_assert!(Self::CONFIRMATION < self.exclusion && Self::CONFIRMATION < Self::REFUSAL_EXPLANATION);
        debug_assert!(Self::SUSPICION < Self::RETURN && Self::RETURN < Self::GRACE);
        // An outage passes, whether it meets a dial, a control connection or a data link.
        debug_assert!(self.dial > outage + self.dial_attempt);
        debug_assert!(self.quiet + self.redial > outage + self.dial_attempt);
        debug_assert!(self.silence > 2 * outage && self.silence >= outage + 2 * self.keep_alive);
        // A vanished host shows in time. The kernel needs two probes to see a silence, and starts again at a send.
        let noticed = self.quiet.max(2 * self.keep_alive) + self.quiet;
        if self.host_timeout >= Duration::from_secs(5) {
            debug_assert!(noticed + self.redial + Self::CONFIRMATION <= self.host_timeout);
            debug_assert!(self.path_check + self.dial + Self::CONFIRMATION <= self.host_timeout);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_holds_for_any_settings() {
        let tenths = (20..2000).chain([36_000, 864_000, u32::MAX]);
        for host_timeout in tenths.map(|tenths| milliseconds(100) * tenths) {
            for ranks in [1, 2, crate::MAX_RANKS] {
                let timers = Timers::new(Duration::from_secs(1), host_timeout, ranks);
                assert!(timers.dial > timers.host_timeout / 3);
            }
        }
    }
}
