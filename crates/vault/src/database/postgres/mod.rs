//! PostgreSQL. Nothing outlasts a transaction: no named statement, setting or lock. So a transaction pooler will do.

mod connection;
mod pool;
mod schema;

use std::cell::RefCell;
use std::sync::{Arc, PoisonError};

use tokio_postgres::types::Type;

use self::connection::{Connection, Statement};
use self::pool::{Lent, Pool};
use super::{Cell, ROWS_COPIED_TOGETHER, Row, insertion};
use crate::VaultError;

/// The lock's number is "aforge" in ASCII. A writer that freezes loses it after 30 seconds.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '30s'; SET LOCAL lock_timeout = '40s';
    SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off';
    SELECT pg_advisory_xact_lock(107092584327013)";

thread_local! {
    static IS_WRITING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Whether this thread has the writers' lock. It must then use no second connection: those who wait for the lock may
/// have all that a pooler has.
pub fn is_writing() -> bool {
    IS_WRITING.get()
}

/// Where the shared database is. Its clones share one pool of connections.
#[derive(Clone)]
pub struct DatabaseUrl(Arc<Pool>);

pub(super) struct Postgres {
    pool: Arc<Pool>,
    transaction: RefCell<Option<Lent>>,
    unsent: RefCell<Vec<Insertion>>,
}

struct Insertion {
    table: &'static str,
    on_conflict: &'static str,
    rows: usize,
    statement: Statement,
}

impl DatabaseUrl {
    pub const VARIABLE: &str = aforge_core::DATABASE_URL_VARIABLE;

    /// Connects to nothing yet.
    pub fn parse(url: &str) -> Result<Self, VaultError> {
        Ok(Self(Arc::new(Pool::new(connection::Address::parse(url.trim())?))))
    }

    /// Brings the tables up to date, and lets `role` use them, but neither change nor remove a receipt.
    pub fn set_up(&self, role: Option<&str>) -> Result<(), VaultError> {
        let connection = Connection::open(&self.0.address)?;
        schema::bring_up_to_date(&connection)?;
        role.map_or(Ok(()), |role| schema::grant(&connection, role))
    }
}

impl Postgres {
    pub(super) fn new(url: &DatabaseUrl) -> Self {
        Self { pool: url.0.clone(), transaction: RefCell::default(), unsent: RefCell::default() }
    }

    pub(super) fn each<E: From<VaultError>>(
        &self,
        sql: &str,
        cells: &[Cell<'_>],
        visit: &mut dyn FnMut(Row<'_>) -> Result<bool, E>,
    ) -> Result<(), E> {
        let mut statement = Statement::new(sql);
        statement.bind(cells);
        for row in self.send(statement)? {
            let cell = |(place, column): (usize, &tokio_postgres::Column)| match *column.type_() {
                Type::INT8 => row.try_get::<_, Option<i64>>(place).map(|it| it.map_or(Cell::Text(None), Cell::Integer)),
                Type::BYTEA => row.try_get(place).map(Cell::Bytes),
                _ => row.try_get(place).map(Cell::Text),
            };
            let cells: Result<Vec<_>, _> = row.columns().iter().enumerate().map(cell).collect();
            if !visit(Row(&cells.or(Err(VaultError::Malformed))?))? {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn insert(
        &self,
        table: &'static str,
        on_conflict: &'static str,
        cells: &[Cell<'_>],
    ) -> Result<(), VaultError> {
        let mut unsent = self.unsent.borrow_mut();
        let place =
            unsent.iter().position(|it| (it.table, it.on_conflict) == (table, on_conflict)).unwrap_or_else(|| {
                unsent.push(Insertion { table, on_conflict, rows: 0, statement: Statement::new("") });
                unsent.len() - 1
            });
        let rows = unsent.get_mut(place).map_or(0, |insertion| {
            insertion.statement.bind(cells);
            insertion.rows += 1;
            insertion.rows
        });
        drop(unsent);
        if rows < ROWS_COPIED_TOGETHER { Ok(()) } else { self.send(Statement::new("SELECT")).map(drop) }
    }

    pub(super) fn write<T, E: From<VaultError>>(&self, changes: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        // Writers that waited in the database would each hold a connection.
        let _turn = self.pool.writing.lock().unwrap_or_else(PoisonError::into_inner);
        self.transaction.replace(Some(self.pool.attempt(|connection| connection.batch(BEGIN))?.0));
        IS_WRITING.set(true);
        let result = changes().and_then(|result| Ok(self.send(Statement::new("COMMIT")).map(|_| result)?));
        IS_WRITING.set(false);
        self.unsent.take();
        if let Some(lent) = self.transaction.take().filter(|_| result.is_err())
            && lent.batch("ROLLBACK").is_err()
        {
            lent.discard();
        }
        result
    }

    /// With whatever is unsent, in one round trip.
    fn send(&self, statement: Statement) -> Result<Vec<tokio_postgres::Row>, VaultError> {
        let complete = |Insertion { table, on_conflict, rows, statement }| {
            let sql = insertion(table, on_conflict, statement.cells() / rows, rows);
            statement.with_sql(&sql)
        };
        let statements: Vec<Statement> = self.unsent.take().into_iter().map(complete).chain([statement]).collect();
        match &*self.transaction.borrow() {
            Some(connection) => connection.send(&statements),
            None => Ok(self.pool.attempt(|connection| connection.send(&statements))?.1),
        }
    }
}
