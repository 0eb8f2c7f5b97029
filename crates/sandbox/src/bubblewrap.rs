//! Sets up the mounts and namespaces of the strongest tier.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};

use aforge_core::Digest;

use crate::layout::is_under_any;
use crate::{Layout, OLDEST_LANDLOCK_THAT_MOVES, Overlay, SandboxSpec, landlock_version};

/// The search path is not used, since a governed command may be able to write to a folder on it.
const PLACES: [&str; 4] = ["/usr/bin/bwrap", "/usr/local/bin/bwrap", "/bin/bwrap", "/run/current-system/sw/bin/bwrap"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Mount {
    Writable,
    ReadOnly,
    Hidden,
    Forbidden,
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

/// Builds bubblewrap's command line, up to the program that it will start.
pub(crate) fn command(spec: &SandboxSpec) -> std::io::Result<Command> {
    let program = program().ok_or(std::io::ErrorKind::NotFound)?;
    let mut command = base(program, spec.observes);
    let mounts = mounts(&spec.layout);
    for Overlay { lower, upper, work } in &spec.layout.overlays {
        command.arg("--overlay-src").arg(lower).arg("--overlay").args([upper, work, lower]);
    }
    if spec.layout.is_throw_away {
        command.arg("--unshare-net");
    }
    for (path, mount) in &mounts {
        match mount {
            Mount::Hidden if path.is_dir() => command.arg("--tmpfs").arg(path),
            Mount::Hidden => command.args(["--dev-bind", "/dev/null"]).arg(path),
            Mount::Forbidden if path.is_dir() => command.args(["--perms", "000", "--tmpfs"]).arg(path),
            // An ordinary mount takes no devices, so this cannot be opened.
            Mount::Forbidden => command.args(["--ro-bind", "/dev/null"]).arg(path),
            Mount::ReadOnly => command.arg("--ro-bind").args([path, path]),
            Mount::Writable if path.starts_with("/dev") => command.arg("--dev-bind").args([path, path]),
            Mount::Writable => command.arg("--bind").args([path, path]),
        };
    }
    for (file, copy) in &spec.layout.substitutes {
        command.arg("--ro-bind").args([copy, file]);
    }
    // Each remount takes a while, and is needed only where Landlock would let the command write.
    let has_landlock = landlock_version() >= OLDEST_LANDLOCK_THAT_MOVES;
    for (path, mount) in &mounts {
        let is_exposed = !has_landlock || is_under_any(path, &spec.layout.writable);
        if (*mount == Mount::Forbidden || (*mount == Mount::Hidden && is_exposed)) && path.is_dir() {
            command.arg("--remount-ro").arg(path);
        }
    }
    command.args(["--chdir", "/", "--"]);
    Ok(command)
}

/// Returns the mounts in the order of their paths, which puts each after those above it.
fn mounts(layout: &Layout) -> BTreeMap<&Path, Mount> {
    let kinds = [
        (&layout.revealed, Mount::ReadOnly),
        (&layout.frozen, Mount::ReadOnly),
        (&layout.writable, Mount::Writable),
        (&layout.forbidden, Mount::Forbidden),
        (&layout.hidden, Mount::Hidden),
    ];
    // When a path is listed twice, the later kind wins.
    let mut wanted: BTreeMap<&Path, Mount> = BTreeMap::new();
    for (paths, mount) in kinds {
        if layout.is_throw_away && mount == Mount::Writable {
            continue;
        }
        for path in paths {
            wanted.insert(path, mount);
        }
    }
    let mut mounts = BTreeMap::new();
    for (path, mount) in wanted {
        let above = path.ancestors().skip(1).find_map(|folder| Some((folder, *mounts.get(folder)?)));
        if let Some((outer_path, outer_mount)) = above {
            // A mount point cannot be renamed or removed, so none is made without need.
            if outer_mount == mount {
                continue;
            }
            // For the same reason the folders between become mount points: renaming one would carry this path away.
            // Git's hooks are left out, since `.git` must share a mount with the work tree. The check on protected
            // paths covers them.
            if outer_mount == Mount::Writable && !path.ends_with(".git/hooks") {
                for folder in path.ancestors().skip(1).take_while(|folder| *folder != outer_path) {
                    mounts.insert(folder, Mount::Writable);
                }
            }
        }
        mounts.insert(path, mount);
    }
    mounts
}

/// Returns the reason why bubblewrap does not work here, or `None` if it works.
///
/// Bubblewrap is tried unless the file `cache` holds the result of a trial in the same circumstances.
pub(crate) fn obstacle(cache: &Path) -> Option<String> {
    let Some(program) = program() else {
        return Some("bubblewrap is not installed".to_owned());
    };
    let key = cache_key(program);
    if let Ok(text) = std::fs::read_to_string(cache)
        && let Some(line) = text.strip_prefix(key.as_str())
        && let Some(problem) = line.strip_suffix('\n')
    {
        tracing::debug!(?cache, problem, "used the cached result of trying bubblewrap");
        if problem.is_empty() {
            return None;
        }
        return Some(problem.to_owned());
    }
    let problem = run_trial(program);
    tracing::debug!(?program, ?problem, "tried bubblewrap");
    // Without the cache the next run only takes longer.
    if let Err(error) = std::fs::write(cache, format!("{key}{}\n", problem.as_deref().unwrap_or_default())) {
        tracing::debug!(?cache, %error, "could not cache the result of trying bubblewrap");
    }
    problem
}

/// Runs an empty script under bubblewrap, and returns what went wrong, if anything did.
fn run_trial(program: &Path) -> Option<String> {
    let mut command = base(program, false);
    command.args(["--", "/bin/sh", "-c", ""]).env_clear().stdin(Stdio::null());
    let trial = match command.output() {
        Ok(trial) => trial,
        Err(error) => return Some(format!("bubblewrap does not start ({error})")),
    };
    if trial.status.success() {
        return None;
    }
    Some(format!("bubblewrap does not work here ({})", String::from_utf8_lossy(&trial.stderr).trim()))
}

/// Returns a digest of the circumstances that can change whether bubblewrap works.
fn cache_key(program: &Path) -> Digest {
    let files = [
        "/proc/sys/kernel/random/boot_id",
        "/proc/self/uid_map",
        "/proc/self/attr/current",
        "/proc/sys/user/max_user_namespaces",
    ];
    let read = |file| std::fs::read_to_string(file).unwrap_or_default();
    let facts = files.map(read);
    let status = read("/proc/self/status");
    let confinement: String = status
        .lines()
        .filter(|line| ["Uid", "CapEff", "NoNewPrivs", "Seccomp"].iter().any(|name| line.starts_with(name)))
        .collect();
    let installed = program.metadata().and_then(|file| file.modified()).ok();
    Digest::of_bytes(format!("{facts:?}{confinement}{installed:?}").as_bytes())
}
