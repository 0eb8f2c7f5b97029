//! Takes a running command's wish for a host down the one path, as an action of its own.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use aforge_core::{Action, Credential, Decision, Operation};
use aforge_sandbox::{EgressAuthorizer, EgressRequest};
use aforge_vault::Ticket;

use crate::{Engine, EngineError, Performed, ProjectContext, RunOptions, Waited};

const COMMAND_SHOWN: usize = 2000;
const POLL_INTERVAL: Duration = Duration::from_millis(200);

impl Engine {
    /// The proxy calls this from threads of its own, so it looks at the project and the policy afresh.
    pub(crate) fn egress_authorizer(
        &self,
        context: &ProjectContext,
        running: &Action,
        on_hold: fn(&Ticket, Duration),
    ) -> EgressAuthorizer {
        // What a server can reach decides how its calls are judged, so that cannot grow while it runs.
        if let Operation::Serve { name, .. } = &running.operation {
            let advice = format!("it is not among the `hosts` of [servers.{name}] in aforge.toml");
            return Arc::new(move |_| Err(advice.clone()));
        }
        let (engine, root) = (self.clone(), context.project().unwrap_or(&context.cwd).to_owned());
        let during: String = running.operation.command_line().chars().take(COMMAND_SHOWN).collect();
        let (actor, session) = (running.actor.clone(), running.session.clone());
        Arc::new(move |question| {
            let operation =
                Operation::Connect { host: question.host.clone(), sends: question.sends, during: during.clone() };
            let machine = engine.membership().map(|membership| membership.name.clone());
            let action =
                Action { actor: actor.clone(), session: session.clone(), machine, ..Action::new(operation, &root) };
            engine.ask_for_host(&action, &question, on_hold).map_err(|error| error.to_string()).flatten()
        })
    }

    fn ask_for_host(
        &self,
        action: &Action,
        question: &EgressRequest,
        on_hold: fn(&Ticket, Duration),
    ) -> Result<Result<Vec<Credential>, String>, EngineError> {
        let context = self.context(&action.cwd)?;
        let seconds = if question.is_repeated { 0 } else { context.policy.settings.host_wait_seconds };
        let (started, timeout) = (Instant::now(), Duration::from_secs(seconds.into()));
        loop {
            let refusal = match self.perform(&context, action.clone(), &RunOptions::QUIET)? {
                Performed::Ran { judgement, .. } => return Ok(Ok(judgement.rights.network.credentials)),
                Performed::Refused(refusal) => refusal,
            };
            let Some(ticket) = refusal.ticket.filter(|_| refusal.ruling.decision == Decision::Hold) else {
                return Ok(Err(refusal.ruling.reason));
            };
            if !timeout.is_zero() {
                on_hold(&ticket, timeout);
            }
            while let waited = self.wait_for(&ticket, POLL_INTERVAL.min(timeout))?
                && waited != Waited::Answered
            {
                if waited == Waited::Expired {
                    return Ok(Err(format!("ticket {} expired, which denies it", ticket.id)));
                } else if started.elapsed() >= timeout || question.has_ended.load(Ordering::Relaxed) || self.is_halted()
                {
                    let what = if question.sends { "an upload there" } else { "a host that nothing names" };
                    return Ok(Err(format!(
                        "{what} is held; a person can run `aforge approve {}`, and then it can be tried again",
                        ticket.id
                    )));
                }
                std::thread::sleep(POLL_INTERVAL / 10);
            }
        }
    }
}
