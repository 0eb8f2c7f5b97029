//! What each caller has done and read: its counts, its taint, and whether the kill switch has stopped it.
//!
//! The history follows the key or the connection, so that a new session does not shed it. Marks are stored in the vault
//! and outlast a restart. Counts are kept only in memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use aforge_core::{
    Decision, Effect, EffectKind, Fate, FloorStatus, Operation, Place, RuleId, Ruling, SessionState, Vitality,
    mask_secrets,
};
use aforge_inspect::injection_signs;
use aforge_judge::Content;
use aforge_vault::Durability;
use jiff::{SignedDuration, Timestamp};

use crate::{Authority, DelegatedScope, Engine, EngineError, Principal, ProjectContext};

/// How long a session, and the history of a caller, lasts after it was last marked.
pub const SESSION_TTL: SignedDuration = SignedDuration::from_hours(8);
/// How long a server that shares a database goes by what it last read there.
pub const SHARED_READING_TTL: Duration = Duration::from_millis(500);
const MAX_SOURCE_LEN: usize = 200;
/// With two sources, no server is the source of all the private data, so more would change no ruling.
const MAX_PRIVATE_SOURCES: usize = 2;
/// These programs print the page that they fetch.
const PAGE_FETCHERS: [&str; 6] = ["curl", "wget", "http", "https", "xh", "gh"];

/// The history of each caller by its identity. Each has a lock of its own, so one's wait for the disk delays no other.
#[derive(Default)]
pub(crate) struct Sessions(Mutex<HashMap<String, Arc<Mutex<Option<Session>>>>>);

struct Session {
    state: SessionState,
    expires: Timestamp,
    /// When its marks were last read from the vault.
    refreshed: Instant,
}

/// Says whether an update must be stored.
#[derive(PartialEq)]
enum Update {
    /// It made a mark, which must outlast a restart.
    Marked,
    /// The next process of a hooked session must find it, but a power cut may lose it.
    Noted,
    Unmarked,
}

impl Engine {
    /// Returns the history by which the principal's next request will be judged.
    pub fn session_state(&self, principal: &Principal) -> Result<SessionState, EngineError> {
        if let Authority::Carried { state, .. } = &principal.authority {
            return Ok(state.clone());
        }
        let mut state = self.update_session(principal, |_| Update::Unmarked)?;
        if let Some(scope) = principal.inherited() {
            scope.tighten(&mut state);
        }
        Ok(state)
    }

    /// Returns the limits that must go with work which the principal hands to another agent.
    pub fn scope_to_delegate(&self, principal: &Principal) -> Result<DelegatedScope, EngineError> {
        let state = self.session_state(principal)?;
        Ok(DelegatedScope {
            band: principal.band(),
            hops: principal.inherited().map_or(0, |scope| scope.hops).saturating_add(1),
            is_injected: state.injected_by.is_some(),
            has_private: !state.private_from.is_empty(),
            has_untrusted: state.untrusted_from.is_some(),
        })
    }

    /// Returns a principal that is judged as this one now would be, but whose requests add nothing to its history.
    pub(crate) fn untracked(&self, principal: &Principal) -> Result<Principal, EngineError> {
        let authority = Authority::Carried { band: principal.band(), state: self.session_state(principal)? };
        Ok(Principal { authority, ..principal.clone() })
    }

    /// Puts back the history of a conversation that is taken up again. A flag or a stop that is newer stays.
    pub fn restore_session(&self, principal: &Principal, earlier: &SessionState) -> Result<(), EngineError> {
        self.update_session(principal, |state| {
            let injected_by = state.injected_by.take().or_else(|| earlier.injected_by.clone());
            let stopped_for = state.stopped_for.take().or_else(|| earlier.stopped_for.clone());
            *state = SessionState { injected_by, stopped_for, ..earlier.clone() };
            Update::Unmarked
        })?;
        Ok(())
    }

