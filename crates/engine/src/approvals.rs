//! Answers to tickets, from whichever channel they come.

use aforge_judge::{Oversight, Settings};
use aforge_vault::{Answer, Approver, Ticket, TicketError, Vault};
use jiff::Timestamp;

use crate::controls::person;
use crate::policy_files::PolicyFiles;
use crate::{Engine, EngineError};

/// The id of the person who runs this process.
pub fn local_approver() -> String {
    format!("uid:{}", rustix::process::getuid().as_raw())
}

impl Engine {
    /// By the person at this machine's command line.
    pub fn answer(&self, ticket: &str, answer: Answer) -> Result<Ticket, EngineError> {
        self.answer_as(ticket, answer, (&local_approver(), person()))
    }

    pub fn answer_as(&self, ticket: &str, answer: Answer, approver: (&str, String)) -> Result<Ticket, EngineError> {
        self.answer_in(&mut self.vault()?, ticket, answer, approver).inspect(|_| self.integrations.send_notices(self))
    }

    /// Every channel's answers come through here.
    pub fn answer_in(
        &self,
        vault: &mut Vault,
        prefix: &str,
        answer: Answer,
        (id, name): (&str, String),
    ) -> Result<Ticket, EngineError> {
        if let Some(team) = vault.team() {
            return Ok(team.call("answer", &(prefix, answer, id, name))?);
        }
        let ticket = vault.ticket_starting_with(prefix)?;
        let id = self.approver_of(&ticket, answer, id)?;
        Ok(vault.answer(&ticket.id, answer, &Approver { id, name }, Timestamp::now())?)
    }

    /// The person behind an id, unless they would be approving their own action.
    pub(crate) fn approver_of(&self, ticket: &Ticket, answer: Answer, id: &str) -> Result<String, EngineError> {
        if answer == Answer::Deny {
            return Ok(id.to_owned());
        }
        let (people, asker) = (self.oversight()?, &ticket.request.actor.name);
        match people.person_behind(id) {
            person if person == people.person_behind(&format!("actor:{asker}")) => {
                Err(TicketError::OwnTicket(asker.clone()).into())
            }
            person => Ok(person),
        }
    }

    pub fn open_tickets(&self) -> Result<Vec<Ticket>, EngineError> {
        let (mut vault, now) = (self.vault()?, Timestamp::now());
        vault.deny_expired(now)?;
        Ok(vault.open_tickets(now)?)
    }

    pub fn oversight(&self) -> Result<Oversight, EngineError> {
        Ok(self.own_settings()?.oversight)
    }

    /// From the user's own aforge.toml, whatever the project.
    pub(crate) fn own_settings(&self) -> Result<Settings, EngineError> {
        let mut files = PolicyFiles::of_user(&self.folders, None)?;
        files.rules.retain(|source| source.path.extension().is_some_and(|ending| ending == "toml"));
        Ok(aforge_judge::Policy::new(&files.rules, &self.folders.home)?.settings)
    }
}
