//! Blocking work on the one path, with a policy and a vault that stay open between calls.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use aforge_forge::{Forge, ForgeError, Vault, Workplace};

use crate::FederationError;

const MAX_KEPT: usize = 4;

#[derive(Clone)]
pub(crate) struct Desks {
    pub forge: Forge,
    pub cwd: PathBuf,
    idle: Arc<Mutex<Vec<Desk>>>,
    /// Each copy of this is a piece of work on another thread.
    busy: Arc<()>,
}

pub(crate) struct Desk {
    pub forge: Forge,
    pub workplace: Workplace,
    pub vault: Vault,
}

impl Desks {
    pub(crate) fn new(forge: &Forge, cwd: &Path) -> Self {
        Self { forge: forge.clone(), cwd: cwd.to_owned(), idle: Arc::default(), busy: Arc::default() }
    }

    pub(crate) async fn work<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Desk) -> Result<T, ForgeError> + Send + 'static,
    ) -> Result<T, FederationError> {
        let desks = self.clone();
        let at_a_desk = move || {
            let mut desk = desks.take()?;
            let result = work(&mut desk)?;
            let mut idle = desks.idle.lock().unwrap_or_else(PoisonError::into_inner);
            if idle.len() < MAX_KEPT {
                idle.push(desk);
            }
            Ok::<_, ForgeError>(result)
        };
        Ok(tokio::task::spawn_blocking(at_a_desk).await??)
    }

    /// Handing work to another thread and back takes longer than a small ruling does. So work that `is_light` is done on
    /// this thread, if no other is under way and no judge elsewhere must be waited for.
    pub(crate) async fn work_soon<T: Send + 'static>(
        &self,
        is_light: impl FnOnce(&Desk) -> bool,
        work: impl FnOnce(&mut Desk) -> Result<T, ForgeError> + Send + 'static,
    ) -> Result<T, FederationError> {
        {
            let mut idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner);
            let is_alone = Arc::strong_count(&self.busy) == 1 && !self.forge.has_upstream();
            if let Some(desk) =
                idle.last_mut().filter(|desk| is_alone && desk.workplace.remote_judge().is_none() && is_light(desk))
            {
                return Ok(work(desk)?);
            }
        }
        self.work(work).await
    }

    fn take(&self) -> Result<Desk, ForgeError> {
        let idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop();
        match idle {
            Some(desk) if self.forge.is_current(&desk.workplace) => Ok(desk),
            Some(desk) => Ok(Desk { workplace: self.forge.workplace(&self.cwd)?, ..desk }),
            None => {
                let workplace = self.forge.workplace(&self.cwd)?;
                Ok(Desk { forge: self.forge.clone(), vault: self.forge.vault_for(&workplace)?, workplace })
            }
        }
    }
}
