//! Starts a run's broker, and takes what git turns out to need through the gate.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use aforge_core::{
    Disclosure, Effect, EffectKind, Opening, Operation, Place, PushedRef, Rights, Secret, Tier, host_matches,
    is_loopback, start_of,
};
use aforge_inspect::{addresses_in, bytes_up_to};
use aforge_sandbox::{Broker, DoorInput, GitAuthorizer, RefUpdate, User, spare_scratch};
use aforge_snapshot::Recorder;

use super::confinement::Surroundings;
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
    /// Starts the broker, unless the command is understood and has no use for it.
    pub(super) fn broker(
        &self,
        pass: &GatePass,
        rights: &Rights,
        user: User,
        recorder: Option<&Recorder>,
    ) -> Result<Option<Broker>, ExecError> {
        let is_of_git =
            |effect: &&Effect| effect.kind.is_outward() && ["git", "gh", "glab"].contains(&effect.program.as_str());
        let ruled_on: Vec<Effect> = pass.effects().iter().filter(is_of_git).cloned().collect();
        let network = &rights.network;
        let has_open_hosts = !(network.open.is_empty() && network.direct.is_empty() && network.local.is_empty());
        let has_open_paths = !(rights.write.is_empty() && rights.sockets.is_empty());
        let could_push = !rights.transparent && (has_open_hosts || has_open_paths || rights.uncontained);
        let checks_pushes = could_push || ruled_on.iter().any(|effect| effect.kind != EffectKind::Fetch);
        let is_contained = pass.tier() != Tier::Uncontained;
        // What a server can reach cannot grow while it runs, and a command that was lent keys can use those.
        let may_ask = is_contained
            && !rights.transparent
            && !matches!(pass.action().operation, Operation::Serve { .. })
            && !rights.reveal.iter().any(|path| self.context.hides(path));
        let may_run_git = may_ask || pass.effects().iter().any(|effect| effect.program == "git");
        let uses_signatures = is_contained && may_run_git && self.host_env.uses_signatures();
        let is_needed = !rights.isolated && (may_ask || checks_pushes || uses_signatures || !rights.git.is_empty());
        let Some(command) = self.running_command.clone().filter(|_| is_needed) else { return Ok(None) };

        let state = self.engine.folders.state.clone();
        let listed_hosts = self.context.policy.settings.hosts.clone();
        let mut receivers = BTreeMap::new();
        for push in ruled_on.iter().filter(|effect| effect.kind == EffectKind::Push && effect.place == Place::Outside) {
            let remote = PathBuf::from(&push.target);
            if is_contained && rights.git.pushes && !rights.write.contains(&remote) {
                receivers.insert(remote.clone(), self.sandbox_for_remote(pass, remote)?);
            }
        }
        let granted_paths = rights.write.iter().chain(receivers.keys()).cloned().collect();
        let gate = GitGate { command, ruled_on, listed_hosts, granted_paths, state: state.clone() };
        let mut pinned = Vec::new();
        if rights.git.fetches || rights.git.pushes {
            pinned = self.pinned_addresses(recorder, rights.git.pushes)?;
        }
        let input = DoorInput {
            rights: rights.git,
            checks_pushes,
            uses_signatures,
            may_ask,
            is_understood: rights.transparent,
            pinned,
            receivers,
            user,
            secrets: self.context.secrets().clone(),
            authorizer: Box::new(gate),
        };
        Ok(Broker::start(&state, input)?)
    }

    /// Describes the user, and what of theirs a command with these rights can change.
    pub(super) fn user(&self, rights: &Rights) -> User {
        let project = self.host_env.project.iter().flat_map(|project| project.folders());
        let replaced_in = rights.replace.iter().filter_map(|path| path.parent());
        let mut writable: Vec<PathBuf> = project.chain(replaced_in).map(Path::to_owned).collect();
        writable.extend(rights.write.iter().chain(&rights.caches).chain(&self.host_env.scratch).cloned());
        writable.extend((!rights.transparent).then(|| self.host_env.run_cache()));
        User::new(self.host_env.home.clone(), self.context.project().map(Path::to_owned), writable)
    }

    /// Takes from `rights` the logins that were lent only for git, if the broker can log in for it. Says whether it did.
    pub(super) fn keep_git_logins_out(&self, pass: &GatePass, rights: &mut Rights, user: &User) -> bool {
        let is_login = |effect: &&Effect| {
            matches!(effect.kind, EffectKind::UseCredential | EffectKind::UseSocket | EffectKind::UseVariable)
        };
        // Git connects by itself to a port on this machine, and to a host that is listed for a tunnel.
        let goes_round_broker = |effect: &Effect| {
            let is_listed = self.context.policy.settings.hosts.iter().any(|host| host_matches(host, &effect.target));
            let is_direct = effect.web && (is_listed || is_loopback(&effect.target));
            effect.place != Place::Outside && (effect.remote.is_none() || is_direct)
        };
        let (of_git, others): (Vec<&Effect>, Vec<&Effect>) = pass.effects().iter().partition(|it| it.program == "git");
        let is_brokered = (rights.git.fetches || rights.git.pushes)
            && self.running_command.is_some()
            && !of_git.iter().any(|effect| effect.kind.is_outward() && goes_round_broker(effect))
            && user.is_served_by_broker();
        if !is_brokered {
            return false;
        }
        for login in of_git.into_iter().filter(is_login).map(|effect| &effect.target) {
            if others.iter().all(|other| other.target.trim_start_matches('$') != login) {
                rights.reveal.retain(|path| path != Path::new(login));
                rights.sockets.retain(|path| path != Path::new(login));
                rights.variables.retain(|name| name != login);
            }
        }
        true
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

    /// Gives gh its token if it is lent that, and otherwise a stand-in, which the proxy swaps.
    pub(super) fn add_github_login(
        &self,
        pass: &GatePass,
        user: &User,
        surroundings: &mut Surroundings,
    ) -> Result<(), ExecError> {
        if !pass.effects().iter().any(|effect| effect.program == "gh" && effect.kind.is_outward()) {
            return Ok(());
        }
        let is_lent = !pass.rights().network.direct.is_empty();
        if let Some(scratch) = self.host_env.scratch.first().filter(|_| !is_lent && pass.rights().git.github.is_some())
        {
            // gh stops if it cannot read its own settings, which are hidden with its token.
            surroundings.variables.push(("GH_CONFIG_DIR".into(), spare_scratch(scratch)?.join("gh").into()));
        }
        let in_variable =
            GITHUB_VARIABLES.iter().any(|name| self.host_env.env.get(*name).is_some_and(|it| !it.is_empty()));
        let file = self.host_env.home.join(".config/gh/hosts.yml");
        let in_file = self.context.secrets().known().iter().any(|secret| secret.file.as_ref() == Some(&file));
        if in_variable || (is_lent && in_file) {
            return Ok(());
        }
        let Some(token) = user.github_token().map(|token| Secret::new(GITHUB_VARIABLES[0], &token, None)) else {
            return Ok(());
        };
        if is_lent {
            surroundings.variables.push((token.name.into(), token.value.into()));
        } else {
            surroundings.variables.push((token.name.clone().into(), token.stand_in().into()));
            surroundings.stand_ins.push(token);
        }
        Ok(())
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
        self.unnamed_remote(repository, pushes, has_ended)
    }

    fn unnamed_remote(&self, repository: &str, pushes: bool, has_ended: &AtomicBool) -> Result<(), String> {
        let host = start_of(repository, 300);
        self.command.authorize_for_git(|during| Operation::Connect { host, sends: pushes, during }, has_ended)
    }

    fn unnamed_signing(&self, has_ended: &AtomicBool) -> Result<(), String> {
        self.command.authorize_for_git(|during| Operation::Open { what: vec![Opening::Signing], during }, has_ended)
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
            if !self.is_ruled_on(remote, &pushed, update.name.starts_with("refs/heads/")) {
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
    fn is_ruled_on(&self, remote: &str, pushed: &PushedRef, is_branch: bool) -> bool {
        let loses = pushed.is_deleted || pushed.erased.is_some();
        let goes_there = |effect: &&Effect| match &effect.remote {
            _ if effect.place == Place::Unknown => true,
            Some(named) => named == remote,
            None => remote.starts_with(&effect.target),
        };
        let pushes = self.ruled_on.iter().filter(|effect| effect.program == "git" && effect.kind != EffectKind::Fetch);
        pushes.filter(goes_there).any(|effect| {
            let is_named =
                effect.branches.iter().any(|name| name == "*" || name.trim_start_matches("refs/tags/") == pushed.name);
            let covers_others = !is_branch && (!loses || effect.branches.is_empty());
            (is_named || covers_others) && (!loses || effect.kind == EffectKind::Destroy)
        })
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
