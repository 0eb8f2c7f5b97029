//! Turns the rest of this process's work into a job that outlives the terminal.
//!
//! The caller returns at once. A monitor stays behind in a session of its own: it is the listed job, passes on a
//! cancellation or a halt, and notes how the work ended. Its child does the work, with the job's log as its output.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use aforge_core::Ending;
use rustix::process::{Pid, Signal, WaitOptions};

use crate::{Halt, Jobs, Listed, sys};

const TICK: Duration = Duration::from_millis(50);
/// A command stops by itself on a halt, and its receipt then says so.
const HALT_GRACE: Duration = Duration::from_secs(1);
const STOPPING_TIMEOUT: Duration = Duration::from_secs(15);

pub enum Detached {
    /// The job has this id.
    Caller(String),
    Worker,
}

impl Jobs {
    /// Call this with one thread, and with no database open.
    pub fn detach(&self, id: String, project: Option<&Path>, command: &str, halt: &Halt) -> io::Result<Detached> {
        let (mut log, (mut readiness, mut ready)) = (self.new_log(&id)?, io::pipe()?);
        if sys::fork()?.is_some() {
            drop(ready);
            return readiness.read_exact(&mut [0]).map(|()| Detached::Caller(id));
        }
        rustix::process::setsid()?;
        let listed = self.add(&id, project, command)?;
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        rustix::stdio::dup2_stdout(&log)?;
        rustix::stdio::dup2_stderr(&log)?;
        let Some(worker) = sys::fork()?.and_then(Pid::from_raw) else {
            // Only the monitor may take the job off the list.
            std::mem::forget(listed);
            rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?;
            return Ok(Detached::Worker);
        };
        ready.write_all(&[0])?;
        let (status, listed) = mind(worker, listed, halt)?;
        writeln!(log, "aforge: ended: with exit status {status}")?;
        self.note_ending(&id, status)?;
        drop(listed);
        std::process::exit(0)
    }
}

fn mind(worker: Pid, mut listed: Listed, halt: &Halt) -> io::Result<(u8, Listed)> {
    let (mut halted, mut asked) = (None::<Instant>, None::<Instant>);
    loop {
        if let Some((_, status)) = rustix::process::waitpid(Some(worker), WaitOptions::NOHANG)? {
            let signalled = status.terminating_signal().map(|signal| Ending::Signalled(signal as u8).exit_status());
            return Ok((signalled.unwrap_or(status.exit_status().unwrap_or_default() as u8), listed));
        }
        halted = halted.or(halt.is_on().then(Instant::now));
        if asked.is_none() && (listed.is_cancelled() || halted.is_some_and(|since| since.elapsed() > HALT_GRACE)) {
            asked = rustix::process::kill_process(worker, Signal::TERM).map(|()| Some(Instant::now()))?;
        } else if asked.is_some_and(|since| since.elapsed() > STOPPING_TIMEOUT) {
            rustix::process::kill_process(worker, Signal::KILL)?;
        }
        std::thread::sleep(TICK);
    }
}
