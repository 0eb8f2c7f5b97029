//! PostgreSQL. Nothing outlasts a transaction: no named statement, setting or lock. So a transaction pooler will do.

mod address;
mod connection;
mod pool;
mod schema;
mod tls;

use std::cell::RefCell;
use std::sync::{Arc, PoisonError};

use tokio_postgres::types::Type;

use self::connection::{Connection, Statement};
use self::pool::{Pool, PooledConnection};
use super::{Cell, MAX_BATCH_ROWS, Row, insert_sql};
use crate::VaultError;

/// The lock's number is "aforge" in ASCII. A writer that freezes loses it after 30 seconds.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '30s'; SET LOCAL lock_timeout = '40s';
    SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off';
    SELECT pg_advisory_xact_lock(107092584327013)";

thread_local! {
    static IS_WRITING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Returns whether this thread holds PostgreSQL's write lock.
///
/// A thread that holds the lock must not use a second connection, since the writers that wait for the lock may have all
/// the connections that a pooler allows.
pub fn is_writing() -> bool {
    IS_WRITING.get()
}

/// The address of the shared database. Clones of one value share one pool of connections.
#[derive(Clone)]
pub struct DatabaseUrl(Arc<Pool>);

/// One user's view of the shared database, with the transaction that the user has open.
pub(super) struct Postgres {
    pool: Arc<Pool>,
    transaction: RefCell<Option<PooledConnection>>,
    /// Inserted rows wait here, to be sent with the next statement.
    unsent: RefCell<Vec<InsertBatch>>,
}

/// The queued rows for one table.
struct InsertBatch {
    table: &'static str,
    on_conflict: &'static str,
    rows: usize,
    statement: Statement,
}

/// Marks this thread as writing, and cleans up however the transaction ends, even by a panic.
struct TransactionGuard<'a> {
    postgres: &'a Postgres,
}

impl<'a> TransactionGuard<'a> {
    /// Takes a connection on which a transaction has just begun.
    fn new(postgres: &'a Postgres, connection: PooledConnection) -> Self {
        postgres.transaction.replace(Some(connection));
        IS_WRITING.set(true);
        Self { postgres }
    }

    /// Returns the connection to the pool, after the transaction has been committed.
    fn release(self) {
        self.postgres.transaction.take();
    }

    /// Rolls the transaction back. The connection returns to the pool only if that works.
    fn roll_back(self) {
        let Some(connection) = self.postgres.transaction.take() else {
            return;
        };
        if let Err(error) = connection.batch("ROLLBACK") {
            tracing::debug!(%error, "could not roll back, so the PostgreSQL connection is closed");
            connection.discard();
        }
    }
}

impl Drop for TransactionGuard<'_> {
    fn drop(&mut self) {
        IS_WRITING.set(false);
        self.postgres.unsent.take();
        // Only a panic leaves the connection here. Closing it makes the server roll back and release the lock, and
        // unlike sending `ROLLBACK`, it cannot block or panic again.
        if let Some(connection) = self.postgres.transaction.take() {
            tracing::debug!("a transaction was abandoned, so its PostgreSQL connection is closed");
            connection.discard();
        }
    }
}

impl DatabaseUrl {
    /// The name of the environment variable that holds the URL.
    pub const VARIABLE: &str = aforge_core::DATABASE_URL_VARIABLE;

    /// Parses a `postgres://` URL. No connection is made until the database is first used.
    pub fn parse(url: &str) -> Result<Self, VaultError> {
        let address = address::Address::parse(url.trim())?;
        Ok(Self(Arc::new(Pool::new(address))))
    }

    /// Brings the tables up to date, and lets `role` use them, but neither change nor remove a receipt.
    pub fn set_up(&self, role: Option<&str>) -> Result<(), VaultError> {
        let connection = Connection::open(&self.0.address)?;
        schema::migrate(&connection)?;
        if let Some(role) = role {
            schema::grant(&connection, role)?;
        }
        Ok(())
    }
}

