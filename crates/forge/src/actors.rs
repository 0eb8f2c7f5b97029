//! The callers that the server knows. Only a digest of each one's API key is kept.

use std::io::Write;
use std::path::PathBuf;

use aforge_core::{Band, Digest, Event};
use aforge_vault::Durability;
use serde::{Deserialize, Serialize};

use crate::controls::person;
use crate::{Forge, ForgeError, read_text};

/// These name callers that have no key.
const RESERVED_NAMES: [&str; 7] = ["anonymous", "operator", "cockpit", "cli", "mcp", "wrap", "federation"];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KnownActor {
    pub name: String,
    pub band: Band,
    pub key: Digest,
}

impl Forge {
    pub fn actors_file(&self) -> PathBuf {
        self.folders.state.join("actors-v1.json")
    }

    pub fn actors(&self) -> Result<Vec<KnownActor>, ForgeError> {
        let file = self.actors_file();
        let text = if file.exists() { read_text(&file)? } else { "[]".to_owned() };
        serde_json::from_str(&text).map_err(|error| ForgeError::read(&file)(error.into()))
    }

    /// Returns the new API key, which replaces any that the actor had.
    pub fn add_actor(&self, name: &str, band: Band) -> Result<String, ForgeError> {
        let is_plain =
            (1..=64).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@".contains(c));
        if !is_plain || RESERVED_NAMES.contains(&name.to_lowercase().as_str()) {
            return Err(ForgeError::ActorName(name.to_owned()));
        }
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).map_err(|error| ForgeError::state(&self.actors_file())(error.into()))?;
        let key = format!("afk_{}", Digest::of_bytes(&secret));
        self.set_actor(name, Some(KnownActor { name: name.to_owned(), band, key: Digest::of_bytes(key.as_bytes()) }))?;
        Ok(key)
    }

    pub fn remove_actor(&self, name: &str) -> Result<(), ForgeError> {
        match self.actors()?.iter().any(|actor| actor.name == name) {
            true => self.set_actor(name, None),
            false => Err(ForgeError::NoSuchActor(name.to_owned())),
        }
    }

    /// The vault's lock keeps two changes from losing each other.
    fn set_actor(&self, name: &str, actor: Option<KnownActor>) -> Result<(), ForgeError> {
        self.vault()?.write(Durability::Now, |writer| {
            writer.append(Event::Actor {
                name: name.to_owned(),
                band: actor.as_ref().map(|actor| actor.band),
                by: person(),
            })?;
            let others = self.actors()?.into_iter().filter(|other| other.name != name);
            let text = serde_json::json!(others.chain(actor).collect::<Vec<_>>()).to_string();
            let replace = || {
                let mut file = tempfile::NamedTempFile::new_in(&self.folders.state)?;
                file.write_all(text.as_bytes()).and_then(|()| file.as_file().sync_all())?;
                Ok(file.persist(self.actors_file()).map(drop)?)
            };
            replace().map_err(ForgeError::state(&self.actors_file()))
        })
    }

    /// Signs session tokens, and nothing else.
    pub fn session_secret(&self) -> Result<[u8; 32], ForgeError> {
        self.folders.create()?;
        Ok(aforge_vault::own_key(&self.folders.state.join("session.key"))?.to_bytes())
    }
}
