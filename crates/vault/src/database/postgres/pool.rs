//! A small pool of connections, each taken for one statement or one transaction.

use std::ops::Deref;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::address::Address;
use super::connection::Connection;
use super::schema;
use crate::VaultError;

const MAX_CONNECTIONS: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(60);

/// The connections to one database, which are opened as they are needed.
pub(super) struct Pool {
    pub address: Address,
    /// A writer holds this lock for its whole transaction.
    pub writing: Mutex<()>,
    state: Mutex<PoolState>,
    slot_freed: Condvar,
}

struct PoolState {
    idle: Vec<Arc<Connection>>,
    in_use: usize,
    /// The id of the process that opened the idle connections.
    pid: u32,
}

/// A connection that returns to its pool when it is dropped, unless it is broken.
pub(super) struct PooledConnection {
    connection: Arc<Connection>,
    slot: Slot,
}

/// A slot counts as one connection in use for as long as it lives.
struct Slot(Arc<Pool>);

impl Pool {
    /// Makes a pool that has no connections yet.
    pub(super) fn new(address: Address) -> Self {
        let state = PoolState { idle: Vec::new(), in_use: 0, pid: std::process::id() };
        Self { address, writing: Mutex::new(()), state: Mutex::new(state), slot_freed: Condvar::new() }
    }

    /// Runs `work` on a connection, and returns that connection with the result.
    ///
    /// `work` must be safe to repeat: an idle connection may have died unnoticed, and then a new one is tried.
    pub(super) fn attempt<T>(
        self: &Arc<Self>,
        work: impl Fn(&Connection) -> Result<T, VaultError>,
    ) -> Result<(PooledConnection, T), VaultError> {
        loop {
            let (slot, idle) = self.take_slot()?;
            let is_new = idle.is_none();
            let connection = match idle {
                Some(connection) => connection,
                None => self.connect()?,
            };
            let pooled = PooledConnection { connection, slot };
            let error = match work(&pooled) {
                Ok(result) => return Ok((pooled, result)),
                Err(error) => error,
            };
            if is_new || !pooled.is_broken() {
                // The connection may be in a transaction that has failed.
                pooled.discard();
                return Err(error);
            }
            tracing::debug!("an idle PostgreSQL connection had died; trying again on a new one");
            self.state().idle.clear();
        }
    }

    fn connect(&self) -> Result<Arc<Connection>, VaultError> {
        let connection = Connection::open(&self.address)?;
        schema::migrate(&connection)?;
        tracing::debug!("connected to PostgreSQL");
        Ok(Arc::new(connection))
    }

    fn state(&self) -> MutexGuard<'_, PoolState> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if state.pid != std::process::id() {
            // After a fork the idle connections are the parent's, and closing them here would close them there.
            std::mem::forget(std::mem::take(&mut state.idle));
            state.pid = std::process::id();
        }
        state
    }

    /// Waits for a free slot, and returns it with an idle connection if there is one.
    fn take_slot(self: &Arc<Self>) -> Result<(Slot, Option<Arc<Connection>>), VaultError> {
        let waited = self.slot_freed.wait_timeout_while(self.state(), TIMEOUT, |state| state.in_use >= MAX_CONNECTIONS);
        let (mut state, waited) = waited.unwrap_or_else(PoisonError::into_inner);
        if waited.timed_out() {
            tracing::debug!(in_use = state.in_use, "timed out waiting for a PostgreSQL connection");
            return Err(VaultError::Unreachable("every connection is busy".to_owned()));
        }
        state.in_use += 1;
        Ok((Slot(self.clone()), state.idle.pop()))
    }
}

impl PooledConnection {
    /// Closes the connection instead of returning it to the pool.
    pub(super) fn discard(self) {
        self.connection.mark_broken();
    }
}

impl Deref for PooledConnection {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl Drop for PooledConnection {
    fn drop(&mut self) {
        // A panic may have left the connection in the middle of a statement or a transaction.
        if self.is_broken() || std::thread::panicking() {
            return;
        }
        self.slot.0.state().idle.push(self.connection.clone());
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.state().in_use -= 1;
        self.0.slot_freed.notify_one();
    }
}
