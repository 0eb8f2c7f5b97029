//! Draws the person's attention from a process that may have no terminal, and that is about to end.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::sys;

const MAX_ANCESTORS: usize = 8;

/// Rings this process's terminal. An agent may start its hooks with none, and then the agent's own is rung.
pub fn ring_terminal() {
    let ancestors = std::iter::successors(parent_of(std::process::id()), |process| parent_of(*process));
    let their_errors =
        ancestors.take(MAX_ANCESTORS).filter_map(|id| Path::new(&format!("/proc/{id}/fd/2")).read_link().ok());
    let terminals = their_errors.filter(|path| path.starts_with("/dev/pts"));
    for path in std::iter::once(PathBuf::from("/dev/tty")).chain(terminals) {
        let opened = File::options().write(true).custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK).open(path);
        if let Ok(mut terminal) = opened
            && terminal.is_terminal()
            && terminal.write_all(b"\x07").is_ok()
        {
            return;
        }
    }
}

fn parent_of(process: u32) -> Option<u32> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
}

/// Starts aforge again with these arguments, and returns once that process has called [`leave_parent`] or ended.
#[expect(clippy::disallowed_methods, reason = "this is aforge itself, and no governed command reaches it")]
pub fn start_own_helper(arguments: &[&str]) -> io::Result<()> {
    let mut command = Command::new("/proc/self/exe");
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command.status().map(drop)
}

/// Goes on in a process that nobody waits for, and that outlives its caller's process group.
///
/// Call this with one thread, and with nothing open.
pub fn leave_parent() -> io::Result<()> {
    if sys::fork()?.is_some() {
        sys::exit_at_once(0);
    }
    sys::close_inherited()?;
    rustix::process::setsid()?;
    std::env::set_current_dir("/")
}
