//! Reads a database's URL as libpq does, with what the environment and `~/.pgpass` add to it.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use aforge_core::is_loopback;
use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};

use super::connection::describe;
use super::tls::{Checks, Tls};
use crate::VaultError;

/// aforge reads the first five itself. The rest are for Prisma, Supabase's pooler and other clients.
const NOT_FOR_THE_DRIVER: [&str; 14] = [
    "",
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "pgbouncer",
    "supa",
    "schema",
    "connection_limit",
    "pool_timeout",
    "statement_cache_size",
    "gssencmode",
    "uselibpqcompat",
    "workaround",
];
/// Debian and Red Hat put the socket in the first, and PostgreSQL's own build in the second.
const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];
const DEFAULT_PORT: u16 = 5432;

/// The parsed URL of a database, with its TLS settings.
pub(super) struct Address {
    pub config: Config,
    pub tls: Tls,
}

impl Address {
    /// Parses a `postgres://` URL.
    ///
    /// Unlike libpq, aforge checks another machine's certificate and name unless the URL's `sslmode` asks for less.
    pub(super) fn parse(url: &str) -> Result<Self, VaultError> {
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        if !base.starts_with("postgres://") && !base.starts_with("postgresql://") {
            return Err(VaultError::Address("it does not begin with postgres://".to_owned()));
        }
        let is_drivers = |pair: &&str| !NOT_FOR_THE_DRIVER.contains(&pair.split('=').next().unwrap_or_default());
        let driver_url = format!("{base}?{}", query.split('&').filter(is_drivers).collect::<Vec<_>>().join("&"));
        let mut config: Config = driver_url.parse().map_err(|error| VaultError::Address(describe(&error)))?;
        fill_gaps(&mut config);
        config.application_name("aforge");

        let file = |name: &str| {
            let given = query_value(query, name).map(|file| percent_decode_str(file).decode_utf8_lossy().into_owned());
            given.or_else(|| variable(&format!("PG{}", name.to_uppercase()))).map(PathBuf::from)
        };
        let (named_authority, identity) = (file("sslrootcert"), file("sslcert").zip(file("sslkey")));
        if identity.is_none() && ["sslcert", "sslkey"].iter().any(|name| query_value(query, name).is_some()) {
            return Err(VaultError::Address("give both `sslcert` and `sslkey`".to_owned()));
        }
        let has_tls_files = named_authority.is_some() || identity.is_some();
        let wants_system = named_authority.as_deref() == Some(Path::new("system"));
        let usual = || std::env::home_dir().map(|home| home.join(".postgresql/root.crt")).filter(|file| file.exists());
        let authority = named_authority.or_else(usual).filter(|_| !wants_system);
        let checks = match query_value(query, "sslmode") {
            Some("disable") => None,
            None | Some("allow" | "prefer") if is_local(&config) && !has_tls_files => None,
            Some("require") if authority.is_none() && !wants_system => Some(Checks::Nothing),
            Some("require" | "verify-ca") if authority.is_some() => Some(Checks::Chain),
            None | Some("allow" | "prefer" | "require" | "verify-ca" | "verify-full") => Some(Checks::ChainAndName),
            Some(_) => {
                return Err(VaultError::Address("`sslmode` is disable, require, verify-ca or verify-full".into()));
            }
        };
        config.ssl_mode(if checks.is_some() { SslMode::Require } else { SslMode::Disable });
        Ok(Self { config, tls: Tls { checks, authority, identity } })
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn query_value<'a>(query: &'a str, name: &str) -> Option<&'a str> {
    query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

/// Adds what the URL leaves out.
fn fill_gaps(config: &mut Config) {
    if config.get_ports().is_empty() {
        config.port(variable("PGPORT").and_then(|port| port.parse().ok()).unwrap_or(DEFAULT_PORT));
    }
    let port = config.get_ports().first().copied().unwrap_or(DEFAULT_PORT);
    if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
        let has_socket = |folder: &&str| Path::new(folder).join(format!(".s.PGSQL.{port}")).exists();
        let usual = SOCKET_FOLDERS.into_iter().find(has_socket).unwrap_or(SOCKET_FOLDERS[0]);
        config.host(variable("PGHOST").unwrap_or(usual.to_owned()));
    }
    if config.get_user().is_none()
        && let Some(user) = variable("PGUSER").or_else(|| variable("USER"))
    {
        config.user(user);
    }
    if config.get_password().is_none()
        && let Some(password) = variable("PGPASSWORD").or_else(|| password_on_file(config, port))
    {
        config.password(password);
    }
}

