//! Compares the running program and its policy with what is on the disk, and with the other servers of the same vault.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use aforge_core::{Digest, FloorResult, Operation};
use aforge_engine::{Engine, Principal, Request};
use aforge_vault::{Durability, ServerReport, VaultError};
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use crate::{ApiError, Server};

/// The first check reads the whole program, which would slow the server's first answers.
const FIRST_CHECK_AFTER: Duration = Duration::from_secs(1);
const CHECK_EVERY: Duration = Duration::from_secs(5);
const REPORT_EVERY: SignedDuration = SignedDuration::from_secs(30);
/// A server that has not reported for this long is taken to be gone.
const REPORT_TTL: SignedDuration = SignedDuration::from_secs(90);
/// This stays the running program when its file is replaced.
const RUNNING_PROGRAM: &str = "/proc/self/exe";

/// What the last check found.
#[derive(Clone, Serialize)]
pub(crate) struct Drift {
    pub checked: Timestamp,
    pub binary: Digest,
    /// This is absent if the program's file is gone.
    pub binary_on_disk: Option<Digest>,
    pub policy: Digest,
    /// This is absent if the vault could not be reached.
    pub other_servers: Option<Vec<ServerReport>>,
    /// Each difference is told in words. With none, nothing has drifted.
    pub differences: Vec<String>,
    #[serde(skip)]
    pub has_sound_policy: bool,
    /// The floors gave these results for a command that does nothing.
    #[serde(skip)]
    pub floors: Vec<FloorResult>,
}

#[derive(Default)]
pub(crate) struct LastDrift(Mutex<Option<Drift>>);

struct Checker {
    id: String,
    program: PathBuf,
    /// Each file's digest is kept under its device, inode and time of change.
    digests: Vec<([i64; 4], Digest)>,
}

impl LastDrift {
    /// There is none until the first check has ended.
    pub(crate) fn get(&self) -> Option<Drift> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl Drift {
    pub(crate) fn status(&self) -> &'static str {
        if self.differences.is_empty() { "aligned" } else { "drifted" }
    }
}

/// Checks again and again until the server closes, and then takes the server off the list.
pub(crate) async fn watch(server: Arc<Server>) -> Result<(), ApiError> {
    let id = aforge_tools::random_id("")?;
    let checker =
        Arc::new(Mutex::new(Checker { id: id.clone(), program: std::env::current_exe()?, digests: Vec::new() }));
    let mut pause = FIRST_CHECK_AFTER;
    while server.tools.closing.run_until_cancelled(tokio::time::sleep(pause)).await.is_some() {
        pause = CHECK_EVERY;
        let (checked, checker) = (server.clone(), checker.clone());
        let check = move || {
            checker.lock().unwrap_or_else(PoisonError::into_inner).check(&checked.tools.engine, &checked.tools.cwd)
        };
        let drift = tokio::task::spawn_blocking(check)
            .await?
            .inspect_err(|error| tracing::debug!(%error, "could not check for drift"));
        *server.drift.0.lock().unwrap_or_else(PoisonError::into_inner) = drift.ok();
    }
    if pause == FIRST_CHECK_AFTER {
        return Ok(());
    }
    let leave = move || {
        Ok(server.tools.engine.vault()?.write(Durability::WithNextWrite, |writer| writer.forget_server(&id))?)
    };
    tokio::task::spawn_blocking(leave).await?
}

impl Checker {
    fn check(&mut self, engine: &Engine, folder: &Path) -> Result<Drift, ApiError> {
        let binary = self.digest_of(Path::new(RUNNING_PROGRAM))?;
        let binary_on_disk = self.digest_of(&self.program.clone()).ok();
        let context = engine.context(folder)?;
        let policy = context.policy_in_force();
        let mut differences = Vec::new();
        if binary_on_disk.as_ref() != Some(&binary) {
            differences.push(format!(
                "{} is no longer the program that is running; restart the server",
                self.program.display()
            ));
        }
        if let Some(error) = &context.config_error {
            differences.push(format!("the policy on the disk is not in force: {error}"));
        } else if !context.ignored_settings().is_empty() {
            differences.push(format!(
                "{} on the disk will not count until `aforge trust`",
                context.ignored_settings().join(", ")
            ));
        }
        let own =
            ServerReport { id: self.id.clone(), folder: folder.to_owned(), binary, policy, time: Timestamp::now() };
        let other_servers =
            exchange(engine, &own).inspect_err(|error| tracing::debug!(%error, "could not compare servers")).ok();
        for other in other_servers.iter().flatten() {
            if other.binary != own.binary {
                differences.push(format!("the server {} runs another program", other.id));
            } else if other.folder == own.folder && other.policy != own.policy {
                differences.push(format!("the server {} has another policy for this folder", other.id));
            }
        }
        let trial = Request::new(Principal::person(), &context, Operation::Shell { script: "true".to_owned() });
        Ok(Drift {
            checked: own.time,
            binary: own.binary,
            binary_on_disk,
            policy: own.policy,
            other_servers,
            differences,
            has_sound_policy: context.config_error.is_none(),
            floors: context.floors_for(&trial),
        })
    }

    fn digest_of(&mut self, path: &Path) -> std::io::Result<Digest> {
        let file = File::open(path)?;
        let status = file.metadata()?;
        let identity = [status.dev().cast_signed(), status.ino().cast_signed(), status.mtime(), status.mtime_nsec()];
        if let Some((_, digest)) = self.digests.iter().find(|(known, _)| *known == identity) {
            return Ok(digest.clone());
        }
        let digest = Digest::from(blake3::Hasher::new().update_reader(file)?.finalize());
        self.digests.push((identity, digest.clone()));
        Ok(digest)
    }
}

/// Stores the server's own report if that is due, and returns those of the others that are alive.
fn exchange(engine: &Engine, own: &ServerReport) -> Result<Vec<ServerReport>, ApiError> {
    let mut vault = engine.vault()?;
    let age = |report: &ServerReport| own.time.duration_since(report.time);
    let (alive, gone): (Vec<_>, Vec<_>) =
        vault.server_reports()?.into_iter().partition(|report| age(report) < REPORT_TTL);
    let (stored, others): (Vec<_>, Vec<_>) = alive.into_iter().partition(|report| report.id == own.id);
    if !stored.iter().any(|stored| stored.policy == own.policy && age(stored) < REPORT_EVERY) {
        vault.write(Durability::WithNextWrite, |writer| {
            gone.iter().try_for_each(|report| writer.forget_server(&report.id))?;
            writer.report_server(own)?;
            Ok::<_, VaultError>(())
        })?;
    }
    Ok(others)
}
