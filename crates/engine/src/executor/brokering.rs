//! Starts a run's broker, and takes what git turns out to need through the gate.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use aforge_core::{Disclosure, Effect, EffectKind, Operation, Place, PushedRef, Secret, host_matches, start_of};
use aforge_inspect::{addresses_in, bytes_up_to};
use aforge_sandbox::{Broker, DoorInput, GitAuthorizer, Layout, RefUpdate, User};
use aforge_snapshot::Recorder;

use super::{ExecError, Executor};
use crate::GatePass;
use crate::guard::Checkouts;
use crate::guard::commits::Objects;
use crate::mid_run::RunningCommand;

const MAX_CONFIG_BYTES: u64 = 1 << 20;
const GITHUB_VARIABLES: [&str; 2] = ["GH_TOKEN", "GITHUB_TOKEN"];

/// Knows what the judge has already ruled on for a command, so that only the rest is asked about.
struct GitGate {
    command: RunningCommand,
    /// These are the command's effects on git remotes.
    ruled_on: Vec<Effect>,
    listed_hosts: Vec<String>,
    /// Of the remotes on this disk, only those under these paths are outside the project and scratch space.
    granted_paths: Vec<PathBuf>,
    state: PathBuf,
}

impl Executor<'_> {
    /// Starts the broker for a command that names a use of it, or that could reach a remote with a push.
    pub(super) fn broker(
        &self,
        pass: &GatePass,
        layout: &Layout,
        recorder: Option<&Recorder>,
    ) -> Result<Option<Broker>, ExecError> {
        let (rights, network) = (pass.rights(), &pass.rights().network);
        let is_of_git =
            |effect: &&Effect| effect.kind.is_outward() && ["git", "gh", "glab"].contains(&effect.program.as_str());
        let ruled_on: Vec<Effect> = pass.effects().iter().filter(is_of_git).cloned().collect();
        let has_open_hosts = !(network.open.is_empty() && network.direct.is_empty() && network.local.is_empty());
        let could_push = !rights.transparent && (has_open_hosts || rights.uncontained || !rights.write.is_empty());
        let checks_pushes = could_push || ruled_on.iter().any(|effect| effect.kind != EffectKind::Fetch);
        let is_needed = !rights.isolated && (checks_pushes || !rights.git.is_empty());
        let Some(command) = self.running_command.clone().filter(|_| is_needed) else { return Ok(None) };

        let state = self.engine.folders.state.clone();
        let listed_hosts = self.context.policy.settings.hosts.clone();
        let gate =
            GitGate { command, ruled_on, listed_hosts, granted_paths: rights.write.clone(), state: state.clone() };
        let input = DoorInput {
            rights: rights.git,
            checks_pushes,
            is_understood: rights.transparent,
            pinned: if rights.git.fetches || rights.git.pushes {
                self.pinned_addresses(recorder, rights.git.pushes)?
            } else {
                Vec::new()
            },
            user: self.user(layout),
            secrets: self.context.secrets().clone(),
            authorizer: Box::new(gate),
        };
        Ok(Broker::start(&state, input)?)
    }

    fn user(&self, layout: &Layout) -> User {
        let project = self.host_env.project.iter().flat_map(|project| project.folders()).map(Path::to_owned);
        let writable = project.chain(layout.writable.iter().chain(&self.host_env.scratch).cloned()).collect();
        User::new(self.host_env.home.clone(), self.context.project().map(Path::to_owned), writable)
    }

    /// A command with no record can change nothing, so it only fetches, and may use the remotes as they are now.
    fn pinned_addresses(&self, recorder: Option<&Recorder>, pushes: bool) -> Result<Vec<String>, ExecError> {
        if let Some(recorder) = recorder {
            return Ok(Checkouts::of(self.engine, self.context, recorder)?
                .map(|it| it.pinned_addresses(pushes))
                .unwrap_or_default());
        }
        let git = self.host_env.project.as_ref().and_then(|project| project.git.as_ref());
        Ok(addresses_in(
            &git.and_then(|git| bytes_up_to(&git.common.join("config"), MAX_CONFIG_BYTES)).unwrap_or_default(),
        ))
    }

    /// Returns gh's token, if the command names gh and gh could not find the token for itself.
    ///
    /// That is so beside unseen code, and wherever gh keeps it in the keyring.
    pub(super) fn github_token(&self, pass: &GatePass, layout: &Layout) -> Option<Secret> {
        let rights = pass.rights();
        let names_gh = pass.effects().iter().any(|effect| effect.program == "gh" && effect.kind.is_outward());
        let is_lent = !rights.network.direct.is_empty();
        let in_variable =
            GITHUB_VARIABLES.iter().any(|name| self.host_env.env.get(*name).is_some_and(|it| !it.is_empty()));
        let in_file = || {
            let file = self.host_env.home.join(".config/gh/hosts.yml");
            self.context.secrets().known().iter().any(|secret| secret.file.as_ref() == Some(&file))
        };
        if !names_gh || in_variable || (is_lent && in_file()) {
            return None;
        }
        Some(Secret::new(GITHUB_VARIABLES[0], &self.user(layout).github_token()?, None))
    }
}

