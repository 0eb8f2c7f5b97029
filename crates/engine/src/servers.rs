//! The servers that the settings and the environment name, and the action that starts one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aforge_core::{
    Action, Actor, Asks, Callee, Operation, Reach, Rights, Tier, is_loopback, is_secret_variable, may_be_secret,
    split_port,
};
use aforge_inspect::real_path;
use aforge_judge::{Endpoint, ServerSettings};
use aforge_sandbox::SecretEnv;

use crate::{EngineError, Principal, ProjectContext, Request};

/// The names of upstream's servers. A variable such as `GEOX_MCP_URL` may give the address of each.
const UPSTREAM_SERVERS: &str = "geox wealth well aaa apex arifflow fed frame hermes chron mind memory";
const DATABASE_ENDINGS: [&str; 4] = ["db", "sqlite", "sqlite3", "duckdb"];

/// All that is needed to start a configured server as a process.
pub struct Launch {
    /// The request to start the server, which the gate must admit.
    pub request: Request,
    /// The variables and secret arguments that only the server may see.
    pub given: SecretEnv,
    /// The folders where a relative path in a call may start.
    folders: Vec<PathBuf>,
    project: Option<PathBuf>,
}

impl ProjectContext {
    /// Returns every server that the settings or the environment name.
    pub fn servers(&self) -> BTreeMap<String, ServerSettings> {
        let names = UPSTREAM_SERVERS.split(' ').map(str::to_owned).chain(self.policy.settings.servers.keys().cloned());
        names.filter_map(|name| self.server(&name).map(|settings| (name, settings))).collect()
    }

    /// Returns the settings of one server. The settings files come before a variable for the same name.
    pub fn server(&self, name: &str) -> Option<ServerSettings> {
        if let Some(settings) = self.policy.settings.servers.get(name) {
            return Some(settings.clone());
        }
        if !UPSTREAM_SERVERS.split(' ').any(|known| known == name) {
            return None;
        }
        let variable = format!("{}_MCP_URL", name.to_uppercase());
        let url = self.host_env.env.get(&variable)?.trim().trim_end_matches('/');
        if url.is_empty() {
            return None;
        }
        let has_no_path = url.matches('/').count() == 2;
        let url = if has_no_path { format!("{url}/mcp") } else { url.to_owned() };
        Some(ServerSettings::new(Endpoint::Mcp(url)))
    }

    /// Prepares the request that starts a server, with the rights that its settings and its arguments call for.
    pub fn launch(&self, name: &str, argv: &[String], settings: &ServerSettings) -> Result<Launch, EngineError> {
        let expanded = |word: &String| {
            let in_home = |word: &str| Some(self.home().join(word.strip_prefix("~/")?).to_string_lossy().into_owned());
            expand_variables(word).map(|word| in_home(&word).unwrap_or(word))
        };
        // A receipt gets the name of a secret variable, and only the server its value.
        let secret_words = argv.iter().skip(1).filter(|word| names_secret(word));
        let secret_words =
            secret_words.map(|word| Ok((word.clone(), expanded(word)?))).collect::<Result<_, EngineError>>()?;
        let shown = |(place, word): (usize, &String)| {
            if place > 0 && names_secret(word) { Ok(word.clone()) } else { expanded(word) }
        };
        let argv: Vec<String> = argv.iter().enumerate().map(shown).collect::<Result<_, _>>()?;
        let variables = settings.given.iter().map(|(name, value)| Ok((name.clone(), expanded(value)?)));
        let variables: Vec<(String, String)> = variables.collect::<Result<_, EngineError>>()?;
        let cwd = settings.cwd.clone().unwrap_or(self.cwd.clone());

        cwd.read_dir().map_err(|source| EngineError::Read { path: cwd.clone(), source })?;
        let words = argv.iter().skip(1).chain(variables.iter().map(|(_, value)| value));
        let named: Vec<PathBuf> = argv.iter().skip(1).filter_map(|word| folder_named(word, &cwd)).collect();
        let databases = words.filter_map(|word| database_folder(word, &cwd));
        let write = settings.write.clone().unwrap_or_else(|| {
            named.iter().cloned().chain(databases).filter_map(|folder| self.safely_writable(folder)).collect()
        });
        // A host with a port needs no proxy, which not every server knows how to use.
        let direct = settings
            .hosts
            .iter()
            .filter(|host| split_port(host).1.is_none() && !host.contains('*') && !is_loopback(host));
        let hosts = settings.hosts.iter().cloned().chain(direct.map(|host| format!("{host}:443"))).collect();
        let asks = Asks { read: as_texts(&settings.read), write: as_texts(&write), hosts, variables: Vec::new() };

        let operation = Operation::Serve { name: name.to_owned(), argv };
        let mut folders = [named, vec![cwd.clone()]].concat();
        folders.dedup();
        // The server is one that the user's own settings name, so it starts with the user's authority.
        let principal = Principal::local(Actor::named("federation"), None);
        let request = Request::new(principal, self, operation).asking(asks).in_folder(cwd);
        Ok(Launch {
            request,
            given: SecretEnv { variables, secret_words },
            folders,
            project: self.project().map(Path::to_owned),
        })
    }

