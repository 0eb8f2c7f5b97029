//! The callers that the server knows. Only a digest of each one's API key is kept.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use aforge_core::{Band, Digest, Event};
use aforge_vault::{Durability, KnownActor, VaultError};

use crate::controls::person;
use crate::team::local_note;
use crate::text_file::{read_json, replace_json};
use crate::{Engine, EngineError};

/// The names that aforge gives to callers that have no key.
const RESERVED_NAMES: [&str; 8] = ["aforge", "anonymous", "operator", "cockpit", "cli", "mcp", "wrap", "federation"];

/// A value that changes whenever the API keys do. Only its equality with an earlier value has a meaning.
pub type ActorsVersion = Option<(u64, i64, i64)>;

impl Engine {
    fn actors_file(&self) -> PathBuf {
        self.folders.state.join("actors-v1.json")
    }

    /// Returns the version of the API keys, so that a server can tell when to read them again.
    pub fn actors_version(&self) -> Result<ActorsVersion, EngineError> {
        if self.database.is_some() {
            let (keys, last) = self.vault()?.actors_version()?;
            return Ok(Some((keys as u64, last, 0)));
        }
        let Ok(file) = self.actors_file().metadata() else {
            return Ok(None);
        };
        Ok(Some((file.ino(), file.ctime(), file.ctime_nsec())))
    }

    /// Returns the actors that have an API key. Servers that share a ledger share their actors too.
    pub fn actors(&self) -> Result<Vec<KnownActor>, EngineError> {
        if self.database.is_some() {
            return Ok(self.vault()?.actors()?);
        }
        if !self.actors_file().exists() && self.has_lost_its_vault() {
            return Err(VaultError::Moved.into());
        }
        // A server with the database would never see a key in this machine's file.
        if self.shared_vault_mark().exists() && !self.opens_moved_vault && self.joined.is_none() {
            return Err(EngineError::VaultIsShared(self.shared_vault_mark()));
        }
        Ok(read_json(&self.actors_file())?.unwrap_or_default())
    }

    /// Puts the keys in this machine's file on the shared ledger, and then takes the file away.
    pub fn share_actors(&self) -> Result<(), EngineError> {
        let own = self.unshared().actors()?;
        if own.is_empty() {
            return Ok(());
        }
        for actor in &own {
            self.set_actor(&actor.name, Some(actor.clone()))?;
        }
        let file = self.actors_file();
        std::fs::remove_file(&file).map_err(EngineError::state(&file))
    }

    /// Makes and returns a new API key for an actor, which replaces any key that the actor had.
    pub fn add_actor(&self, name: &str, band: Band) -> Result<String, EngineError> {
        let is_plain =
            (1..=64).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@".contains(c));
        if !is_plain || RESERVED_NAMES.contains(&name.to_lowercase().as_str()) {
            return Err(EngineError::ActorName(name.to_owned()));
        }
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).map_err(|error| EngineError::state(&self.actors_file())(error.into()))?;
        let key = format!("afk_{}", Digest::of_bytes(&secret));
        self.set_actor(name, Some(KnownActor { name: name.to_owned(), band, key: Digest::of_bytes(key.as_bytes()) }))?;
        Ok(key)
    }

    /// Withdraws an actor's API key.
    pub fn remove_actor(&self, name: &str) -> Result<(), EngineError> {
        if !self.actors()?.iter().any(|actor| actor.name == name) {
            return Err(EngineError::NoSuchActor(name.to_owned()));
        }
        self.set_actor(name, None)
    }

    /// Records an actor's new key, or with `None` its removal. The vault's lock keeps two changes from losing each
    /// other.
    fn set_actor(&self, name: &str, actor: Option<KnownActor>) -> Result<(), EngineError> {
        let is_shared = self.database.is_some();
        let band = actor.as_ref().map(|actor| actor.band);
        let key = if is_shared { actor.as_ref().map(|actor| actor.key.clone()) } else { None };
        self.vault()?.write(Durability::Now, |writer| {
            let event = if self.joined.is_some() {
                // A member's key opens only this machine's server.
                let verb = if band.is_some() { "made" } else { "withdrew" };
                local_note("actors", &format!("{verb} the key of {name}"))
            } else {
                Event::Actor { name: name.to_owned(), band, key, by: person() }
            };
            writer.append(event)?;
            if is_shared {
                return Ok(());
            }
            let mut actors = self.actors()?;
            actors.retain(|other| other.name != name);
            actors.extend(actor);
            replace_json(&self.actors_file(), &actors)
        })
    }

    /// Returns the key that signs session tokens, and nothing else. The first call makes it.
    pub fn session_secret(&self) -> Result<[u8; 32], EngineError> {
        self.folders.create()?;
        Ok(aforge_vault::own_key(&self.folders.state.join("session.key"))?.to_bytes())
    }
}
