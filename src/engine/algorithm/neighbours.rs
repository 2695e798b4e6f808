//! The ranks of one host, and how they find each other's buffers during a call.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

use super::greeting::greet_neighbours;
use crate::engine::endpoint::Exchange;
use crate::engine::endpoint::sharing::{Access, Exposure, Location};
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
    locations: Gathered<'a, [Location; 2]>,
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

    /// Their ranks, starting with this one.
    pub fn ranks(&self) -> impl Iterator<Item = usize> {
        let Gathered { members, place, .. } = self.locations;
        members[place.rank..].iter().chain(&members[..place.rank]).copied()
    }

    pub fn contains(&self, rank: usize) -> bool {
        self.locations.members.binary_search(&rank).is_ok()
    }

    /// Whether all of them can reach each other's buffers on `side`.
    pub fn reach(&self, side: Side) -> bool {
        let own = self.locations.get(self.task.world.rank)[side as usize].window();
        own != 0 && self.locations.all().all(|each| each[side as usize].window() == own)
    }

    /// Whether any has one buffer for both sides.
    pub fn work_in_place(&self) -> bool {
        self.locations.all().any(|[send, recv]| send.starts_with(recv))
    }

    /// Opens the way to their buffers.
    #[inline]
    pub fn enter(&self) -> Result<Access<'_>> {
        self.exposure.enter()
    }

    /// `part` of the input of `rank`. It is an error if that rank has published a shorter one.
    #[inline]
    pub fn input<'s>(&'s self, access: &'s Access, rank: usize, part: &Range<usize>) -> Result<Span<'s>> {
        match rank == self.task.world.rank {
            true => Ok(self.task.send.part(part.start, part.len())),
            false => self.buffer(access, rank, Side::Send, part).map(Span::from),
        }
    }

    /// Like [`input`](Self::input), for the output.
    #[inline]
    pub fn output<'s>(&'s self, access: &'s Access, rank: usize, part: &Range<usize>) -> Result<SpanMut<'s>> {
        match rank == self.task.world.rank {
            true => Ok(self.task.recv.part(part.start, part.len())),
            false => self.buffer(access, rank, Side::Recv, part),
        }
    }

    /// The one way to a peer's memory. Equal fingerprints are no bound on it, since they may hold hashes.
    #[inline]
    fn buffer<'s>(&'s self, access: &'s Access, rank: usize, side: Side, part: &Range<usize>) -> Result<SpanMut<'s>> {
        // SAFETY: the location is the one that `rank` published. See the type for the rest.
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
    members: &'a [usize],
    /// This rank's place among them.
    place: World,
    values: Span<'a>,
    kind: PhantomData<T>,
}

impl<T: Pod> Gathered<'_, T> {
    #[inline]
    pub fn get(&self, rank: usize) -> T {
        let (World { rank: own, ranks }, place) = (self.place, self.members.partition_point(|&other| other < rank));
        self.at(if place >= own { place - own } else { place + ranks - own })
    }

    pub fn all(&self) -> impl Iterator<Item = T> {
        (0..self.place.ranks).map(|index| self.at(index))
    }

    #[inline]
    fn at(&self, index: usize) -> T {
        let mut value = [T::zeroed()];
        SpanMut::of(&mut value).copy_from(self.values.part(index * size_of::<T>(), size_of::<T>()));
        value[0]
    }
}

/// Gathers within this host, under the name of `call`. Many ranks double what each knows in every round.
pub async fn all_gather<'a, T: Pod>(exchange: &mut Exchange<'a>, call: Call, own: T) -> Result<Gathered<'a, T>> {
    let (rank, size) = (exchange.world.rank, size_of::<T>());
    let members = exchange.schedules.topology.neighbours(rank);
    let place = World { rank: members.partition_point(|&other| other < rank), ranks: members.len() };
    let values = exchange.scratch.locations.take(place.ranks * size);
    values.part(0, size).copy_from(Span::of(&[own]));
    let list = |exchange: &mut Exchange<'a>, step: usize, count: usize| {
        exchange.send(members[place.after(place.ranks - step)], call, *values.part(0, count * size));
        exchange.receive(members[place.after(step)], call, values.part(step * size, count * size));
    };
    if place.ranks <= RADIX {
        (1..place.ranks).for_each(|step| list(exchange, step, 1));
        exchange.step().await?;
    } else {
        greet_neighbours(exchange, call);
        exchange.step().await?;
        for step in (0..).map(|round| 1 << round).take_while(|&step| step < place.ranks) {
            list(exchange, step, step.min(place.ranks - step));
            exchange.step().await?;
        }
    }
    Ok(Gathered { members, place, values: *values, kind: PhantomData })
}

/// Returns when all the ranks of this host have come here.
pub async fn barrier(exchange: &mut Exchange<'_>, call: Call) -> Result<()> {
    all_gather(exchange, call, ()).await.map(drop)
}
