//! The stop switch is a file, so that it works even when the vault does not. A shared vault has one too.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

const ANSWER_TTL: Duration = Duration::from_millis(250);
/// Each try at a database that is down can take seconds.
const FAILURE_TTL: Duration = Duration::from_secs(1);

/// Reads and sets the switch that stops every running command.
#[derive(Clone)]
pub struct Halt {
    flag: PathBuf,
    shared: Option<Arc<Shared>>,
}

struct Shared {
    ask: Box<dyn Fn() -> Option<bool> + Send + Sync>,
    /// Says whether this thread may ask now. A thread may not ask while it holds the database's lock.
    may_ask: fn() -> bool,
    answer: AtomicBool,
    stale_from: Mutex<Instant>,
}

impl Halt {
    /// Makes a switch that is on while the file `flag` exists.
    pub fn new(flag: PathBuf) -> Self {
        Self { flag, shared: None }
    }

    /// Makes the switch follow a shared vault too, which `ask` reads whenever `may_ask` allows.
    ///
    /// While `ask` gets no answer, the last answer stands. Nothing starts then anyway, since nothing can be recorded.
    #[must_use]
    pub fn also_asking(self, ask: impl Fn() -> Option<bool> + Send + Sync + 'static, may_ask: fn() -> bool) -> Self {
        let shared = Shared {
            ask: Box::new(ask),
            may_ask,
            answer: AtomicBool::new(false),
            stale_from: Mutex::new(Instant::now()),
        };
        Self { shared: Some(Arc::new(shared)), ..self }
    }

    /// Returns whether a halt is in force. This may wait for the shared vault.
    pub fn is_on(&self) -> bool {
        if self.has_flag() {
            return true;
        }
        self.shared.as_deref().is_some_and(Shared::is_on)
    }

    /// Returns whether a halt is known to be in force, for a loop that a silent server must not hold up.
    ///
    /// The shared vault is asked in the background, and its answer counts at a later call.
    pub fn was_seen_on(&self) -> bool {
        if let Some(shared) = &self.shared
            && shared.is_stale()
        {
            let shared = Arc::clone(shared);
            // If no thread starts, the next call tries again.
            let _ = std::thread::Builder::new().spawn(move || shared.is_on());
        }
        if self.has_flag() {
            return true;
        }
        self.shared.as_ref().is_some_and(|shared| shared.answer.load(Ordering::Relaxed))
    }

    /// Creates the flag file and syncs it.
    pub fn switch_on(&self) -> io::Result<()> {
        std::fs::File::create(&self.flag)?.sync_all()
    }

    /// Brings the switch in line with the vault. Call this once the vault has recorded a halt or its end.
    ///
    /// A shared halt leaves no file, so that any machine can end it.
    pub fn settle(&self, is_on: bool) -> io::Result<()> {
        if let Some(shared) = &self.shared {
            shared.answer.store(is_on, Ordering::Relaxed);
        }
        if !self.has_flag() {
            return Ok(());
        }
        if is_on && self.shared.is_none() {
            return Ok(());
        }
        std::fs::remove_file(&self.flag)
    }

    /// Returns whether this machine's flag file exists, without asking the shared vault.
    pub fn has_flag(&self) -> bool {
        self.flag.symlink_metadata().is_ok()
    }
}

impl Shared {
    /// Takes the lock if the last answer has expired and no other thread is asking already.
    fn lock_if_stale(&self) -> Option<MutexGuard<'_, Instant>> {
        let stale_from = self.stale_from.try_lock().ok()?;
        if *stale_from > Instant::now() {
            return None;
        }
        Some(stale_from)
    }

    fn is_stale(&self) -> bool {
        self.lock_if_stale().is_some()
    }

    fn is_on(&self) -> bool {
        if let Some(mut stale_from) = self.lock_if_stale()
            && (self.may_ask)()
        {
            if let Some(answer) = (self.ask)() {
                self.answer.store(answer, Ordering::Relaxed);
                *stale_from = Instant::now() + ANSWER_TTL;
            } else {
                tracing::debug!("could not read the shared halt, so its last known state stands");
                *stale_from = Instant::now() + FAILURE_TTL;
            }
        }
        self.answer.load(Ordering::Relaxed)
    }
}
