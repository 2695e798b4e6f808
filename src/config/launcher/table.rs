//! The launchers that are known, and the variables of each.

use super::launch::{Launch, Numbers, VariableLookup};
use super::placement::JobAddress;
use super::{JOB, RANK, RANKS, flux, lsf, mpi, pals, sagemaker, slurm, torchrun};
use crate::Result;

/// How to recognise one launcher, and where it puts each thing that a rank needs to know.
pub(super) struct Launcher {
    pub name: &'static str,
    /// Variables of which any one shows that this launcher was meant, if `is_launch` agrees.
    pub signs: &'static [&'static str],
    /// Confirms a launch, given the name of the sign that is set, and its value.
    pub is_launch: fn(&str, &str, VariableLookup) -> Result<bool>,
    /// The variable from which the rank comes.
    pub rank: &'static str,
    pub numbering: Numbering,
    /// The variable that gives the rank among those on this host.
    pub local_rank: Option<&'static str>,
    /// The variable that says how many ranks this host has.
    pub local_ranks: Option<&'static str>,
    /// The variable that holds a key which the launcher draws for each job, and shows to no other user.
    pub random_key: Option<&'static str>,
    /// Variables that tell one launch from another, and are the same for all its ranks.
    pub launch_id: &'static [&'static str],
    /// Whether one launch is often used to start several smaller jobs.
    pub starts_many_jobs: bool,
    /// Finds the rendezvous, given the world size.
    pub job: fn(&Launch, usize) -> Result<JobAddress>,
}

pub(super) enum Numbering {
    /// The rank is a number, and the world size is in the first of these variables that is set.
    SizeIn(&'static [&'static str]),
    /// The numbers have to be worked out.
    By(fn(&Launch) -> Result<Numbers>),
}

// Launchers nest, and ranks inherit the outer one's variables, so in each list the usual inner one comes first.

/// The launchers that start ranks themselves, whatever has started them.
pub(super) const INNERMOST: &[Launcher] = &[RUN, TORCHRUN];
/// torchrun's variables, as a script or a platform sets them without torchrun.
pub(super) const BARE_RANK: Launcher = Launcher { signs: &["RANK"], ..TORCHRUN };
/// The launchers of clusters and of MPI.
pub(super) const SCHEDULERS: &[Launcher] = &[JSRUN, OPEN_MPI, MPICH, MVAPICH, HOROVOD, FLUX, SRUN, PALS];
/// These count only where no other launcher shows. The schedulers set the variables of the first three too, and batch
/// scripts export those of the last.
pub(super) const LAST_RESORTS: &[Launcher] =
    &[PMI, PMIX, ALPS, SAGEMAKER, Launcher { signs: &["WORLD_SIZE", "LOCAL_RANK"], ..TORCHRUN }];
/// What a shell from `srun -n 1` may start, and that would otherwise be taken for that step.
pub(super) const INSIDE_SRUN: &[Launcher] = &[Launcher { signs: &["PALS_LOCAL_RANKID"], ..PALS }, PMI, PMIX];

/// The defaults, which each launcher below overrides in part.
const PLAIN: Launcher = Launcher {
    name: "",
    signs: &[],
    is_launch: |_, _, _| Ok(true),
    rank: "",
    numbering: Numbering::By(|launch| Err(launch.needs_size("no variable gives the number of ranks"))),
    local_rank: None,
    local_ranks: None,
    random_key: None,
    launch_id: &[],
    starts_many_jobs: false,
    job: |launch, _| Err(launch.needs_address("no variable says where it is")),
};

const RUN: Launcher = Launcher {
    name: "nccl-stub run",
    signs: &[RANK, RANKS, JOB],
    rank: RANK,
    numbering: Numbering::SizeIn(&[RANKS]),
    random_key: Some(JOB),
    job: |launch, _| launch.required(JOB).map(JobAddress::on_this_host),
    ..PLAIN
};

const TORCHRUN: Launcher = Launcher {
    name: "torchrun",
    signs: &["TORCHELASTIC_RUN_ID"],
    rank: "RANK",
    numbering: Numbering::SizeIn(&["WORLD_SIZE"]),
    local_rank: Some("LOCAL_RANK"),
    local_ranks: Some("LOCAL_WORLD_SIZE"),
    job: torchrun::job,
    ..PLAIN
};

const JSRUN: Launcher = Launcher {
    name: "jsrun",
    signs: &["JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"],
    is_launch: lsf::is_launch,
    rank: "JSM_NAMESPACE_RANK",
    numbering: Numbering::SizeIn(&["JSM_NAMESPACE_SIZE"]),
    local_rank: Some("JSM_NAMESPACE_LOCAL_RANK"),
    local_ranks: Some("JSM_NAMESPACE_LOCAL_SIZE"),
    launch_id: &["LSB_JOBID", "PMIX_NAMESPACE"],
    job: lsf::job,
    ..PLAIN
};

