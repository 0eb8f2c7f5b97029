//! A folder together with all that bears on actions in it: its project, its policy and its tools.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aforge_core::{Action, Actor, Digest, Effect, EffectKind, Evidence, ModelCard, Operation, RuleId, TokenSource};
use aforge_databases::{DatabaseSetup, Databases};
use aforge_inspect::{Catalog, FinalShellState, Guarded, HostEnv};
use aforge_judge::{AgentRule, Chat, Deployment, Judgement, Policy, PolicyInput};
use aforge_snapshot::{Database, Watcher};

use crate::policy_files::PolicyFiles;
use crate::secrets::{self, Discovered};
use crate::team::Joined;
use crate::{Engine, EngineError, Integrations, Well};

/// How long a server may go on using what it has seen of a project. Whatever it then runs is looked at afresh.
const SURVEY_TTL: Duration = Duration::from_millis(500);

type AgentRules = Result<Vec<AgentRule>, String>;

/// A working folder, with the project, the policy and the tool catalog that apply to actions in it.
pub struct ProjectContext {
    /// The real path of the working folder.
    pub cwd: PathBuf,
    /// What was found on this machine: the project, the environment and the hidden paths.
    pub(crate) host_env: HostEnv,
    /// The descriptions of the programs that aforge knows.
    pub(crate) tools: Catalog,
    /// The policy in force, which is the default policy if the files have an error.
    pub(crate) policy: Policy,
    /// The error in the policy files, if there is one. While there is, only undo is allowed.
    pub config_error: Option<String>,
    /// The person's WELL reading. Data that cannot be read counts as none, and `aforge well` says why.
    pub(crate) well: Option<Well>,
    database_setup: Arc<DatabaseSetup>,
    joined: Option<Arc<Joined>>,
    pub(crate) integrations: &'static dyn Integrations,
    /// The rules of each actor that has been judged here, or the error in its settings.
    agent_rules: RefCell<HashMap<String, Arc<AgentRules>>>,
    /// The secrets, which are looked for only when an action is recorded.
    pub(crate) discovered: OnceCell<Discovered>,
    /// If the action started in another project and works in this one, this is that other project's root.
    pub(crate) came_from: Option<PathBuf>,
    surveyed: Instant,
    /// The fingerprint of the policy files as they were read, or `None` if they could not be read.
    policy_fingerprint: Option<Digest>,
}

impl Engine {
    /// Finds the project around `cwd` and loads its policy. An error in the policy does not fail this call, but is kept
    /// in [`ProjectContext::config_error`].
    pub fn context(&self, cwd: &Path) -> Result<ProjectContext, EngineError> {
        let real = real_folder(cwd).map_err(|source| EngineError::Folder { path: cwd.to_owned(), source })?;
        self.context_with(real, |_| {})
    }

