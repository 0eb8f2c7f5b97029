//! Confines the command and starts it. If any step fails, it does not start.

use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use aforge_core::{Ending, Tier};
use landlock::RulesetCreated;
use nix::sys::signal::SigSet;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use rustix::process::{DumpableBehavior, PidfdFlags, PidfdGetfdFlags, Resource, Rlimit};
use rustix::thread::{CapabilitySet, CapabilitySets};
use seccompiler::BpfProgram;

use super::filter::{self, Mediation};
use super::tree::Tree;
use crate::spec::Report;
use crate::{SandboxSpec, sys};

/// The kernel counts threads, and the limit counts processes.
const THREADS_PER_PROCESS: u64 = 4;
/// Each thread's stack is this large too, and counts as allocated.
const ISOLATED_STACK: u64 = 2 << 20;
/// Linux refuses a single argument longer than 128 KiB.
const MAX_ARGUMENT_LEN: usize = 120 * 1024;

#[derive(Debug, thiserror::Error)]
pub(super) enum StartError {
    #[error("could not set up the warden: {0}")]
    Supervisor(io::Error),
    #[error("could not drop capabilities: {0}")]
    Capabilities(io::Error),
    #[error("could not build the Landlock rules: {0}")]
    Landlock(#[from] landlock::RulesetError),
    #[error("could not build the seccomp filter: {0}")]
    Filter(#[from] seccompiler::BackendError),
    #[error("could not confine the command: {0}")]
    Confine(io::Error),
    #[error("{program}: {source}")]
    Program { program: String, source: io::Error },
}

impl StartError {
    /// A program that cannot be started ends as it would in a shell.
    pub(super) fn into_report(self) -> Report {
        let ending = match &self {
            Self::Program { source, .. } => {
                // With no error stream there is nobody to tell, and the exit status says the same.
                let _ = writeln!(io::stderr(), "aforge: {}", self.to_string().escape_debug());
                Ending::Exited(if source.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
            }
            _ => Ending::Failed(format!("{self}; run `aforge doctor`")),
        };
        Report::new(ending)
    }
}

struct Confinement {
    rules: Option<RulesetCreated>,
    /// The filter to use if the kernel gives a listener, and the one to use if it does not.
    filters: [BpfProgram; 2],
    max_threads: u64,
    /// For isolated code, the bytes that it may allocate.
    max_memory: Option<u64>,
}

/// Returns the tree, and the descriptor on which its mediated system calls arrive.
pub(super) fn start(spec: &SandboxSpec) -> Result<(Tree, Option<OwnedFd>), StartError> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))
        .map_err(|error| StartError::Supervisor(error.into()))?;
    let mut confinement = (spec.tier != Tier::Uncontained).then(|| Confinement::prepare(spec)).transpose()?;
    let (ours, childs) = UnixStream::pair().map_err(StartError::Supervisor)?;
    let (mut command, _script) = command(spec).map_err(StartError::Supervisor)?;
    sys::before_exec(&mut command, move || {
        let listener = confinement.as_mut().map(Confinement::enter).transpose()?.flatten();
        announce(&childs, listener.as_ref())?;
        Ok(SigSet::empty().thread_set_mask()?)
    })
    .map_err(StartError::Supervisor)?;
    let child = command.spawn();
    drop(command);
    match (child, await_announcement(&ours)) {
        (Ok(child), announced) => Ok((Tree::new(child.id(), spec.tier), announced.flatten())),
        (Err(source), Some(_)) => {
            Err(StartError::Program { program: spec.argv.first().cloned().unwrap_or_default(), source })
        }
        (Err(source), None) => Err(StartError::Confine(source)),
    }
}

