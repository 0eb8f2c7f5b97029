//! `aforge.toml`: the few settings that cover common needs. `docs/policy.md` describes them for users.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use aforge_core::{Credential, Decision, Limits, ModelCard, TokenSource, mask_secrets};
use serde::de::{DeserializeOwned, IntoDeserializer};
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use crate::databases::{DatabaseSettings, DatabaseTable};
use crate::models::{CardEntries, Chat};
use crate::money::MoneyCeilings;
use crate::patterns::CommandPattern;
use crate::servers::ServerEntry;
use crate::{Channels, Deployment, Oversight, PolicyError, ServerSettings, Source, WitnessEntry};

const FORMAT_VERSION: u32 = 1;

/// The settings in force, from every file.
#[derive(Debug, Clone)]
pub struct Settings {
    pub(crate) strict: bool,
    pub(crate) unattended: bool,
    pub(crate) allow: Vec<CommandPattern>,
    pub(crate) hold: Vec<CommandPattern>,
    pub(crate) deny: Vec<CommandPattern>,
    pub writable: Vec<PathBuf>,
    pub hidden: Vec<PathBuf>,
    /// Paths that commands may read, though they would be private.
    pub readable: Vec<PathBuf>,
    /// Secret variables that the project's code gets without a question.
    pub given_variables: Vec<String>,
    pub hosts: Vec<String>,
    pub is_network_open: bool,
    pub credentials: Vec<Credential>,
    /// How long a running command waits for the answer about a host, and an agent's hook for that about a call.
    pub host_wait_seconds: u32,
    pub agent_wait_seconds: u32,
    pub(crate) protected: Vec<String>,
    pub(crate) max_files_deleted: Option<u32>,
    pub ceilings: MoneyCeilings,
    pub(crate) limits: Limits,
    pub ticket_seconds: u32,
    /// How long a preview may take. With 0, nothing is run for one.
    pub preview_seconds: u32,
    pub(crate) always_needs_two: bool,
    pub(crate) needs_two: Vec<CommandPattern>,
    pub oversight: Oversight,
    pub databases: DatabaseSettings,
    pub snapshot_days: u32,
    pub snapshot_mib: u32,
    pub models: BTreeMap<String, ModelCard>,
    pub chat: Chat,
    pub deployment: Option<Deployment>,
    pub examples: Vec<Example>,
    pub judge: Option<RemoteJudge>,
    pub servers: BTreeMap<String, ServerSettings>,
}

