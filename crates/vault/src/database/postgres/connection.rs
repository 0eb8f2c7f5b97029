//! One connection, driven by whichever thread uses it.
//!
//! The connection has no thread of its own, since aforge forks and holds signals.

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
/// This timeout is longer than the longest wait for the write lock.
const QUERY_TIMEOUT: Duration = Duration::from_secs(45);

/// The parsed URL of a database, with its TLS settings.
pub(super) struct Address {
    config: Config,
    ca_file: Option<PathBuf>,
}

/// One connection to PostgreSQL, whose methods block.
pub(super) struct Connection {
    client: Client,
    runtime: BlockingRuntime,
    is_marked_broken: AtomicBool,
}

/// A runtime that can be used and dropped inside another. The option is `None` only while it is dropped.
struct BlockingRuntime(Option<Runtime>);

/// SQL in PostgreSQL's dialect, with its parameters.
pub(super) struct Statement {
    sql: String,
    cells: Vec<(Box<dyn ToSql + Send + Sync>, Type)>,
}

impl Address {
    /// Parses a `postgres://` URL.
    ///
    /// A connection to another machine uses TLS unless the URL says `sslmode=disable`. With TLS, the certificate and
    /// the name are always checked.
    pub(super) fn parse(url: &str) -> Result<Self, VaultError> {
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        if !base.starts_with("postgres://") && !base.starts_with("postgresql://") {
            return Err(VaultError::Address("it does not begin with postgres://".to_owned()));
        }
        let driver_url = format!("{base}?{}", without_tls_parameters(query));
        let mut config: Config = driver_url.parse().map_err(|error| VaultError::Address(describe(&error)))?;
        let root_cert = query_value(query, "sslrootcert");
        let may_skip_tls = is_local(&config) && root_cert.is_none();
        let ssl_mode = match query_value(query, "sslmode") {
            Some("disable") => SslMode::Disable,
            None | Some("allow" | "prefer") if may_skip_tls => SslMode::Disable,
            None | Some("allow" | "prefer" | "require" | "verify-ca" | "verify-full") => SslMode::Require,
            Some(_) => return Err(VaultError::Address("`sslmode` is disable or verify-full".to_owned())),
        };
        config.ssl_mode(ssl_mode);
        config.application_name("aforge");
        let ca_file = match root_cert {
            None | Some("system") => None,
            Some(file) => Some(PathBuf::from(percent_decode_str(file).decode_utf8_lossy().into_owned())),
        };
        Ok(Self { config, ca_file })
    }

    #[expect(deprecated, reason = "ring has no post-quantum exchange, but builds in a fraction of the other's time")]
    fn tls(&self) -> Result<MakeRustlsConnect, Box<dyn Error>> {
        let mut roots = RootCertStore::empty();
        match &self.ca_file {
            Some(file) => {
                for certificate in CertificateDer::pem_file_iter(file)? {
                    roots.add(certificate?)?;
                }
            }
            None => roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned()),
        }
        let builder = ClientConfig::builder_with_provider(Arc::new(crypto::ring::default_provider()));
        let config = builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
        Ok(MakeRustlsConnect::new(config))
    }
}

fn query_value<'a>(query: &'a str, name: &str) -> Option<&'a str> {
    query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

/// Removes the parameters that aforge reads itself, and any empty ones, from a URL's query.
fn without_tls_parameters(query: &str) -> String {
    let mut kept = Vec::new();
    for pair in query.split('&') {
        let name = pair.split('=').next().unwrap_or_default();
        if !matches!(name, "sslmode" | "sslrootcert" | "") {
            kept.push(pair);
        }
    }
    kept.join("&")
}

/// Returns whether every host is a loopback address or a Unix socket.
fn is_local(config: &Config) -> bool {
    for host in config.get_hosts() {
        if let Host::Tcp(name) = host
            && !is_loopback(name)
        {
            return false;
        }
    }
    config.get_hostaddrs().iter().all(|address| address.is_loopback())
}

/// Turns the driver's error into a message. None of the driver's errors quotes the password.
fn describe(error: &tokio_postgres::Error) -> String {
    if let Some(db_error) = error.as_db_error() {
        return db_error.message().to_owned();
    }
    match error.source() {
        Some(cause) => format!("{error}: {cause}"),
        None => error.to_string(),
    }
}

impl BlockingRuntime {
    /// Blocks until `work` is done, or returns `None` if that takes longer than `timeout`.
    fn wait<T: Send>(&self, timeout: Duration, work: impl Future<Output = T> + Send) -> Option<T> {
        let runtime = self.0.as_ref()?;
        let block = || runtime.block_on(async { tokio::time::timeout(timeout, work).await.ok() });
        if Handle::try_current().is_err() {
            return block();
        }
        // One runtime cannot be entered from within another.
        std::thread::scope(|scope| scope.spawn(block).join().ok()?)
    }
}