impl GitAuthorizer for GitGate {
    fn remote(&self, repository: &str, pushes: bool, has_ended: &AtomicBool) -> Result<(), String> {
        // A plain push is allowed for going to one of the project's remotes, so naming one proves nothing.
        let covers = |effect: &Effect| !pushes || !matches!(effect.kind, EffectKind::Fetch | EffectKind::Push);
        let is_ruled_on =
            self.ruled_on.iter().any(|effect| effect.remote.as_deref() == Some(repository) && covers(effect));
        let host = repository.split('/').next().unwrap_or_default();
        if is_ruled_on || self.listed_hosts.iter().any(|listed| host_matches(listed, host)) {
            return Ok(());
        }
        let host = start_of(repository, 300);
        self.command.authorize_for_git(|during| Operation::Connect { host, sends: pushes, during }, has_ended)
    }

    fn updates(
        &self,
        remote: &str,
        updates: &[RefUpdate],
        folders: &[PathBuf],
        has_ended: &AtomicBool,
    ) -> Result<(), String> {
        let is_on_disk = remote.starts_with('/');
        if is_on_disk && !self.granted_paths.iter().any(|granted| Path::new(remote).starts_with(granted)) {
            return Ok(());
        }
        let mut repositories: Vec<Objects> =
            folders.iter().filter_map(|it| Objects::open(it, &self.state).ok()).collect();
        let mut refs = Vec::new();
        for update in updates {
            let pushed = pushed_ref(update, &mut repositories);
            if !self.is_ruled_on(&pushed, update.name.starts_with("refs/heads/")) {
                refs.push(pushed);
            }
        }
        if refs.is_empty() {
            return Ok(());
        }
        let remote = start_of(remote, 300);
        self.command.authorize_for_git(|during| Operation::Push { remote, refs, during }, has_ended)
    }

    fn secrets(&self, secrets: Vec<String>, has_ended: &AtomicBool) -> Result<(), String> {
        let named =
            self.ruled_on.iter().find(|effect| effect.kind != EffectKind::Fetch && effect.place != Place::Unknown);
        let remote = start_of(named.map_or("a remote", |effect| &effect.target), 200);
        let what = Disclosure::Push { secrets, remote };
        self.command.authorize_for_git(|during| Operation::Disclose { what, during }, has_ended)
    }
}

impl GitGate {
    /// Says whether the command's own words showed this much. `git push --tags` names no ref, and covers all but branches.
    fn is_ruled_on(&self, pushed: &PushedRef, is_branch: bool) -> bool {
        let loses = pushed.is_deleted || pushed.erased.is_some();
        self.ruled_on.iter().filter(|effect| effect.program == "git" && effect.kind != EffectKind::Fetch).any(
            |effect| {
                let is_named = effect
                    .branches
                    .iter()
                    .any(|name| name == "*" || name.trim_start_matches("refs/tags/") == pushed.name);
                let covers_others = !is_branch && (!loses || effect.branches.is_empty());
                (is_named || covers_others) && (!loses || effect.kind == EffectKind::Destroy)
            },
        )
    }
}

/// An update erases the old commit unless the new one is proved to lead to it. Moving a tag always does.
fn pushed_ref(update: &RefUpdate, repositories: &mut [Objects]) -> PushedRef {
    let is_missing = |id: &str| id.bytes().all(|digit| digit == b'0');
    let tag = update.name.strip_prefix("refs/tags/");
    let is_kept = is_missing(&update.old)
        || (tag.is_none() && repositories.iter_mut().any(|objects| objects.leads_to(&update.new, &update.old)));
    PushedRef {
        name: tag.or(update.name.strip_prefix("refs/heads/")).unwrap_or(&update.name).to_owned(),
        is_deleted: is_missing(&update.new),
        erased: (!is_kept).then(|| update.old.clone()),
    }
}
