//! Has the databases that a command uses saved first, and asks a person about a server where that cannot be done.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use aforge_core::{EffectKind, Operation, Place, Tier};
use aforge_databases::{Destination, Unsaved};
use aforge_sandbox::{ConnectAnswer, Signals, Write};
use aforge_snapshot::{Progress, SnapshotError};

use super::journal::Recording;
use super::{ExecError, Executor, RunReport};
use crate::gate::GatePass;

/// A client may try many times a second, and each try would be a question for the gate.
const REFUSAL_TTL: Duration = Duration::from_secs(5);

impl Executor<'_> {
    /// Saves the databases and the jobs' databases that the command names. Its client then need not wait, and time out.
    pub(super) fn save_named_databases(
        &self,
        pass: &GatePass,
        recording: &mut Recording,
        signals: &Signals,
    ) -> Result<(), ExecError> {
        if !recording.follows_databases {
            return Ok(());
        }
        let named =
            pass.effects().iter().filter(|effect| effect.kind.is_outward() && effect.place.is_projects_server());
        for port in named.filter_map(|effect| aforge_core::split_port(&effect.target).1) {
            self.before_connection(recording, &format!("localhost:{port}"), signals).map_err(ExecError::Database)?;
        }
        Ok(())
    }

    /// Makes sure of a checkpoint of what can be destroyed at `service`. An error says why the command may not connect.
    pub(super) fn before_connection(
        &self,
        recording: &mut Recording,
        service: &str,
        signals: &Signals,
    ) -> Result<ConnectAnswer, String> {
        if let Some((when, reason)) = recording.refused_services.get(service)
            && when.elapsed() < REFUSAL_TTL
        {
            return Err(reason.clone());
        }
        let stoppable = |progress: Progress| {
            (self.on_progress)(Some(progress));
            if signals.is_pending() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let databases = self.context.databases(&stoppable);
        let target = match recording.databases.destination(&databases, service) {
            Destination::Nobody => return Ok(ConnectAnswer::ProceedOnce),
            Destination::Other => return Ok(ConnectAnswer::Proceed),
            Destination::Watched(target) => *target,
        };
        let saved =
            recording.open(self).and_then(|(recorder, watch)| watch.before_connection(&databases, recorder, target));
        (self.on_progress)(None);
        let asked = match saved {
            Ok(None) => Ok(()),
            Ok(Some(unsaved)) => ask_about(recording, unsaved, signals),
            Err(error) => Err(error.to_string()),
        };
        let Err(reason) = asked else { return Ok(ConnectAnswer::Proceed) };
        let reason = format!("a connection to {service}: {reason}");
        recording.refused_services.insert(service.to_owned(), (Instant::now(), reason.clone()));
        Err(reason)
    }

    /// Takes a checkpoint of any SQLite database that `write` is about to change.
    pub(super) fn before_database_write(&self, recording: &mut Recording, write: &Write) -> Result<(), SnapshotError> {
        let Some(recorder) = recording.recorder.as_mut().filter(|_| recording.follows_databases) else { return Ok(()) };
        let watcher = self.watcher();
        let databases = self.context.databases(&watcher);
        for path in [write.path()].into_iter().chain(write.destination()) {
            recording.databases.before_write(&databases, recorder, path)?;
        }
        (self.on_progress)(None);
        Ok(())
    }

    /// Notes in the record, and in the outcome, which databases the command has changed.
    pub(super) fn finish_databases(
        &self,
        recording: &mut Recording,
        report: &mut RunReport,
    ) -> Result<(), SnapshotError> {
        let Some(recorder) = &recording.recorder else { return Ok(()) };
        let changed = recording.databases.finish(&self.context.databases(&self.watcher()), recorder)?;
        report.outcome.databases = changed.iter().map(|database| self.context.database_name(database)).collect();
        Ok(())
    }
}

pub(super) fn follows_databases(pass: &GatePass) -> bool {
    matches!(pass.action().operation, Operation::Shell { .. } | Operation::Program { .. })
        && pass.tier() != Tier::Uncontained
}

/// Returns the ports of the servers that a person has allowed this very command to change, saved or not.
pub(super) fn approved_ports(pass: &GatePass) -> Vec<u16> {
    let changes = pass.effects().iter().filter(|effect| {
        pass.was_held()
            && effect.place == Place::Service
            && matches!(effect.kind, EffectKind::Change | EffectKind::Destroy)
    });
    changes.map(|effect| aforge_core::split_port(&effect.target).1.unwrap_or(0)).collect()
}

fn ask_about(recording: &mut Recording, unsaved: Unsaved, signals: &Signals) -> Result<(), String> {
    let port = aforge_core::split_port(&unsaved.server).1.unwrap_or(0);
    // Port 0 stands for a command that names no port, and so was granted all of them.
    if recording.approved_ports.contains(&port) || recording.approved_ports.contains(&0) {
        return Ok(());
    }
    let Some(command) = &recording.command else { return Err(unsaved.reason) };
    command.authorize_unsaved(unsaved, &|| signals.is_pending()).map_err(|refused| refused.to_string())?;
    recording.approved_ports.extend((port != 0).then_some(port));
    Ok(())
}
