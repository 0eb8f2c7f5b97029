//! Finds out what is committed upstream. That is no secret, and masking it would spoil what an agent reads and edits.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Stdio;

use aforge_core::{PublicValues, Secrets, may_be_secret, shape_markers};
use aforge_inspect::{HostEnv, Project, bytes_up_to};

use crate::plain_git::PlainGit;

/// The default branches come first, and then those that changed last.
const MAX_BRANCHES: usize = 4;
const MAX_ANSWER_BYTES: u64 = 64 << 20;
const MAX_FILE_BYTES: u64 = 1 << 20;

/// A repository's remote-tracking branches.
struct Upstream {
    git: PlainGit,
    tips: Vec<String>,
}

impl Upstream {
    /// `own` holds the work tree's `HEAD`, and `common` the refs and the objects.
    fn of(own: &Path, common: &Path, state: &Path) -> io::Result<Self> {
        let mut upstream = Self { git: PlainGit::new(common, state)?.with_remote_refs(common)?, tips: Vec::new() };
        let listed = upstream.ask(
            &["for-each-ref", "--sort=-committerdate", "--format=%(objectname) %(refname)", "refs/remotes"],
            b"",
        )?;
        let listed = String::from_utf8_lossy(&listed);
        let head = String::from_utf8_lossy(&bytes_up_to(&own.join("HEAD"), 4096).unwrap_or_default()).into_owned();
        let current = head.trim().strip_prefix("ref: refs/heads").unwrap_or("/HEAD");
        let mut branches: Vec<(&str, &str)> = listed.lines().filter_map(|line| line.split_once(' ')).collect();
        branches.sort_by_key(|(_, name)| ![current, "/HEAD", "/main", "/master"].iter().any(|end| name.ends_with(end)));
        for (id, _) in branches {
            if upstream.tips.len() < MAX_BRANCHES && upstream.tips.iter().all(|tip| tip != id) {
                upstream.tips.push(id.to_owned());
            }
        }
        Ok(upstream)
    }

    /// Runs git with `input`, and returns the start of what it prints.
    fn ask(&self, arguments: &[&str], input: &[u8]) -> io::Result<Vec<u8>> {
        let mut command = self.git.command();
        let mut git = command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (mut stdin, stdout) = git.stdin.take().zip(git.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        let mut answer = Vec::new();
        std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            stdout.take(MAX_ANSWER_BYTES).read_to_end(&mut answer)
        })?;
        git.wait()?;
        Ok(answer)
    }

    /// Returns the contents of the files in which `git grep` finds any of the `needles`.
    fn files_with<'a>(&self, needles: impl Iterator<Item = &'a str>) -> io::Result<Vec<u8>> {
        if self.tips.is_empty() {
            return Ok(Vec::new());
        }
        let mut arguments = vec!["grep", "-I", "-l", "-z", "-F", "-f", "-"];
        arguments.extend(self.tips.iter().map(String::as_str));
        let names = self.ask(&arguments, needles.collect::<Vec<_>>().join("\n").as_bytes())?;
        let names = names.split(|byte| *byte == 0).filter(|name| !name.is_empty() && !name.contains(&b'\n'));
        self.ask(&["cat-file", "--batch"], &names.flat_map(|name| [name, b"\n"].concat()).collect::<Vec<_>>())
    }
}

/// Returns the search for public values in the project's repository, if it has one.
pub(super) fn public_values(host_env: &HostEnv) -> Option<PublicValues> {
    let folders = host_env.project.as_ref()?.git.as_ref()?;
    let folders = folders.clone();
    let state = host_env.own.first()?.clone();
    Some(Box::new(move |secrets: &Secrets| {
        let known = secrets.known().iter().filter(|secret| may_be_secret(&secret.value));
        let lines =
            known.filter_map(|secret| secret.value.lines().find(|line| line.len() >= 8 && !line.starts_with("-----")));
        match Upstream::of(&folders.own, &folders.common, &state)
            .and_then(|upstream| upstream.files_with(lines.chain(shape_markers().map(|it| -> &str { it }))))
        {
            Ok(text) => values_in(&text, secrets),
            Err(error) => {
                tracing::debug!(%error, "could not tell what is upstream, so every secret stays one");
                HashSet::new()
            }
        }
    }))
}

/// A value that also has a token's shape is found both ways, and must be spared both ways.
fn values_in(text: &[u8], secrets: &Secrets) -> HashSet<Vec<u8>> {
    let shapes = Secrets::default();
    secrets.find(text).iter().chain(&shapes.find(text)).map(|found| found.value_in(text)).collect()
}

/// Says whether the file at `path` is tracked, and is just as one of the remote-tracking branches has it.
pub(crate) fn is_upstream(host_env: &HostEnv, path: &Path) -> bool {
    let Some(project @ Project { git: Some(folders), .. }) = &host_env.project else { return false };
    let Ok(relative) = path.strip_prefix(&project.root) else { return false };
    let Some(state) = host_env.own.first() else { return false };
    if !project.tracks(path) {
        return false;
    }
    let (Some(on_disk), Ok(upstream)) =
        (bytes_up_to(path, MAX_FILE_BYTES), Upstream::of(&folders.own, &folders.common, state))
    else {
        return false;
    };
    let as_unix = |bytes: &[u8]| String::from_utf8_lossy(bytes).replace("\r\n", "\n");
    let relative = String::from_utf8_lossy(relative.as_os_str().as_bytes());
    upstream.tips.iter().any(|tip| {
        let committed = upstream.ask(&["cat-file", "blob", &format!("{tip}:{relative}")], b"");
        committed.is_ok_and(|committed| as_unix(&committed) == as_unix(&on_disk))
    })
}
