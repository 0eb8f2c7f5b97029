//! Gives an agent's command a terminal of its own, so that what it prints can be masked on its way to the real one.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::pty::OpenptFlags;
use rustix::termios::{self, OptionalActions, OutputModes, Termios};

use crate::sys;

const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// aforge's end of the command's terminal. Dropping it gives the real terminal its settings back.
pub(crate) struct Terminal {
    master: File,
    /// This is the real terminal.
    pub outer: OwnedFd,
    /// While keys are passed on, the real terminal is raw, and these were its settings.
    settings_before: Option<Termios>,
}

impl Terminal {
    /// Connects those of the command's standard streams that would be a terminal to a new one.
    pub(crate) fn attach(command: &mut Command) -> io::Result<Self> {
        let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
        let outer = if stdout.is_terminal() { stdout.as_fd() } else { stderr.as_fd() }.try_clone_to_owned()?;
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = rustix::pty::openpt(flags)?;
        rustix::pty::unlockpt(&master)?;
        let inner = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;

        // A process in the background is stopped if it reads its terminal or changes its settings.
        let is_in_background = termios::tcgetpgrp(&stdin).is_ok_and(|group| group != rustix::process::getpgrp());
        let passes_keys = stdin.is_terminal() && !is_in_background;
        let mut settings = termios::tcgetattr(&outer)?;
        let settings_before = passes_keys.then(|| settings.clone());
        if !passes_keys {
            // The real terminal still turns each line ending into two bytes.
            settings.output_modes.remove(OutputModes::OPOST);
        }
        termios::tcsetattr(&inner, OptionalActions::Now, &settings)?;
        if stdin.is_terminal() {
            command.stdin(inner.try_clone()?);
        }
        if stdout.is_terminal() {
            command.stdout(inner.try_clone()?);
        }
        if stderr.is_terminal() {
            command.stderr(inner.try_clone()?);
        }
        sys::give_terminal(command, inner);
        if passes_keys {
            settings.make_raw();
            termios::tcsetattr(&outer, OptionalActions::Drain, &settings)?;
        }
        let terminal = Self { master: master.into(), outer, settings_before };
        terminal.copy_size();
        Ok(terminal)
    }

    /// Returns the file from which the command's output is read.
    pub(crate) fn output(&self) -> io::Result<File> {
        self.master.try_clone()
    }

    /// Passes on what is typed, and each change of size, until the command has ended.
    pub(crate) fn pass_input(&self, has_ended: &AtomicBool) {
        let stdin = io::stdin();
        let mut is_reading = self.settings_before.is_some();
        let mut keys = [0; 256];
        while !has_ended.load(Ordering::Relaxed) {
            self.copy_size();
            // Nothing is taken that the command's terminal has no room for, so this never blocks.
            let mut room = [PollFd::new(&self.master, PollFlags::OUT)];
            let has_room = rustix::event::poll(&mut room, Some(&Timespec::default())) == Ok(1);
            let mut watched = [PollFd::new(&stdin, PollFlags::IN)];
            let watched = if is_reading && has_room { watched.as_mut_slice() } else { &mut [] };
            if rustix::event::poll(watched, Some(&TICK)) == Ok(1) {
                let length = rustix::io::read(&stdin, &mut keys).unwrap_or(0);
                is_reading = length > 0 && (&self.master).write_all(keys.get(..length).unwrap_or_default()).is_ok();
            }
        }
    }

    /// The kernel tells the command only if the size has changed.
    fn copy_size(&self) {
        if let Ok(size) = termios::tcgetwinsize(&self.outer) {
            // With no size, programs assume eighty columns.
            let _ = termios::tcsetwinsize(&self.master, size);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if let Some(settings) = &self.settings_before {
            // This fails only if the terminal has gone.
            let _ = termios::tcsetattr(&self.outer, OptionalActions::Drain, settings);
        }
    }
}