    /// Makes a context for `cwd`, which need not exist. `adjust` may change the policy files before they are compiled.
    pub(crate) fn context_with(
        &self,
        cwd: PathBuf,
        adjust: impl FnOnce(&mut PolicyFiles),
    ) -> Result<ProjectContext, EngineError> {
        let env = std::env::vars_os()
            .map(|(name, value)| (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()));
        let mut host_env = HostEnv::survey(&cwd, &self.folders.home, &self.folders.own(), env.collect());
        if self.sandbox.may_contain() {
            host_env.has_journal = aforge_sandbox::can_journal;
        }
        let root = host_env.project.as_ref().map(|project| project.root.clone());
        tracing::debug!(?root, "looked for the project's root");
        let files = self.policy_files(root.as_deref());
        let policy_fingerprint = files.as_ref().ok().map(PolicyFiles::fingerprint);
        let load = || {
            let mut files = files?;
            adjust(&mut files);
            for source in files.all() {
                tracing::debug!(path = ?source.path, trusted = source.trusted, "loaded a policy file");
            }
            Ok::<_, EngineError>(files.compile(&self.folders.home)?)
        };
        let mut config_error = None;
        let (mut policy, tools) = match load() {
            Ok(loaded) => loaded,
            Err(error) => {
                // The error's text can quote a file, so it is not logged.
                tracing::debug!(?root, "the policy files have an error, so only undo is allowed");
                config_error = Some(error.to_string());
                PolicyFiles::default().compile(&self.folders.home)?
            }
        };
        for model in &self.named_models {
            policy.settings.name_model(model);
        }
        if let Some(project) = &host_env.project {
            policy.settings.protect_without_remotes(|| project.remotes());
        }
        host_env.concealed.extend(policy.settings.models.values().filter_map(|card| card.key_variable.clone()));
        host_env.learn_from(&tools);
        host_env.is_upstream = secrets::is_upstream;
        host_env.readable.clone_from(&policy.settings.readable);
        host_env.hidden.extend(policy.settings.hidden.iter().cloned());
        for credential in &policy.settings.credentials {
            match &credential.source {
                TokenSource::File(path) => host_env.hidden.push(path.clone()),
                TokenSource::Variable(name) => host_env.concealed.push(name.clone()),
            }
        }
        if let Some(judge) = &policy.settings.judge {
            host_env.hidden.push(self.folders.settings.join(&judge.token_file));
        }
        host_env.hook_files = self.integrations.hook_files(&self.folders.home, root.as_deref());
        for job in self.jobs.list().into_iter().filter(|job| job.project == root && job.has_sandbox()) {
            host_env.jobs.sandboxes.push(job.sandbox);
            host_env.jobs.ports.extend(job.ports());
        }
        let database_setup = Arc::new(DatabaseSetup::new(&policy.settings, self.sandbox.clone(), self.jobs.clone()));
        if root.is_some() {
            host_env.database_probe = Some(database_setup.clone());
        }
        let well = self.well().ok().flatten();
        Ok(ProjectContext {
            cwd,
            host_env,
            tools,
            policy,
            config_error,
            well,
            database_setup,
            joined: self.joined.clone(),
            integrations: self.integrations,
            agent_rules: RefCell::default(),
            discovered: OnceCell::new(),
            came_from: None,
            surveyed: Instant::now(),
            policy_fingerprint,
        })
    }

    /// Returns the team's policy files, then the user's, and then the project's.
    fn policy_files(&self, project: Option<&Path>) -> Result<PolicyFiles, EngineError> {
        let project_files = match project {
            Some(root) => PolicyFiles::superseded(root, &self.folders)
                .and_then(|superseded| Ok(superseded.and(PolicyFiles::of_project(root, &self.folders)?))),
            None => Ok(PolicyFiles::default()),
        };
        let team_files = match &self.joined {
            Some(joined) => joined.policy().files(project.unwrap_or(&self.folders.home)),
            None => PolicyFiles::default(),
        };
        // An error in the user's files is reported before one in the project's.
        let user_files = PolicyFiles::of_user(&self.folders, project)?;
        Ok(team_files.and(user_files).and(project_files?))
    }

    /// Says whether a context is fresh enough to rule in. An edit to the policy makes it stale at once.
    pub fn is_current(&self, context: &ProjectContext) -> bool {
        let files = self.policy_files(context.project()).ok();
        if context.surveyed.elapsed() >= SURVEY_TTL {
            return false;
        }
        files.as_ref().map(PolicyFiles::fingerprint) == context.policy_fingerprint
    }
}

/// Resolves `path`, which must be a folder whose real path is UTF-8.
fn real_folder(path: &Path) -> io::Result<PathBuf> {
    let real = path.canonicalize()?;
    if !real.is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    if real.to_str().is_none() {
        return Err(io::Error::other("its path is not UTF-8"));
    }
    Ok(real)
}

impl ProjectContext {
    /// Returns the project's root, or `None` if the working folder is in no project.
    pub fn project(&self) -> Option<&Path> {
        self.host_env.project.as_ref().map(|project| project.root.as_path())
    }

    /// Returns `path` relative to the project's root if it is below that root, and otherwise unchanged.
    pub fn relative(&self, path: &Path) -> String {
        if let Some(root) = self.project()
            && let Ok(inside) = path.strip_prefix(root)
            && inside != ""
        {
            return inside.to_string_lossy().into_owned();
        }
        path.to_string_lossy().into_owned()
    }

