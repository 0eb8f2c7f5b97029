//! Who is calling: API keys, the operator's token, and signed session tokens.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use aforge_core::{Band, Digest};
use aforge_engine::{ActorsVersion, Engine, SESSION_TTL, SHARED_READING_TTL};
use aforge_tools::{Caller, KeyCheck, ToolError, band_of_session, random_id};
use aforge_vault::KnownActor;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use hmac::{Hmac, Mac};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const TOKEN_PREFIX: &str = "act_v1.";
const COCKPIT_PREFIX: &str = "afc_";
const MIN_OPERATOR_TOKEN_LEN: usize = 8;

#[derive(Default, Deserialize, JsonSchema)]
pub(crate) struct SessionArguments {
    /// From arif_init. Receipts carry it.
    pub session_id: Option<String>,
    /// From arif_init. It stands in for the API key, with the session's band.
    pub session_token: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SessionClaims {
    act_v: u8,
    sid: String,
    actor: String,
    auth: Band,
    iat: i64,
    exp: i64,
    kid: Option<String>,
}

#[derive(Default)]
struct Actors {
    all: Vec<KnownActor>,
    version: ActorsVersion,
    asked: Option<Instant>,
}

pub(crate) struct Keys {
    engine: Engine,
    signer: Hmac<sha2::Sha256>,
    operator: Option<Digest>,
    actors: Mutex<Actors>,
    /// The cockpit's sessions, and when each ends. They die with this process, whose port another may take.
    people: Mutex<Vec<(Digest, Timestamp)>>,
}

fn identity_of(actor: &KnownActor) -> String {
    actor.key.as_str().chars().take(16).collect()
}

fn caller_with_key(actor: KnownActor) -> Caller {
    Caller {
        identity: Some(identity_of(&actor)),
        has_key: true,
        name: actor.name,
        band: actor.band,
        ..Caller::anonymous()
    }
}

impl KeyCheck for Keys {
    fn check(&self, caller: &Caller) -> Result<(), ToolError> {
        self.still_known(caller.identity.as_deref(), caller.band, caller.expires).map(drop)
    }
}

impl Keys {
    pub(crate) fn load(engine: &Engine) -> Result<Self, ToolError> {
        let token = std::env::var("OPERATOR_API_TOKEN").unwrap_or_default();
        let operator = match token.trim() {
            "" => None,
            token if token.len() >= MIN_OPERATOR_TOKEN_LEN => Some(Digest::of_bytes(token.as_bytes())),
            _ => {
                return Err(ToolError::Invalid(format!(
                    "OPERATOR_API_TOKEN is easy to guess; give it {MIN_OPERATOR_TOKEN_LEN} characters or more"
                )));
            }
        };
        let signer =
            Hmac::new_from_slice(&engine.session_secret()?).map_err(|error| ToolError::Internal(error.to_string()))?;
        Ok(Self { engine: engine.clone(), signer, operator, actors: Mutex::default(), people: Mutex::default() })
    }

    pub(crate) fn exist(&self) -> Result<bool, ToolError> {
        Ok(self.operator.is_some() || self.actor(|_| true)?.is_some())
    }

    /// A key that is added counts from the next request. So does its withdrawal, or with a database within a moment.
    fn actor(&self, is_wanted: impl Fn(&KnownActor) -> bool) -> Result<Option<KnownActor>, ToolError> {
        match self.remembered(SHARED_READING_TTL, &is_wanted) {
            None => self.current_actor(is_wanted),
            remembered => Ok(remembered),
        }
    }

    fn current_actor(&self, is_wanted: impl Fn(&KnownActor) -> bool) -> Result<Option<KnownActor>, ToolError> {
        // No lock is held while the database is asked.
        let (asked, version) = (Instant::now(), self.engine.actors_version()?);
        let is_changed = self.known().version != version;
        let changed = is_changed.then(|| self.engine.actors()).transpose()?;
        let mut known = self.known();
        if known.asked <= Some(asked) {
            known.asked = Some(asked);
            changed.into_iter().for_each(|all| (known.all, known.version) = (all, version));
        }
        Ok(known.all.iter().find(|actor| is_wanted(actor)).cloned())
    }

    fn known(&self) -> MutexGuard<'_, Actors> {
        self.actors.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn remembered(&self, within: Duration, is_wanted: impl Fn(&KnownActor) -> bool) -> Option<KnownActor> {
        let known = self.known();
        let is_fresh = self.engine.database.is_some() && known.asked.is_some_and(|it| it.elapsed() < within);
        known.all.iter().find(|actor| is_fresh && is_wanted(actor)).cloned()
    }

    /// What [`Self::bearer`] would say, unless that takes a database whose last answer is older than `within`.
    pub(crate) fn at_hand(&self, token: &str, within: Duration) -> Option<Result<Caller, ToolError>> {
        let digest = Digest::of_bytes(token.as_bytes());
        if self.engine.database.is_none()
            || token.starts_with(COCKPIT_PREFIX)
            || self.operator.as_ref() == Some(&digest)
        {
            return Some(self.bearer(token));
        }
        self.remembered(within, |actor| actor.key == digest).map(|actor| Ok(caller_with_key(actor)))
    }

