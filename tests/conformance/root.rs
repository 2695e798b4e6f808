//! The suite on ranks that are spread over hosts, with ordinary and with shared buffers.

use nccl_stub::{Communicator, Config, UniqueId};

use crate::common::placement::on_host;
use crate::common::process::{Child, DEADLINE, again_under, role};
use crate::memory::Host;
use crate::shared::Arena;
use crate::suite::{self, Effort};

#[test]
#[ignore = "needs root"]
fn mixed_placements_conform() {
    if let Some(role) = role() {
        let [rank, ranks, id] = role.split(' ').collect::<Vec<_>>()[..] else { panic!("{role}") };
        let rank = rank.parse().unwrap();
        let ranks = ranks.parse().unwrap();
        let config = Config::new().timeout(DEADLINE);
        let comm = Communicator::join(&id.parse().unwrap(), rank, ranks, config).unwrap();
        let effort = || Effort { scenarios: 20, block_bytes: 100_000 };
        suite::run(&comm, &Host, effort());
        return suite::run(&comm, &Arena::new(&comm), effort());
    }
    // A letter for each rank's host: in blocks, dealt round robin, and anyhow.
    for hosts in ["aabb", "ababab", "aaabbbccc", "abbcabb"] {
        let id = UniqueId::new().unwrap();
        let start = |rank| {
            let role = format!("{rank} {} {id}", hosts.len());
            Child::spawn(&mut again_under(&on_host(&hosts[rank..=rank]), role))
        };
        let ranks: Vec<_> = (0..hosts.len()).map(start).collect();
        for rank in ranks {
            rank.succeed();
        }
    }
}
