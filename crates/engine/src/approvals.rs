//! Answers to tickets, from whichever channel they come.

use aforge_judge::{Oversight, Settings};
use aforge_vault::{Answer, Approver, Ticket, TicketError, Vault};
use jiff::Timestamp;

use crate::controls::person;
use crate::policy_files::PolicyFiles;
use crate::{Engine, EngineError};

/// Returns the approver id of the person who runs this process.
pub fn local_approver() -> String {
    format!("uid:{}", rustix::process::getuid().as_raw())
}

impl Engine {
    /// Answers a ticket as the person at this machine's command line.
    pub fn answer(&self, ticket: &str, answer: Answer) -> Result<Ticket, EngineError> {
        self.answer_as(ticket, answer, (&local_approver(), person()))
    }

    /// Answers a ticket as the approver with the given id and name, and then sends the notices that are due.
    pub fn answer_as(&self, ticket: &str, answer: Answer, approver: (&str, String)) -> Result<Ticket, EngineError> {
        let answered = self.answer_in(&mut self.vault()?, ticket, answer, approver);
        if answered.is_ok() {
            self.integrations.send_notices(self);
        }
        answered
    }

    /// Answers the ticket whose id starts with `prefix`, in an open vault. Every channel's answers come through here.
    pub fn answer_in(
        &self,
        vault: &mut Vault,
        prefix: &str,
        answer: Answer,
        (id, name): (&str, String),
    ) -> Result<Ticket, EngineError> {
        if let Some(team) = vault.team() {
            let answered = team.call("answer", &(prefix, answer, id, name))?;
            return self.apply_if_kept(&answered).map(|()| answered);
        }
        let ticket = vault.ticket_starting_with(prefix)?;
        // The question about a project's variables is asked once.
        let answer = if answer == Answer::Approve && ticket.gives_variables() {
            Answer::LeaseUntil(Timestamp::MAX)
        } else {
            answer
        };
        if matches!(answer, Answer::LeaseUntil(_)) && crate::openings::is_only_for_once(&ticket) {
            return Err(EngineError::OnlyOnce(ticket.id));
        }
        let id = self.approver_of(&ticket, answer, id)?;
        if answer != Answer::Deny {
            self.check_second_approver(vault, &ticket, &id)?;
        }
        let answered = vault.answer(&ticket.id, answer, &Approver { id, name }, Timestamp::now())?;
        self.apply_if_kept(&answered)?;
        Ok(answered)
    }

    /// Returns the person behind an approver's id, and fails if they would be approving their own action. For a denial,
    /// the id is returned unchanged.
    pub(crate) fn approver_of(&self, ticket: &Ticket, answer: Answer, id: &str) -> Result<String, EngineError> {
        if answer == Answer::Deny {
            return Ok(id.to_owned());
        }
        let oversight = self.oversight()?;
        let requester = &ticket.request.actor.name;
        let approver = oversight.person_behind(id);
        if approver == oversight.person_behind(&format!("actor:{requester}")) {
            return Err(TicketError::OwnTicket(requester.clone()).into());
        }
        Ok(approver)
    }

    /// Fails if `approver` and an earlier one are a user's terminal and a key that this user made.
    ///
    /// Two such keys count as two, since a team's keys are all made by whoever runs its server.
    fn check_second_approver(&self, vault: &Vault, ticket: &Ticket, approver: &str) -> Result<(), EngineError> {
        for earlier in &ticket.approvals {
            for (key, terminal) in [(approver, earlier.approver.as_str()), (&earlier.approver, approver)] {
                // A key that [approvers] names has its person's id by now.
                let Some(actor) = key.strip_prefix("actor:") else { continue };
                let maker = vault.maker_of_key(actor)?.unwrap_or_default();
                if let Some((_, user)) = maker.trim_end_matches(')').rsplit_once("uid ")
                    && self.oversight()?.person_behind(&format!("uid:{user}")) == terminal
                {
                    return Err(TicketError::KeyOfSameUser { id: ticket.id.clone(), actor: actor.to_owned() }.into());
                }
            }
        }
        Ok(())
    }

    /// Denies the tickets that have expired, and returns those that still wait for an answer.
    pub fn open_tickets(&self) -> Result<Vec<Ticket>, EngineError> {
        let mut vault = self.vault()?;
        let now = Timestamp::now();
        vault.deny_expired(now)?;
        Ok(vault.open_tickets(now)?)
    }

    /// Returns the user's own settings for approvers and witnesses.
    pub fn oversight(&self) -> Result<Oversight, EngineError> {
        Ok(self.own_settings()?.oversight)
    }

    /// Reads the settings in the user's own aforge.toml, whatever the project.
    pub(crate) fn own_settings(&self) -> Result<Settings, EngineError> {
        let mut files = PolicyFiles::of_user(&self.folders, None)?;
        files.rules.retain(|source| source.path.extension().is_some_and(|ending| ending == "toml"));
        Ok(aforge_judge::Policy::new(&files.rules, &self.folders.home)?.settings)
    }
}
