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

/// Says in which process [`Jobs::detach`] has returned.
pub enum Detached {
    /// This is the original process. The job has started, and has this id.
    Caller(String),
    /// This is the job's process, which must go on to do the work.
    Worker,
}

impl Jobs {
    /// Starts a job, and returns twice: once in the caller and once in the job's worker.
    ///
    /// Call this with one thread, and with no database open.
    pub fn detach(&self, id: String, project: Option<&Path>, command: &str, halt: &Halt) -> io::Result<Detached> {
        let mut log = self.new_log(&id)?;
        let (mut ready_reader, mut ready_writer) = io::pipe()?;
        if sys::fork()?.is_some() {
            drop(ready_writer);
            ready_reader.read_exact(&mut [0])?;
            return Ok(Detached::Caller(id));
        }
        rustix::process::setsid()?;
        let mut listed = self.add(&id, project, command)?;
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        rustix::stdio::dup2_stdout(&log)?;
        rustix::stdio::dup2_stderr(&log)?;
        let Some(worker) = sys::fork()?.and_then(Pid::from_raw) else {
            // Only the monitor may take the job off the list.
            std::mem::forget(listed);
            rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?;
            return Ok(Detached::Worker);
        };
        ready_writer.write_all(&[0])?;
        let status = monitor(worker, &mut listed, halt)?;
        writeln!(log, "aforge: ended: with exit status {status}")?;
        self.note_ending(&id, status)?;
        drop(listed);
        std::process::exit(0)
    }
}

/// Waits for the worker and returns its exit status. A cancellation or a halt sends it SIGTERM, and later SIGKILL.
fn monitor(worker: Pid, listed: &mut Listed, halt: &Halt) -> io::Result<u8> {
    let mut halted_at: Option<Instant> = None;
    let mut terminated_at: Option<Instant> = None;
    loop {
        if let Some((_, status)) = rustix::process::waitpid(Some(worker), WaitOptions::NOHANG)? {
            if let Some(signal) = status.terminating_signal() {
                return Ok(Ending::Signalled(signal as u8).exit_status());
            }
            return Ok(status.exit_status().unwrap_or_default() as u8);
        }
        if halt.is_on() && halted_at.is_none() {
            halted_at = Some(Instant::now());
        }
        if let Some(since) = terminated_at {
            if since.elapsed() > STOPPING_TIMEOUT {
                rustix::process::kill_process(worker, Signal::KILL)?;
            }
        } else if listed.is_cancelled() || halted_at.is_some_and(|since| since.elapsed() > HALT_GRACE) {
            rustix::process::kill_process(worker, Signal::TERM)?;
            terminated_at = Some(Instant::now());
        }
        std::thread::sleep(TICK);
    }
}
