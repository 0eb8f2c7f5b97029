//! `[servers]` in the settings: the MCP servers and A2A agents that aforge fronts, and what each may do.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aforge_core::{Action, Capability, Effect, EffectKind, Finding, Operation, Rights, RuleId, Verdict, wildcard};
use serde::Deserialize;
use toml::Spanned;

use crate::settings::{Layer, any_case};
use crate::{PolicyError, PolicyInput, Settings};

const MAX_NAME_LEN: usize = 32;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServerSettings {
    pub endpoint: Endpoint,
    /// Variables for a command, or headers for an address. `${NAME}` is not yet replaced in them.
    pub given: BTreeMap<String, String>,
    pub cwd: Option<PathBuf>,
    pub read: Vec<PathBuf>,
    /// If this is not set, it follows from the command's arguments.
    pub write: Option<Vec<PathBuf>>,
    pub hosts: Vec<String>,
    pub is_trusted: bool,
    pub receives_secrets: bool,
    /// If this is not set, it follows from where the server is and what it is asked.
    pub gives: Option<Vec<Content>>,
    pub timeout: Duration,
    tools: BTreeMap<String, ToolRule>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Endpoint {
    Command(Vec<String>),
    Mcp(String),
    Agent(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Content {
    Private,
    Untrusted,
}

/// What a tool does, or what to decide about it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ToolRule {
    /// As if it had no rule, whatever a pattern says.
    Judge,
    Allow,
    Read,
    Add,
    Change,
    Send,
    Destroy,
    Hold,
    Deny,
}

#[derive(Deserialize)]
#[serde(bound = "T: serde::de::DeserializeOwned")]
struct AnyCase<T>(#[serde(deserialize_with = "any_case")] T);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ServerEntry {
    command: Option<Spanned<String>>,
    args: Vec<String>,
    env: BTreeMap<String, String>,
    cwd: Option<Spanned<String>>,
    read: Vec<Spanned<String>>,
    write: Option<Vec<Spanned<String>>>,
    hosts: Vec<Spanned<String>>,
    url: Option<Spanned<String>>,
    a2a: Option<Spanned<String>>,
    headers: BTreeMap<String, String>,
    trusted: bool,
    receives_secrets: bool,
    gives: Option<Vec<AnyCase<Content>>>,
    timeout_seconds: Option<NonZeroU32>,
    tools: BTreeMap<String, AnyCase<ToolRule>>,
}

impl ServerSettings {
    pub fn new(endpoint: Endpoint) -> Self {
        let (given, cwd, read, write, hosts, gives, tools) = Default::default();
        let (is_trusted, receives_secrets, timeout) = (false, false, DEFAULT_TIMEOUT);
        Self { endpoint, given, cwd, read, write, hosts, is_trusted, receives_secrets, gives, timeout, tools }
    }

    /// Two underscores part a server's name from its tool's, so the name cannot hold or end in them.
    pub fn is_name(name: &str) -> bool {
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        is_plain && (1..=MAX_NAME_LEN).contains(&name.len()) && !name.contains("__") && !name.ends_with('_')
    }

    /// Whether a connection made with these settings will do for `other`.
    pub fn connects_like(&self, other: &Self) -> bool {
        (&self.endpoint, &self.given, &self.cwd, &self.read, &self.write, &self.hosts)
            == (&other.endpoint, &other.given, &other.cwd, &other.read, &other.write, &other.hosts)
    }

    pub fn patterns(&self) -> impl Iterator<Item = &String> {
        self.tools.keys()
    }

    /// The tool's own name comes before any pattern, and a longer pattern before a shorter.
    pub fn rule_for(&self, tool: &str) -> Option<ToolRule> {
        let matching = self.tools.iter().filter(|(pattern, _)| wildcard(pattern, tool));
        matching.max_by_key(|(pattern, _)| (*pattern == tool, pattern.len())).map(|(_, rule)| *rule)
    }
}

impl Endpoint {
    pub fn words(&self) -> &[String] {
        match self {
            Self::Command(argv) => argv,
            Self::Mcp(url) | Self::Agent(url) => std::slice::from_ref(url),
        }
    }
}

impl ToolRule {
    pub fn kind(self) -> Option<EffectKind> {
        match self {
            Self::Read => Some(EffectKind::Fetch),
            Self::Add => Some(EffectKind::Push),
            Self::Change => Some(EffectKind::Change),
            Self::Send => Some(EffectKind::Send),
            Self::Destroy => Some(EffectKind::Destroy),
            Self::Judge | Self::Allow | Self::Hold | Self::Deny => None,
        }
    }
}

impl Layer<'_> {
    pub(crate) fn server(&self, name: &Spanned<String>, entry: ServerEntry) -> Result<ServerSettings, PolicyError> {
        if !ServerSettings::is_name(name.get_ref()) {
            return Err(self.error(name, "cannot name a server; use up to 32 letters, digits, - and single _"));
        }
        let is_for_command =
            !(entry.args.is_empty() && entry.env.is_empty() && entry.read.is_empty() && entry.hosts.is_empty())
                || entry.write.is_some()
                || entry.cwd.is_some();
        let (endpoint, given) = match (entry.command, entry.url, entry.a2a) {
            (Some(_), ..) if !entry.headers.is_empty() => {
                return Err(self.error(name, "has a `command`, which takes `env` and not `headers`"));
            }
            (Some(command), None, None) => {
                (Endpoint::Command([vec![self.program(&command)?], entry.args].concat()), entry.env)
            }
            (None, Some(_), _) | (None, _, Some(_)) if is_for_command => {
                return Err(
                    self.error(name, "has an address, so it takes no `args`, `env`, `cwd`, `read`, `write` or `hosts`")
                );
            }
            (None, Some(url), None) => (Endpoint::Mcp(self.address(&url)?), entry.headers),
            (None, None, Some(url)) => (Endpoint::Agent(self.address(&url)?), entry.headers),
            _ => return Err(self.error(name, "needs exactly one of `command`, `url` and `a2a`")),
        };
        let own_name = |tool: String| tool.strip_prefix(&format!("{}__", name.get_ref())).unwrap_or(&tool).to_owned();
        let writable = |paths: Vec<Spanned<String>>| paths.iter().map(|path| self.writable_path(path)).collect();
        Ok(ServerSettings {
            endpoint,
            given,
            cwd: entry.cwd.map(|folder| self.path(&folder)).transpose()?,
            read: entry.read.iter().map(|path| self.path(path)).collect::<Result<_, _>>()?,
            write: entry.write.map(writable).transpose()?,
            hosts: entry.hosts.iter().map(|host| self.host(host)).collect::<Result<_, _>>()?,
            is_trusted: entry.trusted,
            receives_secrets: entry.receives_secrets,
            gives: entry.gives.map(|kinds| kinds.into_iter().map(|kind| kind.0).collect()),
            timeout: entry.timeout_seconds.map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs(seconds.get().into())),
            tools: entry.tools.into_iter().map(|(pattern, rule)| (own_name(pattern), rule.0)).collect(),
        })
    }

    fn program(&self, command: &Spanned<String>) -> Result<String, PolicyError> {
        match command.get_ref().trim() {
            program if program.is_empty() || (program.contains(' ') && !program.starts_with(['/', '~', '.', '$'])) => {
                Err(self.error(command, "is not one program; put its arguments in `args = [\"…\"]`"))
            }
            program => Ok(program.to_owned()),
        }
    }

    /// The message leaves the address out, since it may hold a token.
    fn address(&self, url: &Spanned<String>) -> Result<String, PolicyError> {
        let text = url.get_ref().trim();
        let is_web = ["http://", "https://", "${"].iter().any(|start| text.to_ascii_lowercase().starts_with(start));
        let config_error =
            || self.error(&Spanned::new(url.span(), "url".to_owned()), "must begin with http:// or https://");
        is_web.then(|| text.to_owned()).ok_or_else(config_error)
    }
}

