//! Feeds the reader the variables of each launcher.

use super::*;
use crate::ErrorKind;

const RUN: &str = "NCCL_STUB_RANK=1 NCCL_STUB_RANKS=2 NCCL_STUB_JOB=a1";
const TORCH: &str = "RANK=2 WORLD_SIZE=3 LOCAL_RANK=2 LOCAL_WORLD_SIZE=3 MASTER_ADDR=Head.Example MASTER_PORT=29500 \
                     TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=3 \
                        OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_NAMESPACE=prterun-head-77@1";
const HYDRA: &str = "PMI_RANK=4 PMI_SIZE=5 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1";
const SBATCH: &str = "SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=16 SLURM_JOB_NODELIST=gpu[01-08]";
const SRUN: &str = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NTASKS=16 \
                    SLURM_STEP_NUM_TASKS=6 SLURM_STEP_NODELIST=gpu[03-05]";
const ADDRESS: &str = "NCCL_STUB_RENDEZVOUS=[FD00::2]:4000";

/// Later assignments override earlier ones, and an empty one unsets.
fn read(assignments: &[&str]) -> Result<Option<Placement>> {
    placement_in(&|name| {
        let mut latest_first = assignments.iter().flat_map(|line| line.split_whitespace()).rev();
        let value = latest_first.find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        Ok(value.filter(|value| !value.is_empty()).map(Into::into))
    })
}

fn summary(assignments: &[&str]) -> String {
    let Placement { launcher, rank, ranks, local_rank, address: place } = read(assignments).unwrap().unwrap();
    format!("{launcher} {rank}/{ranks} {local_rank:?} {}", place.host)
}

fn address(assignments: &[&str]) -> JobAddress {
    read(assignments).unwrap().unwrap().address
}

#[test]
fn each_launcher_is_read() {
    assert_eq!(summary(&[RUN]), "nccl-stub run 1/2 Some(1) localhost");
    assert_eq!(summary(&[TORCH]), "torchrun 2/3 Some(2) localhost");
    assert_eq!(summary(&[TORCH, "LOCAL_WORLD_SIZE=1 LOCAL_RANK=0"]), "torchrun 2/3 Some(0) head.example");
    assert_eq!(summary(&["RANK=0 WORLD_SIZE=2 MASTER_ADDR=[::1] MASTER_PORT=1"]), "torchrun 0/2 None ::1");
    assert_eq!(summary(&["RANK=0 WORLD_SIZE=1"]), "torchrun 0/1 None localhost");
    assert_eq!(summary(&[OPEN_MPI]), "Open MPI 3/4 Some(3) localhost");
    assert_eq!(summary(&[SRUN]), "srun 5/6 Some(1) gpu03");
}

#[test]
fn an_address_wins_and_needs_only_a_rank_and_a_size() {
    assert_eq!(summary(&[HYDRA, ADDRESS]), "MPICH 4/5 Some(0) [fd00::2]:4000");
    assert_eq!(summary(&[RUN, "NCCL_STUB_JOB=", ADDRESS]), "nccl-stub run 1/2 None [fd00::2]:4000");
    assert_eq!(summary(&["PMI_RANK=0 PMI_SIZE=2", ADDRESS]), "PMI 0/2 None [fd00::2]:4000");
    assert_eq!(summary(&[SRUN, ADDRESS, "NCCL_COMM_ID=head:1"]), "srun 5/6 Some(1) [fd00::2]:4000");
    assert_eq!(summary(&[SRUN, "NCCL_COMM_ID=head:1"]), "srun 5/6 Some(1) head:1");
}

#[test]
fn scripts_and_shells_are_not_launches() {
    for variables in ["", SBATCH, ADDRESS, "MASTER_ADDR=head MASTER_PORT=1"] {
        assert_eq!(read(&[variables]).unwrap(), None, "{variables}");
    }
    assert_eq!(read(&[SRUN, "SLURM_PROCID=0 SLURM_STEP_ID=4294967290"]).unwrap(), None);
}

