//! The mounts and namespaces of the strongest tier.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};

use aforge_core::Digest;

use crate::{Layout, Overlay, SandboxSpec};

/// The search path is not used, since a governed command may be able to write to a folder on it.
const PLACES: [&str; 4] = ["/usr/bin/bwrap", "/usr/local/bin/bwrap", "/bin/bwrap", "/run/current-system/sw/bin/bwrap"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Mount {
    Writable,
    ReadOnly,
    Hidden,
}

fn program() -> Option<&'static Path> {
    PLACES.iter().map(Path::new).find(|path| path.is_file())
}

#[expect(clippy::disallowed_methods, reason = "this starts the sandbox itself")]
fn base(program: &Path, observes: bool) -> Command {
    let mut command = Command::new(program);
    command.args(["--ro-bind", "/", "/", "--dev", "/dev", "--unshare-ipc", "--cap-drop", "ALL"]);
    if !observes {
        command.args(["--unshare-pid", "--as-pid-1", "--proc", "/proc"]);
    }
    command
}

/// The command line up to the program that it will start.
pub(crate) fn command(spec: &SandboxSpec) -> std::io::Result<Command> {
    let mut command = base(program().ok_or(std::io::ErrorKind::NotFound)?, spec.observes);
    let mounts = mounts(&spec.layout);
    for Overlay { lower, upper, work } in &spec.layout.overlays {
        command.arg("--overlay-src").arg(lower).arg("--overlay").args([upper, work, lower]);
    }
    command.args(spec.layout.is_throw_away.then_some("--unshare-net"));
    for (path, mount) in &mounts {
        match mount {
            Mount::Hidden if path.is_dir() => command.arg("--tmpfs").arg(path),
            Mount::Hidden => command.args(["--dev-bind", "/dev/null"]).arg(path),
            Mount::ReadOnly => command.arg("--ro-bind").args([path, path]),
            Mount::Writable if path.starts_with("/dev") => command.arg("--dev-bind").args([path, path]),
            Mount::Writable => command.arg("--bind").args([path, path]),
        };
    }
    for (path, _) in mounts.iter().filter(|(path, mount)| **mount == Mount::Hidden && path.is_dir()) {
        command.arg("--remount-ro").arg(path);
    }
    command.args(["--chdir", "/", "--"]);
    Ok(command)
}

/// In the order of their paths, which puts each after those above it.
fn mounts(layout: &Layout) -> BTreeMap<&Path, Mount> {
    let kinds = [
        (&layout.revealed, Mount::ReadOnly),
        (&layout.frozen, Mount::ReadOnly),
        (&layout.writable, Mount::Writable),
        (&layout.hidden, Mount::Hidden),
    ];
    let kinds = kinds.into_iter().filter(|(_, mount)| !(layout.is_throw_away && *mount == Mount::Writable));
    let wanted: BTreeMap<&Path, Mount> =
        kinds.flat_map(|(paths, mount)| paths.iter().map(move |path| (path.as_path(), mount))).collect();
    let mut mounts = BTreeMap::new();
    for (path, mount) in wanted {
        let above = path.ancestors().skip(1).find_map(|folder| Some((folder, *mounts.get(folder)?)));
        match above {
            // A mount point cannot be renamed or removed, so none is made without need.
            Some((_, same)) if same == mount => continue,
            // For the same reason the folders between become mount points: renaming one would carry this path away.
            // Git's hooks are left out, since `.git` must share a mount with the work tree; the guard covers them.
            Some((writable, Mount::Writable)) if !path.ends_with(".git/hooks") => {
                mounts.extend(
                    path.ancestors()
                        .skip(1)
                        .take_while(|folder| *folder != writable)
                        .map(|folder| (folder, Mount::Writable)),
                );
            }
            _ => {}
        }
        mounts.insert(path, mount);
    }
    mounts
}

/// Tries bubblewrap, unless `memo` holds the result of a trial in the same circumstances.
pub(crate) fn obstacle(memo: &Path) -> Option<String> {
    let Some(program) = program() else { return Some("bubblewrap is not installed".to_owned()) };
    let circumstances = circumstances(program);
    let remembered = std::fs::read_to_string(memo)
        .ok()
        .and_then(|text| Some(text.strip_prefix(circumstances.as_str())?.strip_suffix('\n')?.to_owned()));
    let problem = remembered.unwrap_or_else(|| {
        let problem =
            match base(program, false).args(["--", "/bin/sh", "-c", ""]).env_clear().stdin(Stdio::null()).output() {
                Ok(trial) if trial.status.success() => String::new(),
                Ok(trial) => {
                    format!("bubblewrap does not work here ({})", String::from_utf8_lossy(&trial.stderr).trim())
                }
                Err(error) => format!("bubblewrap does not start ({error})"),
            };
        // Without the memo the next run only takes longer.
        let _ = std::fs::write(memo, format!("{circumstances}{problem}\n"));
        problem
    });
    Some(problem).filter(|problem| !problem.is_empty())
}

fn circumstances(program: &Path) -> Digest {
    let files = [
        "/proc/sys/kernel/random/boot_id",
        "/proc/self/uid_map",
        "/proc/self/attr/current",
        "/proc/sys/user/max_user_namespaces",
    ];
    let read = |file| std::fs::read_to_string(file).unwrap_or_default();
    let (facts, status) = (files.map(read), read("/proc/self/status"));
    let confinement: String = status
        .lines()
        .filter(|line| ["Uid", "CapEff", "NoNewPrivs", "Seccomp"].iter().any(|name| line.starts_with(name)))
        .collect();
    let installed = program.metadata().and_then(|file| file.modified()).ok();
    Digest::of_bytes(format!("{facts:?}{confinement}{installed:?}").as_bytes())
}
