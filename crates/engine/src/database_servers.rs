//! Asks once for the project whether its commands may use a database server that runs outside the sandbox.
//!
//! A checkpoint holds the databases, but a superuser can do more than change those. The question is the one that a test gets
//! when it is refused the port, so one answer serves both.

use std::ops::ControlFlow;

use aforge_core::{Decision, EffectKind, Finding, Opening, split_port};
use aforge_judge::Judgement;
use aforge_vault::Ticket;
use jiff::Timestamp;

use crate::openings::{Opened, note_ticket, request_for};
use crate::{Engine, EngineError, ProjectContext, Refusal, Reply, Request, RunOptions};

/// The question whether a command may use the server on one port.
struct Question {
    port: u16,
    request: Request,
}

fn questions(context: &ProjectContext, request: &Request, judgement: &Judgement) -> Vec<Question> {
    if judgement.ruling.decision != Decision::Allow {
        return Vec::new();
    }
    let databases = context.databases(&|_| ControlFlow::Continue(()));
    let outside = judgement.unopened_servers.iter().filter(|server| !databases.is_jobs(server));
    let ask = |port| {
        let request = request_for(context, &request.principal, &request.action.operation, vec![Opening::Port(port)]);
        Question { port, request }
    };
    outside.filter_map(|server| split_port(server).1).map(ask).collect()
}

impl Engine {
    /// Returns the hold, if the command changes a database on a server that nobody has opened.
    pub(crate) fn preflight_servers(
        &self,
        context: &ProjectContext,
        request: &Request,
        judgement: &Judgement,
    ) -> Result<Option<Refusal>, EngineError> {
        for Question { port, request } in questions(context, request, judgement) {
            let Some(refusal) = self.preflight(context, &request)? else { continue };
            if let Some(ticket) = refusal.holding_ticket() {
                note_ticket(context, ticket, &[Opening::Port(port)])?;
            }
            return Ok(Some(refusal));
        }
        Ok(None)
    }

    /// Adds to `opened` the servers that an authorized command changes, and uses up any approval for one run.
    pub(crate) fn open_servers(
        &self,
        context: &ProjectContext,
        request: &Request,
        judgement: &Judgement,
        opened: &mut Opened,
    ) -> Result<(), EngineError> {
        for Question { port, request } in questions(context, request, judgement) {
            let is_open = opened.always.iter().chain(&opened.once).any(|it| *it == Opening::Port(port));
            if !is_open && let Reply::Completed(_) = self.execute(context, request, &RunOptions::default())? {
                opened.always.push(Opening::Port(port));
            }
        }
        Ok(())
    }

    /// Returns the findings for which [`Self::preflight_servers`] would hold the command, short of an approval for one run.
    pub(crate) fn objections_to_servers(
        &self,
        context: &ProjectContext,
        request: &Request,
        judgement: &Judgement,
    ) -> Result<Vec<Finding>, EngineError> {
        let mut objections = Vec::new();
        for Question { port, request } in questions(context, request, judgement) {
            let opens = |lease: &Ticket| {
                let mut effects = lease.request.ruling.effects.iter();
                (&lease.request.actor, &lease.request.cwd) == (&request.action.actor, &request.action.cwd)
                    && effects.any(|it| it.kind == EffectKind::Connect && it.target == format!("localhost:{port}"))
            };
            if !self.vault()?.leases(Timestamp::now())?.iter().any(opens) {
                let findings = self.evaluate(context, request)?.judgement.ruling.findings;
                objections.extend(findings.into_iter().filter(|it| it.verdict.decision() != Decision::Allow));
            }
        }
        Ok(objections)
    }
}