#[test]
fn the_inner_launcher_wins() {
    let outermost_first = [SRUN, HYDRA, OPEN_MPI, TORCH, RUN];
    for (depth, inner) in outermost_first.into_iter().enumerate() {
        assert_eq!(summary(&[&outermost_first[..=depth].join(" "), ADDRESS]), summary(&[inner, ADDRESS]));
    }
    assert_eq!(summary(&[SRUN, "PMI_RANK=5 PMI_SIZE=6 WORLD_SIZE=6 MASTER_ADDR=gpu03"]), summary(&[SRUN]));
}

#[test]
fn a_platforms_rank_is_told_from_a_scripts() {
    let bare = |ranks: usize| format!("RANK=0 WORLD_SIZE={ranks} MASTER_ADDR=head MASTER_PORT=1");
    assert_eq!(summary(&[OPEN_MPI, &bare(1)]), summary(&[OPEN_MPI]));
    assert_eq!(summary(&[HYDRA, ADDRESS, &bare(1)]), summary(&[HYDRA, ADDRESS]));
    assert_eq!(summary(&[SRUN, "RANK=7"]), summary(&[SRUN]));
    for (launcher, ranks) in [(OPEN_MPI, 4), (OPEN_MPI, 8), (SRUN, 2), (SRUN, 6), (SRUN, 24)] {
        assert_eq!(summary(&[launcher, &bare(ranks)]), format!("torchrun 0/{ranks} None head"));
    }
    for (launcher, ranks) in [(OPEN_MPI, 2), (SRUN, 1)] {
        assert!(read(&[launcher, &bare(ranks)]).unwrap_err().to_string().contains("unset RANK"));
        assert!(summary(&[launcher, &bare(ranks), "TORCHELASTIC_RUN_ID=a"]).starts_with("torchrun"));
    }
}

