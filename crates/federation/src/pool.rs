//! Blocking work on the one path, with a policy and a vault that stay open between calls.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use aforge_engine::{Engine, EngineError, ProjectContext};
use aforge_vault::Vault;

use crate::FederationError;

const MAX_KEPT: usize = 4;

#[derive(Clone)]
pub(crate) struct EnginePool {
    pub engine: Engine,
    pub cwd: PathBuf,
    idle: Arc<Mutex<Vec<EngineHandle>>>,
    /// Each copy of this is a piece of work on another thread.
    busy: Arc<()>,
}

pub(crate) struct EngineHandle {
    pub engine: Engine,
    pub context: ProjectContext,
    pub vault: Vault,
}

impl EnginePool {
    pub(crate) fn new(engine: &Engine, cwd: &Path) -> Self {
        Self { engine: engine.clone(), cwd: cwd.to_owned(), idle: Arc::default(), busy: Arc::default() }
    }

    pub(crate) async fn work<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut EngineHandle) -> Result<T, EngineError> + Send + 'static,
    ) -> Result<T, FederationError> {
        let pool = self.clone();
        let with_handle = move || {
            let mut handle = pool.take()?;
            let result = work(&mut handle)?;
            let mut idle = pool.idle.lock().unwrap_or_else(PoisonError::into_inner);
            if idle.len() < MAX_KEPT {
                idle.push(handle);
            }
            Ok::<_, EngineError>(result)
        };
        Ok(tokio::task::spawn_blocking(with_handle).await??)
    }

    /// Handing work to another thread and back takes longer than a small ruling does. So work that `is_light` is done on
    /// this thread, if no other is under way and no judge elsewhere must be waited for.
    pub(crate) async fn work_soon<T: Send + 'static>(
        &self,
        is_light: impl FnOnce(&EngineHandle) -> bool,
        work: impl FnOnce(&mut EngineHandle) -> Result<T, EngineError> + Send + 'static,
    ) -> Result<T, FederationError> {
        {
            let mut idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner);
            let is_alone = Arc::strong_count(&self.busy) == 1 && !self.engine.has_upstream();
            if let Some(handle) =
                idle.last_mut().filter(|handle| is_alone && handle.context.remote_judge().is_none() && is_light(handle))
            {
                return Ok(work(handle)?);
            }
        }
        self.work(work).await
    }

    fn take(&self) -> Result<EngineHandle, EngineError> {
        let idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop();
        match idle {
            Some(handle) if self.engine.is_current(&handle.context) => Ok(handle),
            Some(handle) => Ok(EngineHandle { context: self.engine.context(&self.cwd)?, ..handle }),
            None => {
                let context = self.engine.context(&self.cwd)?;
                Ok(EngineHandle { engine: self.engine.clone(), vault: self.engine.vault_for(&context)?, context })
            }
        }
    }
}
