//! Tracks the hosts that a server may reach while a call that names them lasts.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use aforge_core::Network;

/// Holds the temporary network grants of one server. Clones share the same grants.
#[derive(Clone, Default)]
pub struct TemporaryHosts(Arc<Mutex<Vec<Weak<Network>>>>);

impl TemporaryHosts {
    /// Lets the server reach the hosts in `network` until the returned value is dropped.
    #[must_use]
    pub fn lend(&self, network: &Network) -> Arc<Network> {
        let temporary_grant = Arc::new(network.clone());
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&temporary_grant));
        temporary_grant
    }

    /// Returns the grants that are still in force.
    pub(super) fn current(&self) -> Vec<Arc<Network>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade).collect()
    }
}
