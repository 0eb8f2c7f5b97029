//! The stop switch. It is a file, so that it works even when the vault does not. A shared vault has one too.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const ANSWER_LASTS: Duration = Duration::from_millis(250);
/// Each try at a database that is down can take seconds.
const FAILURE_LASTS: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Halt {
    flag: PathBuf,
    shared: Option<Arc<Shared>>,
}

struct Shared {
    ask: Box<dyn Fn() -> Option<bool> + Send + Sync>,
    answer: AtomicBool,
    stale_from: Mutex<Instant>,
}

impl Halt {
    pub fn new(flag: PathBuf) -> Self {
        Self { flag, shared: None }
    }

    /// While `ask` gets no answer, the last one stands. Nothing starts then anyway, since nothing can be recorded.
    #[must_use]
    pub fn also_asking(self, ask: impl Fn() -> Option<bool> + Send + Sync + 'static) -> Self {
        let shared =
            Shared { ask: Box::new(ask), answer: AtomicBool::new(false), stale_from: Mutex::new(Instant::now()) };
        Self { shared: Some(Arc::new(shared)), ..self }
    }

    pub fn is_on(&self) -> bool {
        self.has_flag() || self.shared.as_deref().is_some_and(Shared::is_on)
    }

    pub fn switch_on(&self) -> io::Result<()> {
        std::fs::File::create(&self.flag)?.sync_all()
    }

    /// Call this once the vault has a halt or its end. A shared halt leaves no file, so that any machine can end it.
    pub fn settle(&self, is_on: bool) -> io::Result<()> {
        self.shared.iter().for_each(|shared| shared.answer.store(is_on, Ordering::Relaxed));
        if self.has_flag() && (!is_on || self.shared.is_some()) { std::fs::remove_file(&self.flag) } else { Ok(()) }
    }

    fn has_flag(&self) -> bool {
        self.flag.symlink_metadata().is_ok()
    }
}

impl Shared {
    fn is_on(&self) -> bool {
        if !aforge_vault::is_writing()
            && let Ok(mut stale_from) = self.stale_from.try_lock()
            && *stale_from <= Instant::now()
        {
            let answer = (self.ask)().inspect(|answer| self.answer.store(*answer, Ordering::Relaxed));
            *stale_from = Instant::now() + if answer.is_some() { ANSWER_LASTS } else { FAILURE_LASTS };
        }
        self.answer.load(Ordering::Relaxed)
    }
}