const OPEN_MPI: Launcher = Launcher {
    name: "Open MPI",
    signs: &["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    rank: "OMPI_COMM_WORLD_RANK",
    numbering: Numbering::SizeIn(&["OMPI_COMM_WORLD_SIZE"]),
    local_rank: Some("OMPI_COMM_WORLD_LOCAL_RANK"),
    local_ranks: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
    random_key: Some(mpi::OPEN_MPI_4_KEY),
    // Open MPI 4's namespace has only 16 bits that vary.
    launch_id: &["PMIX_NAMESPACE", mpi::OPEN_MPI_4_KEY],
    job: mpi::open_mpi_job,
    ..PLAIN
};

const MPICH: Launcher = Launcher {
    name: "MPICH",
    signs: &["MPI_LOCALNRANKS", "MPI_LOCALRANKID"],
    rank: "PMI_RANK",
    numbering: Numbering::SizeIn(&["PMI_SIZE"]),
    local_rank: Some("MPI_LOCALRANKID"),
    local_ranks: Some("MPI_LOCALNRANKS"),
    job: mpi::mpich_job,
    ..PLAIN
};

const MVAPICH: Launcher = Launcher {
    name: "mpirun_rsh",
    signs: &["MV2_COMM_WORLD_RANK"],
    rank: "MV2_COMM_WORLD_RANK",
    numbering: Numbering::SizeIn(&["MV2_COMM_WORLD_SIZE"]),
    local_rank: Some("MV2_COMM_WORLD_LOCAL_RANK"),
    ..PLAIN
};

const HOROVOD: Launcher = Launcher {
    name: "horovodrun",
    signs: &["HOROVOD_RANK"],
    rank: "HOROVOD_RANK",
    numbering: Numbering::SizeIn(&["HOROVOD_SIZE"]),
    local_rank: Some("HOROVOD_LOCAL_RANK"),
    ..PLAIN
};

/// The script of `flux batch` and the shell of `flux alloc` have none of these variables.
const FLUX: Launcher = Launcher {
    name: "Flux",
    signs: &["FLUX_TASK_RANK"],
    rank: "FLUX_TASK_RANK",
    numbering: Numbering::SizeIn(&["FLUX_JOB_SIZE"]),
    local_rank: Some("FLUX_TASK_LOCAL_ID"),
    // An id is unique only in its instance, and the path names that too.
    launch_id: &["FLUX_JOB_ID", "FLUX_JOB_ID_PATH"],
    starts_many_jobs: true,
    job: flux::job,
    ..PLAIN
};

pub(super) const SRUN: Launcher = Launcher {
    name: "srun",
    signs: &["SLURM_STEP_ID", "SLURM_PROCID"],
    is_launch: |sign, value, _| Ok(slurm::is_launch(sign, value)),
    rank: "SLURM_PROCID",
    numbering: Numbering::SizeIn(&["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"]),
    local_rank: Some("SLURM_LOCALID"),
    launch_id: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    starts_many_jobs: true,
    job: slurm::job,
    ..PLAIN
};

const PALS: Launcher = Launcher {
    name: "PALS",
    signs: &["PALS_RANKID"],
    rank: "PALS_RANKID",
    numbering: Numbering::By(pals::numbers),
    local_rank: Some("PALS_LOCAL_RANKID"),
    local_ranks: Some("PALS_LOCAL_SIZE"),
    launch_id: &["PALS_APID"],
    job: pals::job,
    ..PLAIN
};

const PMI: Launcher = Launcher { name: "PMI", signs: &["PMI_RANK", "PMI_SIZE"], ..MPICH };

const PMIX: Launcher = Launcher {
    name: "a PMIx launcher",
    signs: &["PMIX_RANK"],
    is_launch: mpi::is_pmix_launch,
    rank: "PMIX_RANK",
    ..PLAIN
};

const ALPS: Launcher = Launcher { name: "aprun", signs: &["ALPS_APP_PE"], rank: "ALPS_APP_PE", ..PLAIN };

const SAGEMAKER: Launcher = Launcher {
    name: "SageMaker",
    signs: &["SM_HOSTS", "SM_CURRENT_HOST", "TRAINING_JOB_ARN"],
    is_launch: sagemaker::is_launch,
    rank: "SM_CURRENT_HOST",
    numbering: Numbering::By(sagemaker::numbers),
    job: sagemaker::job,
    ..PLAIN
};
