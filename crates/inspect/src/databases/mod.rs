//! Decides whether a change to a database is one that undo can take back.

mod address;
mod settings;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use aforge_core::{DatabaseLogin, EffectKind, Place, split_port};

pub use self::address::{DatabaseAddress, ServerAddress, ServerKind};
use self::settings::DEPLOYED;
pub use self::settings::{NamedDatabase, named_databases};
use crate::text::{among, is_known};
use crate::walk::Walk;
use crate::{HostEnv, words_of};

/// These variables choose the environment whose settings a framework uses.
const ENVIRONMENT_VARIABLES: [&str; 5] = ["RAILS_ENV", "NODE_ENV", "APP_ENV", "FLASK_ENV", "DJANGO_SETTINGS_MODULE"];

/// Asks the database servers on this machine what a checkpoint could hold.
pub trait DatabaseProbe: std::fmt::Debug + Send + Sync {
    /// Answers for one database of the server at `service`, which is `localhost:PORT` or the path of a socket.
    fn coverage(&self, host_env: &HostEnv, service: &str, login: &DatabaseLogin) -> Coverage;

    /// Says whether the settings let unseen code connect to a database on another machine.
    fn reaches_remote_servers(&self) -> bool;
}

/// Says whether a database will be saved before a command changes it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Coverage {
    Saved,
    /// It is the project's, but cannot be saved for this reason.
    NotSaved(String),
    /// It is not the project's, or no database server is there.
    Foreign,
}

/// A database on a server, as a client's command names it.
#[derive(Clone)]
pub(crate) struct Connection {
    /// This is a host or a URL.
    pub address: String,
    /// The client is told to use PostgreSQL's socket in this folder.
    pub socket_folder: Option<String>,
    pub login: DatabaseLogin,
    /// On MySQL, `other.orders` is a table of another database.
    pub is_mysql: bool,
}

impl Walk<'_> {
    /// Records a contact with a database. A change to one that will be saved first lands in [`Place::Database`].
    pub(crate) fn contact_database(&mut self, kind: EffectKind, connection: &Connection) {
        if let (Some(folder), (_, Some(port))) = (&connection.socket_folder, split_port(&connection.address))
            && self.scope.is_local()
        {
            self.uses(EffectKind::UseSocket, &format!("{folder}/.s.PGSQL.{port}"));
        }
        self.contact(kind, &connection.address);
        let (host_env, login) = (self.host_env, &connection.login);
        let is_known_login = login.user.iter().chain(&login.database).all(|text| is_known(text));
        let Some(effect) = self.effects.last_mut().filter(|it| it.place == Place::Service && is_known_login) else {
            return;
        };
        let (Some(probe), (_, Some(port))) = (&host_env.database_probe, split_port(&effect.target)) else { return };
        effect.login = Some(Arc::new(login.clone()));
        if !matches!(kind, EffectKind::Change | EffectKind::Destroy) {
            return;
        }
        let service = match &connection.socket_folder {
            Some(folder) => format!("{}/.s.PGSQL.{port}", crate::real_path(Path::new(folder)).display()),
            None => format!("localhost:{port}"),
        };
        match probe.coverage(host_env, &service, login) {
            Coverage::Saved => (effect.place, effect.target) = (Place::Database, format!("localhost:{port}")),
            Coverage::NotSaved(reason) => {
                effect.lacks_checkpoint = true;
                effect.detail = Some(format!("changes a database that undo could not bring back, since {reason}"));
            }
            Coverage::Foreign => {}
        }
    }

    /// Records what a migration tool does to the databases that its settings name.
    ///
    /// Returns false, and records nothing, unless all of them are development databases on this machine.
    pub(crate) fn contact_projects_databases(&mut self, kind: EffectKind, words: &[String]) -> bool {
        let mut signs = words.to_vec();
        signs.extend(ENVIRONMENT_VARIABLES.iter().filter_map(|name| self.variable(name)));
        let is_deployed = signs.iter().flat_map(|text| words_of(text)).any(|word| among(&word, DEPLOYED));
        let could_be_remote = self.host_env.database_probe.as_ref().is_some_and(|it| it.reaches_remote_servers());
        if is_deployed || could_be_remote || !self.scope.is_local() {
            return false;
        }
        let addresses = self.databases_of_tool(words);
        let is_here = |address: &DatabaseAddress| match address {
            DatabaseAddress::Sqlite(_) => true,
            DatabaseAddress::Server(server) => server.service().is_some(),
            DatabaseAddress::Other => false,
        };
        if addresses.is_empty() || !addresses.iter().all(is_here) {
            return false;
        }
        for address in addresses {
            match address {
                DatabaseAddress::Sqlite(path) if kind != EffectKind::Fetch => {
                    self.change(EffectKind::Overwrite, &path.to_string_lossy());
                }
                DatabaseAddress::Server(server) => self.contact_database(kind, &server.into()),
                _ => {}
            }
        }
        true
    }

    /// A URL in the command comes before the variable, and that before the files of the nearest application.
    fn databases_of_tool(&self, words: &[String]) -> Vec<DatabaseAddress> {
        let folder = PathBuf::from(self.scope.folder());
        let in_words = words.iter().find(|word| word.contains("://")).map(|word| url_in(word).to_owned());
        let is_set = |url: &String| is_known(url) || self.scope.variables.contains_key("DATABASE_URL");
        if let Some(url) = in_words.or(self.variable("DATABASE_URL").filter(|url| !url.is_empty() && is_set(url))) {
            let address = DatabaseAddress::parse(&url, &folder).filter(|_| is_known(&url));
            return vec![address.unwrap_or(DatabaseAddress::Other)];
        }
        let mut named = named_databases(self.host_env);
        if named.iter().any(|database| folder.starts_with(&database.folder)) {
            named.retain(|database| folder.starts_with(&database.folder));
        }
        named.into_iter().map(|database| database.address).collect()
    }
}

impl Connection {
    /// Reads a URL, if it is that of a database on a server of this machine.
    pub(crate) fn to_local(url: &str) -> Option<Self> {
        let DatabaseAddress::Server(server) = DatabaseAddress::parse(url, Path::new("/"))? else { return None };
        server.service().map(|_| server.into())
    }
}

impl From<ServerAddress> for Connection {
    fn from(server: ServerAddress) -> Self {
        let is_in_folder = server.kind == ServerKind::Postgres && server.host.starts_with('/');
        Self {
            address: format!("localhost:{}", server.port),
            socket_folder: is_in_folder.then_some(server.host),
            is_mysql: server.kind == ServerKind::Mysql,
            login: DatabaseLogin { user: server.user, database: server.name },
        }
    }
}

/// Takes a flag's name from the front of a word such as `--url=postgres://…`.
fn url_in(word: &str) -> &str {
    word.split_once('=').filter(|(flag, _)| !flag.contains(':')).map_or(word, |(_, url)| url)
}
