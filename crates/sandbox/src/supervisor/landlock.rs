//! The Landlock rules. They only ever allow, so a path is kept back by allowing everything around it.

use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use aforge_core::Tier;
use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, NetPort, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetError, Scope,
};
use rustix::fs::{FileType, Mode, OFlags};

use crate::SandboxSpec;

/// The newest version whose rights are used. An older kernel enforces those that it has.
const VERSION: ABI = ABI::V9;
const HARMLESS_DEVICES: [&str; 8] = ["null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts"];
/// All that isolated code can read.
const SYSTEMS_OWN: [&str; 14] = [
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

pub(super) fn rules(spec: &SandboxSpec) -> Result<RulesetCreated, RulesetError> {
    let mut ruleset = Ruleset::default().handle_access(AccessFs::from_all(VERSION))?.scope(Scope::from_all(VERSION))?;
    // These bind only where the supervisor cannot make the command's connections for it.
    let ports: Option<Vec<u16>> =
        spec.reach.local_ports.iter().copied().chain(spec.reach.proxy_port.map(Some)).collect();
    let ports = ports.filter(|_| !spec.reach.remote);
    if ports.is_some() {
        ruleset = ruleset.handle_access(AccessNet::ConnectTcp)?;
    }
    let mut rules = ruleset.create()?;
    for port in ports.into_iter().flatten() {
        (&mut rules).add_rule(NetPort::new(port, AccessNet::ConnectTcp))?;
    }
    let read = AccessFs::ReadFile | AccessFs::Execute;
    let write = AccessFs::from_write(VERSION) & !(AccessFs::ResolveUnix | AccessFs::MakeChar | AccessFs::MakeBlock);
    let layout = &spec.layout;
    // Under bubblewrap, mounts do the hiding and the freezing.
    let (hidden, frozen) = match spec.tier {
        Tier::Bubblewrap => (Vec::new(), [].as_slice()),
        _ => (layout.hidden.iter().cloned().chain(["/dev".into()]).collect(), layout.frozen.as_slice()),
    };

    if spec.is_isolated {
        SYSTEMS_OWN.iter().try_for_each(|path| allow(&mut rules, Path::new(path), read | AccessFs::ReadDir))?;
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
    layout.revealed.iter().try_for_each(|path| allow(&mut rules, path, read))?;
    spec.reach.sockets.iter().try_for_each(|path| allow(&mut rules, path, AccessFs::ResolveUnix.into()))?;

    let device = AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::Truncate | AccessFs::IoctlDev;
    HARMLESS_DEVICES.iter().try_for_each(|name| allow(&mut rules, &Path::new("/dev").join(name), device))?;
    // `/dev/stderr` and its like open the caller's terminal again.
    for stream in [std::io::stdin().as_fd(), std::io::stdout().as_fd(), std::io::stderr().as_fd()] {
        if stream.is_terminal() {
            (&mut rules).add_rule(PathBeneath::new(stream, device))?;
        }
    }
    Ok(rules)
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
    let on_the_way =
        beneath.iter().filter_map(|hole| Some(folder.join(hole.strip_prefix(folder).ok()?.iter().next()?)));
    let listed = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let entries: std::collections::BTreeSet<PathBuf> = listed.chain(on_the_way).collect();
    entries
        .iter()
        .filter(|entry| !beneath.contains(entry))
        .try_for_each(|entry| allow_around(rules, entry, &beneath, access))
}

/// A path that has gone gets no right. Nor does a symlink: its target has its own.
fn allow(rules: &mut RulesetCreated, path: &Path, access: BitFlags<AccessFs>) -> Result<(), RulesetError> {
    let Ok(file) = rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) else {
        return Ok(());
    };
    let access = match rustix::fs::fstat(&file).map(|file| FileType::from_raw_mode(file.st_mode)) {
        Ok(FileType::Directory) => access,
        Ok(FileType::Symlink) | Err(_) => return Ok(()),
        Ok(_) => access & AccessFs::from_file(VERSION),
    };
    rules.add_rule(PathBeneath::new(file, access)).map(drop)
}
