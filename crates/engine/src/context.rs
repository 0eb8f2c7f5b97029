//! A folder together with all that bears on actions in it: its project, its policy and its tools.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aforge_core::{
    Action, Actor, Digest, Effect, EffectKind, Evidence, ModelCard, Operation, RuleId, TokenSource, is_secret_variable,
    may_be_secret,
};
use aforge_inspect::{Catalog, FinalShellState, Guarded, HostEnv};
use aforge_judge::{AgentRule, Chat, Deployment, Judgement, Policy, PolicyInput};

use crate::policy_files::PolicyFiles;
use crate::team::Joined;
use crate::{Engine, EngineError, Integrations, Well, read_text};

/// How long a server may go on using what it has seen of a project. Whatever it then runs is looked at afresh.
const SURVEY_TTL: Duration = Duration::from_millis(500);

type AgentRules = Result<Vec<AgentRule>, String>;

pub struct ProjectContext {
    pub cwd: PathBuf,
    pub(crate) host_env: HostEnv,
    pub(crate) tools: Catalog,
    /// The default policy, if there is a mistake.
    pub(crate) policy: Policy,
    /// What is wrong with the policy files. While there is anything, only undo is allowed.
    pub config_error: Option<String>,
    /// Data that cannot be read counts as none, and `aforge well` says why.
    pub(crate) well: Option<Well>,
    joined: Option<Arc<Joined>>,
    integrations: &'static dyn Integrations,
    /// The rules of each actor that has been judged here, or the mistake in its settings.
    agent_rules: RefCell<HashMap<String, Arc<AgentRules>>>,
    surveyed: Instant,
    /// Of the policy files as they were read.
    files: Option<Digest>,
}

impl Engine {
    pub fn context(&self, cwd: &Path) -> Result<ProjectContext, EngineError> {
        let real = cwd.canonicalize().and_then(|real| match real {
            _ if !real.is_dir() => Err(io::ErrorKind::NotADirectory.into()),
            _ if real.to_str().is_none() => Err(io::Error::other("its path is not UTF-8")),
            _ => Ok(real),
        });
        self.context_with(real.map_err(|source| EngineError::Folder { path: cwd.to_owned(), source })?, |_| {})
    }

    /// `adjust` may change the policy files before they are read as a policy. `cwd` need not exist.
    pub(crate) fn context_with(
        &self,
        cwd: PathBuf,
        adjust: impl FnOnce(&mut PolicyFiles),
    ) -> Result<ProjectContext, EngineError> {
        let env = std::env::vars_os()
            .map(|(name, value)| (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()));
        let mut host_env = HostEnv::survey(&cwd, &self.folders.home, &self.folders.own(), env.collect());
        let files = self.policy_files(host_env.project.as_ref().map(|project| project.root.as_path()));
        let digest = files.as_ref().ok().map(PolicyFiles::fingerprint);
        let load = || {
            let mut files = files?;
            adjust(&mut files);
            Ok::<_, EngineError>(files.compile(&self.folders.home)?)
        };
        let ((mut policy, tools), config_error) = match load() {
            Ok(loaded) => (loaded, None),
            Err(config_error) => (PolicyFiles::default().compile(&self.folders.home)?, Some(config_error.to_string())),
        };
        self.named_models.iter().for_each(|model| policy.settings.name_model(model));
        host_env.concealed.extend(policy.settings.models.values().filter_map(|card| card.key_variable.clone()));
        host_env.hidden.extend(policy.settings.hidden.iter().cloned());
        for credential in &policy.settings.credentials {
            match &credential.source {
                TokenSource::File(path) => host_env.hidden.push(path.clone()),
                TokenSource::Variable(name) => host_env.concealed.push(name.clone()),
            }
        }
        host_env.hidden.extend(policy.settings.judge.iter().map(|judge| self.folders.settings.join(&judge.token_file)));
        let root = host_env.project.as_ref().map(|project| project.root.clone());
        host_env.hook_files = self.integrations.hook_files(&self.folders.home, root.as_deref());
        for job in self.jobs.list().into_iter().filter(|job| job.project == root && job.has_sandbox()) {
            host_env.jobs.sandboxes.push(job.sandbox);
            host_env.jobs.ports.extend(job.ports());
        }
        let well = self.well().ok().flatten();
        Ok(ProjectContext {
            cwd,
            host_env,
            tools,
            policy,
            config_error,
            well,
            joined: self.joined.clone(),
            integrations: self.integrations,
            agent_rules: RefCell::default(),
            surveyed: Instant::now(),
            files: digest,
        })
    }

    fn policy_files(&self, project: Option<&Path>) -> Result<PolicyFiles, EngineError> {
        let projects = project.map(|root| PolicyFiles::of_project(root, &self.folders));
        let teams = self.joined.as_ref().map(|joined| joined.policy().files(project.unwrap_or(&self.folders.home)));
        let users = teams.unwrap_or_default().and(PolicyFiles::of_user(&self.folders, project)?);
        Ok(users.and(projects.transpose()?.unwrap_or_default()))
    }

