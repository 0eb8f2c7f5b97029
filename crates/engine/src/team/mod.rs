//! A machine that has joined a team. The team's server has the judge, the policy, the queue and the ledger. This machine
//! keeps the sandbox and the snapshots, and of the judge has only the public key.

mod link;
mod policy;
mod serving;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use aforge_core::{Actor, Band, Digest, Event};
use aforge_vault::{Team, VaultError};
use serde::{Deserialize, Serialize};

use self::link::Link;
use self::policy::TeamPolicy;
use crate::text_file::{read_json, replace_json};
use crate::{Engine, EngineError, Folders, person};

/// The version of the calls between a member and its server.
const VERSION: u32 = 1;
const STATUS_TTL: Duration = Duration::from_millis(200);

/// The details of this machine's team, as `aforge join` stores them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Membership {
    /// The name by which the team knows this member.
    pub name: String,
    /// The addresses of the team's servers.
    pub urls: Vec<String>,
    /// The public key of the team's judge, in base64.
    pub judge_key: String,
    token: String,
    /// The certificate authorities to trust for the servers, as PEM.
    authorities: Option<String>,
}

/// A membership in use, with the connection to the servers and what they last said.
pub(crate) struct Joined {
    /// The stored details of the team.
    pub membership: Membership,
    /// The handle through which the servers are called.
    pub team: Team,
    policy_file: PathBuf,
    known: Mutex<KnownStatus>,
}

/// What the server last said.
struct KnownStatus {
    policy: TeamPolicy,
    answered_at: Option<Instant>,
    is_halted: bool,
}

/// The server's answer to the `standing` call.
#[derive(Serialize, Deserialize)]
struct MemberStatus {
    name: String,
    band: Band,
    judge_key: String,
    is_halted: bool,
    /// The team's policy, which is left out if the member has it already.
    policy: Option<TeamPolicy>,
}

fn membership_file(folders: &Folders) -> PathBuf {
    folders.state.join("team-v1.json")
}

impl Joined {
    /// Loads the stored membership. Returns `None` if this machine has joined no team.
    pub(crate) fn load(folders: &Folders) -> Result<Option<Self>, EngineError> {
        let stored = read_json(&membership_file(folders))?;
        Ok(stored.map(|membership| Self::new(folders, membership)))
    }

    fn new(folders: &Folders, membership: Membership) -> Self {
        let link = Link::new(&membership);
        let policy_file = folders.state.join("team-policy-v1.json");
        // The stored policy is only a copy, and is fetched again if it cannot be read.
        let policy = read_json(&policy_file).ok().flatten().unwrap_or_default();
        let known = Mutex::new(KnownStatus { policy, answered_at: None, is_halted: false });
        Self { membership, team: Team::new(move |name, body| link.call(name, &body)), policy_file, known }
    }

    /// Calls `read` with the team's policy and whether the team is halted. While the server cannot be asked, what it
    /// last said stands. Nothing starts then anyway.
    fn refreshed<T>(&self, read: impl FnOnce(&TeamPolicy, bool) -> T) -> T {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if known.answered_at.is_none_or(|time| time.elapsed() > STATUS_TTL)
            && let Ok(MemberStatus { is_halted, policy, .. }) = self.team.call("standing", &known.policy.digest())
        {
            if let Some(policy) = policy {
                let _ = replace_json(&self.policy_file, &policy);
                known.policy = policy;
            }
            known.answered_at = Some(Instant::now());
            known.is_halted = is_halted;
        }
        read(&known.policy, known.is_halted)
    }

    /// Returns the team's policy, as the server last gave it.
    pub(crate) fn policy(&self) -> TeamPolicy {
        self.refreshed(|policy, _| policy.clone())
    }
}

impl Engine {
    /// Makes the engine a member of the team, so that the team's halt stops it too.
    pub(crate) fn in_team(self, joined: Joined) -> Self {
        let joined = Arc::new(joined);
        let for_halt = joined.clone();
        let halt = self
            .halt
            .clone()
            .also_asking(move || Some(for_halt.refreshed(|_, is_halted| is_halted)), || !aforge_vault::is_writing());
        Self { halt, joined: Some(joined), ..self }
    }

    /// Returns this machine's membership, if it has joined a team.
    pub fn membership(&self) -> Option<&Membership> {
        self.joined.as_deref().map(|joined| &joined.membership)
    }

    /// Returns whether the team's server last said that it is halted.
    pub fn is_team_halted(&self) -> bool {
        self.joined.as_ref().is_some_and(|joined| joined.refreshed(|_, is_halted| is_halted))
    }

    /// Asks the team's server for this member's band. Returns `None` if this machine has joined no team.
    pub fn band_in_team(&self) -> Result<Option<Band>, EngineError> {
        let Some(joined) = &self.joined else {
            return Ok(None);
        };
        let status: MemberStatus = joined.team.call("standing", &())?;
        Ok(Some(status.band))
    }

    /// Joins a team, and returns an engine that acts as its member. Every server must answer, with the same judge.
    pub fn join(&self, urls: Vec<String>, token: &str, authorities: Option<String>) -> Result<Self, EngineError> {
        if self.database.is_some() {
            return Err(EngineError::ServerAndMember);
        }
        let urls: Vec<String> = urls.iter().map(|url| link::checked_url(url)).collect::<Result<_, _>>()?;
        let mut membership = Membership { token: token.trim().to_owned(), authorities, ..Membership::default() };
        for url in &urls {
            let alone = Joined::new(&self.folders, Membership { urls: vec![url.clone()], ..membership.clone() });
            let MemberStatus { name, judge_key, .. } =
                alone.team.call("standing", &()).map_err(|error| match error {
                    VaultError::TeamUnreachable(cause) => EngineError::Join(format!("{cause}; check the address")),
                    error => EngineError::Join(error.to_string()),
                })?;
            if !membership.judge_key.is_empty() && membership.judge_key != judge_key {
                return Err(EngineError::Join(format!(
                    "{url} has another judge; give every server the same judge.key"
                )));
            }
            membership.name = name;
            membership.judge_key = judge_key;
        }
        membership.urls = urls;
        let member = Self::new(self.folders.clone(), None, self.integrations)
            .in_team(Joined::new(&self.folders, membership.clone()));
        member.note_in_team("join")?;
        replace_json(&membership_file(&self.folders), &membership)?;
        Ok(member)
    }

    /// Leaves the team, and returns whether the team's ledger recorded that.
    pub fn leave(&self) -> Result<bool, EngineError> {
        let is_recorded = self.note_in_team("leave").is_ok();
        let file = membership_file(&self.folders);
        std::fs::remove_file(&file).map_err(EngineError::state(&file))?;
        Ok(is_recorded)
    }

    /// Records in the team's ledger something that a person did to this machine alone.
    pub(crate) fn note_in_team(&self, purpose: &str) -> Result<(), EngineError> {
        self.vault()?.record(local_note(purpose, purpose))?;
        Ok(())
    }
}

/// Builds the event that records something that a person did to this machine alone.
pub(crate) fn local_note(purpose: &str, what: &str) -> Event {
    let actor = Actor::named(person());
    let summary = format!("{what}, on this machine");
    let payload = Digest::of_bytes(summary.as_bytes());
    Event::Seal { actor, session: None, purpose: purpose.to_owned(), payload, summary, decision: None }
}