    /// Returns `folder`, or only the project inside it if `folder` is too broad to make writable, as the home is.
    fn safely_writable(&self, folder: PathBuf) -> Option<PathBuf> {
        let asks = Asks { write: as_texts(std::slice::from_ref(&folder)), ..Asks::default() };
        let effects = self.inspect(&Action {
            asks,
            ..self.action(Operation::Shell { script: String::new() }, Actor::named("federation"))
        });
        let is_too_wide = self.hides(&folder) || effects.iter().any(|effect| effect.catastrophe.is_some());
        if !is_too_wide {
            return Some(folder);
        }
        let root = self.project()?;
        if !root.starts_with(&folder) {
            return None;
        }
        Some(root.to_owned())
    }
}

impl Launch {
    /// Describes what calls to the server can reach, given the rights and the tier that it was started with.
    pub fn callee(&self, (rights, tier): &(Rights, Tier)) -> Callee {
        let network = &rights.network;
        let has_hosts = !(network.open.is_empty() && network.direct.is_empty() && network.credentials.is_empty());
        let is_uncontained = *tier == Tier::Uncontained;
        let in_project = |path: &Path| self.project.as_ref().is_some_and(|root| path.starts_with(root));
        let writes_only_in_project = self.request.action.asks.write.iter().map(Path::new).all(in_project);
        let reach = if has_hosts || is_uncontained || !rights.sockets.is_empty() {
            Reach::Remote
        } else if network.local.is_empty() && writes_only_in_project {
            Reach::Confined
        } else {
            Reach::Machine
        };
        let writes_project = is_uncontained || rights.caches.iter().any(|path| in_project(path));
        let folders = if is_uncontained { Vec::new() } else { as_texts(&self.folders) };
        Callee { reach, folders, writes_project, ..Callee::default() }
    }
}

fn names_secret(word: &str) -> bool {
    variables_in(word).any(is_secret_variable)
}

/// Returns the name in each `${NAME}` and `${NAME:-DEFAULT}` of a word.
fn variables_in(word: &str) -> impl Iterator<Item = &str> {
    word.split("${").skip(1).filter_map(|rest| rest.split(['}', ':']).next())
}

/// Returns the secrets that a server's settings give it. None of them may reach a caller in what the server says.
pub fn secrets_of(settings: &ServerSettings) -> Vec<String> {
    let mut values = Vec::new();
    for (name, value) in &settings.given {
        let is_secret = names_secret(value)
            || is_secret_variable(&name.replace('-', "_"))
            || name.eq_ignore_ascii_case("authorization");
        if is_secret && let Ok(value) = expand_variables(value) {
            values.push(value);
        }
    }
    for name in settings.endpoint.words().iter().flat_map(|word| variables_in(word)) {
        if is_secret_variable(name)
            && let Ok(value) = std::env::var(name)
        {
            values.push(value);
        }
    }
    // In a value such as `Bearer TOKEN`, the secret is the last word.
    let last_words = values.iter().filter_map(|value| value.split_whitespace().last());
    last_words.filter(|word| may_be_secret(word)).map(str::to_owned).collect()
}

fn as_texts(paths: &[PathBuf]) -> Vec<String> {
    paths.iter().map(|path| path.to_string_lossy().into_owned()).collect()
}

/// Returns the path in `PATH`, `--flag=PATH` or `sqlite:///PATH`.
fn path_in(word: &str, cwd: &Path) -> Option<PathBuf> {
    let value = match word.split_once('=') {
        Some((flag, value)) if flag.starts_with('-') => value,
        _ => word,
    };
    let value = value.strip_prefix("sqlite:///").unwrap_or(value);
    if value.is_empty() {
        return None;
    }
    Some(real_path(&cwd.join(value)))
}

fn folder_named(word: &str, cwd: &Path) -> Option<PathBuf> {
    path_in(word, cwd).filter(|path| path.is_dir())
}

/// Returns the folder of the database file that a word names, because a database keeps its journal beside it.
fn database_folder(word: &str, cwd: &Path) -> Option<PathBuf> {
    let file = path_in(word, cwd)?;
    let extension = file.extension()?;
    if !DATABASE_ENDINGS.iter().any(|known| extension == *known) {
        return None;
    }
    file.parent().filter(|folder| folder.is_dir()).map(Path::to_owned)
}

/// Replaces `${NAME}` and `${NAME:-DEFAULT}` from the environment. An unset or empty variable with no default is an
/// error.
pub fn expand_variables(text: &str) -> Result<String, EngineError> {
    let Some((before, rest)) = text.split_once("${") else {
        return Ok(text.to_owned());
    };
    let Some((inner, after)) = rest.split_once('}') else {
        return Ok(text.to_owned());
    };
    let (name, default) = match inner.split_once(":-") {
        Some((name, default)) => (name, Some(default)),
        None => (inner, None),
    };
    let value = match std::env::var(name) {
        Ok(value) if !value.is_empty() => value,
        _ => default.ok_or_else(|| EngineError::Unset(name.to_owned()))?.to_owned(),
    };
    Ok(format!("{before}{value}{}", expand_variables(after)?))
}