/// A judge in another process, of which this one holds only the public key.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RemoteJudge {
    pub url: String,
    pub key: String,
    /// These two start at the folder of the settings, where no command can read them.
    pub token_file: PathBuf,
    pub certificate_file: Option<PathBuf>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Example {
    pub command: String,
    #[serde(deserialize_with = "any_case")]
    pub expect: Decision,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    version: Option<Spanned<u32>>,
    #[serde(deserialize_with = "some_in_any_case")]
    preset: Option<Preset>,
    commands: Commands,
    paths: Paths,
    secrets: Secrets,
    network: Network,
    credentials: BTreeMap<Spanned<String>, Lending>,
    agents: Agents,
    judge: Option<Spanned<RemoteJudge>>,
    servers: BTreeMap<Spanned<String>, ServerEntry>,
    channels: Option<Channels>,
    witness: Vec<WitnessEntry>,
    approvers: BTreeMap<String, Vec<Spanned<String>>>,
    git: Git,
    ceilings: Ceilings,
    limits: RunLimits,
    tickets: Tickets,
    snapshots: Snapshots,
    databases: DatabaseTable,
    models: CardEntries,
    chat: Option<Spanned<Chat>>,
    deploy: Option<Deployment>,
    example: Vec<Example>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Preset {
    Strict,
    Balanced,
    Unattended,
}

macro_rules! tables {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {$(
        #[derive(Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        struct $name { $($field: $type),* }
    )*};
}

tables! {
    Commands { allow: Vec<CommandPattern>, hold: Vec<CommandPattern>, deny: Vec<CommandPattern>, two_approvers: Vec<CommandPattern> }
    Paths { writable: Vec<Spanned<String>>, hidden: Vec<Spanned<String>>, readable: Vec<Spanned<String>> }
    Secrets { variables: Vec<String> }
    Network { hosts: Vec<Spanned<String>>, open: Option<bool>, wait_seconds: Option<u32> }
    Lending { variable: Option<String>, file: Option<Spanned<String>>, header: Option<String>, user: Option<String> }
    Agents { wait_seconds: Option<u32> }
    Git { protected: Vec<Spanned<String>> }
    Ceilings { files_deleted: Option<u32>, amount: Option<u32>, currencies: BTreeMap<String, Spanned<f64>>, daily_per_customer: Option<NonZeroU32>, daily_per_actor: Option<NonZeroU32> }
    RunLimits { seconds: Option<NonZeroU32>, memory_mib: Option<NonZeroU32>, processes: Option<NonZeroU32>, output_mib: Option<NonZeroU32> }
    Tickets { seconds: Option<NonZeroU32>, preview_seconds: Option<u32>, approvers: Option<Spanned<u32>> }
    Snapshots { days: Option<NonZeroU32>, mib: Option<NonZeroU32> }
}

pub(crate) fn any_case<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<T, D::Error> {
    T::deserialize(String::deserialize(deserializer)?.trim().to_lowercase().into_deserializer())
}

pub(crate) fn some_in_any_case<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    any_case(deserializer).map(Some)
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            strict: false,
            unattended: false,
            allow: Vec::new(),
            hold: Vec::new(),
            deny: Vec::new(),
            writable: Vec::new(),
            hidden: Vec::new(),
            readable: Vec::new(),
            given_variables: Vec::new(),
            hosts: Vec::new(),
            is_network_open: false,
            credentials: Vec::new(),
            host_wait_seconds: 30,
            agent_wait_seconds: 20,
            protected: Vec::new(),
            max_files_deleted: None,
            ceilings: MoneyCeilings::default(),
            limits: Limits::default(),
            ticket_seconds: 3600,
            preview_seconds: 10,
            always_needs_two: false,
            needs_two: Vec::new(),
            oversight: Oversight::default(),
            databases: DatabaseSettings::default(),
            snapshot_days: 7,
            snapshot_mib: 4096,
            models: BTreeMap::new(),
            chat: Chat::default(),
            deployment: None,
            examples: Vec::new(),
            judge: None,
            servers: BTreeMap::new(),
        }
    }
}

/// Applies one file. Whatever would loosen the policy passes through [`Self::may_loosen`].
pub(crate) struct Layer<'a> {
    source: &'a Source,
    home: &'a Path,
    ignored: Vec<&'static str>,
}

impl Settings {
    /// Whether there is anyone to ask.
    pub fn is_attended(&self) -> bool {
        !self.unattended
    }

