//! Runs a program for aforge itself, in a sandbox that has only what that one task needs.

use std::ffi::OsString;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{ChildStdin, ChildStdout, Stdio};
use std::time::Duration;

use aforge_core::{Ending, Limits, Tier, split_port};
use aforge_inspect::{HostEnv, real_path};

use crate::spec::{Reach, Report};
use crate::supervise::supervisor_command;
use crate::{Layout, SandboxSpec, receive, send};

const MAX_STDERR_BYTES: u64 = 16 << 10;

/// Holds what [`Tool::new`] needs to confine one program.
pub struct ToolInput<'a> {
    pub argv: Vec<String>,
    /// This is the program's whole environment.
    pub env: Vec<(OsString, OsString)>,
    pub tier: Tier,
    pub host_env: &'a HostEnv,
    /// The home and aforge's own folders are hidden, apart from these paths and the writable ones.
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    /// The program may connect to this `localhost:PORT` or socket, and to nothing else.
    pub service: Option<&'a str>,
    pub timeout: Duration,
}

/// A program that is ready to run. It stops if aforge does.
pub struct Tool(SandboxSpec);

/// How a [`Tool`] ended, and what was made of its output.
pub struct ToolResult<T> {
    pub ending: Ending,
    /// This is the start of its standard error.
    pub stderr: String,
    pub output: io::Result<T>,
}

impl Tool {
    /// Describes the program's sandbox.
    pub fn new(input: ToolInput<'_>) -> Self {
        let ToolInput { argv, env, tier, host_env, mut readable, writable, service, timeout } = input;
        let mut reach = Reach::default();
        if let Some(socket) = service.filter(|service| service.starts_with('/')).map(PathBuf::from) {
            readable.push(socket.clone());
            reach.sockets.push(socket);
        } else if let Some((_, Some(port))) = service.map(split_port) {
            reach.local_ports.push(Some(port));
        }
        let private = [&host_env.home].into_iter().chain(&host_env.own).chain(&host_env.hidden);
        let is_readable = |path: &PathBuf| rustix::fs::access(path, rustix::fs::Access::READ_OK).is_ok();
        let mut hidden: Vec<PathBuf> = private.map(|path| real_path(path)).filter(is_readable).collect();
        hidden.sort();
        hidden.dedup_by(|inner, outer| inner.starts_with(outer));
        readable.extend(writable.iter().cloned());
        readable.retain(|path| crate::layout::is_under_any(path, &hidden));
        Self(SandboxSpec {
            argv,
            cwd: "/".into(),
            env,
            tier,
            layout: Layout { writable, hidden, revealed: readable, ..Layout::default() },
            reach,
            is_isolated: false,
            observes: false,
            signals_jobs: false,
            detaches: false,
            limits: Limits::default(),
            time: timeout,
            has_terminal: false,
            journal: None,
        })
    }

    /// Runs the program. `feed` writes its input on another thread, while `read` takes its output.
    ///
    /// If either fails, the program is stopped.
    pub fn run<T>(
        &self,
        feed: impl FnOnce(&mut ChildStdin) -> io::Result<()> + Send,
        read: impl FnOnce(ChildStdout) -> io::Result<T>,
    ) -> io::Result<ToolResult<T>> {
        let (control, supervisors_control) = UnixStream::pair()?;
        // Nobody answers on this socket, so whatever the supervisor would ask for is refused.
        let (_, supervisors_requests) = UnixStream::pair()?;
        let inherited = vec![supervisors_control.into(), supervisors_requests.into()];
        let mut command = supervisor_command(&self.0, inherited, true)?;
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        drop(command);
        let (Some(mut stdin), Some(stdout), Some(mut stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        // If the supervisor has already gone, the missing report says so.
        let _ = send(&control, &self.0);
        let control = &control;
        let stop = move || _ = control.shutdown(Shutdown::Write);

        let (output, fed, errors) = std::thread::scope(|scope| {
            // A program that has ended by itself has closed its input, and its own report says why.
            let feeding = scope.spawn(move || match feed(&mut stdin) {
                Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error).inspect_err(|_| stop()),
                _ => Ok(()),
            });
            let errors = scope.spawn(move || {
                let mut start = Vec::new();
                let _ = stderr.by_ref().take(MAX_STDERR_BYTES).read_to_end(&mut start);
                let _ = io::copy(&mut stderr, &mut io::sink());
                start
            });
            let output = read(stdout).inspect_err(|_| stop());
            (output, feeding.join(), errors.join())
        });
        let report: io::Result<Report> = receive(control);
        stop();
        let status = child.wait()?;
        let fed = fed.unwrap_or_else(|_| Err(io::ErrorKind::Other.into()));
        Ok(ToolResult {
            ending: report.map_or_else(|_| Ending::Failed(format!("its sandbox ended with {status}")), |it| it.ending),
            stderr: String::from_utf8_lossy(&errors.unwrap_or_default()).into_owned(),
            output: fed.and(output),
        })
    }
}
