//! One connection, driven by whichever thread uses it. It has no thread of its own, since aforge forks and holds signals.

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aforge_core::is_loopback;
use futures_util::future::try_join_all;
use percent_encoding::percent_decode_str;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config, Row};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use super::schema::qualified;
use crate::{Cell, VaultError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than a wait for the writers' lock.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(45);

pub(super) struct Address {
    config: Config,
    authorities: Option<PathBuf>,
}

pub(super) struct Connection {
    client: Client,
    driver: Driver,
    is_given_up: AtomicBool,
}

struct Driver(Option<Runtime>);

pub(super) struct Statement {
    sql: String,
    cells: Vec<(Box<dyn ToSql + Send + Sync>, Type)>,
}

impl Address {
    /// Another machine takes TLS unless the URL says `sslmode=disable`. With TLS, the certificate and the name are always checked.
    pub(super) fn parse(url: &str) -> Result<Self, VaultError> {
        let (front, query) = url.split_once('?').unwrap_or((url, ""));
        let value = |name: &str| query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let others = query
            .split('&')
            .filter(|pair| !["sslmode", "sslrootcert", ""].contains(&pair.split('=').next().unwrap_or_default()));
        let is_url = ["postgres://", "postgresql://"].iter().any(|scheme| front.starts_with(scheme));
        let mut config: Config = match format!("{front}?{}", others.collect::<Vec<_>>().join("&")).parse() {
            Ok(config) if is_url => config,
            Err(error) if is_url => return Err(VaultError::Address(in_words(&error))),
            _ => return Err(VaultError::Address("it does not begin with postgres://".to_owned())),
        };
        let is_local = config.get_hostaddrs().iter().all(|address| address.is_loopback())
            && config.get_hosts().iter().all(|host| !matches!(host, Host::Tcp(name) if !is_loopback(name)));
        config.ssl_mode(match value("sslmode") {
            Some("disable") => SslMode::Disable,
            None | Some("allow" | "prefer") if is_local && value("sslrootcert").is_none() => SslMode::Disable,
            None | Some("allow" | "prefer" | "require" | "verify-ca" | "verify-full") => SslMode::Require,
            Some(_) => return Err(VaultError::Address("`sslmode` is disable or verify-full".to_owned())),
        });
        config.application_name("aforge");
        let authorities = value("sslrootcert").filter(|file| *file != "system");
        Ok(Self {
            config,
            authorities: authorities.map(|file| percent_decode_str(file).decode_utf8_lossy().as_ref().into()),
        })
    }

    #[expect(deprecated, reason = "ring has no post-quantum exchange, but builds in a fraction of the other's time")]
    fn tls(&self) -> Result<MakeRustlsConnect, Box<dyn Error>> {
        let mut roots = RootCertStore::empty();
        match &self.authorities {
            Some(file) => {
                CertificateDer::pem_file_iter(file)?.try_for_each(|it| Ok::<_, Box<dyn Error>>(roots.add(it?)?))?
            }
            None => roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned()),
        }
        let builder = ClientConfig::builder_with_provider(Arc::new(crypto::ring::default_provider()));
        Ok(MakeRustlsConnect::new(
            builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth(),
        ))
    }
}

/// None of these errors quotes the password.
fn in_words(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(refusal), _) => refusal.message().to_owned(),
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}

