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
const LONE_TASK: &str = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1";
const JSRUN: &str = "JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=7 JSM_NAMESPACE_LOCAL_RANK=1 JSM_NAMESPACE_LOCAL_SIZE=7 \
                     OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=7 PMIX_RANK=1 PMIX_NAMESPACE=2 LSB_JOBID=815";
const FLUX: &str = "FLUX_TASK_RANK=2 FLUX_JOB_SIZE=8 FLUX_TASK_LOCAL_ID=2 FLUX_JOB_NNODES=1 FLUX_JOB_ID=ƒ2Pq \
                    PMI_RANK=2 PMI_SIZE=8";
const PALS: &str = "PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PALS_APID=5e1f PMIX_RANK=3";
const SAGEMAKER: &str = r#"SM_HOSTS=["algo-1","algo-10","algo-2"] SM_CURRENT_HOST=algo-2"#;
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

/// A file that holds `bytes`, and the assignment of its path to `variable`.
fn file_in(variable: &str, bytes: &[u8]) -> (tempfile::NamedTempFile, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let assignment = format!("{variable}={}", file.path().display());
    (file, assignment)
}

#[test]
fn flux_is_read_and_wins_over_what_it_runs_in_and_imitates() {
    assert_eq!(summary(&[FLUX]), "Flux 2/8 Some(2) localhost");
    assert_eq!(summary(&[SRUN, FLUX, "PALS_RANKID=2"]), summary(&[FLUX]));
    assert_eq!(summary(&[FLUX, "FLUX_JOB_NNODES=2 MASTER_ADDR=head"]), "Flux 2/8 Some(2) head");
}

#[test]
fn jsrun_is_read_and_its_rank_0_must_be_on_the_first_compute_node() {
    assert_eq!(summary(&[JSRUN]), "jsrun 1/7 Some(1) localhost");
    assert_eq!(summary(&[JSRUN, OPEN_MPI]), summary(&[OPEN_MPI]));
    // This address is reserved for documentation, so no host has it.
    let (_file, rank_file) = file_in("LSB_DJOB_RANKFILE", b"batch1\r\n192.0.2.7\r\n192.0.2.7\r\nnode2\r\n");
    let across_hosts = format!("{JSRUN} JSM_NAMESPACE_LOCAL_SIZE=4 {rank_file}");
    assert_eq!(summary(&[&across_hosts]), "jsrun 1/7 Some(1) 192.0.2.7");
    let error = read(&[&across_hosts, "JSM_NAMESPACE_RANK=0"]).unwrap_err().to_string();
    assert!(error.contains("not on the job's first node, 192.0.2.7"), "{error}");
}

/// The file of a PALS job of four ranks on `hosts`, with rank 0 on the last.
fn application_file(version: u64, header_size: u64, hosts: &[&str]) -> Vec<u8> {
    let nodes = hosts.len() as u64;
    let header = [version, 0, 0, 0, 0, 0, 0, 0, 12, header_size, 4, 68, header_size + 48, nodes];
    let mut bytes = bytemuck::bytes_of(&header).to_vec();
    bytes.resize(header_size as usize, 0);
    for rank in 0..4 {
        bytes.extend(bytemuck::bytes_of(&[0, 0, (nodes as u32 - 1).saturating_sub(rank)]));
    }
    for host in hosts {
        bytes.extend([0; 4].into_iter().chain(host.bytes()).chain(std::iter::repeat(0)).take(68));
    }
    bytes
}