impl Postgres {
    /// Makes a view that takes its connections from the pool of `url`.
    pub(super) fn new(url: &DatabaseUrl) -> Self {
        Self { pool: url.0.clone(), transaction: RefCell::default(), unsent: RefCell::default() }
    }

    /// Runs a query and calls `visit` with each row, until `visit` returns `false`.
    pub(super) fn each<E: From<VaultError>>(
        &self,
        sql: &str,
        cells: &[Cell<'_>],
        visit: &mut dyn FnMut(Row<'_>) -> Result<bool, E>,
    ) -> Result<(), E> {
        let mut statement = Statement::new(sql);
        statement.bind(cells);
        for row in self.send(statement)? {
            let row_cells = read_cells(&row).map_err(|_| VaultError::Malformed)?;
            if !visit(Row(&row_cells))? {
                break;
            }
        }
        Ok(())
    }

    /// Queues a row, and sends the queue if the row's table now has a full batch.
    pub(super) fn insert(
        &self,
        table: &'static str,
        on_conflict: &'static str,
        cells: &[Cell<'_>],
    ) -> Result<(), VaultError> {
        let queued = self.queue_row(table, on_conflict, cells);
        if queued >= MAX_BATCH_ROWS {
            self.send(Statement::new("SELECT"))?;
        }
        Ok(())
    }

    /// Returns how many rows are now queued for the table.
    fn queue_row(&self, table: &'static str, on_conflict: &'static str, cells: &[Cell<'_>]) -> usize {
        let mut unsent = self.unsent.borrow_mut();
        for batch in unsent.iter_mut() {
            if batch.table == table && batch.on_conflict == on_conflict {
                batch.statement.bind(cells);
                batch.rows += 1;
                return batch.rows;
            }
        }
        let mut statement = Statement::new("");
        statement.bind(cells);
        unsent.push(InsertBatch { table, on_conflict, rows: 1, statement });
        1
    }

    /// Runs `changes` in a transaction that holds the write lock.
    pub(super) fn write<T, E: From<VaultError>>(&self, changes: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        // Writers that waited in the database would each hold a connection.
        let _write_lock = self.pool.writing.lock().unwrap_or_else(PoisonError::into_inner);
        let (connection, ()) = self.pool.attempt(|connection| connection.batch(BEGIN))?;
        let transaction = TransactionGuard::new(self, connection);
        let result = self.run_and_commit(changes);
        if result.is_ok() {
            transaction.release();
        } else {
            transaction.roll_back();
        }
        result
    }

    fn run_and_commit<T, E: From<VaultError>>(&self, changes: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let result = changes()?;
        self.send(Statement::new("COMMIT"))?;
        Ok(result)
    }

    /// Sends the queued rows and then `statement`, in one round trip, and returns the rows of `statement`.
    fn send(&self, statement: Statement) -> Result<Vec<tokio_postgres::Row>, VaultError> {
        let mut statements = Vec::new();
        for batch in self.unsent.take() {
            let columns = batch.statement.cell_count() / batch.rows;
            let sql = insert_sql(batch.table, batch.on_conflict, columns, batch.rows);
            statements.push(batch.statement.with_sql(&sql));
        }
        statements.push(statement);
        if let Some(connection) = &*self.transaction.borrow() {
            return connection.send(&statements);
        }
        let (_connection, rows) = self.pool.attempt(|connection| connection.send(&statements))?;
        Ok(rows)
    }
}

fn read_cells(row: &tokio_postgres::Row) -> Result<Vec<Cell<'_>>, tokio_postgres::Error> {
    let mut cells = Vec::with_capacity(row.len());
    for (index, column) in row.columns().iter().enumerate() {
        let cell = match *column.type_() {
            Type::INT8 => match row.try_get(index)? {
                Some(number) => Cell::Integer(number),
                None => Cell::Text(None),
            },
            Type::BYTEA => Cell::Bytes(row.try_get(index)?),
            _ => Cell::Text(row.try_get(index)?),
        };
        cells.push(cell);
    }
    Ok(cells)
}
