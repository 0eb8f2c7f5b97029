//! Confines the command and starts it. If any step fails, it does not start.

use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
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
use crate::{OLDEST_LANDLOCK_THAT_MOVES, SandboxSpec, sys};

/// The kernel counts threads, and the limit counts processes.
const THREADS_PER_PROCESS: u64 = 4;
/// The limit covers all of the user's threads, so it leaves room for this many more outside the sandbox.
const SPARE_THREADS: u64 = 256;
/// Each thread's stack is this large too, and counts as allocated.
const ISOLATED_STACK: u64 = 2 << 20;
/// Linux refuses a single argument longer than 128 KiB.
const MAX_ARGUMENT_LEN: usize = 120 * 1024;

/// Says which step failed, and so kept the command from starting.
#[derive(Debug, thiserror::Error)]
pub(super) enum StartError {
    #[error("could not set up the supervisor: {0}")]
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
    /// Turns the failure into a report. A program that cannot be started ends as it would in a shell.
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

/// The child sends this to say that confinement succeeded.
struct Announcement {
    listener: Option<OwnedFd>,
}

struct Confinement {
    /// The command enforces these on itself just before its program starts.
    rules: Vec<RulesetCreated>,
    /// This filter is used if the kernel gives a listener.
    mediated_filter: BpfProgram,
    /// This filter is used if the kernel gives no listener. A command whose writes must be watched has none.
    plain_filter: Option<BpfProgram>,
    max_threads: u64,
    /// Isolated code may allocate this many bytes.
    max_memory: Option<u64>,
}

/// Starts the command. Returns its process tree, and the descriptor on which its mediated system calls arrive.
pub(super) fn start(spec: &SandboxSpec) -> Result<(Tree, Option<OwnedFd>), StartError> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))
        .map_err(|error| StartError::Supervisor(error.into()))?;
    let mut confinement = None;
    if spec.tier != Tier::Uncontained {
        confinement = Some(Confinement::prepare(spec)?);
    }
    let (our_socket, childs_socket) = UnixStream::pair().map_err(StartError::Supervisor)?;
    let (mut command, _script) = command(spec).map_err(StartError::Supervisor)?;
    let confine = move || {
        let listener = match &mut confinement {
            Some(confinement) => confinement.enter()?,
            None => None,
        };
        announce(&childs_socket, listener.as_ref())?;
        SigSet::empty().thread_set_mask()?;
        Ok(())
    };
    sys::before_exec(&mut command, confine).map_err(StartError::Supervisor)?;
    let spawned = command.spawn();
    drop(command);
    let announcement = receive_announcement(&our_socket);
    let child = match spawned {
        Ok(child) => child,
        Err(source) => {
            if announcement.is_none() {
                return Err(StartError::Confine(source));
            }
            let program = spec.argv.first().cloned().unwrap_or_default();
            return Err(StartError::Program { program, source });
        }
    };
    let listener = announcement.and_then(|announcement| announcement.listener);
    Ok((Tree::new(child.id(), spec.tier), listener))
}

