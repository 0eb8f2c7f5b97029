//! Decides what the broker will do for one run, and remembers what has been allowed.

use std::collections::{BTreeMap, BTreeSet};
use std::io::BufRead;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard, PoisonError};

use aforge_core::{GitRights, Secrets, repository_of};

use super::objects::secrets_among;
use super::{RefUpdate, User};
use crate::SandboxSpec;
use crate::proxy::HostHistory;

const MAX_KEPT: usize = 20;

/// Takes what git turns out to need through the gate. Each call may wait for a person until `has_ended` is set, and its
/// error is the reason for a refusal.
pub trait GitAuthorizer: Send + Sync {
    /// Asks about a repository that is not one of the project's remotes.
    fn remote(&self, repository: &str, pushes: bool, has_ended: &AtomicBool) -> Result<(), String>;

    /// Asks about any repository, for a command whose words do not show that it would use git so.
    fn unnamed_remote(&self, repository: &str, pushes: bool, has_ended: &AtomicBool) -> Result<(), String>;

    /// Asks about signing, for a command whose words make no commit or tag.
    fn unnamed_signing(&self, has_ended: &AtomicBool) -> Result<(), String>;

    /// Asks about the refs that a push would set. Their commits are in one of the git `folders`.
    fn updates(
        &self,
        remote: &str,
        updates: &[RefUpdate],
        folders: &[PathBuf],
        has_ended: &AtomicBool,
    ) -> Result<(), String>;

    /// Asks about the secrets in a push, each of which is given in words.
    fn secrets(&self, findings: Vec<String>, has_ended: &AtomicBool) -> Result<(), String>;
}

/// Holds what [`super::Broker::start`] needs to know of a run.
pub struct DoorInput {
    pub rights: GitRights,
    /// Whether the command could push, though it may not say so.
    pub checks_pushes: bool,
    /// Whether git's settings suggest that it signs or checks signatures.
    pub uses_signatures: bool,
    /// Whether a person may be asked about a use of git that the command does not name.
    pub may_ask: bool,
    /// Whether every program in the command is one whose effects are known.
    pub is_understood: bool,
    /// These are the addresses of the project's remotes, as they were before the session.
    pub pinned: Vec<String>,
    /// Each remote on this disk that the command pushes to, and may not write, has the sandbox for its `receive-pack`.
    pub receivers: BTreeMap<PathBuf, SandboxSpec>,
    pub user: User,
    pub secrets: Secrets,
    pub authorizer: Box<dyn GitAuthorizer>,
}

/// The broker's decisions for one run, which its threads and the proxy share.
pub struct Door {
    pub(crate) rights: GitRights,
    pub(super) checks_pushes: bool,
    pub(super) signs_or_checks: bool,
    pub(crate) may_ask: bool,
    pub(super) receivers: BTreeMap<PathBuf, SandboxSpec>,
    pub(super) user: User,
    /// A file that is to be signed is put in this folder, out of the command's reach.
    pub(super) state_folder: PathBuf,
    pub(super) has_ended: AtomicBool,
    is_understood: bool,
    pinned: Vec<String>,
    secrets: Secrets,
    authorizer: Box<dyn GitAuthorizer>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each pair is a repository, and whether it may be pushed to.
    allowed_remotes: BTreeSet<(String, bool)>,
    allowed_updates: BTreeSet<(String, RefUpdate)>,
    may_sign: bool,
    /// Whether a person has opened a port or a socket since the run began.
    has_new_service: bool,
    git_folders: Vec<PathBuf>,
    /// This has the user and the password for each repository's address.
    logins: BTreeMap<String, String>,
    contacted: BTreeSet<String>,
    refusals: BTreeSet<String>,
}

