//! The stop switch. It is a file, so that it works even when the vault does not. A shared vault has one too.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

const ANSWER_TTL: Duration = Duration::from_millis(250);
/// Each try at a database that is down can take seconds.
const FAILURE_TTL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Halt {
    flag: PathBuf,
    shared: Option<Arc<Shared>>,
}

struct Shared {
    ask: Box<dyn Fn() -> Option<bool> + Send + Sync>,
    /// Says whether this thread may ask now. It may not while it holds the database's lock.
    may_ask: fn() -> bool,
    answer: AtomicBool,
    stale_from: Mutex<Instant>,
}

impl Halt {
    pub fn new(flag: PathBuf) -> Self {
        Self { flag, shared: None }
    }

    /// While `ask` gets no answer, the last one stands. Nothing starts then anyway, since nothing can be recorded.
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

    pub fn is_on(&self) -> bool {
        self.has_flag() || self.shared.as_deref().is_some_and(Shared::is_on)
    }

    /// For a loop that a silent server must not hold up. What the server says now counts at a later call.
    pub fn was_seen_on(&self) -> bool {
        if let Some(shared) = self.shared.clone().filter(|shared| shared.turn_to_ask().is_some()) {
            // If no thread starts, the next call tries again.
            let _ = std::thread::Builder::new().spawn(move || shared.is_on());
        }
        self.has_flag() || self.shared.as_ref().is_some_and(|shared| shared.answer.load(Ordering::Relaxed))
    }

    pub fn switch_on(&self) -> io::Result<()> {
        std::fs::File::create(&self.flag)?.sync_all()
    }

    /// Call this once the vault has a halt or its end. A shared halt leaves no file, so that any machine can end it.
    pub fn settle(&self, is_on: bool) -> io::Result<()> {
        self.shared.iter().for_each(|shared| shared.answer.store(is_on, Ordering::Relaxed));
        if self.has_flag() && (!is_on || self.shared.is_some()) { std::fs::remove_file(&self.flag) } else { Ok(()) }
    }

    pub fn has_flag(&self) -> bool {
        self.flag.symlink_metadata().is_ok()
    }
}

impl Shared {
    fn turn_to_ask(&self) -> Option<MutexGuard<'_, Instant>> {
        self.stale_from.try_lock().ok().filter(|stale_from| **stale_from <= Instant::now())
    }

    fn is_on(&self) -> bool {
        if let Some(mut stale_from) = self.turn_to_ask().filter(|_| (self.may_ask)()) {
            let answer = (self.ask)().inspect(|answer| self.answer.store(*answer, Ordering::Relaxed));
            *stale_from = Instant::now() + if answer.is_some() { ANSWER_TTL } else { FAILURE_TTL };
        }
        self.answer.load(Ordering::Relaxed)
    }
}
