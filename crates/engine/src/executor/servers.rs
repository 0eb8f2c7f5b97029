//! Lets the journal of a sandboxed MCP server record each write under the call that the server is answering.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use aforge_core::Operation;
use aforge_sandbox::Job;
use aforge_snapshot::{Recorder, SnapshotError};

/// The servers of this process whose writes are watched.
#[derive(Default)]
pub(crate) struct WatchedServers(Mutex<Vec<Weak<Server>>>);

/// A running server. It is forgotten when the last copy of this is dropped.
#[derive(Clone)]
pub(super) struct WatchedServer(Arc<Server>);

struct Server {
    name: String,
    job: Job,
    /// The calls that are under way, oldest first. This is `None` once the server's writes cannot all be watched.
    calls: Mutex<Option<Vec<Weak<Mutex<Recorder>>>>>,
}

/// The recorder of a call, which the server's journal writes to from another thread.
#[derive(Clone)]
pub(super) struct SharedRecorder(Arc<Mutex<Recorder>>);

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl WatchedServers {
    /// Adds the server that `job` runs. Returns `None` if `operation` does not start a server.
    pub(super) fn add(&self, operation: &Operation, job: &Job) -> Option<WatchedServer> {
        let Operation::Serve { name, .. } = operation else { return None };
        let server = Arc::new(Server { name: name.clone(), job: job.clone(), calls: Mutex::new(Some(Vec::new())) });
        let mut servers = locked(&self.0);
        servers.retain(|known| known.strong_count() > 0);
        servers.push(Arc::downgrade(&server));
        Some(WatchedServer(server))
    }

    /// Returns the newest server of this name, if its writes are all watched.
    pub(super) fn named(&self, name: &str) -> Option<WatchedServer> {
        let server = locked(&self.0).iter().filter_map(Weak::upgrade).rfind(|server| server.name == name)?;
        let is_watched = locked(&server.calls).is_some();
        is_watched.then_some(WatchedServer(server))
    }
}

impl WatchedServer {
    /// Returns the server's own processes.
    pub(super) fn processes(&self) -> Vec<i32> {
        self.0.job.processes()
    }

    /// Sends the server's writes to `call` for as long as that is the newest call under way.
    pub(super) fn begin_call(&self, call: &SharedRecorder) -> Result<(), SnapshotError> {
        let mut calls = locked(&self.0.calls);
        let Some(calls) = &mut *calls else { return call.lock().lose_track() };
        calls.push(Arc::downgrade(&call.0));
        Ok(())
    }

    /// Sends no more writes to `call`.
    pub(super) fn end_call(&self, call: &SharedRecorder) {
        if let Some(calls) = &mut *locked(&self.0.calls) {
            calls.retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(&call.0));
        }
    }

    /// Returns the calls that are under way, oldest first.
    pub(super) fn calls(&self) -> Vec<SharedRecorder> {
        locked(&self.0.calls).iter().flatten().filter_map(Weak::upgrade).map(SharedRecorder).collect()
    }

    /// Returns the newest call that is under way.
    pub(super) fn latest_call(&self) -> Option<SharedRecorder> {
        self.calls().pop()
    }

    /// Has this call and every later one find out by scanning what the server changes.
    pub(super) fn lose_track(&self) -> Result<(), SnapshotError> {
        let calls = locked(&self.0.calls).take();
        calls.iter().flatten().filter_map(Weak::upgrade).try_for_each(|call| locked(&call).lose_track())
    }
}

impl SharedRecorder {
    /// Wraps a recorder.
    pub(super) fn new(recorder: Recorder) -> Self {
        Self(Arc::new(Mutex::new(recorder)))
    }

    /// Waits until no other thread uses the recorder.
    pub(super) fn lock(&self) -> MutexGuard<'_, Recorder> {
        locked(&self.0)
    }
}