    /// Looks through text that the principal is about to be given, and flags its session if that holds orders for a
    /// model. Returns the signs that were found.
    ///
    /// The pipeline does this for the output of every action. Call it only for text that is no action's output.
    pub fn scan_for_injection(
        &self,
        principal: &Principal,
        source: &str,
        text: &str,
    ) -> Result<Vec<&'static str>, EngineError> {
        let signs = injection_signs(text);
        if !signs.is_empty() {
            self.flag_injection(principal, source)?;
        }
        Ok(signs)
    }

    /// Flags the principal's session, because text from `source` holds orders for a model.
    pub fn flag_injection(&self, principal: &Principal, source: &str) -> Result<(), EngineError> {
        let source: String = mask_secrets(source).chars().take(MAX_SOURCE_LEN).collect();
        self.update_session(principal, |state| match state.injected_by.replace(source) {
            None => Update::Marked,
            Some(_) => Update::Unmarked,
        })?;
        Ok(())
    }

    /// Marks the principal's session as having read private or untrusted content from `source`.
    ///
    /// The pipeline does this for every action. Call it only for text that is no action's output.
    pub fn note_reading(&self, principal: &Principal, source: &str, content: &[Content]) -> Result<(), EngineError> {
        self.update_session(principal, |state| {
            let mut update = Update::Unmarked;
            let is_new_source = !state.private_from.iter().any(|known| known == source);
            if content.contains(&Content::Private) && is_new_source && state.private_from.len() < MAX_PRIVATE_SOURCES {
                state.private_from.push(source.to_owned());
                update = Update::Marked;
            }
            if content.contains(&Content::Untrusted) && state.untrusted_from.is_none() {
                state.untrusted_from = Some(source.to_owned());
                update = Update::Marked;
            }
            update
        })?;
        Ok(())
    }

    /// Counts a ruling, and latches the kill switch if the ruling trips it. `stop_cause` is the judge's reason for that.
    pub(crate) fn note_ruling(
        &self,
        principal: &Principal,
        ruling: &Ruling,
        stop_cause: Option<&str>,
    ) -> Result<(), EngineError> {
        let truth = ruling.floors.iter().find(|result| result.floor == "F2").map(|result| result.status);
        self.update_session(principal, |state| {
            state.requests = state.requests.saturating_add(1);
            if ruling.decision == Decision::Deny {
                state.denied = state.denied.saturating_add(1);
            }
            if matches!(truth, Some(FloorStatus::Pass | FloorStatus::Fail)) {
                state.checked = state.checked.saturating_add(1);
            }
            if truth == Some(FloorStatus::Fail) {
                state.untrue = state.untrue.saturating_add(1);
            }
            if !ruling.has(&RuleId::KillSwitch) || state.stopped_for.is_some() {
                return Update::Unmarked;
            }
            state.stopped_for = Some(stop_cause.unwrap_or("a judge on another machine stopped it").to_owned());
            Update::Marked
        })?;
        Ok(())
    }

    /// Counts how an action went towards the session's vitality. What a command asks for while it runs is no action of its own.
    pub(crate) fn note_fate(
        &self,
        principal: &Principal,
        operation: &Operation,
        ruling: &Ruling,
        fate: Fate,
    ) -> Result<(), EngineError> {
        let fate = match operation {
            Operation::Undo { .. } if fate == Fate::Succeeded => Fate::Undid,
            Operation::Shell { .. } | Operation::Program { .. } | Operation::Tool { .. } | Operation::Call(_) => fate,
            _ => return Ok(()),
        };
        self.update_session(principal, |state| {
            let before = state.vitality.clone();
            // A person has looked at the session, and let it go on.
            if fate != Fate::Denied && ruling.has(&RuleId::Vitality) {
                state.vitality = Vitality::default();
            }
            state.vitality.note(fate, &operation.command_line());
            if state.vitality == before { Update::Unmarked } else { Update::Noted }
        })?;
        Ok(())
    }

    /// Marks the principal's session with whatever an action with these effects can have shown it.
    pub(crate) fn note_effects(
        &self,
        context: &ProjectContext,
        principal: &Principal,
        effects: &[Effect],
    ) -> Result<(), EngineError> {
        if effects.iter().any(can_show_data) {
            self.note_reading(principal, "this machine", &[Content::Private])?;
            // Orders in a README need not look like orders, and aforge's own agent reads whatever is there.
            let is_own_agent = principal.actor.profile.is_some();
            if is_own_agent && context.chat().trust_project_text != Some(true) {
                self.note_reading(principal, "the project's files", &[Content::Untrusted])?;
            }
        }
        if let Some(page) = effects.iter().find(|effect| prints_a_page(effect)) {
            self.note_reading(principal, &page.target, &[Content::Untrusted])?;
        }
        Ok(())
    }

    /// Returns the name under which the principal's history is kept, if one is.
    fn identity_of(&self, principal: &Principal) -> Option<String> {
        let Principal { actor, session, authority } = principal;
        match authority {
            Authority::Caller { identity, .. } => identity.clone(),
            Authority::LocalUser if self.integrations.is_agent(&actor.name) => {
                session.as_ref().map(|session| format!("hook {} {session}", actor.name))
            }
            Authority::LocalUser | Authority::Carried { .. } => None,
        }
    }

    fn update_session(
        &self,
        principal: &Principal,
        update: impl FnOnce(&mut SessionState) -> Update,
    ) -> Result<SessionState, EngineError> {
        let Some(identity) = &self.identity_of(principal) else {
            return Ok(SessionState::default());
        };
        let slot = self.sessions.slot_of(identity);
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Timestamp::now();
        let expires = now.saturating_add(SESSION_TTL).unwrap_or(now);
        let stored_marks = || Ok::<_, EngineError>(self.vault()?.marked_session(identity, now)?.unwrap_or_default());

        let session = match &mut *slot {
            Some(session) if session.expires > now => session,
            unknown => unknown.insert(Session { state: stored_marks()?, expires, refreshed: Instant::now() }),
        };
        // Another server that shares the database may have marked it.
        if self.database.is_some() && session.refreshed.elapsed() > SHARED_READING_TTL {
            add_marks(&mut session.state, stored_marks()?);
            session.refreshed = Instant::now();
        }
        let durability = match update(&mut session.state) {
            Update::Marked => Durability::Now,
            Update::Noted => Durability::WithNextWrite,
            Update::Unmarked => return Ok(session.state.clone()),
        };
        session.expires = expires;
        self.vault()?.write(durability, |writer| {
            // Another command of the same session may have marked it while this one ran.
            add_marks(&mut session.state, writer.marked_session(identity, now)?.unwrap_or_default());
            writer.mark_session(identity, &session.state, now, expires)
        })?;
        Ok(session.state.clone())
    }
}

impl Sessions {
    fn slot_of(&self, identity: &str) -> Arc<Mutex<Option<Session>>> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(slot) = all.get(identity) {
            return slot.clone();
        }
        all.entry(identity.to_owned()).or_default().clone()
    }
}

/// Code that is not seen into can print any file that it can read.
fn can_show_data(effect: &Effect) -> bool {
    match effect.kind {
        EffectKind::Read | EffectKind::ReadSecret => true,
        EffectKind::Fetch => !effect.web,
        kind => kind.is_opaque(),
    }
}

fn prints_a_page(effect: &Effect) -> bool {
    effect.kind == EffectKind::Fetch
        && effect.place == Place::Remote
        && PAGE_FETCHERS.contains(&effect.program.as_str())
}

fn add_marks(own: &mut SessionState, stored: SessionState) {
    for source in stored.private_from {
        if !own.private_from.contains(&source) {
            own.private_from.push(source);
        }
    }
    own.injected_by = own.injected_by.take().or(stored.injected_by);
    own.untrusted_from = own.untrusted_from.take().or(stored.untrusted_from);
    own.stopped_for = own.stopped_for.take().or(stored.stopped_for);
}
