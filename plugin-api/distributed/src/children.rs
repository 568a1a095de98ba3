//! The ranks that this process has started.

#![allow(unsafe_code)]

use std::ffi::{CStr, OsString};
use std::ops::Range;
use std::os::unix::process::{ExitStatusExt, parent_id};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{env, thread};

use sconce_plugin::launcher::Placement;
use sconce_plugin::{Error, Result};

use crate::meeting::Address;

/// A child's rank, the job's size, the store's port and prefix, and its parent's process.
const VARIABLE: &str = "SCONCE_RANK";
pub const LOOPBACK: &str = "127.0.0.1";

/// Those that are still running, each with its rank. Dropping this ends them.
#[derive(Default)]
pub struct Children(Mutex<Vec<(usize, Child)>>);

impl Children {
    pub fn start(command: &[OsString], ranks: Range<usize>, address: &Address) -> Result<Self> {
        let [program, arguments @ ..] = command else {
            return Err(Error::failure("the host gave no command to start ranks with"));
        };
        let (children, size) = (Self::default(), ranks.end);
        for rank in ranks {
            let place = format!("{rank} {size} {} {} {}", address.port, address.prefix, std::process::id());
            let child =
                Command::new(program).args(arguments).env(VARIABLE, place).stdin(Stdio::null()).spawn();
            children.running().push((
                rank,
                child.map_err(|cause| Error::failure(format!("cannot start rank {rank}: {cause}")))?,
            ));
        }
        Ok(children)
    }

    fn running(&self) -> MutexGuard<'_, Vec<(usize, Child)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reaps those that have ended, and says how, if one ended badly.
    pub fn reap(&self) -> Option<Error> {
        let mut fault = None;
        self.running().retain_mut(|(rank, child)| {
            let Ok(Some(status)) = child.try_wait() else { return true };
            let how = match (status.signal(), status.code()) {
                (Some(signal), _) => {
                    // SAFETY: `strsignal` returns a C string for any number, which is copied at once.
                    let name = unsafe { CStr::from_ptr(libc::strsignal(signal)) }.to_string_lossy();
                    let error = Error::failure(format!("rank {rank} was killed by signal {signal} ({name})"));
                    Some(if signal == libc::SIGKILL {
                        error.with_help("if nobody did that, the machine may have run out of memory")
                    } else {
                        error
                    })
                }
                (_, Some(0) | None) => None,
                (_, Some(code)) => Some(Error::failure(format!("rank {rank} exited with code {code}"))),
            };
            fault = fault.take().or(how);
            false
        });
        fault
    }

    pub fn have_ended(&self) -> bool {
        self.running().is_empty()
    }

    pub fn ask_to_stop(&self) {
        for (_, child) in self.running().iter() {
            // SAFETY: sending a signal touches no memory. The child is not reaped, so the id is still its own.
            unsafe { libc::kill(child.id() as i32, libc::SIGTERM) };
        }
    }

    /// Gives them `grace` to end by themselves, and then kills them.
    pub fn end(&self, grace: Duration) {
        let start = Instant::now();
        while !self.have_ended() && start.elapsed() < grace {
            self.reap();
            thread::sleep(Duration::from_millis(1));
        }
        for (_, mut child) in self.running().drain(..) {
            _ = child.kill();
            _ = child.wait();
        }
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        self.end(Duration::ZERO);
    }
}

/// The place that its parent gave this process. From now on, it dies with that parent.
pub fn own_place() -> Result<(Placement, Address)> {
    let text = env::var(VARIABLE).unwrap_or_default();
    let [rank, size, port, prefix, parent] = text.split(' ').collect::<Vec<_>>()[..] else {
        return Err(Error::failure(format!(
            "this process was started as a rank, but {VARIABLE} is `{text}`"
        )));
    };
    // SAFETY: this request takes only numbers.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) };
    if parent_id().to_string() != parent {
        return Err(Error::failure("the process that started this rank has gone"));
    }
    let address = Address { host: LOOPBACK.to_owned(), port: port.parse()?, prefix: prefix.to_owned() };
    Ok((Placement::local(rank.parse()?, size.parse()?, LOOPBACK, address.port), address))
}
