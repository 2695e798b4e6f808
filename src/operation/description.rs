//! The operations, each described once. Argument checks, in-place rules, error messages, the choice of
//! algorithm and the route on NCCL all follow from an operation's row.

use std::fmt;

use super::world::World;

/// How many blocks a buffer holds. In the operations with equal blocks, a call's count is one block's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extent {
    /// The operation has no such buffer.
    Unused,
    /// One block on every rank.
    One,
    /// One block at the root, and none elsewhere.
    RootOne,
    /// One block for each rank.
    Each,
    /// One block for each rank at the root, and none elsewhere.
    RootEach,
    /// One block for each rank, of lengths that the call lists.
    Listed,
}

impl Extent {
    #[inline(always)]
    pub fn is_per_rank(self) -> bool {
        matches!(self, Self::Each | Self::RootEach | Self::Listed)
    }

    #[inline(always)]
    pub fn is_root_only(self) -> bool {
        matches!(self, Self::RootOne | Self::RootEach)
    }

    /// The number of blocks that the buffer holds on this rank of `world`.
    #[inline(always)]
    pub fn blocks(self, world: World, root: usize) -> usize {
        match self {
            Self::Unused => 0,
            Self::RootOne | Self::RootEach if world.rank != root => 0,
            Self::One | Self::RootOne => 1,
            Self::Each | Self::RootEach | Self::Listed => world.ranks,
        }
    }
}

/// How data moves, and so which family of algorithms serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pattern {
    /// No data moves.
    Agreement,
    /// Whole buffers are combined, for every rank or for the root.
    Reduction,
    /// Each rank gets its own block, combined.
    ScatteredReduction,
    /// Each rank gets the buffers of the ranks before it, combined.
    Prefix,
    /// One rank's buffer goes to all.
    Replication,
    /// Each block goes to the rank that wants it.
    Movement,
    /// Two ranks take part, and it is no collective.
    PointToPoint,
}

/// The calls with which NCCL carries out an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Primitive {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    /// A reduce for each rank's block.
    Reduces,
    /// A send and a receive for each peer.
    Transfers,
    /// One send or receive.
    Transfer,
}

/// What a fingerprint holds beside the name, the operator and any root, and so what messages show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Checked {
    /// Nothing more is shown.
    Name,
    /// The type of the elements.
    Type,
    /// The type of the elements, and their number in a block.
    Count,
    /// A hash of every rank's count.
    AllCounts,
    /// The two counts between each pair of ranks.
    PairCounts,
}

/// An operation's row in the table below.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Description {
    pub name: &'static str,
    pub send: Extent,
    pub recv: Extent,
    pub pattern: Pattern,
    pub checked: Checked,
    /// `None` if NCCL has no way to carry out the operation.
    pub on_nccl: Option<Primitive>,
}

impl Description {
    pub fn has_root(self) -> bool {
        self.send.is_root_only() || self.recv.is_root_only()
    }
}

/// Defines [`Operation`] and its descriptions from a table. The last column may be left out.
macro_rules! operations {
    ($($variant:ident $name:literal $send:ident $recv:ident $pattern:ident $checked:ident $($nccl:ident)?;)*) => {
        /// Which operation a call is.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Operation {
            $($variant,)*
        }

        impl Operation {
            /// Every operation, in the order of its number on the wire.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            #[inline(always)]
            pub fn describe(self) -> Description {
                match self {
                    $(Self::$variant => Description {
                        name: $name,
                        send: Extent::$send,
                        recv: Extent::$recv,
                        pattern: Pattern::$pattern,
                        checked: Checked::$checked,
                        on_nccl: None $(.or(Some(Primitive::$nccl)))?,
                    },)*
                }
            }
        }
    };
}

operations! {
    //                                send      recv      pattern             checked     on NCCL
    Barrier        "barrier"          Unused    Unused    Agreement           Name;
    AllReduce      "all_reduce"       One       One       Reduction           Count       AllReduce;
    Reduce         "reduce"           One       RootOne   Reduction           Count       Reduce;
    Broadcast      "broadcast"        RootOne   One       Replication         Count       Broadcast;
    AllGather      "all_gather"       One       Each      Movement            Count       AllGather;
    ReduceScatter  "reduce_scatter"   Each      One       ScatteredReduction  Count       ReduceScatter;
    AllToAll       "all_to_all"       Each      Each      Movement            Count       AllToAll;
    Gather         "gather"           One       RootEach  Movement            Count       Gather;
    Scatter        "scatter"          RootEach  One       Movement            Count       Scatter;
    Send           "send"             One       Unused    PointToPoint        Count       Transfer;
    Recv           "recv"             Unused    One       PointToPoint        Count       Transfer;
    AllGatherV     "all_gather_v"     One       Listed    Movement            AllCounts   Transfers;
    ReduceScatterV "reduce_scatter_v" Listed    One       ScatteredReduction  AllCounts   Reduces;
    AllToAllV      "all_to_all_v"     Listed    Listed    Movement            PairCounts  Transfers;
    Scan           "scan"             One       One       Prefix              Count;
    ExclusiveScan  "exclusive_scan"   One       One       Prefix              Count;
    // These take several steps. The row is that of the steps that bear the operation's own name.
    BroadcastBytes "broadcast_bytes"  RootOne   One       Replication         Name;
    AllGatherBytes "all_gather_bytes" Listed    Listed    Movement            Name        Transfers;
    AllToAllBytes  "all_to_all_bytes" Listed    Listed    Movement            Name        Transfers;
    AllToAllEach   "all_to_all_each"  Listed    Listed    Movement            Type        Transfers;
    AllReduceBytes "all_reduce_bytes" Listed    Listed    Movement            Name        Transfers;
    AllGatherArrays "all_gather_arrays" Listed  Listed    Movement            Type        Transfers;
    GatherArrays   "gather_arrays"    One       RootEach  Movement            Type;
    GatherBytes    "gather_bytes"     One       RootEach  Movement            Name;
    ScatterBytes   "scatter_bytes"    RootEach  One       Movement            Name;
    SendBytes      "send_bytes"       One       Unused    PointToPoint        Name;
    RecvBytes      "recv_bytes"       Unused    One       PointToPoint        Name;
    Batch          "batch"            One       One       Reduction           Name;
    Split          "split"            One       Each      Movement            Name;
    AllocShared    "alloc_shared"     One       Each      Movement            Name;
    Join           "join"             One       Each      Movement            Name;
    // A chunk of a reduce-scatter, whose blocks do not lie next to each other.
    ReduceListed   "reduce_scatter"   Listed    Listed    ScatteredReduction  Name;
}

impl Operation {
    /// The shape of a step in which ranks exchange blocks whose lengths they have already agreed on.
    pub const LISTED: Self = Self::AllToAllEach;

    #[inline(always)]
    pub fn is_point_to_point(self) -> bool {
        self.describe().pattern == Pattern::PointToPoint
    }

    /// Whether ranks could pair the operation with the wrong call of the same shape, and get wrong data.
    #[inline(always)]
    pub fn is_collective_with_data(self) -> bool {
        !matches!(self.describe().pattern, Pattern::Agreement | Pattern::PointToPoint)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.describe().name)
    }
}