    pub(crate) fn bearer(&self, token: &str) -> Result<Caller, ToolError> {
        // Only digests are compared, so the time taken says nothing of a key.
        let digest = Digest::of_bytes(token.as_bytes());
        if token.starts_with(TOKEN_PREFIX) {
            self.resumed(Caller::anonymous(), token)
        } else if token.starts_with(COCKPIT_PREFIX) {
            let people = self.people.lock().unwrap_or_else(PoisonError::into_inner);
            let is_live = people.iter().any(|(known, end)| *known == digest && Timestamp::now() < *end);
            let person =
                Caller { name: "cockpit".to_owned(), is_operator: true, is_person: true, ..Caller::anonymous() };
            is_live
                .then_some(person)
                .ok_or(ToolError::Unauthorized("this session has ended; run `aforge open`".to_owned()))
        } else if self.operator.as_ref() == Some(&digest) {
            Ok(Caller { name: "operator".to_owned(), is_operator: true, ..Caller::anonymous() })
        } else {
            let unknown =
                || ToolError::Unauthorized("that key is not known here; `aforge actors add` makes one".to_owned());
            self.actor(|actor| actor.key == digest)?.map(caller_with_key).ok_or_else(unknown)
        }
    }

    /// Returns the token of a new session in the cockpit.
    pub(crate) fn admit_person(&self) -> Result<String, ToolError> {
        let (token, now) = (random_id(&random_id(&random_id(COCKPIT_PREFIX)?)?)?, Timestamp::now());
        let mut people = self.people.lock().unwrap_or_else(PoisonError::into_inner);
        people.retain(|(_, end)| now < *end);
        people.push((Digest::of_bytes(token.as_bytes()), now.saturating_add(SESSION_TTL).unwrap_or(now)));
        Ok(token)
    }

    /// The caller of work that was stored, unless its key has been withdrawn or its token has expired since.
    pub(crate) fn still_known(
        &self,
        identity: Option<&str>,
        band: Band,
        expires: Option<i64>,
    ) -> Result<Caller, ToolError> {
        let actor = self.current_actor(|actor| identity == Some(&identity_of(actor)))?;
        let actor = actor.filter(|_| expires.is_none_or(|expires| expires >= Timestamp::now().as_second()));
        let actor = actor
            .ok_or(ToolError::Unauthorized("the key or the token that asked for this no longer counts".to_owned()))?;
        Ok(Caller { band: actor.band.narrowed_to(band), expires, ..caller_with_key(actor) })
    }

    pub(crate) fn in_session(&self, caller: Caller, arguments: SessionArguments) -> Result<Caller, ToolError> {
        let [id, token] =
            [arguments.session_id, arguments.session_token].map(|text| text.filter(|text| !text.is_empty()));
        match (token.map(|token| self.resumed(caller.clone(), &token)).transpose()?, id) {
            (Some(resumed), Some(id)) if resumed.session.as_ref() != Some(&id) => Err(ToolError::Unauthorized(
                "the session_token is for another session than session_id names".to_owned(),
            )),
            (Some(resumed), _) => Ok(resumed),
            (None, Some(id)) if id.len() > 128 || !id.chars().all(|c| c.is_ascii_graphic()) => {
                Err(ToolError::Invalid("session_id is not one that arif_init gives".to_owned()))
            }
            (None, Some(id)) => {
                let marked = band_of_session(&id);
                Ok(Caller { band: caller.band.narrowed_to(marked.unwrap_or(caller.band)), session: Some(id), ..caller })
            }
            (None, None) => Ok(caller),
        }
    }

    pub(crate) fn token_for(&self, caller: &Caller) -> Result<(String, SessionClaims), ToolError> {
        let now = Timestamp::now().as_second();
        let claims = SessionClaims {
            act_v: 1,
            sid: caller.session.clone().unwrap_or_default(),
            actor: caller.name.clone(),
            auth: caller.band,
            iat: now,
            exp: caller.expires.unwrap_or(now + SESSION_TTL.as_secs()),
            kid: caller.identity.clone(),
        };
        let payload = BASE64_URL_SAFE_NO_PAD.encode(aforge_core::canonical_json(&claims)?);
        Ok((format!("{TOKEN_PREFIX}{payload}.{}", self.signature(&payload)), claims))
    }

    fn signature(&self, payload: &str) -> String {
        format!("{:x}", self.signer.clone().chain_update(payload).finalize().into_bytes())
    }

    fn resumed(&self, caller: Caller, token: &str) -> Result<Caller, ToolError> {
        let refuse = |why: &str| ToolError::Unauthorized(format!("the session_token {why}; call arif_init again"));
        let is_signed = |(payload, signature): &(&str, &str)| {
            Digest::of_bytes(signature.as_bytes()) == Digest::of_bytes(self.signature(payload).as_bytes())
        };
        let signed = token.strip_prefix(TOKEN_PREFIX).and_then(|rest| rest.split_once('.')).filter(is_signed);
        let claims =
            signed.and_then(|(payload, _)| serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(payload).ok()?).ok());
        let claims: SessionClaims = claims.ok_or_else(|| refuse("was not signed here"))?;
        let (session, caller) = (Some(claims.sid), Caller { expires: Some(claims.exp), ..caller });
        if claims.exp < Timestamp::now().as_second() {
            Err(refuse("has expired"))
        } else if claims.kid == caller.identity {
            Ok(Caller { band: caller.band.narrowed_to(claims.auth), session, ..caller })
        } else if !caller.is_anonymous() {
            Err(refuse("is another caller's"))
        } else {
            let actor = self
                .actor(|actor| claims.kid == Some(identity_of(actor)))?
                .ok_or_else(|| refuse("rests on a key that is gone"))?;
            Ok(Caller { name: actor.name, band: claims.auth, session, identity: claims.kid, has_key: true, ..caller })
        }
    }
}
