//! Finds a server's own programs, and runs them in a sandbox that reaches that server and nothing else.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, ChildStdout};
use std::time::Duration;

use aforge_core::{Ending, Tier};
use aforge_inspect::{ServerKind, real_path};
use aforge_sandbox::{Tool, ToolInput, ToolResult, User};
use aforge_snapshot::SnapshotError;

use crate::listeners::FoundServer;
use crate::logins::Login;
use crate::{DatabaseError, Databases};

/// A dump or a restore is stopped after this long, and a query after the shorter time.
pub(crate) const LONG_TIMEOUT: Duration = Duration::from_secs(3600);
pub(crate) const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
/// Debian and Red Hat keep each version's programs in a folder of its own.
const VERSIONED_FOLDERS: [&str; 2] = ["/usr/lib/postgresql/*/bin", "/usr/pgsql-*/bin"];

/// The programs for one server, and the login that they use.
pub(crate) struct Tools<'a> {
    pub databases: &'a Databases<'a>,
    pub login: &'a Login,
    pub client: PathBuf,
    pub dumper: PathBuf,
}

/// One run of a program.
#[derive(Default)]
pub(crate) struct Invocation<'a> {
    pub program: PathBuf,
    pub arguments: Vec<String>,
    pub variables: Vec<(&'a str, String)>,
    pub service: Option<&'a str>,
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    pub timeout: Duration,
}

impl<'a> Tools<'a> {
    /// The programs get the password and vouch for the checkpoint, so none is taken from where a command can write,
    /// unless the server is a command's too.
    pub(crate) fn find(
        databases: &'a Databases<'a>,
        found: &FoundServer,
        login: &'a Login,
        major_version: u32,
    ) -> Result<Self, DatabaseError> {
        let host_env = databases.host_env;
        let project = host_env.project.iter().flat_map(|project| project.folders()).map(Path::to_owned);
        let writable = project.chain(host_env.scratch.iter().cloned()).chain([host_env.run_cache()]).collect();
        let user = User::new(host_env.home.clone(), None, writable);
        let mut folders = Vec::from_iter(found.program_folder.clone().filter(|_| !found.is_forwarded));
        let pairs: &[[&str; 2]] = match found.server.kind {
            ServerKind::Postgres => &[["psql", "pg_dump"]],
            ServerKind::Mysql => &[["mariadb", "mariadb-dump"], ["mysql", "mysqldump"]],
        };
        if found.server.kind == ServerKind::Postgres {
            folders.extend(versioned_folders(major_version));
        }
        folders.extend(user.search_path());

        // Debian's wrapper would choose one of the versioned folders, and those that are new enough came first.
        let is_usable = |program: &PathBuf| {
            program.is_file()
                && (found.is_sandboxed || !user.is_writable(program))
                && !real_path(program).ends_with("pg_wrapper")
        };
        for folder in &folders {
            for [client, dumper] in pairs.iter().map(|names| names.map(|name| folder.join(name))) {
                if is_usable(&client) && is_usable(&dumper) {
                    return Ok(Self { databases, login, client, dumper });
                }
            }
        }
        Err(DatabaseError::obstacle(match found.server.kind {
            ServerKind::Postgres => format!("pg_dump and psql of version {major_version} or later are not installed"),
            ServerKind::Mysql => "mysqldump and mysql are not installed".to_owned(),
        }))
    }
}

/// Returns the folders of this version of PostgreSQL and of later ones, oldest first.
fn versioned_folders(major_version: u32) -> Vec<PathBuf> {
    let mut folders: Vec<(u32, PathBuf)> = Vec::new();
    for folder in VERSIONED_FOLDERS.iter().filter_map(|pattern| glob::glob(pattern).ok()).flatten().flatten() {
        let version = folder.to_string_lossy().split(['/', '-']).find_map(|part| part.parse().ok());
        folders.extend(version.filter(|version| *version >= major_version).map(|version| (version, folder)));
    }
    folders.sort();
    folders.into_iter().map(|(_, folder)| folder).collect()
}

impl Databases<'_> {
    /// Runs a program to its end. If it fails, the error has its own words.
    pub(crate) fn run<T>(
        &self,
        invocation: Invocation<'_>,
        feed: impl FnOnce(&mut ChildStdin) -> io::Result<()> + Send,
        read: impl FnOnce(ChildStdout) -> io::Result<T>,
    ) -> Result<T, DatabaseError> {
        let Invocation { program, arguments, variables, service, mut readable, writable, timeout } = invocation;
        let tier = self.setup.sandbox.tier().map_err(DatabaseError::obstacle)?;
        if tier == Tier::Uncontained {
            return Err(DatabaseError::obstacle("there is no sandbox to run the database's tools in"));
        }
        // A program that is installed in the home has its libraries beside its own folder.
        for file in [program.clone(), real_path(&program)] {
            let is_own_prefix = |prefix: &&Path| self.host_env.own.iter().all(|own| !own.starts_with(prefix));
            let prefix =
                file.parent().filter(|folder| folder.ends_with("bin")).and_then(Path::parent).filter(is_own_prefix);
            readable.push(prefix.unwrap_or(&file).to_owned());
        }
        let mut env: Vec<(OsString, OsString)> =
            vec![("HOME".into(), "/nonexistent".into()), ("PATH".into(), "/usr/bin:/bin".into())];
        env.extend(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
        let argv = [program.to_string_lossy().into_owned()].into_iter().chain(arguments).collect();
        let tool =
            Tool::new(ToolInput { argv, env, tier, host_env: self.host_env, readable, writable, service, timeout });

        let name = program.file_name().unwrap_or_default().to_string_lossy();
        let failed = |cause: &dyn std::fmt::Display| DatabaseError::obstacle(format!("{name} failed: {cause}"));
        let ToolResult { ending, stderr, output } = tool.run(feed, read).map_err(|error| failed(&error))?;
        match (ending, output) {
            (_, Err(error)) if error.get_ref().is_some_and(|cause| cause.is::<SnapshotError>()) => {
                Err(SnapshotError::Interrupted.into())
            }
            (Ending::Exited(0), Ok(output)) => Ok(output),
            (Ending::Exited(1..), _) if !stderr.trim().is_empty() => Err(failed(&worst_line(&stderr))),
            (_, Err(error)) => Err(failed(&error)),
            (Ending::Failed(cause), _) => Err(failed(&cause)),
            (ending, _) => Err(failed(&format!("it ended with status {}", ending.exit_status()))),
        }
    }
}

/// A program may go on after some errors, so the last is the one that stopped it.
fn worst_line(stderr: &str) -> &str {
    let is_error = |line: &&str| ["error", "fatal"].iter().any(|word| line.to_ascii_lowercase().contains(word));
    stderr.lines().rfind(is_error).or(stderr.lines().next()).unwrap_or_default().trim()
}
