//! The whole table's statistics against a serial reference, and `agree`.

use std::collections::HashMap;

use nccl_stub::{Communicator, Config, Error, ErrorKind, Result};

use crate::cpu::{WORLDS, World};

const FRACTIONS: [f64; 9] = [0.5, 0.0, 1.0, 0.07, 0.1, 0.25, 0.999, 1e-9, 0.5];

#[derive(Clone, Copy)]
struct Row {
    value: f64,
    /// A whole number, so that the reference's float sums are exact.
    weight: f64,
    group: usize,
    label: bool,
}

fn table(seed: u64, rows: usize) -> Vec<Row> {
    let mut random = fastrand::Rng::with_seed(seed);
    let odd = [f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0, 5e-324, -5e-324, f64::MAX, f64::MIN];
    let row = |_| Row {
        value: match seed % 4 {
            0 => f64::from(random.i8(-3..4)),
            1 => f64::from(random.f32() - 0.5),
            2 if random.bool() => odd[random.usize(..odd.len())],
            _ => 1.0 + f64::from(random.i8(..)) * f64::EPSILON,
        },
        weight: random.u8(0..5).into(),
        group: random.usize(..3),
        label: random.bool(),
    };
    (0..rows).map(row).collect()
}

/// Uneven shards, of which rank 1's is empty.
fn shard(table: &[Row], comm: &Communicator) -> Vec<Row> {
    let owner = |number: usize| match number.pow(2) / 7 % comm.ranks() {
        1 => 0,
        rank => rank,
    };
    (0..table.len()).filter(|&number| owner(number) == comm.rank()).map(|number| table[number]).collect()
}

fn values(rows: &[Row]) -> Vec<f64> {
    rows.iter().map(|row| row.value).collect()
}

fn weights(rows: &[Row], is_weighted: bool) -> Option<Vec<f64>> {
    is_weighted.then(|| rows.iter().map(|row| row.weight).collect())
}

/// NumPy's `inverted_cdf`.
fn serial_quantiles(rows: impl Iterator<Item = Row>, is_weighted: bool) -> Vec<f64> {
    let mut rows = Vec::from_iter(rows.filter(|row| !row.value.is_nan() && (!is_weighted || row.weight > 0.0)));
    rows.sort_by(|left, right| left.value.total_cmp(&right.value));
    let total: f64 = rows.iter().map(|row| row.weight).sum();
    let quantile = |fraction: f64| {
        let mut so_far = 0.0;
        let reaches = |&(index, row): &(usize, &Row)| {
            so_far += row.weight;
            if is_weighted { so_far / total >= fraction } else { (index + 1) as f64 >= rows.len() as f64 * fraction }
        };
        rows.iter().enumerate().find(reaches).map_or(f64::NAN, |(_, row)| row.value + 0.0)
    };
    FRACTIONS.map(quantile).into()
}

fn serial_auc(rows: &[Row], is_weighted: bool) -> f64 {
    let mut ordered = 0.0;
    let mut pairs = 0.0;
    for positive in rows.iter().filter(|row| row.label) {
        for negative in rows.iter().filter(|row| !row.label) {
            let weight = if is_weighted { positive.weight * negative.weight } else { 1.0 };
            pairs += weight;
            ordered +=
                weight * (f64::from(positive.value > negative.value) + f64::from(positive.value >= negative.value));
        }
    }
    ordered / (2.0 * pairs)
}

/// Text tells the zeros apart, and makes NaN equal to itself.
#[track_caller]
fn assert_same(found: impl std::fmt::Debug, expected: impl std::fmt::Debug, seed: u64) {
    assert_eq!(format!("{found:?}"), format!("{expected:?}"), "seed {seed}");
}

fn check_table(comm: &Communicator, seed: u64, is_weighted: bool) -> Result<()> {
    let mut whole = table(seed, [0, 1, 2, 100, 301][seed as usize % 5]);
    let own = shard(&whole, comm);
    let weights = weights(&own, is_weighted);
    let auc = comm.roc_auc(values(&own), own.iter().map(|row| row.label), weights.as_deref())?;
    assert_same(auc, serial_auc(&whole, is_weighted), seed);

    for row in whole.iter_mut().skip(5).step_by(17) {
        row.value = f64::NAN;
    }
    let own = shard(&whole, comm);
    let expected = serial_quantiles(whole.iter().copied(), is_weighted);
    assert_same(comm.quantiles(values(&own), &FRACTIONS, weights.as_deref())?, &expected, seed);

    let columns = [values(&own), own.iter().map(|row| -row.value).collect()];
    let negated = serial_quantiles(whole.iter().map(|row| Row { value: -row.value, ..*row }), is_weighted);
    assert_same(comm.column_quantiles(&columns, &FRACTIONS, weights.as_deref())?, [expected, negated], seed);

    let groups = own.iter().map(|row| row.group);
    let of_group = |group| serial_quantiles(whole.iter().copied().filter(|row| row.group == group), is_weighted);
    let found = comm.group_quantiles(values(&own), groups, &[FRACTIONS; 4], weights.as_deref())?;
    assert_same(found, [0, 1, 2, 3].map(of_group), seed);
    Ok(())
}

