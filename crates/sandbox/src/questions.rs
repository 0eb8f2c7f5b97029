//! Answers what a supervisor cannot decide from inside its sandbox: about other runs, and about names.

use std::net::{IpAddr, SocketAddr};

use aforge_core::{Network, split_port};
use aforge_inspect::parent_of;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::jobs::JobEntry;
use crate::proxy::permitted_addresses;
use crate::spec::SupervisorRequest;

const NAME_SERVICE_PORT: u16 = 53;

/// The error is what the command's system call returns.
pub(crate) fn answer(question: SupervisorRequest, entry: &mut JobEntry, network: &Network) -> Result<(), Errno> {
    match question {
        SupervisorRequest::Listening { inode, port } => entry.add_listener(inode, port).map_err(|_| Errno::EIO),
        SupervisorRequest::MayConnect { address, listeners } => {
            let theirs: Vec<u64> = entry.neighbours().flat_map(|job| job.listeners).map(|(inode, _)| inode).collect();
            let is_neighbours = !listeners.is_empty() && listeners.iter().all(|inode| theirs.contains(inode));
            (is_neighbours || is_named(address, network)).then_some(()).ok_or(Errno::EACCES)
        }
        SupervisorRequest::Signal { target, signal } => send_signal(target, signal, entry),
    }
}

/// The hosts that are open at one port, and so need no proxy.
pub(crate) fn hosts_with_ports(network: &Network) -> impl Iterator<Item = &String> {
    network.open.iter().filter(|host| !host.contains('*') && split_port(host).1.is_some())
}

/// A program can reach a host by name only if it may ask a name server.
pub(crate) fn needs_name_service(network: &Network) -> bool {
    hosts_with_ports(network).any(|host| split_port(host).0.parse::<IpAddr>().is_err())
}

fn is_named(address: SocketAddr, network: &Network) -> bool {
    if address.port() == NAME_SERVICE_PORT && needs_name_service(network) {
        let settings = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
        return settings
            .lines()
            .any(|line| line.strip_prefix("nameserver").and_then(|ip| ip.trim().parse().ok()) == Some(address.ip()));
    }
    let mut candidates = hosts_with_ports(network).filter(|host| split_port(host).1 == Some(address.port()));
    candidates.any(|host| matches!(permitted_addresses(host, &network.open), Ok(Ok(found)) if found.contains(&address)))
}

/// `target` is as for `kill(2)`, but reaches only this command and the project's jobs.
fn send_signal(target: i32, signal: i32, entry: &JobEntry) -> Result<(), Errno> {
    let signal = (signal != 0).then(|| Signal::try_from(signal)).transpose()?;
    let jobs: Vec<_> = entry.neighbours().chain([entry.job.clone()]).collect();
    let is_meant = |pid: &i32| match target {
        -1 => true,
        ..0 => rustix::process::getpgid(rustix::process::Pid::from_raw(*pid))
            .is_ok_and(|group| group.as_raw_pid() == -target),
        _ => *pid == target,
    };
    let reached = jobs
        .iter()
        .flat_map(|job| job.processes())
        .filter(is_meant)
        .filter(|pid| kill(Pid::from_raw(*pid), signal).is_ok());
    if reached.count() > 0 {
        return Ok(());
    }
    // A pattern for a job also matches the command lines of aforge and its callers. They count as not being there.
    let is_aforges = jobs
        .iter()
        .any(|job| std::iter::successors(Some(job.sandbox), |pid| parent_of(*pid)).take(64).any(|pid| pid == target));
    Err(if is_aforges || target <= 0 || parent_of(target).is_none() { Errno::ESRCH } else { Errno::EPERM })
}
