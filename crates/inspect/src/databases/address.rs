//! Where a database is, as a URL gives it.

use std::fmt;
use std::path::{Path, PathBuf};

use aforge_core::{is_loopback, split_port};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

/// The database servers of which aforge can take a checkpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
pub enum ServerKind {
    #[strum(to_string = "PostgreSQL")]
    Postgres,
    /// This stands for MariaDB too.
    #[strum(to_string = "MySQL")]
    Mysql,
}

/// A database that a project's settings name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum DatabaseAddress {
    Sqlite(PathBuf),
    Server(ServerAddress),
    /// It is of a kind of which no checkpoint can be taken.
    Other,
}

/// A database on a server, with as much of a login as is given.
#[derive(Clone, PartialEq, Eq)]
pub struct ServerAddress {
    pub kind: ServerKind,
    /// This is a name, an address or the path of a socket. For PostgreSQL, that is the socket's folder.
    pub host: String,
    pub port: u16,
    pub user: Option<String>,
    pub password: Option<String>,
    pub name: Option<String>,
}

impl ServerKind {
    /// Recognises the name of a URL's scheme, a driver or an adapter.
    pub(crate) fn named(name: &str) -> Option<Self> {
        if name.contains("postg") || name.contains("pgsql") || name == "pg" {
            return Some(Self::Postgres);
        }
        ["mysql", "mariadb", "trilogy"].iter().any(|known| name.contains(known)).then_some(Self::Mysql)
    }

    /// Returns the port on which such a server listens unless it is told otherwise.
    pub fn usual_port(self) -> u16 {
        match self {
            Self::Postgres => 5432,
            Self::Mysql => 3306,
        }
    }
}

impl DatabaseAddress {
    /// Reads a URL in the forms that drivers and ORMs use. A relative path starts at `folder`.
    pub fn parse(url: &str, folder: &Path) -> Option<Self> {
        let (scheme, rest) = url.trim().trim_start_matches("jdbc:").split_once(':')?;
        if !scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-_".contains(c)) {
            return None;
        }
        let scheme = scheme.to_ascii_lowercase();
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        if scheme.starts_with("sqlite") || scheme == "file" {
            // After `sqlite:`, three slashes begin a relative path and four an absolute one.
            let path = rest.strip_prefix("///").filter(|_| scheme != "file").or(rest.strip_prefix("//"));
            return Some(Self::Sqlite(folder.join(path.unwrap_or(rest))));
        }
        let rest = rest.strip_prefix("//")?;
        let Some(kind) = ServerKind::named(&scheme) else { return Some(Self::Other) };

        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (authority, name) = rest.split_once('/').unwrap_or((rest, ""));
        let (host, port) = split_port(authority);
        let parameter = |names: &[&str]| {
            let mut pairs = query.split('&').filter_map(|pair| pair.split_once('='));
            pairs.find(|(name, _)| names.contains(name)).and_then(|(_, value)| decoded(value))
        };
        let host = parameter(&["host", "hostaddr", "socket", "unix_socket"]).or_else(|| decoded(host));
        Some(Self::Server(ServerAddress {
            kind,
            host: host.unwrap_or_else(|| "localhost".to_owned()),
            port: parameter(&["port"]).and_then(|port| port.parse().ok()).or(port).unwrap_or(kind.usual_port()),
            user: parameter(&["user"]).or_else(|| decoded(user)),
            password: parameter(&["password"]).or_else(|| decoded(password)),
            name: parameter(&["dbname"]).or_else(|| decoded(name)),
        }))
    }
}

impl ServerAddress {
    /// Returns the server's `localhost:PORT` or the path of its socket, or `None` if it is on another machine.
    pub fn service(&self) -> Option<String> {
        if !self.host.starts_with('/') {
            return is_loopback(&self.host.to_ascii_lowercase()).then(|| format!("localhost:{}", self.port));
        }
        let socket = match self.kind {
            ServerKind::Postgres => Path::new(&self.host).join(format!(".s.PGSQL.{}", self.port)),
            ServerKind::Mysql => PathBuf::from(&self.host),
        };
        Some(crate::real_path(&socket).to_string_lossy().into_owned())
    }
}

impl fmt::Debug for ServerAddress {
    /// Leaves out the password.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (user, name) = (self.user.as_deref().unwrap_or_default(), self.name.as_deref().unwrap_or_default());
        write!(f, "{} {user}@{}:{}/{name}", self.kind, self.host, self.port)
    }
}

fn decoded(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| percent_decode_str(text).decode_utf8_lossy().into_owned())
}
