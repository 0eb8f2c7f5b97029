//! Hands each system call that the filter puts to the supervisor to the part that answers it.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use libc::c_long;
use rustix::io::{Errno, Result};

use super::calls::{Call, Reply, RequestChannel};
use super::connections::Connections;
use super::metadata;
use super::opening::open_substitute;
use super::reporting::Reporter;
use super::restarts::Restarter;
use super::writes::PathCall;
use crate::spec::{Report, SupervisorRequest};
use crate::{Layout, SandboxSpec, sys};

/// Receives the command's mediated system calls, and refuses or carries out each one.
pub(super) struct Mediator {
    listener: Arc<OwnedFd>,
    /// This is `None` where the mounts already keep the command from changing the metadata of other files.
    layout: Option<Layout>,
    substitutes: Vec<(PathBuf, PathBuf)>,
    connections: Connections,
    aforge: RequestChannel,
    /// This is `None` if the command's writes are not watched.
    pub reporter: Option<Reporter>,
    /// Once a program has given itself Landlock rules, only its own calls are held to them.
    has_inner_rules: bool,
}

impl Mediator {
    /// Makes a mediator for the calls that arrive on the seccomp descriptor `listener`.
    pub(super) fn new(listener: OwnedFd, spec: &SandboxSpec, requests: UnixStream, log: Option<File>) -> Self {
        sys::wake_on_same_processor(listener.as_fd());
        let aforge = RequestChannel(Arc::new(requests));
        let reporter = spec.journal.clone().map(|scope| Reporter::new(scope, spec.layout.clone(), aforge.clone(), log));
        Self {
            listener: Arc::new(listener),
            layout: spec.needs_metadata_checks().then(|| spec.layout.clone()),
            substitutes: spec.layout.substitutes.clone(),
            connections: Connections::new(spec.reach.clone()),
            aforge,
            reporter,
            has_inner_rules: false,
        }
    }

    /// Returns the descriptor that becomes readable when a call is waiting.
    pub(super) fn listener(&self) -> &OwnedFd {
        &self.listener
    }

    /// Moves into `report` the destinations that were reached or refused since the last report.
    pub(super) fn move_history_to(&mut self, report: &mut Report) {
        report.contacted.extend(std::mem::take(&mut self.connections.contacted));
        report.refused_connections.extend(std::mem::take(&mut self.connections.refused));
        if let Some(reporter) = &mut self.reporter {
            report.refused_writes.append(&mut reporter.refused);
        }
    }

    /// Receives one waiting call and answers it.
    pub(super) fn answer_one(&mut self, restarter: &mut Restarter) {
        let Some((mut call, number)) = Call::receive(&self.listener) else { return };
        let result = match number {
            libc::SYS_connect => return self.answer_connect(call),
            libc::SYS_ptrace => return restarter.make_way(call),
            libc::SYS_listen => self.connections.listen(&call, &self.aforge).map(|()| Reply::Done),
            libc::SYS_kill => self.kill(&call).map(|()| Reply::Done),
            libc::SYS_rt_sigaction => {
                Restarter::note_handler(&call);
                Ok(Reply::Continue)
            }
            libc::SYS_landlock_restrict_self => {
                self.has_inner_rules = true;
                Ok(Reply::Continue)
            }
            _ => self.write(&mut call, number),
        };
        call.reply(result);
    }

    fn write(&mut self, call: &mut Call, number: c_long) -> Result<Reply> {
        let Some(path_call) = PathCall::of(call, number) else {
            return metadata::change(call, number, self.layout.as_ref(), self.reporter.as_mut()).map(|()| Reply::Done);
        };
        if let PathCall::Open(arguments) = &path_call
            && arguments.only_reads()
        {
            return Ok(open_substitute(call, arguments, &self.substitutes).unwrap_or(Reply::Continue));
        }
        let reporter = self.reporter.as_mut().ok_or(Errno::NOSYS)?;
        if self.has_inner_rules {
            reporter.lose_track()?;
            call.is_left_to_kernel = true;
        }
        path_call.carry_out(call, reporter)
    }

    /// Has aforge send the signal, since the project's jobs are outside this sandbox.
    fn kill(&self, call: &Call) -> Result<()> {
        let mut target = call.argument(0) as i32;
        let signal = call.argument(1) as i32;
        if target == 0 {
            let status = call.status()?;
            let own_group = status.field("NSpgid").and_then(|ids| ids.split('\t').next()?.parse::<i32>().ok());
            target = own_group.filter(|group| *group > 1).ok_or(Errno::SRCH)?.saturating_neg();
        }
        self.aforge.ask(&SupervisorRequest::Signal { target, signal })
    }

    fn answer_connect(&mut self, call: Call) {
        match self.connections.permit(&call, &self.aforge) {
            Ok(connection) if connection.may_block() => {
                call.reply_from_thread(move |_| connection.open().map(|()| Reply::Done));
            }
            Ok(connection) => call.reply(connection.open().map(|()| Reply::Done)),
            Err(errno) => call.reply(Err(errno)),
        }
    }
}
