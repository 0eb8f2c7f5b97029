//! Asks witnesses to cosign a checkpoint, by the C2SP witness protocol.

use std::time::Duration;

use aforge_core::start_of;
use aforge_vault::{Head, Vault, WitnessKey};

use crate::{Engine, EngineError, http};

const TIMEOUT: Duration = Duration::from_secs(10);
/// Each try but the last can find that another process has just moved the witness on.
const MAX_TRIES: usize = 4;
const MAX_REPLY_BYTES: u64 = 64 << 10;

/// A witness that can be asked to cosign this ledger's checkpoints.
#[derive(Clone)]
pub struct KnownWitness {
    /// The witness's address.
    pub url: String,
    /// The witness's public key. Without one, whatever signatures it gives are kept unchecked.
    pub key: Option<WitnessKey>,
}

/// The reason that a witness did not cosign a checkpoint.
#[derive(Debug, thiserror::Error)]
pub enum NotCosigned {
    #[error("the witness at {url} has cosigned {seen} entries, and this ledger has {size}: it was rolled back")]
    RolledBack { url: String, seen: u64, size: u64 },
    #[error("the witness at {url} has cosigned {seen} entries that are not this ledger's first: it was rewritten")]
    Forked { url: String, seen: u64 },
    #[error("the witness at {url} did not cosign: {cause}")]
    Unavailable { url: String, cause: String },
}

impl NotCosigned {
    /// Says whether the witness's answer shows that the ledger was rolled back or rewritten.
    pub fn shows_tampering(&self) -> bool {
        !matches!(self, Self::Unavailable { .. })
    }
}

impl Engine {
    /// Returns the witnesses that the user's own settings name.
    pub fn witnesses(&self) -> Result<Vec<KnownWitness>, EngineError> {
        let mut known = Vec::new();
        for witness in self.oversight()?.witnesses {
            let key = witness.key.parse().map_err(|cause| EngineError::Channel(format!("in [[witness]], {cause}")))?;
            known.push(KnownWitness { url: witness.url, key: Some(key) });
        }
        Ok(known)
    }
}

impl KnownWitness {
    /// Adds this witness's cosignature to the checkpoint.
    pub fn cosign(&self, vault: &mut Vault, head: &mut Head) -> Result<(), NotCosigned> {
        let url = self.url.trim().trim_end_matches('/').to_owned();
        let mut old = 0;
        let unavailable = |cause: String| NotCosigned::Unavailable { url: url.clone(), cause };
        for _ in 0..MAX_TRIES {
            let proof = vault.consistency(old, head.size).map_err(|error| unavailable(error.to_string()))?;
            let request =
                format!("old {old}\n{}\n{head}", proof.iter().map(|hash| format!("{hash}\n")).collect::<String>());
            let (status, reply) =
                post(&format!("{url}/add-checkpoint"), &request).map_err(|error| unavailable(error.to_string()))?;
            let size = vault.size().map_err(|error| unavailable(error.to_string()))?.cast_unsigned();
            match (status, reply.trim().parse::<u64>()) {
                (200, _) => {
                    let cosigned = head.clone().with_signatures(&reply);
                    let is_signed = match &self.key {
                        Some(key) => cosigned.cosigned_by(key).is_some(),
                        None => reply.starts_with("— "),
                    };
                    if !is_signed {
                        return Err(unavailable("its answer is not signed with its key".to_owned()));
                    }
                    *head = cosigned;
                    return Ok(());
                }
                (409, Ok(seen)) if seen > size => return Err(NotCosigned::RolledBack { url, seen, size }),
                (409, Ok(seen)) if seen > head.size => {
                    return Err(unavailable("it has just cosigned a newer checkpoint; try again".to_owned()));
                }
                (409, Ok(seen)) if seen != old => old = seen,
                (409 | 422, _) => return Err(NotCosigned::Forked { url, seen: old }),
                _ => return Err(unavailable(format!("it answered {status}: {}", start_of(reply.trim(), 200)))),
            }
        }
        Err(unavailable("it kept moving on; try again".to_owned()))
    }
}

fn post(url: &str, request: &str) -> Result<(u16, String), ureq::Error> {
    let mut response = http::client_for(url, TIMEOUT).post(url).send(request)?;
    Ok((response.status().as_u16(), response.body_mut().with_config().limit(MAX_REPLY_BYTES).read_to_string()?))
}
