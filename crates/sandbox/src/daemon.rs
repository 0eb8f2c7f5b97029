//! Lets `aforge run` return while a background job goes on.
//!
//! The process splits in two before the run. The job daemon does all the work and may stay. The front only passes on
//! signals, and exits when it is told the command's status.

use std::io::{self, PipeWriter, Read, Write};

use aforge_core::Ending;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags};
use rustix::process::WaitOptions;

use crate::{Signals, Streams, sys};

pub enum Side {
    /// The command has ended, with this status.
    Front(u8),
    JobDaemon(JobDaemon),
}

pub struct JobDaemon {
    front: PipeWriter,
}

impl JobDaemon {
    /// Call this with one thread, and with no database open.
    pub fn split() -> io::Result<Side> {
        // The job daemons of earlier commands, in a process that runs many.
        while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
        let ((mut news, front), signals) = (io::pipe()?, Signals::hold(Streams::Detachable)?);
        let Some(daemon) = sys::fork()? else {
            rustix::process::setsid()?;
            rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?;
            return Ok(Side::JobDaemon(Self { front }));
        };
        drop(front);
        loop {
            let mut watched = [PollFd::new(&news, PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
            if rustix::event::poll(&mut watched, None).is_ok() && !watched[0].revents().is_empty() {
                let mut status = [Ending::FAILURE_STATUS];
                return news.read(&mut status).map(|_| Side::Front(status[0]));
            }
            if let Some((signal, _)) = signals.next() {
                kill(Pid::from_raw(daemon), Signal::try_from(signal).ok())?;
            }
        }
    }

    /// Lets go of the caller's streams, and lets the front exit.
    pub fn release(mut self, status: u8) -> io::Result<()> {
        rustix::process::set_parent_process_death_signal(None)?;
        let nothing = std::fs::File::options().read(true).write(true).open("/dev/null")?;
        rustix::stdio::dup2_stdin(&nothing)?;
        rustix::stdio::dup2_stdout(&nothing)?;
        rustix::stdio::dup2_stderr(&nothing)?;
        std::env::set_current_dir("/")?;
        self.front.write_all(&[status])
    }
}
