//! Numbers, serde values and fixed point.

use std::collections::BTreeMap;

use nccl_stub::stub::NcclId;
use nccl_stub::{Communicator, ErrorKind, Op};
use serde::{Deserialize, Serialize};

use crate::reference::mix;

pub fn numbers(comm: &Communicator) {
    let rank = comm.rank();
    let ranks = comm.ranks();
    assert_eq!(comm.all_reduce_value(rank + 1, Op::Sum).unwrap(), ranks * (ranks + 1) / 2);
    assert_eq!(comm.all_reduce_value(-(rank as isize), Op::Min).unwrap(), 1 - ranks as isize);
    assert_eq!(comm.all_reduce_value([0.5, rank as f64], Op::Max).unwrap(), [0.5, (ranks - 1) as f64]);
    let flags = [false, rank == ranks - 1, true];
    assert_eq!(comm.all_reduce_value(flags, Op::Max).unwrap(), [false, true, true]);
    assert_eq!(comm.all_reduce_value(flags, Op::BitAnd).unwrap(), [false, ranks == 1, true]);
    assert_eq!(comm.all_reduce_value(true, Op::BitXor).unwrap(), ranks % 2 == 1);
    assert_eq!(comm.all_reduce_value(true, Op::Sum).unwrap_err().kind(), ErrorKind::InvalidArgument);

    let pairs = vec![[1.0f64, 2.0]; 3 * ranks];
    let mut own = [[0.0; 2]; 3];
    comm.reduce_scatter(&pairs, &mut own, Op::Sum).unwrap();
    assert_eq!(own, [[ranks as f64, 2.0 * ranks as f64]; 3]);
    let mut offsets = [[2usize, 3]];
    comm.exclusive_scan_in_place(&mut offsets, Op::Sum).unwrap();
    assert_eq!(offsets, [[2 * rank, 3 * rank]]);
}

/// An object that uses what a format without field names could not carry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Model {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    parent: Option<NcclId>,
    #[serde(flatten)]
    settings: BTreeMap<String, Setting>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Setting {
    Rate(f64),
    Name(String),
}

pub fn objects(comm: &Communicator) {
    let rank = comm.rank();
    let ranks = comm.ranks();
    let root = comm.ranks() - 1;
    let model = |rank: usize| Model {
        parent: (rank % 2 == 1).then_some(NcclId([rank as u8; 128])),
        settings: [("rate".into(), Setting::Rate(0.1)), ("name".into(), Setting::Name("x".repeat(1000 * rank)))].into(),
    };
    let own = model(rank);
    let all: Vec<_> = (0..ranks).map(model).collect();
    assert_eq!(comm.broadcast_object((rank == root).then_some(&own), root).unwrap(), all[root]);
    assert_eq!(comm.all_gather_object(&own).unwrap(), all);
    assert_eq!(comm.gather_object(&own, root).unwrap().as_ref(), (rank == root).then_some(&all));
    assert_eq!(comm.scatter_object((rank == root).then_some(&all[..]), root).unwrap(), own);
    assert_eq!(comm.all_reduce_object(&vec![own.clone()], |low, high| [low, high].concat()).unwrap(), all);
    if rank > 0 {
        assert_eq!(comm.recv_object::<Model>(rank - 1).unwrap(), all[rank - 1]);
    }
    if rank < root {
        comm.send_object(&own, rank + 1).unwrap();
    }
    let refusals = [
        comm.broadcast_object::<u8>(None, rank).unwrap_err(),
        comm.scatter_object(Some(&vec![0u8; ranks + 1]), rank).unwrap_err(),
        comm.gather_object(&own, ranks).unwrap_err(),
        comm.send_object(&own, rank).unwrap_err(),
        comm.recv_object::<u8>(ranks).unwrap_err(),
    ];
    assert_eq!(refusals.map(|error| error.kind()), [ErrorKind::InvalidArgument; 5]);
}

pub fn fixed_point(comm: &Communicator) {
    for magnitude in [0.0, 1e-320, 1.0, 3e7, 1e300] {
        let all: Vec<f64> = (0..100).map(|index| magnitude * f64::from(mix(5, 0, index) as u8) / 255.0).collect();
        let own: Vec<f64> = all.iter().copied().skip(comm.rank()).step_by(comm.ranks()).collect();
        let fixed = comm.fixed_point(own.iter().copied().fold(0.0, f64::max), own.len()).unwrap();
        let sum = |values: &[f64]| values.iter().map(|&value| fixed.encode(value).unwrap()).sum::<i64>();
        let total = comm.all_reduce_value(sum(&own), Op::Sum).unwrap();
        assert_eq!(total, sum(&all));
        assert!((fixed.decode(total) - all.iter().sum::<f64>()).abs() <= magnitude * 1e-12 + 1e-305);
        assert!(sum(&[fixed.largest(); 100]) < 1 << 62);
        assert!([f64::NAN, -1.01 * magnitude - 1e-300].iter().all(|&value| fixed.encode(value).is_err()));
        assert!(fixed.with_fraction_bits(fixed.fraction_bits() + 1).is_err());
    }
    assert_eq!(comm.fixed_point(1.5, if comm.rank() == 0 { 1000 } else { 0 }).unwrap().fraction_bits(), 51);
    let error = comm.fixed_point(if comm.rank() == 0 { f64::NAN } else { 1.0 }, 1).unwrap_err();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::InvalidArgument, Some(0)));
}