    /// Makes a protected branch that is written with one of the project's remotes protect the branch itself.
    pub fn protect_without_remotes<'a>(&mut self, remotes: impl Fn() -> Vec<&'a str>) {
        let parted = self.protected.iter().filter_map(|pattern| pattern.split_once('/'));
        let bare = parted.filter(|(remote, _)| remotes().contains(remote)).map(|(_, branch)| branch.to_owned());
        let added: Vec<String> = bare.filter(|branch| !self.protected.contains(branch)).collect();
        self.protected.extend(added);
    }

    /// Returns the settings that decide a verdict. Those that could hold a secret are left out.
    pub fn summary(&self) -> serde_json::Value {
        let texts =
            |patterns: &[CommandPattern]| Vec::from_iter(patterns.iter().map(|pattern| mask_secrets(&pattern.text)));
        let preset = match (self.strict, self.unattended) {
            (_, true) => "unattended",
            (true, _) => "strict",
            _ => "balanced",
        };
        serde_json::json!({
            "preset": preset,
            "commands": {"allow": texts(&self.allow), "hold": texts(&self.hold), "deny": texts(&self.deny), "two_approvers": texts(&self.needs_two)},
            "paths": {"writable": self.writable, "readable": self.readable},
            "network": {"hosts": self.hosts, "open": self.is_network_open},
            "git": {"protected": self.protected},
            "ceilings": {"files_deleted": self.max_files_deleted, "money": self.ceilings},
        })
    }

    /// Lays a file over these settings. Returns the names of those that were ignored for want of trust.
    pub(crate) fn apply(&mut self, source: &Source, home: &Path) -> Result<Vec<&'static str>, PolicyError> {
        let file: File = toml::from_str(&source.text).map_err(|error| PolicyError::in_toml(source, &error))?;
        if let Some(version) = file.version.filter(|version| *version.get_ref() != FORMAT_VERSION) {
            let problem = format!("this aforge reads version {FORMAT_VERSION} of the settings; upgrade aforge");
            return Err(PolicyError::at(source, version.span().start, problem));
        }
        let mut layer = Layer { source, home, ignored: Vec::new() };
        if let Some(preset) = file.preset {
            let (strict, unattended) = (preset == Preset::Strict, preset == Preset::Unattended);
            let replaces = (self.strict && !strict || self.unattended && !unattended) && layer.may_loosen("preset");
            self.strict = strict || (self.strict && !replaces);
            self.unattended = unattended || (self.unattended && !replaces);
        }
        let writable = file.paths.writable.iter().map(|path| layer.writable_path(path)).collect::<Result<_, _>>()?;
        let hosts = file.network.hosts.iter().map(|host| layer.host(host)).collect::<Result<_, _>>()?;
        layer.add_loosening("commands.allow", &mut self.allow, file.commands.allow);
        layer.add_loosening("paths.writable", &mut self.writable, writable);
        let readable = file.paths.readable.iter().map(|path| layer.path(path)).collect::<Result<_, _>>()?;
        layer.add_loosening("paths.readable", &mut self.readable, readable);
        let variables = file.secrets.variables.iter().map(|name| name.trim().trim_start_matches('$').to_owned());
        layer.add_loosening("secrets.variables", &mut self.given_variables, variables.collect());
        layer.add_loosening("network.hosts", &mut self.hosts, hosts);
        let credentials = file.credentials.into_iter().map(|lent| layer.credential(lent)).collect::<Result<_, _>>()?;
        layer.add_loosening("credentials", &mut self.credentials, credentials);
        let is_open = file.network.open.filter(|&open| !open || layer.may_loosen("network.open"));
        self.is_network_open = is_open.unwrap_or(self.is_network_open);
        // Waiting, for however long, allows nothing.
        self.host_wait_seconds = file.network.wait_seconds.unwrap_or(self.host_wait_seconds);
        self.agent_wait_seconds = file.agents.wait_seconds.unwrap_or(self.agent_wait_seconds);
        for path in &file.paths.hidden {
            self.hidden.push(layer.path(path)?);
        }
        self.hold.extend(file.commands.hold);
        self.deny.extend(file.commands.deny);
        for branch in &file.git.protected {
            self.protected.extend(layer.branches(branch)?);
        }
        self.examples.extend(file.example);
        self.deployment = file.deploy.or(self.deployment.take());

        layer.set_ceiling("ceilings.files_deleted", &mut self.max_files_deleted, file.ceilings.files_deleted);
        self.ceilings.apply(&mut layer, file.ceilings.amount, file.ceilings.currencies)?;
        layer.set_limit(
            "ceilings.daily_per_customer",
            &mut self.ceilings.daily_per_customer,
            file.ceilings.daily_per_customer,
        );
        layer.set_limit("ceilings.daily_per_actor", &mut self.ceilings.daily_per_actor, file.ceilings.daily_per_actor);
        layer.set_limit("limits.seconds", &mut self.limits.seconds, file.limits.seconds);
        layer.set_limit("limits.memory_mib", &mut self.limits.memory_mib, file.limits.memory_mib);
        layer.set_limit("limits.processes", &mut self.limits.processes, file.limits.processes);
        layer.set_limit("limits.output_mib", &mut self.limits.output_mib, file.limits.output_mib);
        layer.set_limit("tickets.seconds", &mut self.ticket_seconds, file.tickets.seconds);
        let preview_seconds = file.tickets.preview_seconds.filter(|_| layer.may_loosen("tickets.preview_seconds"));
        self.preview_seconds = preview_seconds.unwrap_or(self.preview_seconds);
        self.needs_two.extend(file.commands.two_approvers);
        match file.tickets.approvers.map(|count| (*count.get_ref(), count.span().start)) {
            Some((1, _)) => self.always_needs_two = self.always_needs_two && !layer.may_loosen("tickets.approvers"),
            Some((2, _)) => self.always_needs_two = true,
            Some((_, at)) => return Err(PolicyError::at(source, at, "`approvers` is 1 or 2")),
            None => {}
        }
        if file.channels.is_some() || !file.witness.is_empty() || !file.approvers.is_empty() {
            if source.path.parent() == Some(&source.base) {
                let problem =
                    "[channels], [approvers] and [[witness]] cover every project; move them to your own aforge.toml";
                return Err(PolicyError::at(source, 0, problem));
            }
            let (channels, witnesses) = (file.channels.unwrap_or_default(), file.witness);
            self.oversight = Oversight { channels, witnesses, approvers: layer.approvers(file.approvers)? };
        }
        // Keeping less loses undo, and keeping more fills the disk, so neither way is a tightening.
        for (kept, given) in
            [(&mut self.snapshot_days, file.snapshots.days), (&mut self.snapshot_mib, file.snapshots.mib)]
        {
            *kept = given.filter(|_| layer.may_loosen("snapshots")).map_or(*kept, NonZeroU32::get);
        }
        self.apply_databases(&mut layer, file.databases)?;
        self.apply_models(&mut layer, file.models, file.chat)?;
        if let Some(judge) = file.judge {
            if !source.trusted {
                return Err(PolicyError::at(
                    source,
                    judge.span().start,
                    "a project that is not trusted cannot choose its judge; move this to your own aforge.toml",
                ));
            }
            self.judge.get_or_insert(judge.into_inner());
        }
        for (name, entry) in file.servers {
            let server = layer.server(&name, entry)?;
            self.servers.extend(layer.may_loosen("servers").then(|| (name.into_inner(), server)));
        }
        layer.ignored.dedup();
        Ok(layer.ignored)
    }
}

