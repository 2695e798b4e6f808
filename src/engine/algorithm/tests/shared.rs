//! Runs every collective with the buffers in windows that each host's ranks share.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::*;
use crate::engine::endpoint::sharing::{BufferLocation, Registration};
use crate::memory::{PeerSegment, Segment};

const BYTES: usize = 1 << 20;

/// A window that all the ranks have registered, as each rank's segment and registration.
struct TestWindow(Vec<(Arc<Segment>, Registration)>);

impl TestWindow {
    fn new(engines: &[Engine]) -> Self {
        let hosts = engines[0].endpoint().plan.hosts;
        let segments = Vec::from_iter(engines.iter().map(|_| Arc::new(Segment::new(BYTES).unwrap())));
        let mut files = Vec::new();
        let mut attachments = Vec::new();
        for segment in &segments {
            // SAFETY: the memory is new.
            let (file, attachment) = unsafe { segment.share(true) }.unwrap();
            files.push(file);
            attachments.push(attachment);
        }
        let mut registered = Vec::new();
        for (rank, (segment, attachment)) in segments.into_iter().zip(attachments).enumerate() {
            let peers = files.iter().enumerate().map(|(peer, file)| {
                if hosts.of(peer) == hosts.of(rank) { Some(PeerSegment::map(file).unwrap()) } else { None }
            });
            registered.push((segment.clone(), engines[rank].sharing.add(segment, attachment, peers.collect())));
        }
        Self(registered)
    }

    fn memories(&self) -> Vec<SpanMut<'_>> {
        // SAFETY: the segments outlast the spans, and one thread drives all the ranks.
        self.0.iter().map(|(segment, _)| unsafe { SpanMut::host(segment.start(), BYTES) }).collect()
    }
}

#[test]
fn every_placement_gives_the_same_bits_in_shared_buffers() {
    for hosts in placements() {
        let engines = placed(&hosts, Order::Fixed);
        check_all(&engines, &tree_sum, &TestWindow::new(&engines).memories());
    }
}

#[test]
fn one_host_may_go_direct_while_another_does_not() {
    let engines = placed(&blocks(&[4, 3]), Order::Fixed);
    check_all(&engines, &tree_sum, &TestWindow::new(&engines).memories()[..6]);
}

#[test]
fn only_what_crosses_between_hosts_goes_through_a_link() {
    const FLOATS: usize = 96 << 10;
    let engines = placed(&blocks(&[4, 4]), Order::Fixed);
    let window = TestWindow::new(&engines);
    // Each operation comes with its count, and the number of whole buffers that must cross.
    let whole = [(AllReduce, FLOATS, 2), (Broadcast, FLOATS, 1)];
    let in_blocks = [(ReduceScatter, FLOATS / 8, 1), (AllGather, FLOATS / 8, 1), (AllToAll, FLOATS / 8, 4)];
    for (operation, count, crossings) in whole.into_iter().chain(in_blocks) {
        let sent: usize = traffic(&engines, operation, count, &window.memories()).iter().map(|rank| rank.bytes).sum();
        let locations = 8 * 3 * size_of::<[BufferLocation; 2]>();
        assert_eq!(sent, crossings * 4 * FLOATS + locations, "{operation}");
    }
}

#[test]
fn a_mismatch_is_found_while_neighbours_look_for_each_others_buffers() {
    find_mismatches(TestWindow::new);
}