/// A script too long to be an argument is left in a memory file, for bash to read back.
#[expect(clippy::disallowed_methods, reason = "the warden is the one place where a governed command starts")]
fn command(spec: &SandboxSpec) -> io::Result<(Command, Option<std::fs::File>)> {
    let (program, mut arguments) =
        spec.argv.split_first().map(|(first, rest)| (first, rest.to_vec())).ok_or(io::ErrorKind::InvalidInput)?;
    let mut memory_file = None;
    if let [.., flag, _, script] = arguments.as_mut_slice()
        && flag == "-c"
        && script.len() > MAX_ARGUMENT_LEN
    {
        let file = memory_file
            .insert(std::fs::File::from(rustix::fs::memfd_create("script", rustix::fs::MemfdFlags::empty())?));
        file.write_all(script.as_bytes())?;
        *script = format!("eval \"$(</dev/fd/{})\"", std::os::fd::AsRawFd::as_raw_fd(file));
    }
    let mut command = Command::new(program);
    command.args(arguments).current_dir(&spec.cwd).env_clear().envs(spec.env.iter().cloned());
    if !spec.has_terminal {
        command.process_group(0);
    }
    Ok((command, memory_file))
}

impl Confinement {
    fn prepare(spec: &SandboxSpec) -> Result<Self, StartError> {
        // The supervisor acts for the command in some calls, so it must be able to do no more than the command could.
        drop_capabilities().map_err(|error| StartError::Capabilities(error.into()))?;
        let mediation = Mediation {
            connections: can_take_descriptors(),
            metadata: spec.tier == Tier::Landlock || rustix::process::geteuid().is_root(),
        };
        let filters = [
            filter::compile(spec, mediation)?,
            filter::compile(spec, Mediation { connections: false, metadata: false })?,
        ];
        let rules = Some(super::landlock::rules(spec)?);
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
            .map_err(|error| StartError::Supervisor(error.into()))?;
        let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
        let running: u64 =
            load.split(['/', ' ']).nth(4).and_then(|tasks| tasks.parse().ok()).unwrap_or(u32::MAX.into());
        Ok(Self {
            rules,
            filters,
            max_memory: spec.is_isolated.then(|| u64::from(spec.limits.memory_mib) << 20),
            max_threads: running + 256 + u64::from(spec.limits.processes) * THREADS_PER_PROCESS,
        })
    }

    /// Runs in the child, between fork and exec.
    fn enter(&mut self) -> io::Result<Option<OwnedFd>> {
        let max = Some(rustix::process::getrlimit(Resource::Nproc).current.unwrap_or(u64::MAX).min(self.max_threads));
        rustix::process::setrlimit(Resource::Nproc, Rlimit { current: max, maximum: max })?;
        if let Some(bytes) = self.max_memory {
            for (resource, max) in [
                (Resource::Data, bytes),
                (Resource::Stack, ISOLATED_STACK),
                (Resource::Core, 0),
                (Resource::Nofile, 64),
            ] {
                rustix::process::setrlimit(resource, Rlimit { current: Some(max), maximum: Some(max) })?;
            }
        }
        rustix::thread::set_no_new_privs(true)?;
        self.rules.take().ok_or(io::ErrorKind::InvalidInput)?.restrict_self().map_err(io::Error::other)?;
        // A process can have only one listener, so a sandbox inside another gets the plain filter.
        let [mediated, plain] = &self.filters;
        sys::install_filter(mediated, true).or_else(|_| sys::install_filter(plain, false))
    }
}

fn drop_capabilities() -> rustix::io::Result<()> {
    let none = CapabilitySet::empty();
    rustix::thread::set_no_new_privs(true)?;
    rustix::thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
}

/// Docker's default seccomp profile refuses this call.
fn can_take_descriptors() -> bool {
    let process = rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty());
    process.is_ok_and(|process| {
        rustix::process::pidfd_getfd(&process, std::os::fd::AsRawFd::as_raw_fd(&process), PidfdGetfdFlags::empty())
            .is_ok()
    })
}

/// Tells the supervisor that confinement succeeded, and hands it the listener.
fn announce(socket: &UnixStream, listener: Option<&OwnedFd>) -> io::Result<()> {
    let descriptors: Vec<_> = listener.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut attached, SendFlags::empty())?;
    Ok(())
}

fn await_announcement(socket: &UnixStream) -> Option<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    let received = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut attached, flags).ok()?;
    let listener = attached.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    (received.bytes == 1).then_some(listener)
}