impl Layer<'_> {
    pub(crate) fn may_loosen(&mut self, setting: &'static str) -> bool {
        if !self.source.trusted {
            self.ignored.push(setting);
        }
        self.source.trusted
    }

    pub(crate) fn add_loosening<T>(&mut self, setting: &'static str, list: &mut Vec<T>, more: Vec<T>) {
        if !more.is_empty() && self.may_loosen(setting) {
            list.extend(more);
        }
    }

    fn set_limit(&mut self, setting: &'static str, limit: &mut u32, given: Option<NonZeroU32>) {
        *limit =
            given.map(NonZeroU32::get).filter(|given| given <= limit || self.may_loosen(setting)).unwrap_or(*limit);
    }

    pub(crate) fn set_ceiling(&mut self, setting: &'static str, ceiling: &mut Option<u32>, given: Option<u32>) {
        *ceiling =
            given.filter(|&given| ceiling.is_none_or(|old| given <= old) || self.may_loosen(setting)).or(*ceiling);
    }

    pub(crate) fn error(&self, value: &Spanned<String>, problem: &str) -> PolicyError {
        PolicyError::at(self.source, value.span().start, format!("`{}` {problem}", value.get_ref()))
    }

    pub(crate) fn error_at<T>(&self, value: &Spanned<T>, problem: &str) -> PolicyError {
        PolicyError::at(self.source, value.span().start, problem)
    }

    pub(crate) fn path(&self, path: &Spanned<String>) -> Result<PathBuf, PolicyError> {
        let text = path.get_ref().trim();
        let text = text.strip_suffix("/**").or(text.strip_suffix("/*")).unwrap_or(text);
        if text.is_empty() || text.contains(['*', '?']) {
            return Err(
                self.error(path, "is not a plain path; name a file or a folder, which covers all that is in it")
            );
        }
        let in_home = ["~", "$HOME", "${HOME}"].iter().find_map(|home| Path::new(text).strip_prefix(home).ok());
        let rest = in_home.map_or(text.into(), Path::to_string_lossy);
        if rest.starts_with(['$', '~', '%']) || rest.contains("${") || rest.contains("/$USER") {
            return Err(self.error(path, "is not expanded; write the whole path, or begin it with ~/"));
        }
        Ok(aforge_inspect::real_path(&in_home.map_or_else(|| self.source.base.join(text), |rest| self.home.join(rest))))
    }

    /// Returns the patterns that a protected branch stands for. People also write one as git shows it, with its remote.
    fn branches(&self, given: &Spanned<String>) -> Result<Vec<String>, PolicyError> {
        let name = given.get_ref().trim();
        if name.is_empty()
            || name.contains([' ', ',', ':', '^', '~', '\\', '[', '|', '?', '{'])
            || name.ends_with('/')
            || name.starts_with('/')
        {
            return Err(self.error(given, "is no branch; list each by itself, such as \"main\" or \"release/*\""));
        }
        let short = name.strip_prefix("refs/").unwrap_or(name);
        let bare = match short.split_once('/') {
            Some(("heads" | "origin" | "upstream", branch)) => Some(branch),
            Some(("remotes", rest)) => rest.split_once('/').map(|(_, branch)| branch),
            _ => None,
        };
        Ok([name].into_iter().chain(bare).map(str::to_owned).collect())
    }

    pub(crate) fn writable_path(&self, path: &Spanned<String>) -> Result<PathBuf, PolicyError> {
        let real = self.path(path)?;
        if self.home.starts_with(&real) {
            return Err(self.error(path, "would leave the whole home writable; name a folder inside it"));
        }
        Ok(real)
    }

    fn credential(&self, (name, lending): (Spanned<String>, Lending)) -> Result<Credential, PolicyError> {
        let source = match (lending.variable, lending.file) {
            (Some(variable), None) => TokenSource::Variable(variable.trim().trim_start_matches('$').to_owned()),
            (None, Some(file)) => TokenSource::File(self.path(&file)?),
            _ => return Err(self.error(&name, "needs either `variable` or `file`, to say where its token is")),
        };
        let is_header = |header: &String| {
            !header.is_empty() && header.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        match (self.host(&name)?, lending.header, lending.user) {
            (host, ..) if host.contains('*') => Err(self.error(&name, "must be one host, since it gets the token")),
            (_, Some(_), Some(_)) => Err(self.error(&name, "takes `header` or `user`, but not both")),
            (_, Some(header), _) if !is_header(&header) => {
                Err(self.error(&name, "needs a `header` such as \"X-Api-Key\""))
            }
            (host, header, user) => Ok(Credential { host, source, header, user }),
        }
    }

    pub(crate) fn host(&self, host: &Spanned<String>) -> Result<String, PolicyError> {
        let text = host.get_ref().trim().to_ascii_lowercase();
        if text.is_empty() || text.contains(['/', ' ', '@']) {
            return Err(self.error(host, "is not a host; write one such as \"api.example.com\" or \"localhost:5432\""));
        }
        Ok(text)
    }
}
