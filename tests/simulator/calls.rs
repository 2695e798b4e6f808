//! Makes one call of a program, and checks its result. Inputs follow from the call, the rank and the index, so each
//! rank checks alone.

use std::ops::{DerefMut, Range};

use nccl_stub::{Communicator, Op, Result, simulated};

use crate::memory::uncounted;
use crate::program::{Call, Operation};

/// A run of values that rise by a fixed step, perhaps with gaps of zeros. The sum of such runs is one too.
#[derive(Clone, Copy, Default)]
struct Ramp {
    first: u32,
    step: u32,
    /// A value is zero if its position has any of these bits.
    gaps: u32,
    /// The position of index 0.
    start: u32,
}

impl Ramp {
    fn at(self, index: usize) -> u32 {
        let position = self.start + index as u32;
        let value = self.first.wrapping_add(self.step.wrapping_mul(position));
        if position & self.gaps == 0 { value } else { 0 }
    }

    fn skip(self, count: usize) -> Self {
        Self { start: self.start + count as u32, ..self }
    }

    fn write(self, buffer: &mut [u32]) {
        buffer.iter_mut().enumerate().for_each(|(index, value)| *value = self.at(index));
    }

    #[track_caller]
    fn assert_in(self, buffer: &[u32]) {
        let wrong = buffer.iter().enumerate().fold(0, |wrong, (index, &value)| wrong | value ^ self.at(index));
        assert!(wrong == 0, "a call returned Ok with a wrong result");
    }
}

type Buffer = Box<dyn DerefMut<Target = [u32]>>;

struct Caller<'a> {
    comm: &'a Communicator,
    call: &'a Call,
    rank: usize,
    ranks: usize,
    root: usize,
}

pub fn make(comm: &Communicator, call: &Call) -> Result<()> {
    if !call.is_request || matches!(call.operation, Operation::Overlap | Operation::Started) {
        return make_here(comm, call);
    }
    comm.start(call.clone(), |comm, call| make_here(comm, call)).wait()?;
    Ok(())
}

fn make_here(comm: &Communicator, call: &Call) -> Result<()> {
    let comm = &*comm.labelled(&call.label);
    let caller = Caller { comm, call, rank: comm.rank(), ranks: comm.ranks(), root: call.root % comm.ranks() };
    let even = vec![call.count; caller.ranks];
    let uneven: Vec<_> = (0..caller.ranks).map(|rank| caller.uneven_count(rank, 0)).collect();
    match call.operation {
        Operation::Barrier => comm.barrier(),
        Operation::AllReduce | Operation::Custom | Operation::Reduce | Operation::Scan | Operation::ExclusiveScan => {
            caller.reduce()
        }
        Operation::Broadcast => caller.broadcast(),
        Operation::AllGather | Operation::Gather => caller.gather(&even),
        Operation::AllGatherV => caller.gather(&uneven),
        Operation::ReduceScatter | Operation::Scatter => caller.scatter(&even),
        Operation::ReduceScatterV => caller.scatter(&uneven),
        Operation::AllToAll => caller.all_to_all(),
        Operation::AllToAllV => caller.all_to_all_v(),
        Operation::AllGatherBytes => caller.all_gather_bytes(),
        Operation::Burst => caller.burst(),
        Operation::Ring => caller.ring(),
        Operation::Overlap => caller.overlap(),
        Operation::Started => caller.started(),
    }
}

/// Where each of the blocks with these counts lies, when they follow each other.
fn blocks(counts: &[usize]) -> Vec<Range<usize>> {
    let mut end = 0;
    let place = |&count: &usize| {
        end += count;
        end - count..end
    };
    counts.iter().map(place).collect()
}

