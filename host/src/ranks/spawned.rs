//! How work reaches a rank that a strategy starts, and how its answer comes back.
//!
//! Both travel in files that have no name, so that none can be left behind. A child opens its parent's
//! through `/proc`.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use sconce_plugin::{Error, Result, Starts, Tensors};
use serde::{Deserialize, Serialize};

use super::parcel::{Packed, Parcel, file_under, filed_under};
use super::{Done, Work, perform};
use crate::checkpoint::Snapshot;
use crate::library::{Brought, Travelling, program};
use crate::session::Job;
use crate::training::Manner;
use crate::{Config, Summary, logs};

/// The first argument of a rank. The second is the path of its order.
const FLAG: &str = "--sconce-rank";

#[derive(Deserialize, Serialize)]
struct Order {
    #[serde(with = "crate::config::Sent")]
    config: Config,
    plugin_path: Vec<PathBuf>,
    work: Work,
    brought: Travelling,
    start: Option<Packed>,
    logger: Option<logs::Settings>,
    parent: Parent,
}

#[derive(Deserialize, Serialize)]
struct Answer {
    summary: Option<Summary>,
    snapshot: Option<Packed>,
    /// As bits, since JSON has no NaN.
    metrics: Vec<(String, u64)>,
    rows: usize,
}

/// The parent's end.
pub struct Post {
    program: PathBuf,
    order: File,
    answer: File,
    failures: File,
}

/// A child's end.
#[derive(Clone, Deserialize, Serialize)]
pub struct Parent {
    answer: PathBuf,
    failures: PathBuf,
    /// The command has no use for a fit's weights.
    wants_tensors: bool,
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into()
}

impl Post {
    pub fn new(job: &Job, work: &Work, starts: Starts, strategy: &str) -> Result<Self> {
        let cannot =
            |why: String| Error::input(format!("strategy `{strategy}` starts other processes, and {why}"));
        if !program::has_entered() {
            return Err(cannot("this program cannot be one".to_owned())
                .with_help("call `sconce::Program::new().enter()` first in `main`"));
        }
        // Only rank 0 has callbacks, and where that is this process they need not travel.
        let stays = |section: &&String| starts == Starts::Peers && section.starts_with("callbacks");
        if let Some(section) = job.own.keys().find(|section| !stays(section)) {
            return Err(cannot(format!("the program's own `{section}` cannot be handed to them")).with_help(
                "give `Program` a builder for a model or for data, and `register!` any other component",
            ));
        }
        let (brought, mut tensors) =
            job.brought.pack().map_err(|error| error.reword(|why| cannot(why.to_owned()).to_string()))?;
        let start =
            job.start.as_ref().filter(|_| starts == Starts::AllRanks).map(Snapshot::pack).transpose()?;
        start.iter().for_each(|start| file_under(&mut tensors, "start", &start.tensors));

        let temporary = std::env::temp_dir();
        let unnamed = || {
            tempfile::tempfile().map_err(|cause| Error::writing(&temporary, cause).with_help("set TMPDIR"))
        };
        let post = Self {
            program: std::env::current_exe()?,
            order: unnamed()?,
            answer: unnamed()?,
            failures: unnamed()?,
        };
        let wants_tensors = !matches!(work, Work::Fit(Manner { tests_best: true, .. }));
        let order = Order {
            config: job.config.clone(),
            plugin_path: job.plugin_path.clone(),
            work: work.clone(),
            brought,
            start: start.map(|start| start.value),
            logger: logs::installed(),
            parent: Parent {
                answer: path_of(&post.answer),
                failures: path_of(&post.failures),
                wants_tensors,
            },
        };
        Parcel { value: order, tensors }.write(&post.order, &temporary).map(|()| post)
    }

    pub fn command(&self) -> [OsString; 3] {
        [self.program.clone().into(), FLAG.into(), path_of(&self.order).into()]
    }

    pub fn answer(&self) -> Result<Done> {
        let Parcel::<Answer> { value, tensors } = Parcel::read(&path_of(&self.answer))
            .map_err(|_| Error::failure("rank 0 ended without an answer"))?;
        let unpack = |value| Snapshot::unpack(Parcel { value, tensors: filed_under(&tensors, "snapshot") });
        Ok(Done {
            summary: value.summary,
            snapshot: value.snapshot.map(unpack).transpose()?,
            metrics: value.metrics.into_iter().map(|(name, bits)| (name, f64::from_bits(bits))).collect(),
            rows: value.rows,
            outputs: filed_under(&tensors, "outputs"),
            ..Done::default()
        })
    }

    pub fn early_failure(&self) -> Option<Error> {
        serde_json::from_str(fs::read_to_string(path_of(&self.failures)).ok()?.lines().next()?).ok()
    }
}

impl Parent {
    pub fn answer(&self, done: &Done) -> Result<()> {
        if done.failure.is_some() && done.summary.is_none() {
            return Ok(());
        }
        let bare = |snapshot: &Snapshot| {
            Snapshot {
                record: snapshot.record.clone(),
                ..Snapshot::new(snapshot.source.clone(), Tensors::new())
            }
            .pack()
        };
        let snapshot =
            done.snapshot.as_ref().map(if self.wants_tensors { Snapshot::pack } else { bare }).transpose()?;
        let mut tensors = Tensors::new();
        snapshot.iter().for_each(|snapshot| file_under(&mut tensors, "snapshot", &snapshot.tensors));
        file_under(&mut tensors, "outputs", &done.outputs);
        let value = Answer {
            summary: done.summary.clone(),
            snapshot: snapshot.map(|snapshot| snapshot.value),
            metrics: done.metrics.iter().map(|(name, value)| (name.clone(), value.to_bits())).collect(),
            rows: done.rows,
        };
        let file = File::create(&self.answer).map_err(|cause| Error::writing(&self.answer, cause))?;
        Parcel { value, tensors }.write(file, &std::env::temp_dir())
    }
}

/// If this process was started as a rank, does that rank's work and exits.
pub fn serve_if_rank() {
    let arguments: Vec<_> = std::env::args_os().collect();
    let [_, flag, order] = &arguments[..] else { return };
    if flag == FLAG {
        let failure = serve(Path::new(order)).unwrap_or_else(|error| {
            logs::tell("ERROR", error);
            true
        });
        std::process::exit(failure.into());
    }
}

/// Says whether the work failed. An error is one that no other process will report.
fn serve(order: &Path) -> Result<bool> {
    let Parcel::<Order> { value: order, tensors } = Parcel::read(order)?;
    crate::signals::ignore_file_size_limit();
    logs::install(order.logger.unwrap_or_default())?;
    logs::set_rank(logs::NO_RANK_YET);
    let start =
        order.start.map(|value| Snapshot::unpack(Parcel { value, tensors: filed_under(&tensors, "start") }));
    let job = Job {
        config: order.config,
        plugin_path: order.plugin_path,
        brought: Brought::unpack(order.brought, &tensors)?,
        start: start.transpose()?,
        parent: Some(order.parent.clone()),
        owns_process: true,
        ..Job::default()
    };
    match perform(&job, &order.work) {
        Done { failure: Some(error), is_told_elsewhere: false, .. } if logs::has_rank() => Err(error),
        Done { failure: Some(error), is_told_elsewhere: false, .. } => {
            let error = error.reword(|why| format!("a rank could not start: {why}"));
            let mut failures =
                File::options().append(true).open(&order.parent.failures).map_err(|_| error.clone())?;
            failures.write_all((serde_json::to_string(&error)? + "\n").as_bytes())?;
            Ok(true)
        }
        done => Ok(done.failure.is_some()),
    }
}