#[test]
fn what_operators_put_in_a_pod_is_understood() {
    let first = "RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=23456";
    let spans = |more| address(&[first, more]).may_span_hosts;
    assert!(spans("LOCAL_WORLD_SIZE=1") && spans("KUBERNETES_SERVICE_HOST=10.96.0.1"));
    assert!(!spans("") && !spans("LOCAL_WORLD_SIZE=2 KUBERNETES_SERVICE_HOST=10.96.0.1"));
    assert_eq!(address(&[first, "MASTER_PORT=tcp://10.96.0.7:23456"]), address(&[first]));
    assert_eq!(summary(&[OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE=2 MASTER_ADDR=head"]), "Open MPI 3/4 Some(3) head");
}

#[test]
fn in_irregular_steps_the_first_task_of_the_first_node_opens_the_rendezvous() {
    assert_eq!(address(&[SRUN]).opens, None);
    for layout in ["SLURM_HET_SIZE=2", "SLURM_DISTRIBUTION=arbitrary"] {
        let opens = |task| address(&[SRUN, layout, "SLURMD_NODENAME=gpu03 SLURM_LOCALID=0", task]).opens;
        assert_eq!(["", "SLURM_LOCALID=1", "SLURMD_NODENAME=gpu04"].map(opens), [true, false, false].map(Some));
    }
}

#[test]
fn keys_differ_between_jobs_and_not_between_ranks() {
    for (job, another_rank, other_jobs) in [
        (RUN, "NCCL_STUB_RANK=0", "NCCL_STUB_JOB=b2"),
        (TORCH, "RANK=0 LOCAL_RANK=0", "MASTER_PORT=29501 TORCHELASTIC_RUN_ID=x TORCHELASTIC_RESTART_COUNT=1"),
        (&format!("{TORCH} LOCAL_WORLD_SIZE=1"), "RANK=0 TORCHELASTIC_RESTART_COUNT=1", "MASTER_PORT=29501"),
        (OPEN_MPI, "OMPI_COMM_WORLD_RANK=0", "PMIX_NAMESPACE=2 OMPI_MCA_orte_precondition_transports=3f-08"),
        (SRUN, "SLURM_PROCID=0", "SLURM_JOB_ID=10 SLURM_STEP_ID=1"),
    ] {
        assert_eq!(address(&[job]), address(&[job, another_rank]));
        for other in other_jobs.split(' ') {
            assert_ne!(address(&[job]), address(&[job, other]), "{other}");
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn hydra_jobs_are_named_after_the_maker_of_their_socket() {
    use std::os::fd::AsRawFd;
    let (socket, _proxy) = std::os::unix::net::UnixStream::pair().unwrap();
    let address = address(&[HYDRA, &format!("MPI_LOCALNRANKS=5 PMI_FD={}", socket.as_raw_fd())]);
    assert_eq!((address.host.to_string(), address.key), ("localhost".into(), format!("MPICH {}", std::process::id())));
}

#[test]
fn node_lists_give_their_first_node() {
    for (list, host) in [
        ("gpu7", "localhost"),
        ("gpu[007]", "localhost"),
        ("B,a[1-2]", "B"),
        ("gpu[009-011,020],cpu1", "gpu009"),
        ("gpu[4,6]", "gpu4"),
        ("gpu[4],cpu[1-2]", "gpu4"),
        ("rack[1-2]-n[08-10].ib", "rack1-n08.ib"),
    ] {
        assert_eq!(summary(&[SRUN, &format!("SLURM_STEP_NODELIST={list}")]), format!("srun 5/6 Some(1) {host}"));
    }
}

#[test]
fn half_set_and_bad_variables_are_named() {
    for (job, change, named) in [
        (RUN, "NCCL_STUB_RANK=", "NCCL_STUB_RANK is not"),
        (RUN, "NCCL_STUB_RANKS=", "NCCL_STUB_RANKS is not"),
        (RUN, "NCCL_STUB_JOB=", "NCCL_STUB_JOB is not"),
        (RUN, "NCCL_STUB_RANK=2", "NCCL_STUB_RANK=2 is not below NCCL_STUB_RANKS=2"),
        (RUN, "NCCL_STUB_RANKS=-1", "NCCL_STUB_RANKS=\"-1\""),
        (RUN, "NCCL_COMM_ID=head", "NCCL_COMM_ID=\"head\""),
        (OPEN_MPI, "NCCL_STUB_RANKS=4", "NCCL_STUB_RANK is not"),
        ("", "WORLD_SIZE=2", "but RANK is not"),
        ("", "RANK=0", "WORLD_SIZE is not"),
        (TORCH, "MASTER_PORT=", "MASTER_PORT is not"),
        (TORCH, "LOCAL_WORLD_SIZE=1 MASTER_ADDR=", "MASTER_ADDR is not"),
        (TORCH, "LOCAL_WORLD_SIZE=1 MASTER_ADDR=head:1", "MASTER_ADDR=\"head:1\""),
        (OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE=2", "only 2 of the 4 ranks are on this host: set NCCL_STUB_RENDEZVOUS"),
        (HYDRA, "", "only 1 of the 5"),
        (HYDRA, "MPI_LOCALNRANKS=5 PMI_FD=-1", "PMI_FD does not lead"),
        ("", "PMI_RANK=0 PMI_SIZE=2", "set NCCL_STUB_RENDEZVOUS"),
        (SRUN, "SLURM_STEP_ID=", "SLURM_STEP_ID is not"),
        (SRUN, "SLURM_PROCID=", "SLURM_PROCID is not"),
        (SRUN, "SLURM_STEP_NODELIST=gpu[1-", "SLURM_STEP_NODELIST=\"gpu[1-\""),
    ] {
        let error = read(&[job, change]).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidConfig && error.to_string().contains(named), "{change}: {error}");
    }
}