impl Door {
    pub(super) fn new(input: DoorInput, state_folder: &Path) -> Self {
        let DoorInput {
            rights,
            checks_pushes,
            uses_signatures,
            may_ask,
            receivers,
            is_understood,
            pinned,
            user,
            secrets,
            authorizer,
        } = input;
        Self {
            rights,
            checks_pushes,
            signs_or_checks: rights.signs || uses_signatures,
            may_ask,
            receivers,
            user,
            state_folder: state_folder.to_owned(),
            has_ended: AtomicBool::new(false),
            is_understood,
            pinned,
            secrets,
            authorizer,
            state: Mutex::default(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Says whether the run names the operation. If it does not, a person must be asked.
    pub(crate) fn is_open(&self, pushes: bool) -> bool {
        self.rights.pushes || (self.rights.fetches && !pushes)
    }

    /// Says whether `address` is that of one of the project's remotes.
    pub(crate) fn is_pinned(&self, address: &str) -> bool {
        let repository = repository_of(address);
        self.has_pinned(|pinned| pinned == repository)
    }

    /// Says whether `address` is on the same host as one of them.
    pub(crate) fn is_on_pinned_host(&self, address: &str) -> bool {
        let repository = repository_of(address);
        self.has_pinned(|pinned| pinned.split('/').next() == repository.split('/').next())
    }

    fn has_pinned(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        let is_wanted = |address: &String| is_wanted(&repository_of(address));
        self.pinned.iter().any(is_wanted) || self.user.rewritten(&self.pinned, self.is_understood).iter().any(is_wanted)
    }

    /// Says whether the broker could log in for a use of git that the command does not name.
    pub(crate) fn serves_unnamed_git(&self) -> bool {
        self.may_ask && self.user.is_served_by_broker()
    }

    /// Checks that the user's login may be used for the repository at `address`.
    pub(crate) fn check_remote(&self, address: &str, pushes: bool) -> Result<(), String> {
        let key = (repository_of(address), pushes);
        let is_known = self.state().allowed_remotes.contains(&key);
        if is_known {
            return Ok(());
        }
        if !self.is_open(pushes) {
            self.authorizer.unnamed_remote(&key.0, pushes, &self.has_ended)?;
        } else if (pushes || !self.is_understood) && !self.is_pinned(address) {
            self.authorizer.remote(&key.0, pushes, &self.has_ended)?;
        }
        self.state().allowed_remotes.insert(key);
        Ok(())
    }

    /// Checks that the user's key may sign.
    pub(super) fn check_signing(&self) -> Result<(), String> {
        if !self.rights.signs && !self.state().may_sign {
            self.authorizer.unnamed_signing(&self.has_ended)?;
            self.state().may_sign = true;
        }
        Ok(())
    }

    /// Checks the refs that a push would set. A shim and the proxy may both see one push, and it is judged once.
    pub(crate) fn check_updates(&self, address: &str, updates: &[RefUpdate]) -> Result<(), String> {
        let remote = repository_of(address);
        let keys: BTreeSet<_> = updates.iter().map(|update| (remote.clone(), update.clone())).collect();
        if keys.is_subset(&self.state().allowed_updates) {
            return Ok(());
        }
        let folders = self.state().git_folders.clone();
        self.authorizer.updates(&remote, updates, &folders, &self.has_ended)?;
        self.state().allowed_updates.extend(keys);
        Ok(())
    }

    /// Says whether a push could reach anything but the command's own folders and servers.
    pub(super) fn could_push(&self) -> bool {
        let state = self.state();
        self.checks_pushes || state.has_new_service || state.allowed_remotes.iter().any(|(_, pushes)| *pushes)
    }

    /// Notes that a port or a socket has been opened for the running command, since a push could go there.
    pub(crate) fn note_new_service(&self) {
        self.state().has_new_service = true;
    }

    pub(super) fn check_objects(&self, objects: impl BufRead) -> Result<(), String> {
        let findings =
            secrets_among(&self.secrets, objects).map_err(|error| format!("its objects could not be read: {error}"))?;
        if findings.is_empty() || !self.could_push() {
            Ok(())
        } else {
            self.authorizer.secrets(findings, &self.has_ended)
        }
    }

    /// Returns the login that has been found for `address` in this run.
    pub(crate) fn known_login(&self, address: &str) -> Option<String> {
        self.state().logins.get(address).cloned()
    }

    /// Asks the user's credential helpers for the login at `address`, and returns it as `user:password`.
    pub(crate) fn find_login(&self, address: &str, pushes: bool) -> Result<Option<String>, String> {
        let is_named = self.is_open(pushes);
        if is_named {
            self.check_remote(address, pushes)?;
        }
        let login = self.user.login_for(address, is_named, &self.has_ended);
        // Git may have a login of its own, so nobody is asked unless the user has one, and after a refusal git may go on.
        if login.is_some()
            && let Err(reason) = self.check_remote(address, pushes)
        {
            self.note_refusal(&reason);
            return Ok(None);
        }
        self.state().logins.extend(login.iter().map(|login| (address.to_owned(), login.clone())));
        Ok(login)
    }

    /// Notes a git folder in which pushed commits may be found. Each object is checked against its id, so any will do.
    pub(super) fn note_repository(&self, folder: PathBuf) {
        let folders = &mut self.state().git_folders;
        folders.retain(|other| *other != folder);
        folders.insert(0, folder);
        folders.truncate(MAX_KEPT);
    }

    pub(super) fn note_contact(&self, host: String) {
        let contacted = &mut self.state().contacted;
        contacted.insert(if contacted.len() < MAX_KEPT { host } else { "…".to_owned() });
    }

    pub(super) fn note_refusal(&self, reason: &str) {
        let refusals = &mut self.state().refusals;
        if refusals.len() < MAX_KEPT {
            refusals.insert(reason.to_owned());
        }
    }

    /// Returns the hosts that were reached, and the refusals, since this was last called.
    pub(crate) fn take_history(&self) -> HostHistory {
        let mut state = self.state();
        HostHistory {
            contacted: std::mem::take(&mut state.contacted).into_iter().collect(),
            refused: std::mem::take(&mut state.refusals).into_iter().map(|reason| ("git".to_owned(), reason)).collect(),
        }
    }
}