    /// Whether a project context is fresh enough to rule in. An edit to the policy counts at once.
    pub fn is_current(&self, context: &ProjectContext) -> bool {
        let files = self.policy_files(context.project()).ok();
        context.surveyed.elapsed() < SURVEY_TTL && files.as_ref().map(PolicyFiles::fingerprint) == context.files
    }
}

impl ProjectContext {
    pub fn project(&self) -> Option<&Path> {
        self.host_env.project.as_ref().map(|project| project.root.as_path())
    }

    /// From the project's root, if it is in the project.
    pub fn relative(&self, path: &Path) -> String {
        let inside = self.project().and_then(|root| path.strip_prefix(root).ok()).filter(|rest| *rest != "");
        inside.unwrap_or(path).to_string_lossy().into_owned()
    }

    pub fn home(&self) -> &Path {
        &self.host_env.home
    }

    /// What the project's policy files would loosen if they were trusted.
    pub fn ignored_settings(&self) -> &[String] {
        &self.policy.ignored
    }

    pub fn chat(&self) -> &Chat {
        &self.policy.settings.chat
    }

    pub fn deployment(&self) -> Option<&Deployment> {
        self.policy.settings.deployment.as_ref()
    }

    pub fn models(&self) -> &BTreeMap<String, ModelCard> {
        &self.policy.settings.models
    }

    /// The values in secret variables, and in the secret files at the top of the project, longest first.
    pub fn known_secrets(&self) -> Vec<String> {
        let is_secret = |name: &String| is_secret_variable(name) || self.host_env.concealed.contains(name);
        let variables = self.host_env.env.iter().filter(|(name, _)| is_secret(name)).map(|(_, value)| value.clone());
        let entries = self.project().into_iter().flat_map(Path::read_dir).flatten().flatten();
        let files = entries.map(|entry| entry.path()).filter(|path| self.is_secret(path) && path.is_file());
        let texts: Vec<String> = files.filter_map(|path| read_text(&path).ok()).collect();
        let settings = texts.iter().flat_map(|text| text.lines()).filter_map(|line| line.split_once('='));
        let in_files = settings.filter(|(name, _)| is_secret_variable(name.trim().trim_start_matches("export ")));
        let values = variables.chain(in_files.map(|(_, value)| value.trim().trim_matches(['"', '\'']).to_owned()));
        let mut values: Vec<String> = values.filter(|value| may_be_secret(value)).collect();
        values.sort_by_key(|value| std::cmp::Reverse(value.len()));
        values
    }

    /// How long an agent's hook waits for a person.
    pub fn agent_wait(&self) -> Duration {
        Duration::from_secs(self.policy.settings.agent_wait_seconds.into())
    }

    /// The longest that the previews for one action can take.
    pub fn preview_timeout(&self) -> Duration {
        Duration::from_secs(u64::from(self.policy.settings.preview_seconds) * 3)
    }

    /// Whether a change to this path would need a person.
    pub(crate) fn guards(&self, path: &Path) -> bool {
        let guarded = self.host_env.project.as_ref().and_then(|project| project.guarded(path));
        matches!(guarded, Some(Guarded::Settings | Guarded::Hook))
    }

    /// Whether no command can ever be given this path.
    pub fn is_aforges(&self, path: &Path) -> bool {
        self.host_env.own.iter().chain(&self.host_env.hook_files).any(|own| path.starts_with(own))
    }

    pub fn has_servers(&self) -> bool {
        !self.host_env.jobs.ports.is_empty()
    }

    pub fn is_secret(&self, path: &Path) -> bool {
        self.host_env.is_secret(path)
    }

    /// Whether text is a request in words, and not a command.
    pub fn is_prose(&self, text: &str) -> bool {
        aforge_inspect::is_prose(text, &self.host_env, &self.tools)
    }

    /// The address of the judge, if that is another process.
    pub fn remote_judge(&self) -> Option<&str> {
        let named = || self.policy.settings.judge.as_ref().map(|judge| &judge.url);
        self.joined.as_ref().and_then(|joined| joined.membership.urls.first()).or_else(named).map(String::as_str)
    }

    /// Whether a path lies in the project, or in a folder that the policy makes writable.
    pub fn includes(&self, path: &Path) -> bool {
        self.project()
            .into_iter()
            .chain(self.policy.settings.writable.iter().map(PathBuf::as_path))
            .any(|folder| path.starts_with(folder))
    }

    pub fn hides(&self, path: &Path) -> bool {
        self.host_env.hidden.iter().chain(&self.host_env.own).any(|hidden| path.starts_with(hidden))
    }

    /// Whether the command may leave a job running.
    pub fn may_detach(&self, action: &Action) -> bool {
        self.inspect(action).iter().any(|effect| effect.kind == EffectKind::Detach)
    }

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
        let is_catastrophe = judgement.ruling.effects.iter().any(|effect| effect.catastrophe.is_some());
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

    fn agent_rules(&self, actor: &Actor) -> Arc<AgentRules> {
        if let Some(known) = self.agent_rules.borrow().get(&actor.name) {
            return known.clone();
        }
        let loaded = self.integrations.agent_rules(&actor.name, self.home(), self.project());
        let loaded = Arc::new(loaded.map_err(|error| error.to_string()));
        self.agent_rules.borrow_mut().insert(actor.name.clone(), loaded.clone());
        loaded
    }
}
