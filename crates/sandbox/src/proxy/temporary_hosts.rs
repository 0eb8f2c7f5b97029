//! The hosts that a server may reach while a call that names them lasts.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use aforge_core::Network;

#[derive(Clone, Default)]
pub struct TemporaryHosts(Arc<Mutex<Vec<Weak<Network>>>>);

impl TemporaryHosts {
    /// The loan ends when the result is dropped.
    #[must_use]
    pub fn lend(&self, network: &Network) -> Arc<Network> {
        let (temporary_grant, mut all) =
            (Arc::new(network.clone()), self.0.lock().unwrap_or_else(PoisonError::into_inner));
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&temporary_grant));
        temporary_grant
    }

    pub(super) fn current(&self) -> Vec<Arc<Network>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade).collect()
    }
}
