//! The judge's signed word that one exact action may run once.
//!
//! Single use is not a property of the signature: the gate stores each nonce as it spends it.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Digest, EncodeError, Rights, Verdict, canonical_json};

/// Signed along with the claims, so that no other signature by the same key can pass as a grant.
const PURPOSE: &str = "aforge grant v1\n";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claims {
    pub nonce: String,
    pub expires: Timestamp,
    /// Covers the command, its folder, the actor and the session.
    pub action: Digest,
    /// What a person's approval is tied to: the action, what it was found to do, and the rights that follow.
    pub subject: Digest,
    /// What a lease is tied to: the action and its targets, whatever state those are in.
    pub lease: Digest,
    /// What the action was found to do, so that a grant used later can be seen to be stale.
    pub effects: Digest,
    pub policy: Digest,
    pub project: Option<PathBuf>,
    /// A grant whose verdict is a hold counts only together with an approved ticket.
    pub verdict: Verdict,
    pub rights: Rights,
    /// Whether a hold takes two different approvers.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_two: bool,
}

impl Claims {
    pub fn approvers(&self) -> usize {
        if self.needs_two { 2 } else { 1 }
    }

    /// How often an approval of this plan lets that step run.
    pub fn times_covered(&self, step: &Self) -> u32 {
        let applies = self.project == step.project && self.approvers() >= step.approvers();
        let covers = self.rights.steps.iter().filter(|cover| applies && cover.lease == step.lease);
        covers.fold(0, |times, cover| times.saturating_add(cover.times))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    claims: Claims,
    signature: String,
    /// For those who read the ledger. The gate does not believe it.
    #[serde(default)]
    judge: String,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum GrantError {
    #[error("the grant was not signed by this judge; propose the action again")]
    Forged,
    #[error("the grant is for another command, folder, actor or session; propose this action itself")]
    OtherAction,
    #[error("the grant expired at {at}; propose the action again")]
    Expired { at: Timestamp },
}

impl Grant {
    pub fn sign(claims: Claims, key: &SigningKey) -> Result<Self, EncodeError> {
        let signature = key.sign(signed_text(&claims)?.as_bytes());
        let judge = BASE64_STANDARD.encode(key.verifying_key());
        Ok(Self { claims, signature: BASE64_STANDARD.encode(signature.to_bytes()), judge })
    }

    /// The signature covers the claims, so its digest names the whole grant.
    pub fn digest(&self) -> Digest {
        Digest::of_bytes(self.signature.as_bytes())
    }

    /// Checks a grant that the ledger vouches for, by the key that it names, as of when it was recorded.
    pub fn verify_as_recorded(&self, action: &Digest) -> Result<&Claims, GrantError> {
        let key = BASE64_STANDARD.decode(&self.judge).ok().and_then(|key| VerifyingKey::try_from(&key[..]).ok());
        self.verify(&key.ok_or(GrantError::Forged)?, action, Timestamp::MIN)
    }

    pub fn verify(&self, judge: &VerifyingKey, action: &Digest, now: Timestamp) -> Result<&Claims, GrantError> {
        let bytes = BASE64_STANDARD.decode(&self.signature).map_err(|_| GrantError::Forged)?;
        let signature = Signature::from_slice(&bytes).map_err(|_| GrantError::Forged)?;
        let text = signed_text(&self.claims).map_err(|_| GrantError::Forged)?;
        judge.verify_strict(text.as_bytes(), &signature).map_err(|_| GrantError::Forged)?;
        if self.claims.action != *action {
            return Err(GrantError::OtherAction);
        }
        if now >= self.claims.expires {
            return Err(GrantError::Expired { at: self.claims.expires });
        }
        Ok(&self.claims)
    }
}

fn signed_text(claims: &Claims) -> Result<String, EncodeError> {
    Ok(format!("{PURPOSE}{}", canonical_json(claims)?))
}