impl Caller<'_> {
    fn input_of(&self, rank: usize) -> Ramp {
        let mixed = (self.call.key ^ rank as u32).wrapping_mul(0x9e37_79b1);
        Ramp { first: mixed.rotate_left(13), step: mixed | 1, gaps: self.call.gaps, start: 0 }
    }

    fn sum_of(&self, ranks: Range<usize>) -> Ramp {
        let add = |total: Ramp, next: Ramp| Ramp {
            first: total.first.wrapping_add(next.first),
            step: total.step.wrapping_add(next.step),
            ..next
        };
        ranks.map(|rank| self.input_of(rank)).fold(Ramp::default(), add)
    }

    /// From nothing up to the call's count.
    fn uneven_count(&self, from: usize, to: usize) -> usize {
        self.call.count * ((self.input_of(from * 67 + to).first >> 8) as usize % 4) / 3
    }

    fn zeros(&self, len: usize) -> Result<Buffer> {
        if self.call.is_shared { Ok(Box::new(self.comm.alloc_shared(len)?)) } else { Ok(Box::new(private(len))) }
    }

    fn input(&self, len: usize) -> Result<Buffer> {
        let mut input = self.zeros(len)?;
        self.input_of(self.rank).write(&mut input);
        Ok(input)
    }

    fn reduce(&self) -> Result<()> {
        let Self { comm, call, rank, ranks, root } = *self;
        let add = |total: &mut [u32], next: &[u32]| {
            total.iter_mut().zip(next).for_each(|(total, next)| *total = total.wrapping_add(*next));
        };
        let input = &**self.input(call.count)?;
        let output = &mut **if call.is_in_place { self.input(call.count)? } else { self.zeros(call.count)? };
        match (call.operation, call.is_in_place) {
            (Operation::AllReduce, true) => comm.all_reduce_in_place(output, Op::Sum)?,
            (Operation::AllReduce, false) => comm.all_reduce(input, output, Op::Sum)?,
            (Operation::Custom, true) => comm.all_reduce_in_place(output, add)?,
            (Operation::Custom, false) => comm.all_reduce(input, output, add)?,
            (Operation::Reduce, true) => comm.reduce_in_place(output, Op::Sum, root)?,
            (Operation::Reduce, false) => comm.reduce(input, output, Op::Sum, root)?,
            (Operation::Scan, true) => comm.scan_in_place(output, Op::Sum)?,
            (Operation::Scan, false) => comm.scan(input, output, Op::Sum)?,
            (_, true) => comm.exclusive_scan_in_place(output, Op::Sum)?,
            (_, false) => comm.exclusive_scan(input, output, Op::Sum)?,
        }
        match call.operation {
            Operation::Reduce if rank != root => {}
            Operation::Scan => self.sum_of(0..rank + 1).assert_in(output),
            Operation::ExclusiveScan => self.sum_of(0..rank).assert_in(output),
            _ => self.sum_of(0..ranks).assert_in(output),
        }
        Ok(())
    }

    fn broadcast(&self) -> Result<()> {
        let output = &mut **self.input(self.call.count)?;
        if self.call.is_in_place {
            self.comm.broadcast_in_place(output, self.root)?;
        } else {
            self.comm.broadcast(&**self.input(self.call.count)?, output, self.root)?;
        }
        self.input_of(self.root).assert_in(output);
        Ok(())
    }

    fn gather(&self, counts: &[usize]) -> Result<()> {
        let Self { comm, call, rank, root, .. } = *self;
        let blocks = blocks(counts);
        let input = &**self.input(counts[rank])?;
        let output = &mut **self.zeros(counts.iter().sum())?;
        if call.is_in_place {
            output[blocks[rank].clone()].copy_from_slice(input);
        }
        match (call.operation, call.is_in_place) {
            (Operation::AllGather, true) => comm.all_gather_in_place(output)?,
            (Operation::AllGather, false) => comm.all_gather(input, output)?,
            (Operation::AllGatherV, true) => comm.all_gather_v_in_place(output, counts)?,
            (Operation::AllGatherV, false) => comm.all_gather_v(input, output, counts)?,
            (_, true) => comm.gather_in_place(output, root)?,
            (_, false) => comm.gather(input, output, root)?,
        }
        if call.operation != Operation::Gather || rank == root {
            blocks.into_iter().enumerate().for_each(|(from, block)| self.input_of(from).assert_in(&output[block]));
        }
        Ok(())
    }

    fn scatter(&self, counts: &[usize]) -> Result<()> {
        let Self { comm, call, rank, ranks, root } = *self;
        let own = blocks(counts).swap_remove(rank);
        let input = &mut **self.input(counts.iter().sum())?;
        let output = &mut **self.zeros(counts[rank])?;
        match (call.operation, call.is_in_place) {
            (Operation::ReduceScatter, true) => comm.reduce_scatter_in_place(input, Op::Sum)?,
            (Operation::ReduceScatter, false) => comm.reduce_scatter(input, output, Op::Sum)?,
            (Operation::ReduceScatterV, true) => comm.reduce_scatter_v_in_place(input, counts, Op::Sum)?,
            (Operation::ReduceScatterV, false) => comm.reduce_scatter_v(input, output, counts, Op::Sum)?,
            (_, true) => comm.scatter_in_place(input, root)?,
            (_, false) => comm.scatter(input, output, root)?,
        }
        let whole = if call.operation == Operation::Scatter { self.input_of(root) } else { self.sum_of(0..ranks) };
        whole.skip(own.start).assert_in(if call.is_in_place { &input[own] } else { output });
        Ok(())
    }

    fn all_to_all(&self) -> Result<()> {
        let count = self.call.count;
        let output = &mut **self.input(self.ranks * count)?;
        if self.call.is_in_place {
            self.comm.all_to_all_in_place(output)?;
        } else {
            self.comm.all_to_all(&**self.input(self.ranks * count)?, output)?;
        }
        for from in 0..self.ranks {
            self.input_of(from).skip(self.rank * count).assert_in(&output[from * count..][..count]);
        }
        Ok(())
    }

    /// Each block starts at a multiple of the call's count, so there are gaps between them.
    fn all_to_all_v(&self) -> Result<()> {
        let count = self.call.count;
        let starts: Vec<_> = (0..self.ranks).map(|rank| rank * count).collect();
        let sent: Vec<_> = (0..self.ranks).map(|to| self.uneven_count(self.rank, to)).collect();
        let received: Vec<_> = (0..self.ranks).map(|from| self.uneven_count(from, self.rank)).collect();
        let input = &**self.input(self.ranks * count)?;
        let output = &mut **self.zeros(self.ranks * count)?;
        self.comm.all_to_all_v(input, &sent, &starts, output, &received, &starts)?;
        for from in 0..self.ranks {
            self.input_of(from).skip(self.rank * count).assert_in(&output[starts[from]..][..received[from]]);
        }
        Ok(())
    }

    fn all_gather_bytes(&self) -> Result<()> {
        let input = self.input(self.uneven_count(self.rank, 0))?;
        let all = self.comm.all_gather_bytes(bytemuck::cast_slice(&input))?;
        assert_eq!(all.len(), self.ranks);
        for (from, bytes) in all.iter().enumerate() {
            assert_eq!(bytes.len(), 4 * self.uneven_count(from, 0));
            self.input_of(from).assert_in(&bytemuck::pod_collect_to_vec(bytes));
        }
        Ok(())
    }

    fn send_all(&self, to: usize) -> Result<()> {
        let mut message = private(self.call.count);
        for number in 0..self.call.messages {
            self.input_of(self.rank).skip(number).write(&mut message);
            self.comm.send(&message, to)?;
        }
        Ok(())
    }

    fn receive_all(&self, from: usize) -> Result<()> {
        let mut message = private(self.call.count);
        for number in 0..self.call.messages {
            self.comm.recv(&mut message, from)?;
            self.input_of(from).skip(number).assert_in(&message);
        }
        Ok(())
    }

    /// The call's `is_in_place` turns the direction round.
    fn burst(&self) -> Result<()> {
        let other = self.call.other % self.ranks;
        let [from, to] = if self.call.is_in_place { [other, self.root] } else { [self.root, other] };
        match self.rank {
            _ if from == to => Ok(()),
            rank if rank == from => self.send_all(to),
            rank if rank == to => self.receive_all(from),
            _ => Ok(()),
        }
    }

    /// The ranks that this one sends to and receives from in a ring.
    fn next_and_previous(&self) -> [usize; 2] {
        let distance = self.call.other % self.ranks;
        [(self.rank + distance) % self.ranks, (self.rank + self.ranks - distance) % self.ranks]
    }

    fn ring(&self) -> Result<()> {
        let [next, previous] = self.next_and_previous();
        let input = &**self.input(self.call.count + self.call.messages)?;
        let mut inboxes: Vec<_> = (0..self.call.messages).map(|_| private(self.call.count)).collect();
        let mut total = [self.input_of(self.rank).first];
        self.comm.group(|group| {
            for (number, inbox) in inboxes.iter_mut().enumerate() {
                group.send(&input[number..][..self.call.count], next)?;
                group.recv(inbox, previous)?;
            }
            group.all_reduce_in_place(&mut total, Op::Sum)
        })?;
        self.sum_of(0..self.ranks).assert_in(&total);
        inboxes.iter().enumerate().for_each(|(number, inbox)| self.input_of(previous).skip(number).assert_in(inbox));
        Ok(())
    }

    fn overlap(&self) -> Result<()> {
        let [next, previous] = self.next_and_previous();
        if next == self.rank {
            return Ok(());
        }
        // SAFETY: both threads are joined below, and a panic ends the whole run.
        let this: &'static Caller<'static> = unsafe { std::mem::transmute(self) };
        let process = simulated::current_process().unwrap();
        let receiver = process.spawn(move || this.receive_all(previous));
        // The receives wait, on every rank, while this collective runs.
        let total = self.comm.all_reduce_value(self.input_of(self.rank).first, Op::Sum);
        let sender = process.spawn(move || this.send_all(next));
        let barrier = self.comm.barrier();
        let received = receiver.join().unwrap();
        let sent = sender.join().unwrap();
        self.sum_of(0..self.ranks).assert_in(&[total?]);
        barrier.and(received).and(sent)
    }

    /// The call's `is_request` makes the receives one request, which may be passed only to avoid a deadlock.
    fn started(&self) -> Result<()> {
        let Self { comm, call, rank, ranks, root } = *self;
        let [next, previous] = self.next_and_previous();
        if next == rank {
            return Ok(());
        }
        let receive_all =
            move |comm: &Communicator, call: &mut Call| Caller { comm, call, rank, ranks, root }.receive_all(previous);
        let whole = call.is_request.then(|| comm.start(call.clone(), receive_all));
        let separate = if call.is_request { 0 } else { call.messages };
        let receives: Vec<_> = (0..separate).map(|_| comm.start_recv(private(call.count), previous)).collect();
        let total = comm.all_reduce_value(self.input_of(rank).first, Op::Sum)?;
        self.sum_of(0..ranks).assert_in(&[total]);
        self.send_all(next)?;
        for (number, receive) in receives.into_iter().enumerate() {
            self.input_of(previous).skip(number).assert_in(&receive.wait()?);
        }
        whole.map_or(Ok(()), |whole| Ok(whole.wait().map(drop)?))
    }
}

fn private(len: usize) -> Vec<u32> {
    uncounted(|| vec![0; len])
}
