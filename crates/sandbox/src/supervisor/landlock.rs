//! Builds the Landlock rules. They only ever allow, so a path is kept back by allowing everything around it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::IsTerminal;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aforge_core::Tier;
use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, NetPort, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetError, Scope,
};
use rustix::fs::{FileType, Mode, OFlags, RawDir};

use crate::SandboxSpec;
use crate::spec::Reach;

/// The rights of this Landlock version are used. An older kernel enforces those that it has.
const VERSION: ABI = ABI::V9;
const PIN: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
const LISTING_BYTES: usize = 8192;
const HARMLESS_DEVICES: [&str; 8] = ["null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts"];
/// Isolated code can read these paths and no others.
const SYSTEM_PATHS: [&str; 14] = [
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
    "/usr/share",
    "/usr/local/bin",
    "/usr/local/lib",
    "/lib",
    "/lib64",
    "/nix/store",
    "/etc/ld.so.cache",
    "/etc/ssl/openssl.cnf",
    "/etc/pki/tls/openssl.cnf",
    "/dev/null",
    "/dev/urandom",
];

/// Builds the rules for reading and writing files. A supervisor that writes for the command is held to them too.
pub(super) fn file_rules(spec: &SandboxSpec) -> Result<RulesetCreated, RulesetError> {
    let mut rules = Ruleset::default().handle_access(AccessFs::from_all(VERSION) & !AccessFs::ResolveUnix)?.create()?;
    let read = AccessFs::ReadFile | AccessFs::Execute;
    let write = AccessFs::from_write(VERSION) & !(AccessFs::ResolveUnix | AccessFs::MakeChar | AccessFs::MakeBlock);
    let layout = &spec.layout;
    // Under bubblewrap, mounts do the freezing, and hide all but what is private.
    let mut hidden = layout.private.clone();
    let mut frozen: &[PathBuf] = &[];
    if spec.tier != Tier::Bubblewrap {
        hidden.extend(layout.hidden.iter().chain(&layout.forbidden).cloned());
        hidden.push("/dev".into());
        frozen = &layout.frozen;
    }

    if spec.is_isolated {
        for path in SYSTEM_PATHS {
            allow(&mut rules, Path::new(path), read | AccessFs::ReadDir)?;
        }
        return Ok(rules);
    }
    allow(&mut rules, Path::new("/"), AccessFs::ReadDir.into())?;
    allow_around(&mut rules, Path::new("/"), &hidden, read)?;
    for path in layout.writable.iter().chain(&layout.spare_scratch) {
        allow_around(&mut rules, path, frozen, write)?;
        if path.starts_with("/dev") {
            allow_around(&mut rules, path, &hidden, read)?;
        }
    }
    for path in &layout.readable {
        allow_around(&mut rules, path, &hidden, read)?;
    }
    for path in &layout.revealed {
        allow(&mut rules, path, read)?;
    }

    let device = AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::Truncate | AccessFs::IoctlDev;
    for name in HARMLESS_DEVICES {
        allow(&mut rules, &Path::new("/dev").join(name), device)?;
    }
    // `/dev/stderr` and its like open the caller's terminal again.
    for stream in [std::io::stdin().as_fd(), std::io::stdout().as_fd(), std::io::stderr().as_fd()] {
        if stream.is_terminal() {
            (&mut rules).add_rule(PathBeneath::new(stream, device))?;
        }
    }
    Ok(rules)
}

/// Builds the rules for signals, ports and sockets. They are the command's alone, and so also put the supervisor out of
/// its reach.
pub(super) fn process_rules(spec: &SandboxSpec) -> Result<RulesetCreated, RulesetError> {
    let mut ruleset =
        Ruleset::default().handle_access(AccessFs::ResolveUnix | AccessFs::Refer)?.scope(Scope::from_all(VERSION))?;
    let ports = allowed_ports(&spec.reach);
    if ports.is_some() {
        ruleset = ruleset.handle_access(AccessNet::ConnectTcp)?;
    }
    let mut rules = ruleset.create()?;
    for port in ports.unwrap_or_default() {
        (&mut rules).add_rule(NetPort::new(port, AccessNet::ConnectTcp))?;
    }
    // Every ruleset forbids moving a file to another folder unless it says otherwise.
    allow(&mut rules, Path::new("/"), AccessFs::Refer.into())?;
    if !spec.is_isolated {
        for path in &spec.reach.sockets {
            allow(&mut rules, path, AccessFs::ResolveUnix.into())?;
        }
    }
    Ok(rules)
}

/// Returns the only TCP ports that the command may connect to, or `None` if it is not limited to certain ports.
///
/// These bind only where the supervisor cannot make the command's connections for it.
fn allowed_ports(reach: &Reach) -> Option<Vec<u16>> {
    if reach.remote {
        return None;
    }
    let mut ports = Vec::new();
    for granted in &reach.local_ports {
        // A grant that names no port opens them all.
        ports.push((*granted)?);
    }
    ports.extend(reach.proxy_port.into_iter().chain(reach.broker_port));
    Some(ports)
}

/// Allows all of `folder` but the holes strictly beneath it. What is made later beside a hole is not covered.
fn allow_around(
    rules: &mut RulesetCreated,
    folder: &Path,
    holes: &[PathBuf],
    access: BitFlags<AccessFs>,
) -> Result<(), RulesetError> {
    let beneath: Vec<PathBuf> =
        holes.iter().filter(|hole| hole.starts_with(folder) && *hole != folder).cloned().collect();
    if beneath.is_empty() {
        return allow(rules, folder, access);
    }
    // A folder that cannot be listed is still passed through on the way to a hole's neighbours.
    let on_the_way: BTreeSet<&OsStr> =
        beneath.iter().filter_map(|hole| hole.strip_prefix(folder).ok()?.iter().next()).collect();
    for entry in on_the_way.iter().map(|name| folder.join(name)).filter(|entry| !beneath.contains(entry)) {
        allow_around(rules, &entry, &beneath, access)?;
    }
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let Ok(handle) = rustix::fs::open(folder, flags, Mode::empty()) else { return Ok(()) };
    let mut buffer = vec![MaybeUninit::uninit(); LISTING_BYTES];
    let mut listing = RawDir::new(&handle, &mut buffer);
    while let Some(Ok(entry)) = listing.next() {
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let is_neighbour = name != "." && name != ".." && !on_the_way.contains(name);
        // A rule on a symlink gives nothing, and `PathBeneath` drops for itself the rights that a file cannot have.
        if is_neighbour
            && entry.file_type() != FileType::Symlink
            && let Ok(file) = rustix::fs::openat(&handle, entry.file_name(), PIN, Mode::empty())
        {
            rules.add_rule(PathBeneath::new(file, access))?;
        }
    }
    Ok(())
}

/// A path that has gone gets no right. Nor does a symlink: its target has its own.
fn allow(rules: &mut RulesetCreated, path: &Path, access: BitFlags<AccessFs>) -> Result<(), RulesetError> {
    let Ok(file) = rustix::fs::open(path, PIN, Mode::empty()) else {
        return Ok(());
    };
    let Ok(status) = rustix::fs::fstat(&file) else {
        return Ok(());
    };
    if FileType::from_raw_mode(status.st_mode) != FileType::Symlink {
        rules.add_rule(PathBeneath::new(file, access))?;
    }
    Ok(())
}
