//! Turns SIGINT, SIGTERM, SIGUSR1 and SIGHUP into a request to save and stop.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use sconce_plugin::{Error, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGXFSZ};
use signal_hook::flag;

#[derive(Default)]
struct Flags {
    /// While set, the signals do what they would with no handler.
    idle: Arc<AtomicBool>,
    interrupted_once: Arc<AtomicBool>,
    received: Arc<AtomicUsize>,
}

impl Flags {
    fn install() -> io::Result<Self> {
        let flags = Self::default();
        flag::register_conditional_shutdown(SIGINT, 128 + SIGINT, flags.interrupted_once.clone())?;
        flag::register(SIGINT, flags.interrupted_once.clone())?;
        // Under `nohup` a hang-up is meant to change nothing.
        for signal in [SIGINT, SIGTERM, SIGUSR1].into_iter().chain((!is_ignored(SIGHUP)).then_some(SIGHUP)) {
            flag::register_conditional_default(signal, flags.idle.clone())?;
            flag::register_usize(signal, flags.received.clone(), signal as usize)?;
        }
        Ok(flags)
    }
}

fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

/// Past a limit on file sizes, a write then fails with an error, and does not end the process without a word.
pub fn ignore_file_size_limit() {
    _ = flag::register(SIGXFSZ, Arc::default());
}

/// Catches the signals for as long as it lives. The default one catches nothing.
#[derive(Default)]
pub struct Signals {
    flags: Option<&'static Flags>,
    is_for_good: bool,
}

impl Signals {
    /// A process that ends with its fit goes on catching them, so that a late one cannot cut that end short.
    pub fn catch(is_for_good: bool) -> Result<Self> {
        static FLAGS: OnceLock<io::Result<Flags>> = OnceLock::new();
        let flags = FLAGS.get_or_init(Flags::install).as_ref();
        let flags = flags.map_err(|cause| Error::failure(format!("cannot catch signals: {cause}")))?;
        flags.received.store(0, Ordering::SeqCst);
        flags.idle.store(false, Ordering::SeqCst);
        Ok(Self { flags: Some(flags), is_for_good })
    }

    pub fn received(&self) -> Option<i32> {
        Some(self.flags?.received.load(Ordering::Relaxed) as i32).filter(|&signal| signal != 0)
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        if let Some(flags) = self.flags.filter(|_| !self.is_for_good) {
            flags.idle.store(true, Ordering::SeqCst);
            flags.interrupted_once.store(false, Ordering::SeqCst);
        }
    }
}
