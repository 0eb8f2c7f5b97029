//! The threads that rule, and the one that records whatever they have ruled, with one sync for many rulings.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};

use aforge_engine::{DecisionRequest, Engine, PendingDecision, ProjectContext, RecordedDecision};
use aforge_vault::Vault;
use tokio::sync::oneshot;

use crate::{ApiError, STACK_BYTES};

/// So that one slow question does not hold up all the others.
const RULING_THREADS: usize = 2;
/// The policy files are looked at again for each batch.
const RULED_TOGETHER: usize = 16;
const RECORDED_TOGETHER: usize = 256;

type Asking = Box<dyn FnOnce(&ProjectContext) -> Result<DecisionRequest, ApiError> + Send>;
/// An asker that has gone misses its answer, which is on the record all the same.
type Asker = oneshot::Sender<Result<RecordedDecision, ApiError>>;

pub(crate) struct DecisionBatcher(Sender<(Asking, Asker)>);

struct BatchThread {
    engine: Engine,
    cwd: PathBuf,
    surveyed: Option<ProjectContext>,
}

impl DecisionBatcher {
    pub(crate) fn start(engine: &Engine, cwd: &Path) -> Result<Self, ApiError> {
        let ((sender, questions), (recorder, drafts), vault) = (mpsc::channel(), mpsc::channel(), engine.vault()?);
        let thread = || (std::thread::Builder::new().stack_size(STACK_BYTES), engine.clone(), cwd.to_owned());
        for (questions, recorder) in std::iter::repeat_n((Arc::new(Mutex::new(questions)), recorder), RULING_THREADS) {
            let (builder, engine, cwd) = thread();
            builder.spawn(move || BatchThread { engine, cwd, surveyed: None }.rule(&questions, &recorder))?;
        }
        let (builder, engine, cwd) = thread();
        builder.spawn(move || BatchThread { engine, cwd, surveyed: None }.record(&drafts, vault))?;
        Ok(Self(sender))
    }

    pub(crate) async fn decide(
        &self,
        ask: impl FnOnce(&ProjectContext) -> Result<DecisionRequest, ApiError> + Send + 'static,
    ) -> Result<RecordedDecision, ApiError> {
        let (asker, answer) = oneshot::channel();
        // What cannot be sent is dropped, which ends the wait with an error.
        drop(self.0.send((Box::new(ask), asker)));
        answer.await?
    }
}

/// These threads serve every caller, so a panic in a parser or in Cedar must end only the request that met it.
fn surviving<T>(work: impl FnOnce() -> Result<T, ApiError>) -> Result<T, ApiError> {
    let why = "this request ended in a fault in aforge, and nothing is allowed by it; please report it";
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(ApiError::Internal(why.to_owned())))
}

fn next_batch<T>(waiting: &Receiver<T>, max: usize) -> Option<Vec<T>> {
    Some([waiting.recv().ok()?].into_iter().chain(waiting.try_iter()).take(max).collect())
}

impl BatchThread {
    /// Returns the project's context. Without `must_be_current`, an earlier one will do.
    fn survey(&mut self, must_be_current: bool) -> Result<(&Engine, &ProjectContext), ApiError> {
        let current = self.surveyed.take().filter(|context| !must_be_current || self.engine.is_current(context));
        Ok((&self.engine, self.surveyed.insert(current.map_or_else(|| self.engine.context(&self.cwd), Ok)?)))
    }

    fn rule(mut self, questions: &Mutex<Receiver<(Asking, Asker)>>, recorder: &Sender<(PendingDecision, Asker)>) {
        let next = || next_batch(&questions.lock().unwrap_or_else(PoisonError::into_inner), RULED_TOGETHER);
        while let Some(batch) = next() {
            let surveyed = self.survey(true);
            for (ask, asker) in batch {
                match surveyed
                    .clone()
                    .and_then(|(engine, context)| surviving(|| Ok(engine.prepare_decision(context, ask(context)?)?)))
                {
                    Ok(draft) => drop(recorder.send((draft, asker))),
                    Err(fault) => drop(asker.send(Err(fault))),
                }
            }
        }
    }

    fn record(mut self, drafts: &Receiver<(PendingDecision, Asker)>, mut vault: Vault) {
        while let Some(batch) = next_batch(drafts, RECORDED_TOGETHER) {
            let (drafts, askers): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
            match self
                .survey(drafts.iter().any(PendingDecision::needs_person))
                .and_then(|(engine, context)| surviving(|| Ok(engine.record_decisions(&mut vault, context, drafts)?)))
            {
                Ok(decided) => {
                    askers.into_iter().zip(decided).for_each(|(asker, decided)| drop(asker.send(Ok(decided))))
                }
                Err(fault) => askers.into_iter().for_each(|asker| drop(asker.send(Err(fault.clone())))),
            }
        }
    }
}
