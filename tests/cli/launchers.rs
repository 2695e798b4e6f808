//! `Communicator::from_env` under real `mpirun`s, and under the variables of other launchers.

use std::io::Write;
use std::net::TcpListener;
use std::process::{self, Command};
use std::time::Duration;
use std::{env, thread};

use nccl_stub::{Communicator, Config, UniqueId};

use crate::NCCL_STUB;
use crate::common::process::{Child, again, again_under, role};

const RANKS: usize = 3;

/// In a child, joins its job and checks that every rank is of that job. Says whether this is a child.
fn acted_as_a_rank() -> bool {
    let Some(job) = role().map(|job| job.parse::<usize>().unwrap()) else { return false };
    // Each job's last rank is late, so that the other job's would take its place if it could.
    if nccl_stub::local_rank().unwrap() == Some(RANKS - 1) {
        thread::sleep(Duration::from_millis(400 / job as u64));
    }
    let comm = Communicator::from_env(Config::new().timeout(Duration::from_secs(60))).unwrap();
    let mut everyone = [[0; 2]; RANKS];
    comm.all_gather(&[[job, comm.rank()]], &mut everyone).unwrap();
    assert_eq!(everyone, [0, 1, 2].map(|rank| [job, rank]));
    println!("met the others");
    true
}

/// Runs the commands of jobs 1 and 2 at once.
fn two_jobs(commands: impl Fn(usize) -> Vec<Command>) {
    if !acted_as_a_rank() {
        let children: Vec<_> = (1..=2).flat_map(commands).map(|mut command| Child::spawn(&mut command)).collect();
        let output: String = children.into_iter().map(Child::succeed).collect();
        assert_eq!(output.matches("met the others").count(), 2 * RANKS, "{output}");
    }
}

/// A shell stands between the launcher and each rank, as wrapper scripts do.
fn under(launcher: &str, options: &str, job: usize) -> Vec<Command> {
    let words =
        [launcher].into_iter().chain(options.split(' ')).chain(["-n", "3", "sh", "-c", "\"$@\"; exit $?", "sh"]);
    vec![again_under(&words.collect::<Vec<_>>(), job)]
}

/// One command for each rank, with the variables that `assignments` gives for it.
fn by_hand(job: usize, assignments: impl Fn(usize) -> String) -> Vec<Command> {
    let rank = |rank| {
        let mut command = again(job);
        command.envs(assignments(rank).split_whitespace().map(|word| word.split_once('=').unwrap()));
        command
    };
    (0..RANKS).map(rank).collect()
}

/// The program that `variable` names, or else Debian's.
fn installed(variable: &str, debian: &str) -> String {
    let program = env::var(variable).unwrap_or(debian.into());
    let runs = role().is_some() || Command::new(&program).arg("--version").output().is_ok();
    assert!(runs, "{program} is missing: install Debian's openmpi-bin and mpich, or set {variable}");
    program
}

#[test]
fn our_own_launcher() {
    two_jobs(|job| under(NCCL_STUB, "run", job));
}

#[test]
fn open_mpi() {
    let mpirun = installed("OPEN_MPI_RUN", "mpirun.openmpi");
    // Two of these that start together race to make one session folder.
    let folders = [tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap()];
    two_jobs(|job| {
        let mut commands = under(&mpirun, "--allow-run-as-root --oversubscribe --bind-to none", job);
        commands[0].env("TMPDIR", folders[job - 1].path());
        commands
    });
}

#[test]
fn mpirun_in_a_pod_that_has_its_platforms_rank() {
    let mpirun = installed("MPICH_RUN", "mpirun.mpich");
    let pod = [("RANK", "0"), ("WORLD_SIZE", "1"), ("MASTER_ADDR", "localhost"), ("MASTER_PORT", "23456")];
    two_jobs(|job| {
        let mut commands = under(&mpirun, "-hosts localhost", job);
        commands[0].envs(pod);
        commands
    });
}

#[test]
fn mpich() {
    let mpirun = installed("MPICH_RUN", "mpirun.mpich");
    two_jobs(|job| under(&mpirun, "-hosts localhost", job));
}

#[test]
fn torchrun_variables_while_its_store_holds_the_port() {
    let stores = [0, 1].map(|_| TcpListener::bind("127.0.0.1:0").unwrap());
    // The first job is on one host, and the second says that it is not.
    two_jobs(|job| {
        let port = stores[job - 1].local_addr().unwrap().port();
        let local = RANKS + 1 - job;
        by_hand(job, |rank| {
            format!(
                "RANK={rank} WORLD_SIZE=3 LOCAL_RANK={rank} LOCAL_WORLD_SIZE={local} MASTER_ADDR=127.0.0.1 \
                 MASTER_PORT={port} TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0"
            )
        })
    });
}

#[test]
fn variables_of_two_steps_in_one_slurm_job() {
    two_jobs(|step| {
        let job = process::id();
        let nodes = ["gpu07", "127.0.0.[1-2]"][step - 1];
        by_hand(step, |rank| {
            format!(
                "SLURM_JOB_ID={job} SLURM_STEP_ID={step} SLURM_PROCID={rank} SLURM_LOCALID={rank} SLURM_NTASKS=3 \
                 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NODELIST={nodes}"
            )
        })
    });
}

#[test]
fn variables_of_pals() {
    two_jobs(|job| {
        let application = format!("{}-{job}", process::id());
        by_hand(job, |rank| {
            format!(
                "PALS_RANKID={rank} PALS_LOCAL_RANKID={rank} PALS_LOCAL_SIZE=3 PALS_APID={application} PMI_RANK={rank} \
                 PMI_SIZE=3"
            )
        })
    });
}

