//! One connection, driven by whichever thread uses it.
//!
//! The connection has no thread of its own, since aforge forks and holds signals.

use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Row};

use super::address::Address;
use super::schema::qualified;
use crate::{Cell, VaultError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// This timeout is longer than the longest wait for the write lock.
const QUERY_TIMEOUT: Duration = Duration::from_secs(45);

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

/// Turns the driver's error into a message. None of the driver's errors quotes the password.
pub(super) fn describe(error: &tokio_postgres::Error) -> String {
    if let Some(db_error) = error.as_db_error() {
        return db_error.message().to_owned();
    }
    match error.source() {
        Some(cause) if cause.to_string().contains("UnknownIssuer") => {
            format!("{error}: {cause}; name the authority that signed its certificate with `sslrootcert=FILE`")
        }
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
        let tls = address.tls.connector().map_err(|error| {
            VaultError::Address(format!("its `sslrootcert`, `sslcert` or `sslkey` cannot be read: {error}"))
        })?;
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