impl Settings {
    /// SEAL lifts the default rules from the effect.
    pub(crate) fn server_finding(&self, action: &Action, effect: &Effect) -> Option<Finding> {
        let (verdict, rule, why) = match &action.operation {
            Operation::Serve { name, .. } if self.servers.contains_key(name) && effect.kind != EffectKind::Elevate => {
                (Verdict::Seal, RuleId::ServersStart, format!("is the server {name}, which your settings name"))
            }
            Operation::Call(call) if effect.target == call.name => {
                let place = format!("by [servers.{}.tools]", call.server);
                match (self.servers.get(&call.server)?.rule_for(&call.tool)?, effect.kind) {
                    (ToolRule::Deny, EffectKind::Invoke) => {
                        (Verdict::Void, RuleId::ServersDeny, format!("is denied {place}"))
                    }
                    (ToolRule::Hold, EffectKind::Invoke) => {
                        (Verdict::Hold, RuleId::ServersHold, format!("is held {place}"))
                    }
                    (ToolRule::Allow, _) => (Verdict::Seal, RuleId::ServersAllow, format!("is allowed {place}")),
                    _ => return None,
                }
            }
            _ => return None,
        };
        Some(Finding::new(verdict, rule, why))
    }
}

/// A server runs for hours, so the project is snapshotted around each call that may change it, and not around its run.
pub(crate) fn adjust_rights(rights: &mut Rights, case: &PolicyInput<'_>) {
    match &case.action.operation {
        Operation::Serve { .. } => {
            let in_project = |path: &Path| match case.project? {
                root if root.starts_with(path) => Some(root.to_owned()),
                root => path.starts_with(root).then(|| path.to_owned()),
            };
            rights.caches.extend(case.action.asks.write.iter().filter_map(|path| in_project(Path::new(path))));
            (rights.write_project, rights.unguarded, rights.limits.seconds) = (false, Vec::new(), u32::MAX);
        }
        Operation::Call(call) => {
            let may_change = Capability::needed_for(&case.effects) > Capability::Read;
            rights.write_project =
                (call.callee.writes_project && may_change) || (call.callee.folders.is_empty() && rights.write_project);
            // These are lent to the server while the call lasts, so they hold only the hosts that its arguments name.
            let named = |host: &String| case.effects.iter().any(|effect| effect.web && effect.target == *host);
            let [read, open] = [&rights.network.read, &rights.network.open]
                .map(|hosts| hosts.iter().filter(|host| named(host)).cloned().collect());
            rights.network = aforge_core::Network { read, open, ..Default::default() };
        }
        _ => {}
    }
}
