//! One small file that proves a receipt, or that one checkpoint extends another, to anyone with the public key.

use std::collections::{BTreeMap, BTreeSet};

use aforge_core::{Decision, Event, Receipt};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tlog_tiles::record_hash;

use crate::canonical::Canonical;
use crate::entry::is_signed_by;
use crate::ledger::{KEYS, Stored, linked_to, starting_with};
use crate::{Break, Database, Durability, Head, Vault, VaultError};

const PROOF_VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proof {
    aforge_proof: u32,
    /// For a reader with no key of their own.
    pub key: String,
    pub receipt: Option<String>,
    /// Oldest first: the receipt, what it rests on and what came of it, and each change of key.
    entries: Vec<Included>,
    checkpoint: String,
    since: Option<Since>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Included {
    index: u64,
    /// As text, so that its bytes survive any tool that handles the file.
    entry: String,
    inclusion: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Since {
    checkpoint: String,
    consistency: Vec<String>,
}

pub struct Proven {
    pub head: Head,
    pub since: Option<Head>,
    pub receipts: Vec<Receipt>,
    /// How many grants bear the judge's signature, and have the approvals that they need.
    pub grants: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum Unproven {
    #[error("there is no receipt {0}; `aforge log` lists them")]
    Missing(String),
    #[error("more than one receipt begins with {0}; give more of the id")]
    Ambiguous(String),
    #[error("receipt {0} is newer than that checkpoint; leave out --checkpoint")]
    Newer(String),
    #[error("no proof was made: {0}; run `aforge vault verify`")]
    Broken(#[from] Break),
    #[error(transparent)]
    Vault(#[from] VaultError),
}

impl Vault {
    /// A proof is checked before it is given out, so a damaged vault vouches for nothing.
    pub fn prove(&mut self, prefix: Option<&str>, head: &Head, since: Option<&Head>) -> Result<Proof, Unproven> {
        let proof = self.write(Durability::WithNextWrite, |writer| {
            let (database, tree) = (writer.database, &writer.tree);
            if let Some(longer) = [(since, head.size), (Some(head), writer.size())]
                .into_iter()
                .find_map(|(older, found)| Some((older.filter(|older| older.size > found)?.size, found)))
            {
                return Err(Break::Truncated { covered: longer.0, found: longer.1 }.into());
            }
            let own = prefix.map(|prefix| named(database, prefix, head)).transpose()?;
            let receipt = own.as_ref().map(|own| own.receipt.id.clone());
            let stored = own.map(|own| story_of(database, own)).transpose()?.into_iter().flatten();
            let stored = stored.chain(linked_to(database, KEYS, u32::MAX)?);
            let texts: BTreeMap<u64, String> = stored.map(|entry| (entry.seq.cast_unsigned(), entry.text)).collect();
            let entries = texts.into_iter().filter(|(index, _)| *index < head.size).map(|(index, entry)| {
                Ok::<_, VaultError>(Included { index, entry, inclusion: tree.inclusion(index, head.size)? })
            });
            let since = since.map(|since| {
                let consistency = tree.consistency(since.size, head.size)?;
                Ok::<_, VaultError>(Since { checkpoint: since.to_string(), consistency })
            });
            let keys = writer.key.publics();
            let key = keys.into_iter().find(|key| head.is_signed_by_one_of(std::slice::from_ref(key)));
            Ok::<_, Unproven>(Proof {
                aforge_proof: PROOF_VERSION,
                key: key.ok_or(Break::CheckpointSignature)?,
                receipt,
                entries: entries.collect::<Result<_, _>>()?,
                checkpoint: head.to_string(),
                since: since.transpose()?,
            })
        })?;
        Ok(proof.check(&proof.key).map(|_| proof)?)
    }
}

/// A ticket's id stands for the refusal that raised it.
fn named(database: &Database, prefix: &str, head: &Head) -> Result<Stored, Unproven> {
    let mut found = starting_with(database, prefix)?;
    if found.is_empty() && prefix != KEYS {
        found = linked_to(database, prefix, 1)?;
    }
    match found.pop() {
        None => Err(Unproven::Missing(prefix.to_owned())),
        Some(_) if !found.is_empty() => Err(Unproven::Ambiguous(prefix.to_owned())),
        Some(own) if own.seq.cast_unsigned() >= head.size => Err(Unproven::Newer(own.receipt.id)),
        Some(own) => Ok(own),
    }
}

/// The entry, its run's intent and outcomes, and its ticket's first refusal and answers, or those of its plan.
fn story_of(database: &Database, own: Stored) -> Result<Vec<Stored>, VaultError> {
    let run = own.receipt.event.outcome().map_or(own.receipt.id.as_str(), |(run, _)| run).to_owned();
    let mut story = starting_with(database, &run)?;
    story.extend(linked_to(database, &run, u32::MAX)?.into_iter().chain([own]));
    if let Some(plan) = story.iter().find_map(|entry| entry.receipt.event.plan()) {
        story.extend(starting_with(database, plan)?);
    }
    if let Some(ticket) = story.iter().find_map(|entry| entry.receipt.event.ticket()) {
        let about = linked_to(database, ticket, u32::MAX)?.into_iter().enumerate();
        let wanted = about.filter(|(place, entry)| *place == 0 || entry.receipt.event.request().is_none());
        story.extend(wanted.map(|(_, entry)| entry));
    }
    Ok(story)
}

impl Proof {
    /// Whether a file that begins like this is a proof, and not an export.
    pub fn begins(start: &[u8]) -> bool {
        start.utf8_chunks().next().is_some_and(|chunk| {
            chunk.valid().trim_start_matches(['\u{feff}', '{', ' ', '\t', '\r', '\n']).starts_with("\"aforge_proof\"")
        })
    }

    pub fn parse(text: &str) -> Result<Self, Break> {
        let unreadable = |error: serde_json::Error| Break::Proof(format!("it cannot be read: {error}"));
        let value: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(unreadable)?;
        match value.get("aforge_proof") {
            Some(version) if *version == PROOF_VERSION => serde_json::from_value(value).map_err(unreadable),
            _ => Err(Break::Proof("its format is not one that this aforge reads; upgrade aforge".to_owned())),
        }
    }

    /// `key` is the one that signed the checkpoint, or any that the ledger had before.
    pub fn check(&self, key: &str) -> Result<Proven, Break> {
        let head = Head::parse(&self.checkpoint)?;
        let (mut successors, mut signers, mut receipts) = (vec![key.to_owned()], Vec::new(), Vec::new());
        for included in &self.entries {
            let (signer, receipt) = included.open(&head)?;
            if let Event::Retire { successor, .. } = &receipt.event
                && successors.last() == Some(&signer)
            {
                successors.push(successor.clone());
            }
            signers.push(signer);
            receipts.push(receipt);
        }
        if !self.entries.is_sorted_by(|earlier, later| earlier.index < later.index) {
            return Err(Break::Proof("its entries are out of order".to_owned()));
        } else if !head.is_signed_by_one_of(successors.last().map(std::slice::from_ref).unwrap_or_default()) {
            return Err(Break::CheckpointSignature);
        } else if self.receipt.as_ref().is_some_and(|id| receipts.iter().all(|receipt| receipt.id != *id)) {
            return Err(Break::Proof("it does not hold the receipt that it names".to_owned()));
        }
        let since = self.since.as_ref().map(|since| {
            let older = Head::parse(&since.checkpoint)?;
            if !older.is_signed_by_one_of(&[signers, successors].concat()) {
                Err(Break::CheckpointSignature)
            } else if !head.extends((older.size, older.root), &since.consistency) {
                Err(Break::Rewritten { covered: older.size })
            } else {
                Ok(older)
            }
        });
        Ok(Proven { since: since.transpose()?, head, grants: check_grants(&receipts)?, receipts })
    }
}

impl Included {
    /// The entry's signer and its receipt.
    fn open(&self, head: &Head) -> Result<(String, Receipt), Break> {
        let (entry, mut canonical) = (self.index.saturating_add(1), Canonical::default());
        let unreadable = |error: serde_json::Error| Break::Unreadable { entry, cause: error.to_string() };
        canonical.read(self.entry.as_bytes()).map_err(unreadable)?;
        let fields: Value = serde_json::from_slice(&canonical.text).map_err(unreadable)?;
        let signer = fields.get("signer").and_then(Value::as_str).unwrap_or_default().to_owned();
        if !is_signed_by(&fields, &signer) {
            return Err(Break::Changed { entry });
        }
        let is_included = head.includes((self.index, record_hash(&canonical.text)), &self.inclusion);
        if !is_included || fields.get("seq") != Some(&self.index.into()) {
            return Err(Break::Proof(format!("entry {entry} is not in the ledger that the checkpoint covers")));
        }
        Ok((signer, serde_json::from_value(fields).map_err(unreadable)?))
    }
}

fn check_grants(receipts: &[Receipt]) -> Result<usize, Break> {
    let mut checked = 0;
    for (place, receipt) in receipts.iter().enumerate() {
        let (Event::Intent { request, grant, ticket, .. } | Event::Decision { request, grant: Some(grant), ticket }) =
            &receipt.event
        else {
            continue;
        };
        let wrong = |what: &str| Break::Proof(format!("{} {what}", receipt.id));
        let claims = grant.verify_as_recorded(&request.action).map_err(|_| wrong("has no grant from its judge"))?;
        let approvers = receipts.iter().take(place).filter_map(|earlier| match &earlier.event {
            Event::Approve { ticket: answered, approver, subject: Some(subject), .. }
                if Some(answered) == ticket.as_ref() && [&claims.subject, &claims.lease].contains(&subject) =>
            {
                Some(approver)
            }
            _ => None,
        });
        let has_run = matches!(receipt.event, Event::Intent { .. });
        let needs_person = ticket.is_some() || (has_run && claims.verdict.decision() != Decision::Allow);
        // The plan's own grant and approvals are checked in their turn.
        let is_covered = receipts.iter().take(place).any(|earlier| {
            matches!(&earlier.event, Event::Intent { request, grant, ticket: Some(_), .. }
                if receipt.event.plan() == Some(&earlier.id)
                    && grant.verify_as_recorded(&request.action).is_ok_and(|plan| plan.times_covered(claims) > 0))
        });
        if needs_person && !is_covered && approvers.collect::<BTreeSet<_>>().len() < claims.approvers() {
            return Err(wrong("lacks the approvals that its grant needs"));
        }
        checked += 1;
    }
    Ok(checked)
}
