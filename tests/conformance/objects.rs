//! Objects arrive as they were sent, or are refused.

use std::collections::BTreeMap;
use std::fmt::Debug;

use nccl_stub::ErrorKind;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::pairing::on_ranks;

const MAX_LEVELS: usize = 256;

fn assert_arrive<T: Serialize + DeserializeOwned + PartialEq + Debug + Sync>(values: &[T]) {
    on_ranks(2, |comm| {
        for value in values {
            assert_eq!(&comm.broadcast_object(Some(value), 0).unwrap(), value);
        }
    });
}

type Twice = Option<Option<u8>>;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Wrapper(Twice);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Marker;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Shape {
    Unit,
    Newtype(Twice),
    Tuple(Twice, i128),
    Struct {
        field: Twice,
    },
    Flattened {
        #[serde(flatten)]
        rest: BTreeMap<String, Twice>,
    },
    Untagged(Untagged),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Text(String),
    Fields { field: Twice },
}

#[test]
fn options_within_options_arrive_as_they_were_sent() {
    assert_arrive(&[None, Some(None), Some(Some(None)), Some(Some(Some(0xc0u8)))]);
    assert_arrive(&[None, Some(())]);
    assert_arrive(&[None, Some(Marker)]);
    for twice in [None, Some(None), Some(Some(0xd4))] {
        assert_arrive(&[Some(Wrapper(twice)), None]);
        assert_arrive(&[BTreeMap::from([(twice, vec![twice; 2])])]);
        assert_arrive(&[
            None,
            Some(Shape::Unit),
            Some(Shape::Newtype(twice)),
            Some(Shape::Tuple(twice, i128::MIN)),
            Some(Shape::Struct { field: twice }),
            Some(Shape::Flattened { rest: [("key".into(), twice)].into() }),
            Some(Shape::Untagged(Untagged::Fields { field: twice })),
            Some(Shape::Untagged(Untagged::Text("text".into()))),
        ]);
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Chain {
    End,
    Link(Box<Chain>),
    Node { next: Option<Box<Chain>> },
}

/// Each level takes no byte.
#[derive(Debug, Serialize, Deserialize)]
struct Endless(Option<Box<Endless>>);

#[test]
fn the_deepest_object_arrives_and_a_deeper_one_is_refused_before_it_is_sent() {
    let links: [fn(Chain) -> Chain; 2] =
        [|next| Chain::Link(next.into()), |next| Chain::Node { next: Some(next.into()) }];
    for link in links {
        let chain = |levels| (0..levels).fold(Chain::End, |next, _| link(next));
        assert_arrive(&[chain(MAX_LEVELS)]);
        on_ranks(1, |comm| {
            let error = comm.all_gather_object(&chain(MAX_LEVELS + 1)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert!(error.to_string().contains("limit of 256 levels"), "{error}");
            comm.barrier().unwrap();
        });
    }
}

#[test]
fn bytes_that_nest_without_end_are_an_error() {
    fn refused<T: DeserializeOwned>(level: &[u8]) {
        let outcomes = on_ranks(2, |comm| match comm.rank() {
            0 => comm.recv_object::<T>(1).map(drop),
            _ => comm.send_bytes(&level.repeat(200_000), 0),
        });
        let error = outcomes[0].as_ref().unwrap_err();
        assert!(error.to_string().contains("nested over the limit"), "{error}");
    }
    refused::<Chain>(b"\x81\xa4Link");
    refused::<Chain>(b"\x81\xa4Node\x81\xa4next");
    refused::<IgnoredAny>(b"\x91");
    refused::<Untagged>(b"\x81\x00");
    refused::<Endless>(b"\x01");
}
