//! The ranks of one host, and how they find each other's buffers during a call.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

use super::greeting::greet_neighbours;
use crate::engine::endpoint::Exchange;
use crate::engine::endpoint::sharing::{BufferLocation, Exposure, PeerAccess};
use crate::engine::tree::RADIX;
use crate::memory::{Span, SpanMut};
use crate::operation::{Call, Side, Task, World};
use crate::{Error, ErrorKind, Result};

/// The buffers that the ranks of this host, this one among them, have exposed for one call.
///
/// Its users give each byte that is written to one rank, and let others read it only after a message from that rank.
pub struct Neighbours<'a> {
    exposure: &'a Exposure<'a>,
    task: &'a Task<'a>,
    /// Where each rank's buffers are, indexed by [`Side`].
    locations: Gathered<'a, [BufferLocation; 2]>,
}

impl<'a> Neighbours<'a> {
    /// Swaps the buffers' locations. It returns when all the host's ranks have made the call.
    pub async fn meet<'e: 'a>(
        exchange: &mut Exchange<'e>,
        task: &'a Task<'e>,
        exposure: &'a Exposure<'a>,
    ) -> Result<Self> {
        let own = [Side::Send, Side::Recv].map(|side| exposure.location(side));
        Ok(Self { exposure, task, locations: all_gather(exchange, task.call, own).await? })
    }

    /// The ranks of this host, starting with this one.
    pub fn ranks(&self) -> impl Iterator<Item = usize> {
        let Gathered { members, place, .. } = self.locations;
        members[place.rank..].iter().chain(&members[..place.rank]).copied()
    }

    pub fn contains(&self, rank: usize) -> bool {
        self.locations.members.binary_search(&rank).is_ok()
    }

    /// Whether all the host's ranks can reach each other's buffers on `side`.
    pub fn reach(&self, side: Side) -> bool {
        let own = self.locations.get(self.task.world.rank)[side as usize].window();
        // A buffer that lies in no window has the number 0.
        own != 0 && self.locations.all().all(|each| each[side as usize].window() == own)
    }

    /// Whether any of the ranks has one buffer for both sides.
    pub fn work_in_place(&self) -> bool {
        self.locations.all().any(|[send, recv]| send.starts_with(recv))
    }

    /// Gains access to the neighbours' buffers, for as long as the result is held.
    #[inline]
    pub fn enter(&self) -> Result<PeerAccess<'_>> {
        self.exposure.enter()
    }

    /// `part` of the input of `rank`. It is an error if that rank has published a shorter one.
    #[inline]
    pub fn input<'s>(&'s self, access: &'s PeerAccess, rank: usize, part: &Range<usize>) -> Result<Span<'s>> {
        if rank == self.task.world.rank {
            return Ok(self.task.send.part(part.start, part.len()));
        }
        self.buffer(access, rank, Side::Send, part).map(Span::from)
    }

    /// `part` of the output of `rank`. It is an error if that rank has published a shorter one.
    #[inline]
    pub fn output<'s>(&'s self, access: &'s PeerAccess, rank: usize, part: &Range<usize>) -> Result<SpanMut<'s>> {
        if rank == self.task.world.rank {
            return Ok(self.task.recv.part(part.start, part.len()));
        }
        self.buffer(access, rank, Side::Recv, part)
    }

    /// The one way to a peer's memory. The length is checked here, because equal fingerprints may hold hashes and so
    /// do not prove that buffers are equally long.
    #[inline]
    fn buffer<'s>(
        &'s self,
        access: &'s PeerAccess,
        rank: usize,
        side: Side,
        part: &Range<usize>,
    ) -> Result<SpanMut<'s>> {
        // SAFETY: the location is the one that `rank` published. The users of `Neighbours` keep to the rule in its
        // description, so no two ranks race for a byte.
        let whole = unsafe { access.peer(rank, side, self.locations.get(rank)[side as usize]) };
        if part.end > whole.len() {
            return Err(self.overrun(rank, whole.len(), part.end));
        }
        Ok(whole.part(part.start, part.len()))
    }

    #[cold]
    fn overrun(&self, rank: usize, published: usize, needed: usize) -> Error {
        let own = self.task.world.rank;
        let predicate = format_args!("gave a buffer of {published} bytes, where the call of rank {own} needs {needed}");
        Error::of_rank(ErrorKind::Mismatch, rank, predicate)
    }
}

/// A value from each rank of this host, starting with this rank's own.
#[derive(Clone, Copy)]
pub struct Gathered<'a, T> {
    /// The host's ranks, from the lowest.
    members: &'a [usize],
    /// This rank's index among the members, and their number.
    place: World,
    values: Span<'a>,
    kind: PhantomData<T>,
}

impl<T: Pod> Gathered<'_, T> {
    /// The value from `rank`, which is on this host.
    #[inline]
    pub fn get(&self, rank: usize) -> T {
        let World { rank: own_index, ranks } = self.place;
        let index = self.members.partition_point(|&other| other < rank);
        debug_assert_eq!(self.members.get(index), Some(&rank));
        self.at(if index >= own_index { index - own_index } else { index + ranks - own_index })
    }

    pub fn all(&self) -> impl Iterator<Item = T> {
        (0..self.place.ranks).map(|index| self.at(index))
    }

    /// The value from the member `index` places after this rank, round the ring.
    #[inline]
    fn at(&self, index: usize) -> T {
        let mut value = [T::zeroed()];
        SpanMut::of(&mut value).copy_from(self.values.part(index * size_of::<T>(), size_of::<T>()));
        value[0]
    }
}

/// Gathers a value from each rank of this host, in messages that bear `call`.
///
/// A few ranks each send to every other, in one round. More ranks double what each has in every round (Bruck's
/// all-gather).
pub async fn all_gather<'a, T: Pod>(exchange: &mut Exchange<'a>, call: Call, own: T) -> Result<Gathered<'a, T>> {
    let rank = exchange.world.rank;
    let size = size_of::<T>();
    let members = exchange.schedules.topology().neighbours(rank);
    let place = World { rank: members.partition_point(|&other| other < rank), ranks: members.len() };
    let values = exchange.scratch.locations.take(place.ranks * size);
    values.part(0, size).copy_from(Span::of(&[own]));
    // Gets the first `count` values of the member `distance` places ahead, and gives as many to the one as far behind.
    let list_transfers = |exchange: &mut Exchange<'a>, distance: usize, count: usize| {
        exchange.send(members[place.after(place.ranks - distance)], call, *values.part(0, count * size));
        exchange.receive(members[place.after(distance)], call, values.part(distance * size, count * size));
    };
    if place.ranks <= RADIX {
        for distance in 1..place.ranks {
            list_transfers(exchange, distance, 1);
        }
        exchange.step().await?;
    } else {
        greet_neighbours(exchange, call);
        exchange.step().await?;
        let mut known = 1;
        while known < place.ranks {
            list_transfers(exchange, known, known.min(place.ranks - known));
            exchange.step().await?;
            known *= 2;
        }
    }
    Ok(Gathered { members, place, values: *values, kind: PhantomData })
}

/// Returns when all the ranks of this host have come here.
pub async fn barrier(exchange: &mut Exchange<'_>, call: Call) -> Result<()> {
    all_gather(exchange, call, ()).await?;
    Ok(())
}