/// A script too long to be an argument is left in a memory file, for bash to read back.
#[expect(clippy::disallowed_methods, reason = "the supervisor is the one place where a governed command starts")]
fn command(spec: &SandboxSpec) -> io::Result<(Command, Option<std::fs::File>)> {
    let Some((program, arguments)) = spec.argv.split_first() else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let mut arguments = arguments.to_vec();
    let mut memory_file = None;
    if let [.., flag, _, script] = arguments.as_mut_slice()
        && flag == "-c"
        && script.len() > MAX_ARGUMENT_LEN
    {
        let file = crate::files::in_memory(script.as_bytes(), rustix::fs::MemfdFlags::empty())?;
        *script = format!("eval \"$(</dev/fd/{})\"", file.as_raw_fd());
        memory_file = Some(file);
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
        let writes = spec.journal.is_some();
        let mediation =
            Mediation { connections: can_take_descriptors(), metadata: spec.needs_metadata_checks(), writes };
        let mediated_filter = filter::compile(spec, mediation)?;
        let mut plain_filter = None;
        let file_rules = super::landlock::file_rules(spec)?;
        let mut rules = vec![super::landlock::process_rules(spec)?];
        if sys::landlock_version() < OLDEST_LANDLOCK_THAT_MOVES && !spec.is_isolated {
            // Bubblewrap's mounts stand alone here. The landlock tier is never used on such a kernel.
            rules.clear();
        } else if writes {
            // The command inherits these from the supervisor.
            file_rules.restrict_self()?;
        } else {
            rules.push(file_rules);
        }
        if !writes {
            plain_filter = Some(filter::compile(spec, Mediation { connections: false, metadata: false, writes })?);
        }
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
            .map_err(|error| StartError::Supervisor(error.into()))?;
        let own_threads = u64::from(spec.limits.processes).saturating_mul(THREADS_PER_PROCESS);
        let max_threads = threads_on_machine().saturating_add(SPARE_THREADS).saturating_add(own_threads);
        let max_memory = if spec.is_isolated { Some(u64::from(spec.limits.memory_mib) << 20) } else { None };
        Ok(Self { rules, mediated_filter, plain_filter, max_threads, max_memory })
    }

    /// Confines this process, and returns the seccomp listener if there is one. Runs in the child, between fork and
    /// exec.
    fn enter(&mut self) -> io::Result<Option<OwnedFd>> {
        let inherited_limit = rustix::process::getrlimit(Resource::Nproc).current.unwrap_or(u64::MAX);
        set_limit(Resource::Nproc, inherited_limit.min(self.max_threads))?;
        if let Some(bytes) = self.max_memory {
            set_limit(Resource::Data, bytes)?;
            set_limit(Resource::Stack, ISOLATED_STACK)?;
            set_limit(Resource::Core, 0)?;
            set_limit(Resource::Nofile, 64)?;
        }
        rustix::thread::set_no_new_privs(true)?;
        for rules in self.rules.drain(..) {
            rules.restrict_self().map_err(io::Error::other)?;
        }
        // Connecting, listening and changing a mode bear being done twice. The journal's writes do not.
        let may_be_interrupted = self.plain_filter.is_some() && !sys::Listener::Steady.is_known();
        let listener = if may_be_interrupted { sys::Listener::Interruptible } else { sys::Listener::Steady };
        match (sys::install_filter(&self.mediated_filter, listener), &self.plain_filter) {
            // A process can have only one listener, so a sandbox inside another gets the plain filter.
            (Err(_), Some(plain_filter)) => sys::install_filter(plain_filter, sys::Listener::None),
            (listener, _) => listener,
        }
    }
}

/// Returns how many threads exist on this machine, or a very large number if that cannot be read.
fn threads_on_machine() -> u64 {
    let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let threads = load.split(['/', ' ']).nth(4).unwrap_or_default();
    threads.parse().unwrap_or(u32::MAX.into())
}

fn set_limit(resource: Resource, max: u64) -> rustix::io::Result<()> {
    rustix::process::setrlimit(resource, Rlimit { current: Some(max), maximum: Some(max) })
}

fn drop_capabilities() -> rustix::io::Result<()> {
    let none = CapabilitySet::empty();
    rustix::thread::set_no_new_privs(true)?;
    rustix::thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
}

/// Returns whether `pidfd_getfd` works here. Docker's default seccomp profile refuses it.
fn can_take_descriptors() -> bool {
    let Ok(process) = rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty()) else {
        return false;
    };
    rustix::process::pidfd_getfd(&process, process.as_raw_fd(), PidfdGetfdFlags::empty()).is_ok()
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

/// Returns the child's announcement, or `None` if the child failed before it made one. Never waits.
fn receive_announcement(socket: &UnixStream) -> Option<Announcement> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    let received = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut attached, flags).ok()?;
    let listener = attached.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    if received.bytes != 1 {
        return None;
    }
    Some(Announcement { listener })
}
