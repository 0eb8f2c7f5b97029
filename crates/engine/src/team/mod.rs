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

/// Of the calls between a member and its server.
const VERSION: u32 = 1;
const STANDING_TTL: Duration = Duration::from_millis(200);

/// What `aforge join` stores.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Membership {
    pub name: String,
    pub urls: Vec<String>,
    pub judge_key: String,
    token: String,
    /// As PEM.
    authorities: Option<String>,
}

pub(crate) struct Joined {
    pub membership: Membership,
    pub team: Team,
    policy_file: PathBuf,
    /// The policy as it was last known, when the server last answered, and whether it was halted then.
    known: Mutex<(TeamPolicy, Option<Instant>, bool)>,
}

#[derive(Serialize, Deserialize)]
struct Standing {
    name: String,
    band: Band,
    judge_key: String,
    is_halted: bool,
    /// Absent if the member has it already.
    policy: Option<TeamPolicy>,
}

fn membership_file(folders: &Folders) -> PathBuf {
    folders.state.join("team-v1.json")
}

impl Joined {
    pub(crate) fn load(folders: &Folders) -> Result<Option<Self>, EngineError> {
        read_json(&membership_file(folders)).map(|stored| stored.map(|membership| Self::new(folders, membership)))
    }

    fn new(folders: &Folders, membership: Membership) -> Self {
        let (link, policy_file) = (Link::new(&membership), folders.state.join("team-policy-v1.json"));
        // It is only a copy, and is fetched again if it cannot be read.
        let known = Mutex::new((read_json(&policy_file).ok().flatten().unwrap_or_default(), None, false));
        Self { membership, team: Team::new(move |name, body| link.call(name, &body)), policy_file, known }
    }

    /// While the server cannot be asked, what it last said stands. Nothing starts then anyway.
    fn refreshed<T>(&self, read: impl FnOnce(&TeamPolicy, bool) -> T) -> T {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if known.1.is_none_or(|asked| asked.elapsed() > STANDING_TTL)
            && let Ok(Standing { is_halted, policy, .. }) = self.team.call("standing", &known.0.digest())
        {
            if let Some(policy) = policy {
                let _ = replace_json(&self.policy_file, &policy);
                known.0 = policy;
            }
            (known.1, known.2) = (Some(Instant::now()), is_halted);
        }
        read(&known.0, known.2)
    }

    pub(crate) fn policy(&self) -> TeamPolicy {
        self.refreshed(|policy, _| policy.clone())
    }
}

impl Engine {
    pub(crate) fn in_team(self, joined: Joined) -> Self {
        let joined = Arc::new(joined);
        let asked = joined.clone();
        let halt = self
            .halt
            .clone()
            .also_asking(move || Some(asked.refreshed(|_, is_halted| is_halted)), || !aforge_vault::is_writing());
        Self { halt, joined: Some(joined), ..self }
    }

    pub fn membership(&self) -> Option<&Membership> {
        self.joined.as_deref().map(|joined| &joined.membership)
    }

    pub fn is_team_halted(&self) -> bool {
        self.joined.as_ref().is_some_and(|joined| joined.refreshed(|_, is_halted| is_halted))
    }

    /// Asks the server.
    pub fn band_in_team(&self) -> Result<Option<Band>, EngineError> {
        let ask = |joined: &Joined| joined.team.call::<Standing>("standing", &()).map(|standing| standing.band);
        Ok(self.joined.as_deref().map(ask).transpose()?)
    }

    /// Every server must answer, with the same judge.
    pub fn join(&self, urls: Vec<String>, token: &str, authorities: Option<String>) -> Result<Self, EngineError> {
        if self.database.is_some() {
            return Err(EngineError::ServerAndMember);
        }
        let urls: Vec<String> = urls.iter().map(|url| link::checked(url)).collect::<Result<_, _>>()?;
        let mut membership = Membership { token: token.trim().to_owned(), authorities, ..Membership::default() };
        for url in &urls {
            let alone = Joined::new(&self.folders, Membership { urls: vec![url.clone()], ..membership.clone() });
            let Standing { name, judge_key, .. } = alone.team.call("standing", &()).map_err(|error| match error {
                VaultError::TeamUnreachable(cause) => EngineError::Join(format!("{cause}; check the address")),
                error => EngineError::Join(error.to_string()),
            })?;
            if ![&String::new(), &judge_key].contains(&&membership.judge_key) {
                return Err(EngineError::Join(format!(
                    "{url} has another judge; give every server the same judge.key"
                )));
            }
            (membership.name, membership.judge_key) = (name, judge_key);
        }
        membership.urls = urls;
        let member = Self::new(self.folders.clone(), None, self.integrations)
            .in_team(Joined::new(&self.folders, membership.clone()));
        member.note_in_team("join")?;
        replace_json(&membership_file(&self.folders), &membership).map(|()| member)
    }

    /// Says whether the team's ledger shows it.
    pub fn leave(&self) -> Result<bool, EngineError> {
        let (is_recorded, file) = (self.note_in_team("leave").is_ok(), membership_file(&self.folders));
        std::fs::remove_file(&file).map_err(EngineError::state(&file)).map(|()| is_recorded)
    }

    pub(crate) fn note_in_team(&self, purpose: &str) -> Result<(), EngineError> {
        Ok(self.vault()?.record(local_note(purpose, purpose)).map(drop)?)
    }
}

/// For what a person does to this machine alone.
pub(crate) fn local_note(purpose: &str, deed: &str) -> Event {
    let (actor, summary) = (Actor::named(person()), format!("{deed}, on this machine"));
    let (purpose, payload) = (purpose.to_owned(), Digest::of_bytes(summary.as_bytes()));
    Event::Seal { actor, session: None, purpose, payload, summary, decision: None }
}
