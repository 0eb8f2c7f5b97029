//! Answers what a supervisor cannot decide from inside its sandbox: about other runs, names and what is saved.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use aforge_core::{Network, split_port};
use aforge_inspect::parent_of;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::Serialize;

use crate::Journal;
use crate::affinity::Affinity;
use crate::jobs::{Job, JobEntry};
use crate::local_services::LocalServices;
use crate::proxy::resolve;
use crate::spec::{SupervisorRequest, receive, send};

/// Requests that are this close together are answered without a look at signals or the halt in between.
const BURST_GAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };
const LONGEST_BURST: Duration = Duration::from_millis(50);
const NAME_SERVICE_PORT: u16 = 53;
/// The search for aforge and its callers goes up at most this many processes.
const MAX_ANCESTORS: usize = 64;

/// Answers the requests of one supervisor.
pub(crate) struct Responder<'a> {
    pub socket: &'a UnixStream,
    pub entry: &'a mut JobEntry,
    pub network: &'a Network,
    pub journal: &'a mut dyn Journal,
    pub services: &'a mut LocalServices,
}

impl Responder<'_> {
    /// Answers the request that is waiting, and for one tick those that follow close behind it.
    pub(crate) fn answer_burst(&mut self) -> io::Result<()> {
        let started = Instant::now();
        let mut affinity = Affinity::default();
        // If the supervisor has gone, waiting for its report says how.
        while let Ok(request) = receive(self.socket) {
            self.answer(request, &mut affinity)?;
            let mut watched = [PollFd::new(self.socket, PollFlags::IN)];
            if started.elapsed() > LONGEST_BURST || rustix::event::poll(&mut watched, Some(&BURST_GAP)) != Ok(1) {
                break;
            }
        }
        Ok(())
    }

    fn answer(&mut self, request: SupervisorRequest, affinity: &mut Affinity) -> io::Result<()> {
        let result = match request {
            SupervisorRequest::Write { write, processor } => {
                let answer = self.journal.before(&write);
                affinity.hold_on(processor);
                return self.send(&answer);
            }
            SupervisorRequest::Checkpoint => {
                let has_open_files = self.journal.checkpoint(&self.entry.job.processes());
                return self.send(&has_open_files);
            }
            SupervisorRequest::Connecting { service } => {
                let answer = self.journal.before_connection(&service);
                return self.send(&answer);
            }
            SupervisorRequest::LostTrack if self.journal.lose_track() => Ok(()),
            SupervisorRequest::LostTrack => Err(Errno::EACCES),
            SupervisorRequest::Listening { inode, port } => self.publish_listener(inode, port),
            SupervisorRequest::MayConnect { address, listeners } => self.check_connection(address, &listeners),
            SupervisorRequest::MayUseSocket { number, .. } if belong_to_neighbours(&[number], self.entry) => Ok(()),
            SupervisorRequest::MayUseSocket { path, .. } if self.services.permits(&path) => Ok(()),
            SupervisorRequest::MayUseSocket { .. } => Err(Errno::EACCES),
            SupervisorRequest::Signal { target, signal } => send_signal(target, signal, self.entry),
        };
        self.send(&result.err().map_or(0, |errno| errno as i32))
    }

    fn send(&self, answer: &impl Serialize) -> io::Result<()> {
        send(self.socket, answer)
    }

    fn publish_listener(&mut self, inode: u64, port: u16) -> Result<(), Errno> {
        if let Err(error) = self.entry.add_listener(inode, port) {
            tracing::debug!(port, %error, "could not publish a listener, so other runs cannot reach it");
            return Err(Errno::EIO);
        }
        Ok(())
    }

    fn check_connection(&mut self, address: SocketAddr, listeners: &[u64]) -> Result<(), Errno> {
        if belong_to_neighbours(listeners, self.entry) || is_granted(address, self.network) {
            return Ok(());
        }
        // Only an address on this machine has listeners.
        if !listeners.is_empty() && self.services.permits(&format!("localhost:{}", address.port())) {
            return Ok(());
        }
        tracing::debug!(%address, "refused a direct connection");
        Err(Errno::EACCES)
    }
}

/// Returns whether there are listeners, and all of them belong to the project's other runs.
fn belong_to_neighbours(listeners: &[u64], entry: &JobEntry) -> bool {
    let theirs: Vec<u64> = entry.neighbours().flat_map(|job| job.listeners).map(|(inode, _)| inode).collect();
    !listeners.is_empty() && listeners.iter().all(|inode| theirs.contains(inode))
}

/// Returns the hosts that are open at one port, and so need no proxy.
fn hosts_with_ports(network: &Network) -> impl Iterator<Item = &String> {
    network.open.iter().filter(|host| !host.contains('*') && split_port(host).1.is_some())
}

/// Returns whether the command must be able to ask a name server, because it may reach a host directly by name.
pub(crate) fn needs_name_service(network: &Network) -> bool {
    hosts_with_ports(network).any(|host| split_port(host).0.parse::<IpAddr>().is_err())
}

/// Returns whether `address` belongs to a host that is open at that port, or to a name server that such a host needs.
fn is_granted(address: SocketAddr, network: &Network) -> bool {
    if address.port() == NAME_SERVICE_PORT && needs_name_service(network) {
        return is_name_server(address.ip());
    }
    for host in hosts_with_ports(network) {
        if split_port(host).1 != Some(address.port()) {
            continue;
        }
        if let Ok(addresses) = resolve(host, &network.open)
            && addresses.contains(&address)
        {
            return true;
        }
    }
    false
}

fn is_name_server(ip: IpAddr) -> bool {
    let settings = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let mut servers = settings.lines().filter_map(|line| line.strip_prefix("nameserver"));
    servers.any(|server| server.trim().parse() == Ok(ip))
}

/// Sends a signal to `target` as `kill(2)` would, but reaches only this command and the project's jobs.
fn send_signal(target: i32, signal: i32, entry: &JobEntry) -> Result<(), Errno> {
    let signal = if signal == 0 { None } else { Some(Signal::try_from(signal)?) };
    let mut jobs: Vec<Job> = entry.neighbours().collect();
    jobs.push(entry.job.clone());
    let mut reached_any = false;
    for job in &jobs {
        for pid in job.processes() {
            if is_targeted(pid, target) && kill(Pid::from_raw(pid), signal).is_ok() {
                reached_any = true;
            }
        }
    }
    if reached_any {
        return Ok(());
    }
    // A pattern for a job also matches the command lines of aforge and its callers. They count as not being there.
    if jobs.iter().any(|job| is_sandbox_or_ancestor(target, job)) {
        return Err(Errno::ESRCH);
    }
    if target <= 0 || parent_of(target).is_none() {
        return Err(Errno::ESRCH);
    }
    Err(Errno::EPERM)
}

/// Returns whether `kill(target, ..)` covers the process `pid`.
fn is_targeted(pid: i32, target: i32) -> bool {
    if target == -1 {
        return true;
    }
    if target >= 0 {
        return pid == target;
    }
    let Ok(group) = rustix::process::getpgid(rustix::process::Pid::from_raw(pid)) else {
        return false;
    };
    // The command chooses `target`, and the lowest `i32` has no negation.
    target.checked_neg() == Some(group.as_raw_pid())
}

fn is_sandbox_or_ancestor(pid: i32, job: &Job) -> bool {
    let ancestors = std::iter::successors(Some(job.sandbox), |child| parent_of(*child));
    ancestors.take(MAX_ANCESTORS).any(|ancestor| ancestor == pid)
}
