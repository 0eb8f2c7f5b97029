//! Who is asking. The engine derives the policy and the session from this, so no entrance can choose or forget them.

use aforge_core::{Actor, Band, SessionState};
use serde::{Deserialize, Serialize};

/// The name in receipts of the person at this machine's command line.
pub const PERSON: &str = "cli";

/// The one on whose behalf a request is made. It has no default: every entrance must say who is asking.
#[derive(Debug, Clone)]
pub struct Principal {
    /// The name for receipts. If it is a coding agent's name, that agent's own rules apply too.
    pub actor: Actor,
    /// The session for receipts and for `aforge undo --session`.
    pub session: Option<String>,
    /// What the principal may do, and where its history is kept.
    pub authority: Authority,
}

/// What a principal's requests rest on.
#[derive(Debug, Clone)]
pub enum Authority {
    /// A process of this machine's user: the person at the command line, or a coding agent through its hook.
    /// It has no kill switch, and only an agent's session has taint.
    LocalUser,
    /// A caller of aforge's tools, whose rulings and reading the engine tracks.
    Caller {
        /// How much it may do.
        band: Band,
        /// Names its API key, connection or conversation. An anonymous caller has none, and so has no history.
        identity: Option<String>,
        /// The limits that came with the work, if another agent handed it on.
        inherited: Option<DelegatedScope>,
    },
    /// Work done for a principal whose history is kept elsewhere, such as an order on a worker. It is judged by that
    /// history as it stood, and adds nothing to it.
    Carried {
        /// The sender's band. This machine's own user has none.
        band: Option<Band>,
        /// The sender's history.
        state: SessionState,
    },
}

/// Goes with work that is handed to an agent. An aforge that gets it gives the work no more than this.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DelegatedScope {
    /// The sender's band.
    pub band: Option<Band>,
    /// How many agents have handed this work on.
    pub hops: u32,
    /// Whether the sender has read text that tried to give it orders.
    pub is_injected: bool,
    /// Whether the sender has read its user's own data.
    pub has_private: bool,
    /// Whether the sender has read what strangers may have written.
    pub has_untrusted: bool,
}

impl Principal {
    /// Returns the person at this machine's command line.
    pub fn person() -> Self {
        Self::local(Actor::named(PERSON), None)
    }

    /// Returns aforge's own guard, which asks remotes about commits and people about what it has put back.
    pub(crate) fn guard() -> Self {
        Self::local(Actor::named("aforge"), None)
    }

    /// Returns a process that has the authority of this machine's user.
    pub fn local(actor: Actor, session: Option<String>) -> Self {
        Self { actor, session, authority: Authority::LocalUser }
    }

    /// Returns the principal's band. This machine's own user has none, and is not limited by one.
    pub fn band(&self) -> Option<Band> {
        match &self.authority {
            Authority::LocalUser => None,
            Authority::Caller { band, .. } => Some(*band),
            Authority::Carried { band, .. } => *band,
        }
    }

    /// Returns the limits that came with work that another agent handed on.
    pub(crate) fn inherited(&self) -> Option<&DelegatedScope> {
        match &self.authority {
            Authority::Caller { inherited, .. } => inherited.as_ref(),
            Authority::LocalUser | Authority::Carried { .. } => None,
        }
    }
}

impl DelegatedScope {
    /// Adds what the sender had read to the receiver's own history.
    pub(crate) fn tighten(&self, state: &mut SessionState) {
        let source = || "the session of the agent that sent this".to_owned();
        if self.is_injected {
            state.injected_by.get_or_insert_with(source);
        }
        if self.has_untrusted {
            state.untrusted_from.get_or_insert_with(source);
        }
        if self.has_private {
            state.private_from.push(source());
        }
    }
}
