//! What `torchrun` and SLURM tell the processes that they start.

use std::str::FromStr;

use crate::{Error, Result};

/// One process's place in a job that a launcher started.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Placement {
    /// Its rank in the job.
    pub rank: usize,
    /// The ranks of the job.
    pub size: usize,
    /// Its rank on this machine.
    pub local_rank: usize,
    /// The ranks on this machine.
    pub local_size: usize,
    /// The machine's number in the job.
    pub node: usize,
    /// The host of the store at which the ranks meet.
    pub host: String,
    /// That store's port.
    pub port: u16,
    /// Whether the launcher serves the store. Otherwise rank 0 does.
    pub launcher_has_store: bool,
}

impl Placement {
    /// A rank of a job on one machine, whose store is served by the process that started it.
    pub fn local(rank: usize, size: usize, host: &str, port: u16) -> Self {
        let host = host.to_owned();
        Self { rank, size, local_rank: rank, local_size: size, node: 0, host, port, launcher_has_store: true }
    }

    /// This process's place, if a launcher started it as one of several.
    pub fn from_environment() -> Result<Option<Self>> {
        Self::from_variables(&|name| std::env::var(name).ok())
    }

    /// The same, with `variable` in place of the environment.
    pub fn from_variables(variable: &dyn Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let variables = Variables(variable);
        // torchrun first, since it may itself be a task of SLURM's.
        let placement = match (variables.first(&["RANK"]), variables.first(&["WORLD_SIZE"])) {
            (Some(_), Some(_)) => variables.torchrun()?,
            _ => variables.slurm()?,
        };
        match placement {
            Some(Self { rank, size, local_rank, local_size, .. })
                if rank >= size || local_rank >= local_size || local_size > size =>
            {
                Err(Error::input(format!(
                    "the launcher's variables make this process rank {rank} of {size}, and {local_rank} of {local_size} on its machine"
                )))
            }
            other => Ok(other),
        }
    }
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// The first of `names` that is set, with its value.
    fn first<'n>(&self, names: &[&'n str]) -> Option<(&'n str, String)> {
        names.iter().find_map(|name| Some((*name, self.0(name).filter(|value| !value.is_empty())?)))
    }

    fn read<T>(&self, names: &[&str], parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let parsed = |(name, text): (&str, String)| {
            parse(text.trim())
                .ok_or_else(|| Error::input(format!("cannot read the launcher's variable {name}=`{text}`")))
        };
        self.first(names).map(parsed).transpose()
    }

    fn optional<T: FromStr>(&self, names: &[&str]) -> Result<Option<T>> {
        self.read(names, |text| text.parse().ok())
    }

    fn required<T: FromStr>(&self, names: &[&str]) -> Result<T> {
        self.optional(names)?.ok_or_else(|| missing(names[0]))
    }

    fn torchrun(&self) -> Result<Option<Placement>> {
        let (rank, size @ 2..) = (self.required(&["RANK"])?, self.required(&["WORLD_SIZE"])?) else {
            return Ok(None);
        };
        // By hand, people often set only the four variables of PyTorch's `env://`.
        let local_rank = self.optional(&["LOCAL_RANK"])?.unwrap_or(0);
        Ok(Some(Placement {
            rank,
            size,
            local_rank,
            local_size: self.optional(&["LOCAL_WORLD_SIZE"])?.unwrap_or(if local_rank == 0 {
                1
            } else {
                size
            }),
            node: self.optional(&["GROUP_RANK"])?.unwrap_or(rank),
            host: self.required(&["MASTER_ADDR"])?,
            port: self.required(&["MASTER_PORT"])?,
            launcher_has_store: self.0("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True"),
        }))
    }

    fn slurm(&self) -> Result<Option<Placement>> {
        // A batch script has SLURM_PROCID and SLURM_NTASKS too, but only `srun` makes a step.
        if self.first(&["SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NUM_TASKS"]).is_none() {
            return Ok(None);
        }
        let Some(size @ 2..) = self.optional(&["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"])? else {
            return Ok(None);
        };
        let node = self.required(&["SLURM_NODEID"])?;
        let tasks =
            self.read(&["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"], |list| tasks_on(list, node))?;
        let host = self.read(&["MASTER_ADDR", "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"], first_host)?;
        // Each task of an array has its own job id. The range lies below the kernel's ephemeral ports.
        let job: u64 = self.required(&["SLURM_JOB_ID", "SLURM_JOBID"])?;
        let step: u64 = self.optional(&["SLURM_STEP_ID", "SLURM_STEPID"])?.unwrap_or(0);
        let port = 20_000 + (job % 12_000 + step % 12_000 * 997) % 12_000;
        Ok(Some(Placement {
            rank: self.required(&["SLURM_PROCID"])?,
            size,
            local_rank: self.required(&["SLURM_LOCALID"])?,
            local_size: tasks.ok_or_else(|| missing("SLURM_STEP_TASKS_PER_NODE"))?,
            node,
            host: host.ok_or_else(|| missing("SLURM_STEP_NODELIST"))?,
            port: self.optional(&["MASTER_PORT"])?.unwrap_or(port as u16),
            launcher_has_store: false,
        }))
    }
}

fn missing(name: &str) -> Error {
    Error::input(format!("this process is one of several that a launcher started, but {name} is not set"))
}

/// In a list such as `2(x3),1`, three nodes have two tasks, and the fourth has one.
fn tasks_on(list: &str, mut node: usize) -> Option<usize> {
    for entry in list.split(',') {
        let (tasks, nodes) = match entry.split_once("(x") {
            Some((tasks, nodes)) => (tasks, nodes.strip_suffix(')')?.parse().ok()?),
            None => (entry, 1),
        };
        match node.checked_sub(nodes) {
            Some(later) => node = later,
            None => return tasks.parse().ok(),
        }
    }
    None
}

/// The first name of a list such as `rack[1-2]n[08-11,15],login`, which is `rack1n08`.
fn first_host(mut list: &str) -> Option<String> {
    let mut host = String::new();
    loop {
        let (text, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
        host += text;
        let Some(ranges) = rest.strip_prefix('[') else { return Some(host).filter(|host| !host.is_empty()) };
        let (ranges, after) = ranges.split_once(']')?;
        host += ranges.split([',', '-']).next().filter(|first| !first.is_empty())?;
        list = after;
    }
}
