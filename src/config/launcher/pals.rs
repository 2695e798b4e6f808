//! Reads a job of HPE's PALS, the `mpiexec` and `aprun` of Cray EX machines.
//!
//! With PMIx, no variable gives the world size. It is in the file that `PALS_APINFO` names, as is rank 0's host. The
//! layout of that file is known from Slurm and Flux, which write it too.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use bytemuck::{Pod, Zeroable};

use super::launch::{Launch, Numbers, bare_host};
use super::placement::JobAddress;
use crate::Result;
use crate::config::text::HostPort;

pub(super) fn numbers(launch: &Launch) -> Result<Numbers> {
    let reading = read_named_file(launch)?;
    let pmi_size = launch.number("PMI_SIZE")?;
    let ranks = match reading {
        ApinfoReading::Read(apinfo) => apinfo.ranks,
        ApinfoReading::Unavailable { cause } => {
            pmi_size.ok_or_else(|| launch.needs_size(format_args!("PMI_SIZE is not set, and {cause}")))?
        }
    };
    let rank = launch.present("PALS_RANKID", launch.number("PALS_RANKID")?)?;
    Ok(Numbers { rank, ranks, local_rank: launch.number("PALS_LOCAL_RANKID")? })
}

pub(super) fn job(launch: &Launch, ranks: usize) -> Result<JobAddress> {
    let key = launch.required("PALS_APID")?;
    for name in ["PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"] {
        if launch.number(name)? == Some(ranks) {
            return Ok(JobAddress::on_this_host(key));
        }
    }
    let reading = read_named_file(launch)?;
    let master = launch.master_address()?;
    let host = match reading {
        ApinfoReading::Read(apinfo) if apinfo.nodes == 1 => return Ok(JobAddress::on_this_host(key)),
        ApinfoReading::Read(apinfo) => apinfo.first_host,
        ApinfoReading::Unavailable { cause } => master.ok_or_else(|| launch.needs_address(cause))?,
    };
    Ok(JobAddress::new(host, key))
}

/// What the file says of the job.
struct Apinfo {
    ranks: usize,
    nodes: usize,
    /// Where rank 0 runs.
    first_host: HostPort,
}

enum ApinfoReading {
    Read(Apinfo),
    /// A container may well not see the file, so this is an error only if no variable makes up for it.
    Unavailable {
        cause: String,
    },
}

fn read_named_file(launch: &Launch) -> Result<ApinfoReading> {
    let Some(path) = launch.variable("PALS_APINFO")? else {
        return Ok(ApinfoReading::Unavailable { cause: "PALS_APINFO is not set".into() });
    };
    Ok(match read(&path) {
        Ok(apinfo) => ApinfoReading::Read(apinfo),
        Err(cause) => ApinfoReading::Unavailable { cause: format!("PALS_APINFO={path:?} cannot be read ({cause})") },
    })
}

/// How the file starts, in versions 1 and 5 alike.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ApinfoHeader {
    version: u32,
    padding: u32,
    file_size: u64,
    profiles: ApinfoTable,
    commands: ApinfoTable,
    ranks: ApinfoTable,
    nodes: ApinfoTable,
}

/// Where an array of entries lies in the file.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ApinfoTable {
    entry_size: u64,
    offset: u64,
    entries: u32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RankEntry {
    local_rank: u32,
    command: u32,
    node: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct NodeEntry {
    id: u32,
    /// The host name, which a zero byte ends.
    name: [u8; 64],
}

fn read(path: &str) -> io::Result<Apinfo> {
    let mut file = File::open(path)?;
    let header: ApinfoHeader = read_at(&mut file, 0)?;
    let first_rank: RankEntry = header.ranks.entry(&mut file, 0)?;
    let node: NodeEntry = header.nodes.entry(&mut file, first_rank.node)?;
    let name = node.name.split(|&byte| byte == 0).next().unwrap_or_default();
    let first_host = str::from_utf8(name).ok().and_then(bare_host).ok_or_else(unknown_layout)?;
    Ok(Apinfo { ranks: header.ranks.entries as usize, nodes: header.nodes.entries as usize, first_host })
}

impl ApinfoTable {
    fn entry<T: Pod>(&self, file: &mut File, index: u32) -> io::Result<T> {
        // The entries' sizes show a layout that has changed, whatever its version.
        if self.entry_size != size_of::<T>() as u64 || index >= self.entries {
            return Err(unknown_layout());
        }
        read_at(file, self.offset.saturating_add(u64::from(index) * self.entry_size))
    }
}

fn read_at<T: Pod>(file: &mut File, offset: u64) -> io::Result<T> {
    let mut value = T::zeroed();
    file.seek(SeekFrom::Start(offset))?;
    file.read_exact(bytemuck::bytes_of_mut(&mut value))?;
    Ok(value)
}

fn unknown_layout() -> io::Error {
    io::Error::other("its layout is not a known one")
}