#[test]
fn statistics_are_those_of_one_machine() {
    for (world, ranks) in WORLDS.into_iter().zip([1, 2, 3, 5]) {
        world.run(ranks, Config::new(), |comm| {
            for seed in 0..20 {
                check_table(comm, seed, false).and_then(|()| check_table(comm, seed, true)).unwrap();
            }
        });
    }
}

#[test]
fn weights_whose_float_sums_would_round_give_one_result_for_every_sharding() {
    let mut whole = table(1, 1000);
    let mut random = fastrand::Rng::with_seed(7);
    for row in whole.iter_mut() {
        row.weight = 0.1 * 10f64.powi(random.i32(-300..300) / 100 * 100);
    }
    let fractions = Vec::from_iter((0..=200).map(|step| f64::from(step) / 200.0));
    let results = [1, 3, 4].map(|ranks| {
        World::Named.run(ranks, Config::new(), |comm| {
            let own = shard(&whole, comm);
            let weights = weights(&own, true);
            let auc = comm.roc_auc(values(&own), own.iter().map(|row| row.label), weights.as_deref());
            (comm.quantiles(values(&own), &fractions, weights.as_deref()).unwrap(), auc.unwrap())
        })
    });
    assert!(results.iter().flatten().all(|result| *result == results[0][0]));
    assert!((results[0][0].1 - 0.5).abs() < 0.3);
}

#[test]
fn many_columns_take_the_rounds_of_one_and_no_rows_travel() {
    let cost = |columns: usize| {
        let costs = World::Named.run(2, Config::new(), |comm| {
            let column = values(&table(2 + 4 * comm.rank() as u64, 5000));
            comm.column_quantiles(vec![&column; columns], &[0.25, 0.5], Some(&[0.1; 5000])).unwrap();
            let rows = comm.stats().rows;
            (rows.iter().map(|row| row.calls).sum::<u64>(), rows.iter().map(|row| row.bytes).sum::<u64>())
        });
        costs[0]
    };
    let (calls, bytes) = cost(1);
    assert_eq!((calls, cost(20).0), (19, 19));
    assert!(bytes < 5000 * 8 / 4, "{bytes}");
}

#[test]
fn the_auc_of_one_long_shard_is_shared_out_in_several_ranges() {
    const ROWS: u32 = 300_000;
    World::Named.run(2, Config::new().max_bytes(1000), |comm| {
        let scores = if comm.rank() == 0 { 0..ROWS } else { 0..0 };
        let auc = comm.roc_auc(scores.clone(), scores.map(|score| score % 2), None).unwrap();
        let each = f64::from(ROWS / 2);
        assert_eq!(auc, (each + 1.0) / (2.0 * each));
        let exchanges = comm.stats().rows.into_iter().find(|row| row.operation == "all_to_all_v").unwrap();
        assert_eq!(exchanges.calls, 2);
    });
}

#[test]
fn one_ranks_bad_rows_are_refused_on_all() {
    type Call = fn(&Communicator, bool) -> Result<()>;
    fn pick<T>(is_bad: bool, bad: T, good: T) -> T {
        if is_bad { bad } else { good }
    }
    let cases: [(Call, &str); 10] = [
        (|comm, bad| comm.quantiles([1], &[pick(bad, 50.0, 0.5)], None).map(drop), "the fraction 50"),
        (|comm, bad| comm.quantiles([1], &[0.5], Some(&[pick(bad, -1.0, 1.0)])).map(drop), "the weight -1"),
        (|comm, bad| comm.quantiles([1], &[0.5], Some(&[pick(bad, f64::NAN, 1.0)])).map(drop), "the weight NaN"),
        (|comm, bad| comm.quantiles(0..pick(bad, 2, 1), &[0.5], Some(&[1.0])).map(drop), "1 weights for 2 rows"),
        (|comm, bad| comm.quantiles([1], &[0.5], pick(bad, None, Some(&[1.0]))).map(drop), "no weights, but rank 0"),
        (|comm, bad| comm.group_quantiles([1], [pick(bad, 1, 0)], &[[0.5]], None).map(drop), "the group 1"),
        (|comm, bad| comm.group_quantiles([1], [pick(bad, -1, 0)], &[[0.5]], None).map(drop), "the group -1"),
        (|comm, bad| comm.roc_auc([pick(bad, f32::NAN, 1.0)], [1], None).map(drop), "the score NaN"),
        (|comm, bad| comm.roc_auc([1], [pick(bad, 2, 1)], None).map(drop), "the label 2"),
        (|comm, bad| comm.roc_auc([1], 0..pick(bad, 2, 1), None).map(drop), "more labels than its 1 rows"),
    ];
    World::Mixed.run(3, Config::new(), |comm| {
        for (call, words) in cases {
            let error = call(comm, comm.rank() == 1).unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::InvalidArgument, Some(1)));
            assert!(error.to_string().contains(words), "{error}");
            call(comm, false).unwrap();
        }
    });
}