impl Drop for BlockingRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

impl Connection {
    /// Connects to the database, without looking at its tables.
    pub(super) fn open(address: &Address) -> Result<Self, VaultError> {
        let tls =
            address.tls().map_err(|error| VaultError::Address(format!("its `sslrootcert` cannot be read: {error}")))?;
        let runtime = Builder::new_current_thread().enable_all().thread_keep_alive(Duration::ZERO).build();
        let runtime = BlockingRuntime(Some(runtime.map_err(|error| VaultError::Unreachable(error.to_string()))?));
        let connecting = async {
            let (client, traffic) = address.config.connect(tls).await?;
            tokio::spawn(traffic);
            Ok(client)
        };
        let Some(connected) = runtime.wait(CONNECT_TIMEOUT, connecting) else {
            return Err(VaultError::Unreachable("it did not answer".to_owned()));
        };
        let client = connected.map_err(|error| VaultError::Unreachable(describe(&error)))?;
        Ok(Self { client, runtime, is_marked_broken: AtomicBool::new(false) })
    }

    /// Returns whether the connection has closed or must not be used again.
    pub(super) fn is_broken(&self) -> bool {
        self.is_marked_broken.load(Ordering::Relaxed) || self.client.is_closed()
    }

    /// Keeps the connection from returning to the pool.
    pub(super) fn mark_broken(&self) {
        self.is_marked_broken.store(true, Ordering::Relaxed);
    }

    /// Runs statements that have no parameters, exactly as they are written.
    pub(super) fn batch(&self, sql: &str) -> Result<(), VaultError> {
        self.wait_for(self.client.batch_execute(sql))
    }

    /// Runs the statements in one round trip, and returns the rows of the last one.
    pub(super) fn send(&self, statements: &[Statement]) -> Result<Vec<Row>, VaultError> {
        let sending = statements.iter().map(|statement| async {
            let cells: Vec<_> =
                statement.cells.iter().map(|(value, kind)| (&**value as &(dyn ToSql + Sync), kind.clone())).collect();
            self.client.query_typed(&statement.sql, &cells).await
        });
        let mut results = self.wait_for(try_join_all(sending))?;
        Ok(results.pop().unwrap_or_default())
    }

    /// Waits for the server's reply. Any failure but an ordinary SQL error marks the connection as broken.
    fn wait_for<T: Send>(
        &self,
        work: impl Future<Output = Result<T, tokio_postgres::Error>> + Send,
    ) -> Result<T, VaultError> {
        let cause = match self.runtime.wait(QUERY_TIMEOUT, work) {
            Some(Ok(answer)) => return Ok(answer),
            Some(Err(error)) if error.as_db_error().is_some_and(leaves_connection_usable) => {
                return Err(VaultError::Postgres(describe(&error)));
            }
            Some(Err(error)) => describe(&error),
            None => "it did not answer".to_owned(),
        };
        tracing::debug!(%cause, "lost a PostgreSQL connection");
        self.mark_broken();
        Err(VaultError::Lost(cause))
    }
}

/// Returns whether only the statement failed. A pooler reports its own lost connection as an error of class 08.
fn leaves_connection_usable(error: &tokio_postgres::error::DbError) -> bool {
    error.severity() == "ERROR" && !error.code().code().starts_with("08")
}

impl Statement {
    /// Makes a statement, with no parameters yet, from SQL that is written with `?1`.
    pub(super) fn new(sql: &str) -> Self {
        Self { sql: String::new(), cells: Vec::new() }.with_sql(sql)
    }

    /// Replaces the SQL and keeps the parameters.
    pub(super) fn with_sql(self, sql: &str) -> Self {
        Self { sql: qualified(sql).replace('?', "$"), ..self }
    }

    /// Returns how many parameters have been bound.
    pub(super) fn cell_count(&self) -> usize {
        self.cells.len()
    }

    /// Adds parameters after those that are already bound.
    pub(super) fn bind(&mut self, cells: &[Cell<'_>]) {
        for cell in cells {
            match *cell {
                Cell::Integer(number) => self.cells.push((Box::new(number), Type::INT8)),
                Cell::Text(text) => {
                    // PostgreSQL's text cannot hold a NUL. JSON has none, so only a name that is looked up can have one.
                    let text = text.map(|text| text.replace('\0', "\u{fffd}"));
                    self.cells.push((Box::new(text), Type::TEXT));
                }
                Cell::Bytes(bytes) => self.cells.push((Box::new(bytes.to_vec()), Type::BYTEA)),
            }
        }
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
