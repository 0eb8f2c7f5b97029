//! Lets `aforge run` return while a background job goes on.
//!
//! The process splits in two before the run. The job daemon does all the work and may stay. Its parent, the front, only
//! passes on signals, and exits when it is told the command's status.

use std::io::{self, PipeWriter, Read, Write};

use aforge_core::Ending;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags};
use rustix::process::WaitOptions;

use crate::{Signals, Streams, sys};

/// Says in which of the two processes [`JobDaemon::split`] has returned.
pub enum Side {
    /// This is the original process. The command has ended, with this exit status.
    Front(u8),
    /// This is the child process, which must run the command.
    JobDaemon(JobDaemon),
}

/// Represents the child process that runs a command and may stay on with its job.
pub struct JobDaemon {
    front: PipeWriter,
}

impl JobDaemon {
    /// Forks. The child returns at once, and the parent returns when the child releases it or dies.
    ///
    /// Call this with one thread, and with no database open.
    pub fn split() -> io::Result<Side> {
        // A process that runs many commands must reap the job daemons of the earlier ones.
        while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
        let (mut status_pipe, front) = io::pipe()?;
        let signals = Signals::hold(Streams::Detachable)?;
        let Some(daemon) = sys::fork()? else {
            rustix::process::setsid()?;
            rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?;
            return Ok(Side::JobDaemon(Self { front }));
        };
        drop(front);
        loop {
            let mut watched = [PollFd::new(&status_pipe, PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
            if rustix::event::poll(&mut watched, None).is_ok() && !watched[0].revents().is_empty() {
                let mut status = [Ending::FAILURE_STATUS];
                // If the daemon died without writing, nothing is read and the failure status stands.
                let _length = status_pipe.read(&mut status)?;
                return Ok(Side::Front(status[0]));
            }
            if let Some((signal, _)) = signals.next() {
                kill(Pid::from_raw(daemon), Signal::try_from(signal).ok())?;
            }
        }
    }

    /// Closes the caller's streams in this process, and lets the parent exit with `status`.
    pub fn release(mut self, status: u8) -> io::Result<()> {
        rustix::process::set_parent_process_death_signal(None)?;
        let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stdout(&null)?;
        rustix::stdio::dup2_stderr(&null)?;
        std::env::set_current_dir("/")?;
        self.front.write_all(&[status])
    }
}