#[test]
fn pals_is_read_from_its_variables_or_its_file() {
    assert_eq!(summary(&[PALS, "PMI_SIZE=4 PALS_LOCAL_SIZE=4"]), "PALS 3/4 Some(1) localhost");
    assert_eq!(summary(&[PALS, "PMI_SIZE=4 MASTER_ADDR=head"]), "PALS 3/4 Some(1) head");
    for (version, header_size) in [(1, 136), (5, 160)] {
        let (_file, apinfo) = file_in("PALS_APINFO", &application_file(version, header_size, &["x1", "x2"]));
        assert_eq!(summary(&[PALS, &apinfo]), "PALS 3/4 Some(1) x2");
        assert_eq!(summary(&[LONE_TASK, PALS, &apinfo]), "PALS 3/4 Some(1) x2");
        assert_eq!(summary(&[SRUN, "PALS_RANKID=5", &apinfo]), summary(&[SRUN]));
    }
    let whole = application_file(5, 160, &["x1"]);
    assert_eq!(summary(&[PALS, &file_in("PALS_APINFO", &whole).1]), "PALS 3/4 Some(1) localhost");
    for damaged in [&whole[..100], &whole[..whole.len() - 1], &[0xff; 300], &[0; 300]] {
        let error = read(&[PALS, &file_in("PALS_APINFO", damaged).1]).unwrap_err().to_string();
        assert!(error.contains("cannot be read"), "{error}");
    }
}