impl Driver {
    /// `None` if it takes too long.
    fn wait<T: Send>(&self, timeout: Duration, work: impl Future<Output = T> + Send) -> Option<T> {
        let wait = || self.0.as_ref()?.block_on(async { tokio::time::timeout(timeout, work).await.ok() });
        // One runtime cannot be entered from within another.
        if Handle::try_current().is_ok() { std::thread::scope(|scope| scope.spawn(wait).join().ok()?) } else { wait() }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Connection {
    pub(super) fn open(address: &Address) -> Result<Self, VaultError> {
        let tls =
            address.tls().map_err(|error| VaultError::Address(format!("its `sslrootcert` cannot be read: {error}")))?;
        let runtime = Builder::new_current_thread().enable_all().thread_keep_alive(Duration::ZERO).build();
        let driver = Driver(Some(runtime.map_err(|error| VaultError::Unreachable(error.to_string()))?));
        let connecting = async {
            let (client, traffic) = address.config.connect(tls).await?;
            tokio::spawn(traffic);
            Ok(client)
        };
        let connected =
            driver.wait(CONNECT_TIMEOUT, connecting).ok_or(VaultError::Unreachable("it did not answer".to_owned()))?;
        let client = connected.map_err(|error| VaultError::Unreachable(in_words(&error)))?;
        Ok(Self { client, driver, is_given_up: AtomicBool::new(false) })
    }

    pub(super) fn is_broken(&self) -> bool {
        self.is_given_up.load(Ordering::Relaxed) || self.client.is_closed()
    }

    pub(super) fn give_up(&self) {
        self.is_given_up.store(true, Ordering::Relaxed);
    }

    pub(super) fn batch(&self, sql: &str) -> Result<(), VaultError> {
        self.answer(self.client.batch_execute(sql))
    }

    /// Returns the rows of the last.
    pub(super) fn send(&self, statements: &[Statement]) -> Result<Vec<Row>, VaultError> {
        let sending = statements.iter().map(|statement| async {
            let cells: Vec<_> =
                statement.cells.iter().map(|(value, kind)| (&**value as &(dyn ToSql + Sync), kind.clone())).collect();
            self.client.query_typed(&statement.sql, &cells).await
        });
        Ok(self.answer(try_join_all(sending))?.pop().unwrap_or_default())
    }

    fn answer<T: Send>(
        &self,
        work: impl Future<Output = Result<T, tokio_postgres::Error>> + Send,
    ) -> Result<T, VaultError> {
        let cause = match self.driver.wait(ANSWER_TIMEOUT, work) {
            Some(Ok(answer)) => return Ok(answer),
            Some(Err(error)) if error.as_db_error().is_some_and(leaves_connection) => {
                return Err(VaultError::Postgres(in_words(&error)));
            }
            Some(Err(error)) => in_words(&error),
            None => "it did not answer".to_owned(),
        };
        self.give_up();
        Err(VaultError::Lost(cause))
    }
}

/// A pooler reports its own lost connection as an error of class 08.
fn leaves_connection(error: &tokio_postgres::error::DbError) -> bool {
    error.severity() == "ERROR" && !error.code().code().starts_with("08")
}

impl Statement {
    pub(super) fn new(sql: &str) -> Self {
        Self { sql: String::new(), cells: Vec::new() }.with_sql(sql)
    }

    pub(super) fn with_sql(self, sql: &str) -> Self {
        Self { sql: qualified(sql).replace('?', "$"), ..self }
    }

    pub(super) fn cells(&self) -> usize {
        self.cells.len()
    }

    pub(super) fn bind(&mut self, cells: &[Cell<'_>]) {
        self.cells.extend(cells.iter().map(|cell| -> (Box<dyn ToSql + Send + Sync>, Type) {
            match *cell {
                Cell::Integer(number) => (Box::new(number), Type::INT8),
                // PostgreSQL's text cannot hold a NUL. JSON has none, so this is only ever in a name that is looked up.
                Cell::Text(text) => (Box::new(text.map(|text| text.replace('\0', "\u{fffd}"))), Type::TEXT),
                Cell::Bytes(bytes) => (Box::new(bytes.to_vec()), Type::BYTEA),
            }
        }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_machine_takes_tls_unless_told_otherwise() {
        let cases = [
            ("postgres://a@localhost/b", SslMode::Disable),
            ("postgresql://a@%2Frun%2Fpostgresql/b", SslMode::Disable),
            ("postgres://a@localhost/b?sslrootcert=/c.pem", SslMode::Require),
            ("postgres://a@localhost/b?hostaddr=192.0.2.1", SslMode::Require),
            ("postgres://a@db.example.test/b?sslmode=prefer", SslMode::Require),
            ("postgres://a@db.example.test/b?connect_timeout=3&sslmode=disable", SslMode::Disable),
        ];
        for (url, mode) in cases {
            assert_eq!(Address::parse(url).unwrap().config.get_ssl_mode(), mode, "{url}");
        }
        for url in ["mysql://a:hunter2@b", "postgres://a:hunter2@b?sslmode=no", "postgres://a:hunter2@b:port"] {
            assert!(Address::parse(url).is_err_and(|error| !error.to_string().contains("hunter2")), "{url}");
        }
    }
}