#[test]
fn variables_of_two_steps_of_jsrun() {
    let mut rank_file = tempfile::NamedTempFile::new().unwrap();
    rank_file.write_all(b"batch1\n127.0.0.1\n127.0.0.1\n").unwrap();
    // The first step is on one host, and the second says that it is not.
    two_jobs(|step| {
        by_hand(step, |rank| {
            format!(
                "JSM_NAMESPACE_RANK={rank} JSM_NAMESPACE_SIZE=3 JSM_NAMESPACE_LOCAL_RANK={rank} PMIX_RANK={rank} \
                 JSM_NAMESPACE_LOCAL_SIZE={} PMIX_NAMESPACE={step} LSB_JOBID={} LSB_DJOB_RANKFILE={}",
                RANKS + 1 - step,
                process::id(),
                rank_file.path().display()
            )
        })
    });
}

#[test]
fn variables_of_flux_on_one_node_and_on_two() {
    let folder = tempfile::tempdir().unwrap();
    // The shell runs `flux hostlist ...` as the script of that name.
    std::os::unix::fs::symlink("/bin/sh", folder.path().join("flux")).unwrap();
    std::fs::write(folder.path().join("hostlist"), r#"[ "$*" = "--nth=0 local" ] && echo 127.0.0.1"#).unwrap();
    let path = format!("{}:{}", folder.path().display(), env::var("PATH").unwrap());
    two_jobs(|nodes| {
        let mut commands = by_hand(nodes, |rank| {
            format!(
                "FLUX_TASK_RANK={rank} FLUX_JOB_SIZE=3 FLUX_TASK_LOCAL_ID={rank} FLUX_JOB_NNODES={nodes} \
                 FLUX_JOB_ID=ƒ{}x{nodes}",
                process::id()
            )
        });
        for command in &mut commands {
            command.env("PATH", &path).current_dir(folder.path());
        }
        commands
    });
}

#[test]
fn variables_of_sagemaker() {
    two_jobs(|job| {
        by_hand(job, |rank| {
            let current = ["127.0.0.1", "algo-2", "algo-3"][rank];
            let name = format!("TRAINING_JOB_NAME={}-{job}", process::id());
            format!(r#"SM_HOSTS=["127.0.0.1","algo-2","algo-3"] SM_CURRENT_HOST={current} {name}"#)
        })
    });
}

#[test]
fn two_slurm_jobs_whose_scripts_set_the_same_master_port() {
    let port = process::id() % 60_000;
    two_jobs(|job| {
        by_hand(job, |rank| {
            format!(
                "SLURM_JOB_ID={job} SLURM_STEP_ID=0 SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=3 RANK={rank} \
                 LOCAL_RANK={rank} WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT={port}"
            )
        })
    });
}

#[test]
fn a_ranks_descendant_is_refused_while_the_rank_has_a_communicator() {
    let join = || {
        let config = Config::new().timeout(Duration::from_secs(30));
        match env::var("NCCL_STUB_TEST_BY_ID") {
            Ok(rank) => Communicator::join(&UniqueId::new()?, rank.parse().unwrap(), RANKS, config),
            Err(_) => Communicator::from_env(config),
        }
    };
    let grandchild =
        || Child::spawn(&mut again_under(&["sh", "-c", "\"$@\"; exit $?", "sh"], "worker")).expect("outcome");
    match role().as_deref() {
        Some("worker") => println!("outcome {:?}", join().and_then(|comm| comm.barrier()).map_err(|it| it.to_string())),
        Some(_) => {
            let first = join().unwrap();
            let second = join().unwrap();
            let child = second.split(Some(0), 0).unwrap();
            drop((first, second));
            let refusal = grandchild();
            assert!(refusal.contains(&format!("process {} has already joined", process::id())), "{refusal}");
            drop(child);
            // A script may run the next stage of its job as another program.
            assert_eq!(grandchild(), "Ok(())");
        }
        None => {
            let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            let by_id = by_hand(1, |rank| format!("NCCL_COMM_ID=127.0.0.1:{port} NCCL_STUB_TEST_BY_ID={rank}"));
            let commands = under(NCCL_STUB, "run", 1).into_iter().chain(by_id);
            let children: Vec<_> = commands.map(|mut command| Child::spawn(&mut command)).collect();
            for child in children {
                child.succeed();
            }
        }
    }
}

#[test]
fn an_address_and_no_launcher() {
    let ports = [0, 1].map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).map(|free| free.local_addr().unwrap().port());
    two_jobs(|job| {
        let name = ["NCCL_STUB_RENDEZVOUS", "NCCL_COMM_ID"][job - 1];
        let port = ports[job - 1];
        by_hand(job, |rank| format!("NCCL_STUB_RANK={rank} NCCL_STUB_RANKS=3 {name}=LocalHost:{port}"))
    });
}

#[test]
fn a_batch_script_is_alone_and_half_a_launch_is_an_error() {
    if role().is_some() {
        return println!("outcome {:?}", Communicator::from_env(Config::new()).map(|comm| comm.ranks()));
    }
    let outcome = |variables: &str| Child::spawn(&mut by_hand(1, |_| variables.into())[0]).expect("outcome");
    assert_eq!(outcome("SLURM_JOB_ID=3 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=4"), "Ok(1)");
    assert!(outcome("OMPI_COMM_WORLD_RANK=0").contains("OMPI_COMM_WORLD_SIZE is not"));
    for unknown in ["PMIX_RANK=0", "PALS_RANKID=0 PALS_LOCAL_RANKID=0 PMIX_RANK=0"] {
        assert!(outcome(unknown).contains("set NCCL_STUB_RANK to"));
    }
}
