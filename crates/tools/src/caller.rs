//! Who is calling a tool, and what that entitles them to ask for.

use std::net::SocketAddr;

use aforge_core::{Actor, Band};
use aforge_engine::{Authority, DelegatedScope, Principal, local_approver, person};
use aforge_federation::CallControl;
use strum::VariantArray;

use crate::ToolError;

/// Someone who calls tools, as the transport has identified them.
#[derive(Clone)]
pub struct Caller {
    pub name: String,
    pub band: Band,
    pub session: Option<String>,
    /// Names the API key or the stdio connection. An anonymous caller has none, and nor has the operator.
    pub identity: Option<String>,
    /// Whether it rests on an API key, which can be withdrawn.
    pub has_key: bool,
    pub is_operator: bool,
    /// Whether it is this machine's user, in the cockpit. That is an operator too.
    pub is_person: bool,
    /// Of the token that it came with, which no token made from that may outlast.
    pub expires: Option<i64>,
    /// The caller's end of the connection, and ours.
    pub ends: Option<[SocketAddr; 2]>,
    /// How it hears of this call's progress, and cancels it.
    pub control: CallControl,
    /// What came with the work, where another agent handed it on.
    pub inherited: Option<DelegatedScope>,
    /// The model and the profile, where the caller is aforge's own agent.
    pub agent: Option<Actor>,
    /// For a step of a plan, the run that began it.
    pub plan: Option<String>,
}

/// Tells whether the API key that a caller came with still counts. A plan can outlast the key that started it.
pub trait KeyCheck: Send + Sync {
    /// Fails if the caller's key has been withdrawn, or its token has expired.
    fn check(&self, caller: &Caller) -> Result<(), ToolError>;
}

/// Returns a random id that begins with `prefix`.
pub fn random_id(prefix: &str) -> Result<String, ToolError> {
    Ok(format!("{prefix}{:016x}", getrandom::u64()?))
}

/// The id ends in the session's band, so that it holds with no token too. That needs no signature, as it only narrows.
pub fn session_id(band: Band) -> Result<String, ToolError> {
    Ok(format!("SEAL-{:013x}{}", getrandom::u64()? >> 12, mark_of(band)))
}

/// Returns the band that a session's id ends in, if it is one of [`session_id`]'s.
pub fn band_of_session(id: &str) -> Option<Band> {
    Band::VARIANTS.iter().copied().find(|band| id.starts_with("SEAL-") && id.ends_with(&mark_of(*band)))
}

fn mark_of(band: Band) -> String {
    format!("ba{}", band as u8)
}

impl Caller {
    pub fn anonymous() -> Self {
        let name = "anonymous".to_owned();
        Self {
            name,
            band: Band::ObserveOnly,
            session: None,
            identity: None,
            has_key: false,
            is_operator: false,
            is_person: false,
            expires: None,
            ends: None,
            control: CallControl::default(),
            inherited: None,
            agent: None,
            plan: None,
        }
    }

    pub fn local(name: &str, band: Band) -> Result<Self, ToolError> {
        let session = Some(session_id(band)?);
        Ok(Self { name: name.to_owned(), band, identity: session.clone(), session, ..Self::anonymous() })
    }

    /// Returns the name and the model under which its requests are recorded.
    pub fn actor(&self) -> Actor {
        self.agent.clone().unwrap_or_else(|| Actor::named(&self.name))
    }

    /// Returns the principal of its requests. A caller of tools never has the local user's unlimited authority.
    pub fn principal(&self) -> Principal {
        let authority =
            Authority::Caller { band: self.band, identity: self.identity.clone(), inherited: self.inherited.clone() };
        Principal { actor: self.actor(), session: self.session.clone(), authority }
    }

    pub fn is_anonymous(&self) -> bool {
        self.identity.is_none() && !self.is_operator
    }

    pub fn oversees(&self) -> bool {
        self.is_operator || self.band == Band::Sovereign
    }

    /// Its id as an approver, and its name for the ledger.
    pub fn approver(&self, channel: &str) -> (String, String) {
        match (self.is_person, self.is_operator) {
            (true, _) => (local_approver(), format!("{}, in the cockpit", person())),
            (_, true) => (self.name.clone(), format!("{} ({channel})", self.name)),
            _ => (format!("actor:{}", self.name), format!("{} ({channel})", self.name)),
        }
    }

    /// Whether it may see a receipt or a ticket of this actor's.
    pub fn sees(&self, actor: &str) -> bool {
        self.oversees() || (self.identity.is_some() && self.name == actor)
    }

    pub fn needs(&self, has_right: bool, right: &str) -> Result<(), ToolError> {
        match (has_right, self.is_anonymous()) {
            (true, _) => Ok(()),
            (_, true) => Err(ToolError::Unauthorized(format!(
                "{right}; send `Authorization: Bearer KEY`, with a key from `aforge actors add`"
            ))),
            _ => Err(ToolError::Forbidden(format!("{right}, and {} is in the {} band", self.name, self.band))),
        }
    }

    pub fn needs_to_act(&self) -> Result<(), ToolError> {
        self.needs(self.band.may_act(), "acting takes the LIMITED_MUTATE band")
    }

    /// Every user of the machine can reach loopback, so with no key only this one may look at its files.
    pub fn needs_to_look(&self) -> Result<(), ToolError> {
        self.needs(!self.is_anonymous() || self.is_this_user(), "looking at another user's files takes a key")
    }

    fn is_this_user(&self) -> bool {
        let Some([theirs, ours]) = self.ends.map(|ends| ends.map(as_in_proc)) else { return false };
        let user = rustix::process::geteuid().as_raw().to_string();
        let tables =
            ["/proc/net/tcp", "/proc/net/tcp6"].map(|table| std::fs::read_to_string(table).unwrap_or_default());
        tables.iter().flat_map(|table| table.lines()).any(|line| {
            let fields: Vec<&str> = line.split_ascii_whitespace().collect();
            // Only an established socket still shows its owner.
            matches!(fields[..], [_, local, remote, "01", _, _, _, owner, ..] if local == theirs && remote == ours && owner == user)
        })
    }
}

fn as_in_proc(address: SocketAddr) -> String {
    let octets = match address {
        SocketAddr::V4(address) => address.ip().octets().to_vec(),
        SocketAddr::V6(address) => address.ip().octets().to_vec(),
    };
    let words: String = octets.as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word))).collect();
    format!("{words}:{:04X}", address.port())
}