/// The mismatch that `call` ends in, which must reach every rank and stick.
fn mismatch(ranks: usize, call: impl Fn(&Communicator) -> Result<()> + Sync, words: &str) -> Error {
    let mut errors = World::Mixed.run(ranks, Config::new(), |comm| {
        let error = call(comm).unwrap_err();
        assert!(error.kind() == ErrorKind::Mismatch && error.to_string().contains(words), "{error:?}");
        assert_eq!(comm.barrier().unwrap_err().kind(), ErrorKind::Mismatch);
        error
    });
    errors.swap_remove(0)
}

#[test]
fn ranks_that_ask_for_different_statistics_are_a_mismatch() {
    let fractions = |comm: &Communicator| comm.quantiles([1], &[comm.rank() as f64], None).map(drop);
    mismatch(2, fractions, "the fractions of quantiles: rank 0 has [[0.0]]; rank 1 has [[1.0]]");
    let columns = |comm: &Communicator| comm.column_quantiles(vec![[1]; 2 + comm.rank()], &[0.5], None).map(drop);
    mismatch(2, columns, "the number of columns of column_quantiles: rank 0 has 2; rank 1 has 3");
    let statistic = |comm: &Communicator| match comm.rank() {
        0 => comm.quantiles([1], &[], None).map(drop),
        _ => comm.roc_auc([1], [1], None).map(drop),
    };
    mismatch(2, statistic, "roc_auc");
    let label =
        |comm: &Communicator| comm.labelled(["bins", "leaves"][comm.rank()]).quantiles([1], &[], None).map(drop);
    mismatch(2, label, "leaves: quantiles");
}

#[test]
fn two_threads_in_statistics_at_once_are_a_mismatch() {
    // The second thread starts while the first reads its rows, so that no two of their steps overlap.
    let overlapping = |comm: &Communicator| {
        let second = |_| std::thread::scope(|scope| scope.spawn(|| comm.agree("a", &1).is_ok()).join().unwrap());
        comm.quantiles((0..1).map(second), &[0.5], None).map(drop)
    };
    mismatch(2, overlapping, "from two threads at once");
}

#[test]
fn equal_values_agree_however_they_are_laid_out() {
    World::Mixed.run(3, Config::new(), |comm| {
        let settings: HashMap<_, _> = (0..50).map(|key| (key.to_string(), [f32::NAN, 0.1])).collect();
        comm.agree("settings", &settings).unwrap();
        comm.agree("zero", &[0.0, -0.0][comm.rank() % 2]).unwrap();
        comm.agree("objective", "l1").unwrap();
    });
}

#[test]
fn a_disagreement_shows_the_name_the_values_and_their_ranks() {
    let rate = |comm: &Communicator| comm.agree("learning rate", &if comm.rank() == 1 { 0.1 } else { 0.3 });
    let error = mismatch(5, rate, "ranks disagree on learning rate: ranks 0, 2-4 have 0.3; rank 1 has 0.1");
    assert_eq!(error.rank(), Some(1));
    let names = |comm: &Communicator| comm.agree(["depth", "leaves"][comm.rank()], &6);
    assert_eq!(mismatch(2, names, "rank 0 has depth = 6; rank 1 has leaves = 6").rank(), Some(1));

    let long = |comm: &Communicator| {
        let mut cuts = vec![7; 10_000];
        cuts[5000] = 100 + comm.rank();
        comm.agree("cuts", &cuts)
    };
    let error = mismatch(6, long, "7, 105, 7").to_string();
    assert!(error.contains("7, 100, 7") && error.ends_with("other values: 2") && error.len() < 1200, "{error}");
}