#[test]
fn sagemaker_is_read_from_its_variables_or_its_file_unless_a_launcher_runs_in_it() {
    assert_eq!(summary(&[SAGEMAKER]), "SageMaker 2/3 Some(0) algo-1");
    assert_eq!(summary(&[SAGEMAKER, r#"SM_HOSTS=["algo-2"]"#]), "SageMaker 0/1 Some(0) localhost");
    for inner in [TORCH, OPEN_MPI] {
        assert_eq!(summary(&[SAGEMAKER, inner]), summary(&[inner]));
    }
    let folder = tempfile::tempdir().unwrap();
    let resources = r#"{"current_host": "algo-2", "hosts": ["algo-1", "algo-2"], "network_interface_name": "eth0"}"#;
    std::fs::write(folder.path().join("resourceconfig.json"), resources).unwrap();
    let bare_container = format!("TRAINING_JOB_ARN=a SM_INPUT_CONFIG_DIR={}", folder.path().display());
    assert_eq!(summary(&[&bare_container]), "SageMaker 1/2 Some(0) algo-1");
}

#[test]
fn a_lone_task_of_srun_is_alone_whatever_its_plugin_sets() {
    for plugin in ["PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.9.0", "PMI_RANK=0 PMI_SIZE=1", "PALS_RANKID=0"] {
        assert_eq!(summary(&[LONE_TASK, plugin]), "srun 0/1 None localhost");
    }
}

#[test]
fn only_a_key_that_was_drawn_for_the_ranks_own_launcher_is_a_secret() {
    let key = "OMPI_MCA_orte_precondition_transports=03f1c2d4e5b6a798-8c7d6e5f40312a1b";
    assert!(address(&[OPEN_MPI, key]).random_key.is_some());
    assert!(address(&[RUN, &format!("NCCL_STUB_JOB={}", "a1".repeat(16)), ADDRESS]).random_key.is_some());
    for guessable in [&[RUN][..], &[OPEN_MPI], &[OPEN_MPI, key, TORCH], &[SRUN]] {
        assert_eq!(address(guessable).random_key, None);
    }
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
    let singletons = ["PMIX_RANK=0 OMPI_MCA_ess=singleton", "PMIX_RANK=0 PMIX_NAMESPACE=singleton.head.77"];
    let batch_scripts = [SBATCH, "FLUX_URI=local:///run/flux", "LSB_JOBID=815", "PBS_JOBID=4.head"];
    let others = ["", ADDRESS, "MASTER_ADDR=head MASTER_PORT=1", "TRAINING_JOB_ARN=a SM_INPUT_CONFIG_DIR=/nonexistent"];
    for variables in [&singletons[..], &batch_scripts, &others].concat() {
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
fn under_torchrun_the_first_rank_of_a_host_may_stand_in_for_rank_0() {
    let stand_in = |rank| address(&[TORCH, "WORLD_SIZE=4 LOCAL_WORLD_SIZE=2", rank]).stand_in;
    assert_eq!(stand_in("RANK=2 LOCAL_RANK=0"), StandIn::ThisProcess);
    assert_eq!(stand_in("RANK=3 LOCAL_RANK=1"), StandIn::Another);
}

#[test]
fn keys_differ_between_jobs_and_not_between_ranks() {
    for (job, another_rank, other_jobs) in [
        (RUN, "NCCL_STUB_RANK=0", "NCCL_STUB_JOB=b2"),
        (TORCH, "RANK=0 LOCAL_RANK=0", "MASTER_PORT=29501 TORCHELASTIC_RUN_ID=x TORCHELASTIC_RESTART_COUNT=1"),
        (&format!("{TORCH} LOCAL_WORLD_SIZE=1"), "RANK=0 TORCHELASTIC_RESTART_COUNT=1", "MASTER_PORT=29501"),
        (OPEN_MPI, "OMPI_COMM_WORLD_RANK=0", "PMIX_NAMESPACE=2 OMPI_MCA_orte_precondition_transports=3f-08"),
        (SRUN, "SLURM_PROCID=0", "SLURM_JOB_ID=10 SLURM_STEP_ID=1"),
        (
            &format!("{SRUN} RANK=5 WORLD_SIZE=6 MASTER_ADDR=head MASTER_PORT=1"),
            "RANK=0",
            "SLURM_JOB_ID=10 MASTER_PORT=2",
        ),
        (JSRUN, "JSM_NAMESPACE_RANK=0", "LSB_JOBID=816 PMIX_NAMESPACE=3"),
        (FLUX, "FLUX_TASK_RANK=0", "FLUX_JOB_ID=ƒ3Pq FLUX_JOB_ID_PATH=/ƒ9/ƒ2Pq"),
        (&format!("{PALS} PMI_SIZE=4 PALS_LOCAL_SIZE=4"), "PALS_RANKID=0", "PALS_APID=77"),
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
        (JSRUN, "JSM_NAMESPACE_LOCAL_SIZE=1", "only 1 of the 7 ranks are on this host: set NCCL_STUB_RENDEZVOUS"),
        (JSRUN, "JSM_NAMESPACE_LOCAL_SIZE=1 LSB_DJOB_RANKFILE=/nonexistent", "\"/nonexistent\" cannot be read"),
        (FLUX, "FLUX_JOB_SIZE=", "FLUX_JOB_SIZE is not"),
        (PALS, "", "PMI_SIZE is not set, and PALS_APINFO is not set: set NCCL_STUB_RANK"),
        (PALS, "PALS_APINFO=/nonexistent", "PALS_APINFO=\"/nonexistent\" cannot be read"),
        (PALS, "PMI_SIZE=3", "PALS_RANKID=3 is not below the job's size of 3"),
        (PALS, "PMI_SIZE=4", "set NCCL_STUB_RENDEZVOUS"),
        (SAGEMAKER, "SM_HOSTS=algo-1,algo-2", "expected a JSON list"),
        (SAGEMAKER, "SM_CURRENT_HOST=algo-3", "not among its hosts"),
        (SAGEMAKER, "SM_CURRENT_HOST=", "SM_CURRENT_HOST is not"),
        ("", "PMIX_RANK=0 PMIX_NAMESPACE=prte-head-7@1", "PMIX_RANK is set, as under a PMIx launcher"),
        (SBATCH, "PMIX_RANK=1", "PMIX_RANK is set"),
        (LONE_TASK, "PMIX_RANK=0 PMIX_NAMESPACE=prte-head-7@1", "PMIX_RANK is set"),
        ("", "ALPS_APP_PE=0", "ALPS_APP_PE is set"),
        ("", "MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2", "set NCCL_STUB_RENDEZVOUS"),
        ("", "HOROVOD_RANK=0 HOROVOD_SIZE=2", "set NCCL_STUB_RENDEZVOUS"),
        (SRUN, "SLURM_STEP_ID=", "SLURM_STEP_ID is not"),
        (SRUN, "SLURM_PROCID=", "SLURM_PROCID is not"),
        (SRUN, "SLURM_STEP_NODELIST=gpu[1-", "SLURM_STEP_NODELIST=\"gpu[1-\""),
    ] {
        let error = read(&[job, change]).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidConfig && error.to_string().contains(named), "{change}: {error}");
    }
}