    /// Gives access to the project's databases.
    pub(crate) fn databases<'a>(&'a self, on_progress: Watcher<'a>) -> Databases<'a> {
        Databases { setup: &self.database_setup, host_env: &self.host_env, on_progress }
    }

    /// Names a database as a person in this project would.
    pub fn database_name(&self, database: &Database) -> String {
        self.relative(Path::new(&database.to_string()))
    }

    /// Returns the user's home folder.
    pub fn home(&self) -> &Path {
        &self.host_env.home
    }

    /// Returns what the project's policy files would loosen if they were trusted.
    pub fn ignored_settings(&self) -> &[String] {
        &self.policy.ignored
    }

    /// Returns the settings for chat.
    pub fn chat(&self) -> &Chat {
        &self.policy.settings.chat
    }

    /// Returns the deployment that the settings describe, if there is one.
    pub fn deployment(&self) -> Option<&Deployment> {
        self.policy.settings.deployment.as_ref()
    }

    /// Returns the card of each model, by name.
    pub fn models(&self) -> &BTreeMap<String, ModelCard> {
        &self.policy.settings.models
    }

    /// Returns how long an agent's hook waits for a person.
    pub fn agent_wait(&self) -> Duration {
        Duration::from_secs(self.policy.settings.agent_wait_seconds.into())
    }

    /// Returns the longest that the previews for one action can take.
    pub fn preview_timeout(&self) -> Duration {
        Duration::from_secs(u64::from(self.policy.settings.preview_seconds) * 3)
    }

    /// Says whether a change to this path would need a person's approval.
    pub(crate) fn guards(&self, path: &Path) -> bool {
        let guarded = self.host_env.project.as_ref().and_then(|project| project.guarded(path));
        matches!(guarded, Some(Guarded::Settings | Guarded::Hook))
    }

    /// Says whether a path is in aforge's own folders or is an agent's hook file. No command is ever given such a path.
    pub fn is_aforges(&self, path: &Path) -> bool {
        self.host_env.own.iter().chain(&self.host_env.hook_files).any(|own| path.starts_with(own))
    }

    /// Says whether a sandboxed job of this project has a port open.
    pub fn has_servers(&self) -> bool {
        !self.host_env.jobs.ports.is_empty()
    }

    /// Says whether a path counts as holding secrets.
    pub fn is_secret(&self, path: &Path) -> bool {
        self.host_env.is_secret(path)
    }

    /// Says whether text is a request in words, and not a command.
    pub fn is_prose(&self, text: &str) -> bool {
        aforge_inspect::is_prose(text, &self.host_env, &self.tools)
    }

    /// Returns the address of the judge, if that is another process. A team's server comes before the settings.
    pub fn remote_judge(&self) -> Option<&str> {
        if let Some(joined) = &self.joined
            && let Some(url) = joined.membership.urls.first()
        {
            return Some(url);
        }
        self.policy.settings.judge.as_ref().map(|judge| judge.url.as_str())
    }

    /// Says whether a path lies in a folder for temporary files, and not in the home.
    pub(crate) fn is_scratch(&self, path: &Path) -> bool {
        self.host_env.scratch.iter().any(|folder| path.starts_with(folder)) && !path.starts_with(self.home())
    }

    /// Says whether a path lies in the project, or in a folder that the policy makes writable.
    pub fn includes(&self, path: &Path) -> bool {
        if self.project().is_some_and(|root| path.starts_with(root)) {
            return true;
        }
        self.policy.settings.writable.iter().any(|folder| path.starts_with(folder))
    }

    /// Returns the paths that `paths.hidden` lists.
    pub fn hidden_by_settings(&self) -> &[PathBuf] {
        &self.policy.settings.hidden
    }

    /// Says whether a path is hidden from commands, by the settings or because it is aforge's own.
    pub fn hides(&self, path: &Path) -> bool {
        self.host_env.hidden.iter().chain(&self.host_env.own).any(|hidden| path.starts_with(hidden))
    }

