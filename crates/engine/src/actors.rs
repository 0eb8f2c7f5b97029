//! The callers that the server knows. Only a digest of each one's API key is kept.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use aforge_core::{Band, Digest, Event};
use aforge_vault::{Durability, KnownActor, VaultError};

use crate::controls::person;
use crate::team::local_note;
use crate::text_file::{read_json, replace_json};
use crate::{Engine, EngineError};

/// These name callers that have no key.
const RESERVED_NAMES: [&str; 7] = ["anonymous", "operator", "cockpit", "cli", "mcp", "wrap", "federation"];

/// Tells one state of the keys from the next.
pub type ActorsVersion = Option<(u64, i64, i64)>;

impl Engine {
    fn actors_file(&self) -> PathBuf {
        self.folders.state.join("actors-v1.json")
    }

    pub fn actors_version(&self) -> Result<ActorsVersion, EngineError> {
        Ok(match self.database {
            Some(_) => Some(self.vault()?.actors_version()?).map(|(keys, last)| (keys as u64, last, 0)),
            None => self.actors_file().metadata().ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec())),
        })
    }

    /// Servers that share a ledger share these too.
    pub fn actors(&self) -> Result<Vec<KnownActor>, EngineError> {
        match self.database {
            Some(_) => Ok(self.vault()?.actors()?),
            None => match read_json(&self.actors_file())? {
                None if self.has_lost_its_vault() => Err(VaultError::Moved.into()),
                found => Ok(found.unwrap_or_default()),
            },
        }
    }

    /// Puts the keys in this machine's file on the shared ledger, and then takes the file away.
    pub fn share_actors(&self) -> Result<(), EngineError> {
        let own = self.unshared().actors()?;
        own.iter().try_for_each(|actor| self.set_actor(&actor.name, Some(actor.clone())))?;
        let file = self.actors_file();
        if own.is_empty() { Ok(()) } else { std::fs::remove_file(&file).map_err(EngineError::state(&file)) }
    }

    /// Returns the new API key, which replaces any that the actor had.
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

    pub fn remove_actor(&self, name: &str) -> Result<(), EngineError> {
        match self.actors()?.iter().any(|actor| actor.name == name) {
            true => self.set_actor(name, None),
            false => Err(EngineError::NoSuchActor(name.to_owned())),
        }
    }

    /// The vault's lock keeps two changes from losing each other.
    fn set_actor(&self, name: &str, actor: Option<KnownActor>) -> Result<(), EngineError> {
        let (is_shared, band) = (self.database.is_some(), actor.as_ref().map(|actor| actor.band));
        let key = actor.as_ref().filter(|_| is_shared).map(|actor| actor.key.clone());
        self.vault()?.write(Durability::Now, |writer| {
            writer.append(match self.joined {
                // Such a key opens only this machine's server.
                Some(_) => local_note("actors", &format!("{} the key of {name}", band.map_or("withdrew", |_| "made"))),
                None => Event::Actor { name: name.to_owned(), band, key, by: person() },
            })?;
            if is_shared {
                return Ok(());
            }
            let others = self.actors()?.into_iter().filter(|other| other.name != name);
            replace_json(&self.actors_file(), &others.chain(actor).collect::<Vec<_>>())
        })
    }

    /// Signs session tokens, and nothing else.
    pub fn session_secret(&self) -> Result<[u8; 32], EngineError> {
        self.folders.create()?;
        Ok(aforge_vault::own_key(&self.folders.state.join("session.key"))?.to_bytes())
    }
}
