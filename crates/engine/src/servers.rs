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

/// Each may be named by a variable such as `GEOX_MCP_URL`.
const UPSTREAM_ORGANS: &str = "geox wealth well aaa apex arifflow fed frame hermes chron mind memory";
const DATABASE_ENDINGS: [&str; 4] = ["db", "sqlite", "sqlite3", "duckdb"];

pub struct Launch {
    pub request: Request,
    pub given: SecretEnv,
    /// Where a relative path in a call may start.
    folders: Vec<PathBuf>,
    project: Option<PathBuf>,
}

impl ProjectContext {
    pub fn servers(&self) -> BTreeMap<String, ServerSettings> {
        let names = UPSTREAM_ORGANS.split(' ').map(str::to_owned).chain(self.policy.settings.servers.keys().cloned());
        names.filter_map(|name| self.server(&name).map(|settings| (name, settings))).collect()
    }

    /// The settings come before a variable for the same name.
    pub fn server(&self, name: &str) -> Option<ServerSettings> {
        self.policy.settings.servers.get(name).cloned().or_else(|| {
            let organ = UPSTREAM_ORGANS.split(' ').find(|organ| *organ == name)?;
            let url = self.host_env.env.get(&format!("{}_MCP_URL", organ.to_uppercase()))?.trim().trim_end_matches('/');
            let url = if url.matches('/').count() == 2 { format!("{url}/mcp") } else { url.to_owned() };
            (!url.is_empty()).then(|| ServerSettings::new(Endpoint::Mcp(url)))
        })
    }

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

    /// Of a folder too wide to hand over, such as the home, only the project.
    fn safely_writable(&self, folder: PathBuf) -> Option<PathBuf> {
        let asks = Asks { write: as_texts(std::slice::from_ref(&folder)), ..Asks::default() };
        let effects = self.inspect(&Action {
            asks,
            ..self.action(Operation::Shell { script: String::new() }, Actor::named("federation"))
        });
        let is_too_wide = self.hides(&folder) || effects.iter().any(|effect| effect.catastrophe.is_some());
        if is_too_wide {
            self.project().filter(|root| root.starts_with(&folder)).map(Path::to_owned)
        } else {
            Some(folder)
        }
    }
}

impl Launch {
    /// What follows for the server's calls from the rights that it was started with.
    pub fn callee(&self, (rights, tier): &(Rights, Tier)) -> Callee {
        let (network, written) = (&rights.network, || self.request.action.asks.write.iter().map(Path::new));
        let has_hosts = !(network.open.is_empty() && network.direct.is_empty() && network.credentials.is_empty());
        let is_loose = *tier == Tier::Uncontained;
        let in_project = |path: &Path| self.project.as_ref().is_some_and(|root| path.starts_with(root));
        let reach = match has_hosts || is_loose || !rights.sockets.is_empty() {
            true => Reach::Remote,
            false if network.local.is_empty() && written().all(in_project) => Reach::Confined,
            false => Reach::Machine,
        };
        let writes_project = is_loose || rights.caches.iter().any(|path| in_project(path));
        Callee {
            reach,
            folders: if is_loose { Vec::new() } else { as_texts(&self.folders) },
            writes_project,
            ..Callee::default()
        }
    }
}

fn names_secret(word: &str) -> bool {
    word.split("${").skip(1).filter_map(|rest| rest.split(['}', ':']).next()).any(is_secret_variable)
}

/// The secrets that a server's settings give it, which nothing that it says may carry on to a caller.
pub fn secrets_of(settings: &ServerSettings) -> Vec<String> {
    let given = settings.given.iter().filter(|(name, value)| {
        names_secret(value) || is_secret_variable(&name.replace('-', "_")) || name.eq_ignore_ascii_case("authorization")
    });
    let named = settings
        .endpoint
        .words()
        .iter()
        .flat_map(|word| word.split("${").skip(1))
        .filter_map(|rest| rest.split(['}', ':']).next());
    let values = given
        .filter_map(|(_, value)| expand_variables(value).ok())
        .chain(named.filter(|name| is_secret_variable(name)).filter_map(|name| std::env::var(name).ok()));
    values
        .filter_map(|value| Some(value.split_whitespace().last()?.to_owned()))
        .filter(|value| may_be_secret(value))
        .collect()
}

fn as_texts(paths: &[PathBuf]) -> Vec<String> {
    paths.iter().map(|path| path.to_string_lossy().into_owned()).collect()
}

/// The path in `PATH`, `--flag=PATH` or `sqlite:///PATH`.
fn path_in(word: &str, cwd: &Path) -> Option<PathBuf> {
    let value = word.split_once('=').filter(|(flag, _)| flag.starts_with('-')).map_or(word, |(_, value)| value);
    let value = value.strip_prefix("sqlite:///").unwrap_or(value);
    (!value.is_empty()).then(|| real_path(&cwd.join(value)))
}

fn folder_named(word: &str, cwd: &Path) -> Option<PathBuf> {
    path_in(word, cwd).filter(|path| path.is_dir())
}

/// A database keeps its journal beside it.
fn database_folder(word: &str, cwd: &Path) -> Option<PathBuf> {
    let file = path_in(word, cwd)
        .filter(|file| file.extension().is_some_and(|ending| DATABASE_ENDINGS.iter().any(|known| ending == *known)))?;
    file.parent().filter(|folder| folder.is_dir()).map(Path::to_owned)
}

/// Replaces `${NAME}` and `${NAME:-DEFAULT}`.
pub fn expand_variables(text: &str) -> Result<String, EngineError> {
    let Some((before, (inner, after))) =
        text.split_once("${").and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
    else {
        return Ok(text.to_owned());
    };
    let (name, default) = inner.split_once(":-").map_or((inner, None), |(name, default)| (name, Some(default)));
    let value = std::env::var(name).ok().filter(|value| !value.is_empty()).or(default.map(str::to_owned));
    Ok(format!("{before}{}{}", value.ok_or_else(|| EngineError::Unset(name.to_owned()))?, expand_variables(after)?))
}
