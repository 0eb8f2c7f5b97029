//! A few connections, each lent for one statement or one transaction.

use std::ops::Deref;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::connection::{Address, Connection};
use super::schema;
use crate::VaultError;

const MAX_CONNECTIONS: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Pool {
    pub address: Address,
    pub writing: Mutex<()>,
    stock: Mutex<Stock>,
    freed: Condvar,
}

struct Stock {
    idle: Vec<Arc<Connection>>,
    lent: usize,
    process: u32,
}

pub(super) struct Lent {
    connection: Arc<Connection>,
    place: Place,
}

/// Counts as one that is lent, for as long as it lives.
struct Place(Arc<Pool>);

impl Pool {
    pub(super) fn new(address: Address) -> Self {
        let stock = Stock { idle: Vec::new(), lent: 0, process: std::process::id() };
        Self { address, writing: Mutex::new(()), stock: Mutex::new(stock), freed: Condvar::new() }
    }

    /// `work` must be safe to repeat: an idle connection may have died unnoticed, and then a new one is tried.
    pub(super) fn attempt<T>(
        self: &Arc<Self>,
        work: impl Fn(&Connection) -> Result<T, VaultError>,
    ) -> Result<(Lent, T), VaultError> {
        loop {
            let (place, idle) = self.take_place()?;
            let is_new = idle.is_none();
            let lent = Lent { connection: idle.map_or_else(|| self.connect(), Ok)?, place };
            match work(&lent) {
                Ok(done) => return Ok((lent, done)),
                Err(error) if is_new || !lent.is_broken() => {
                    // It may be in a transaction that has failed.
                    lent.discard();
                    return Err(error);
                }
                Err(_) => self.stock().idle.clear(),
            }
        }
    }

    fn connect(&self) -> Result<Arc<Connection>, VaultError> {
        let connection = Connection::open(&self.address)?;
        schema::bring_up_to_date(&connection).map(|()| Arc::new(connection))
    }

    fn stock(&self) -> MutexGuard<'_, Stock> {
        let mut stock = self.stock.lock().unwrap_or_else(PoisonError::into_inner);
        if stock.process != std::process::id() {
            // They are the parent's, and closing them here would close them there.
            std::mem::forget(std::mem::take(&mut stock.idle));
            stock.process = std::process::id();
        }
        stock
    }

    fn take_place(self: &Arc<Self>) -> Result<(Place, Option<Arc<Connection>>), VaultError> {
        let waited = self.freed.wait_timeout_while(self.stock(), TIMEOUT, |stock| stock.lent >= MAX_CONNECTIONS);
        let (mut stock, waited) = waited.unwrap_or_else(PoisonError::into_inner);
        if waited.timed_out() {
            return Err(VaultError::Unreachable("every connection is busy".to_owned()));
        }
        stock.lent += 1;
        Ok((Place(self.clone()), stock.idle.pop()))
    }
}

impl Lent {
    pub(super) fn discard(self) {
        self.connection.give_up();
    }
}

impl Deref for Lent {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if !self.is_broken() {
            self.place.0.stock().idle.push(self.connection.clone());
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.stock().lent -= 1;
        self.0.freed.notify_one();
    }
}