    /// Says whether the action may leave a job running.
    pub fn may_detach(&self, action: &Action) -> bool {
        self.inspect(action).iter().any(|effect| effect.kind == EffectKind::Detach)
    }

    /// Works out, without running the script, the state in which it would leave its shell.
    pub fn final_shell_state(&self, script: &str) -> FinalShellState {
        aforge_inspect::final_shell_state(script, &self.cwd, &self.host_env, &self.tools)
    }

    /// Makes an action in this folder, on this machine.
    pub(crate) fn action(&self, operation: Operation, actor: Actor) -> Action {
        let machine = self.joined.as_ref().map(|joined| joined.membership.name.clone());
        Action { machine, ..Action::new(operation, &self.cwd, actor) }
    }

    /// Returns what the action would do.
    pub(crate) fn inspect(&self, action: &Action) -> Vec<Effect> {
        aforge_inspect::inspect(action, &self.host_env, &self.tools)
    }

    /// Returns the digest of the policy as it is applied.
    pub fn policy_in_force(&self) -> Digest {
        self.policy.digest_with(&[])
    }

    /// Returns the settings that decide a verdict, without any that could hold a secret.
    pub fn policy_summary(&self) -> serde_json::Value {
        serde_json::json!({"digest": self.policy_in_force(), "settings": self.policy.settings.summary(), "default_rules": aforge_judge::DEFAULT_RULES})
    }

    /// Returns what the floors make of a request of this machine's user. No other judge is asked.
    pub fn floors_for(&self, request: &crate::Request) -> Vec<aforge_core::FloorResult> {
        self.judge(&request.action, self.inspect(&request.action), true, &Evidence::of_local_user()).ruling.floors
    }

    /// Applies the policy, together with the actor's own rules if it is a coding agent.
    pub(crate) fn judge(
        &self,
        action: &Action,
        effects: Vec<Effect>,
        contained: bool,
        evidence: &Evidence,
    ) -> Judgement {
        let agent_rules = self.agent_rules(&action.actor);
        let judgement = self.policy.judge(PolicyInput {
            action,
            effects,
            project: self.project(),
            home: &self.host_env.home,
            contents: &aforge_inspect::paths_within,
            contained,
            evidence,
            agent_rules: agent_rules.as_deref().unwrap_or_default(),
        });
        let Some(error) = self.policy_error_for(&action.actor) else {
            return judgement;
        };
        // A catastrophe is denied under any policy, and undo must work when nothing else does.
        let is_catastrophe =
            judgement.ruling.effects.iter().any(|effect| effect.standing_catastrophe(contained).is_some());
        if is_catastrophe || matches!(action.operation, Operation::Undo { .. }) {
            return judgement;
        }
        let reason = format!("nothing is allowed until the policy is mended: {error}");
        Judgement::policy_unavailable(RuleId::PolicyError, reason, judgement.ruling.effects)
    }

    /// Returns what is wrong with the policy files, or with the actor's own settings if it is a coding agent.
    pub fn policy_error_for(&self, actor: &Actor) -> Option<String> {
        match &*self.agent_rules(actor) {
            Err(error) => Some(error.clone()),
            Ok(_) => self.config_error.clone(),
        }
    }

    /// Returns the digest of the policy that applies to this actor.
    pub(crate) fn policy_digest(&self, actor: &Actor) -> Digest {
        self.policy.digest_with(self.agent_rules(actor).as_deref().unwrap_or_default())
    }

    /// Returns the actor's own rules if it is a coding agent, or the error in its settings.
    pub(crate) fn agent_rules(&self, actor: &Actor) -> Arc<AgentRules> {
        if let Some(known) = self.agent_rules.borrow().get(&actor.name) {
            return known.clone();
        }
        let loaded = self.integrations.agent_rules(&actor.name, self.home(), self.project());
        let loaded = Arc::new(loaded.map_err(|error| error.to_string()));
        self.agent_rules.borrow_mut().insert(actor.name.clone(), loaded.clone());
        loaded
    }
}