/// As libpq does, this ignores a file that others can read.
fn password_on_file(config: &Config, port: u16) -> Option<String> {
    let path = variable("PGPASSFILE").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".pgpass")))?;
    if path.metadata().ok()?.permissions().mode() & 0o077 != 0 {
        return None;
    }
    let host = match config.get_hosts().first()? {
        Host::Tcp(name) => name.as_str(),
        Host::Unix(_) => "localhost",
    };
    let user = config.get_user()?;
    password_in(
        &std::fs::read_to_string(path).ok()?,
        [host, &port.to_string(), config.get_dbname().unwrap_or(user), user],
    )
}

/// Returns the password of the first line that matches the host, port, database and user.
fn password_in(text: &str, wanted: [&str; 4]) -> Option<String> {
    text.trim_start_matches('\u{feff}').lines().find_map(|line| {
        let (mut fields, mut field, mut characters) = (Vec::new(), String::new(), line.chars());
        while let Some(character) = characters.next() {
            match character {
                ':' => fields.push(std::mem::take(&mut field)),
                '\\' => field.extend(characters.next()),
                other => field.push(other),
            }
        }
        fields.push(field);
        let is_match = fields.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted);
        fields.into_iter().nth(wanted.len()).filter(|_| is_match)
    })
}

/// Returns whether every host is a loopback address or a Unix socket.
fn is_local(config: &Config) -> bool {
    let is_here = |host: &Host| !matches!(host, Host::Tcp(name) if !is_loopback(name));
    config.get_hosts().iter().all(is_here) && config.get_hostaddrs().iter().all(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_machine_is_checked_unless_the_url_asks_for_less() {
        let cases = [
            ("postgres://a@localhost/b", None),
            ("postgresql://a@%2Frun%2Fpostgresql/b", None),
            ("postgres://a@localhost/b?sslrootcert=/c.pem", Some(Checks::ChainAndName)),
            ("postgres://a@localhost/b?hostaddr=192.0.2.1", Some(Checks::ChainAndName)),
            ("postgres://a@db.example.test/b?sslmode=prefer&pgbouncer=true", Some(Checks::ChainAndName)),
            ("postgres://a@db.example.test/b?sslmode=require&sslrootcert=/c.pem", Some(Checks::Chain)),
            ("postgres://a@db.example.test/b?sslmode=require&sslrootcert=system", Some(Checks::ChainAndName)),
            ("postgres://a@db.example.test/b?connect_timeout=3&sslmode=disable", None),
        ];
        for (url, checks) in cases {
            assert_eq!(Address::parse(url).unwrap().tls.checks, checks, "{url}");
        }
        for url in ["mysql://a:hunter2@b", "postgres://a:hunter2@b?sslmode=no", "postgres://a:hunter2@b:port"] {
            assert!(Address::parse(url).is_err_and(|error| !error.to_string().contains("hunter2")), "{url}");
        }
    }

    #[test]
    fn the_first_line_that_matches_gives_the_password() {
        let text = "# a comment\r\nother:*:*:*:no\r\n*:5432:b:a:with\\:colon\r\n*:*:*:*:later";
        assert_eq!(password_in(text, ["db", "5432", "b", "a"]).unwrap(), "with:colon");
    }
}
