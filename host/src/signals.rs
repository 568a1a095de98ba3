//! Turns SIGINT, SIGTERM and SIGUSR1 into a request to save and stop.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use sconce_plugin::{Error, Result};
use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};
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
        for signal in [SIGINT, SIGTERM, SIGUSR1] {
            flag::register_conditional_default(signal, flags.idle.clone())?;
            flag::register_usize(signal, flags.received.clone(), signal as usize)?;
        }
        Ok(flags)
    }
}

/// Catches the signals for as long as it lives. The default one catches nothing.
#[derive(Default)]
pub struct Signals(Option<&'static Flags>);

impl Signals {
    pub fn catch() -> Result<Self> {
        static FLAGS: OnceLock<io::Result<Flags>> = OnceLock::new();
        let flags = FLAGS.get_or_init(Flags::install).as_ref();
        let flags = flags.map_err(|cause| Error::failure(format!("cannot catch signals: {cause}")))?;
        flags.received.store(0, Ordering::SeqCst);
        flags.idle.store(false, Ordering::SeqCst);
        Ok(Self(Some(flags)))
    }

    pub fn received(&self) -> Option<i32> {
        Some(self.0?.received.load(Ordering::Relaxed) as i32).filter(|&signal| signal != 0)
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        if let Some(flags) = self.0 {
            flags.idle.store(true, Ordering::SeqCst);
            flags.interrupted_once.store(false, Ordering::SeqCst);
        }
    }
}
