//! One small file that proves a receipt, or that one checkpoint extends another, to anyone with the public key.

use std::collections::{BTreeMap, BTreeSet};

use aforge_core::{Claims, Decision, Event, Receipt};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tlog_tiles::record_hash;

use crate::canonical::Canonical;
use crate::entry::is_signed_by;
use crate::ledger::{KEYS, StoredEntry, linked_to, starting_with};
use crate::{Break, Database, Durability, Head, Vault, VaultError, Writer};

const PROOF_VERSION: u32 = 1;

/// The contents of a proof file. Nothing in it can be believed until [`Proof::check`] has passed.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proof {
    aforge_proof: u32,
    /// The key that signed the checkpoint, for a reader who has no copy of the ledger's key.
    pub key: String,
    /// The id of the receipt that is proved, if there is one.
    pub receipt: Option<String>,
    /// The entries are the receipt, what it rests on, what came of it, and each change of key, oldest first.
    entries: Vec<IncludedEntry>,
    checkpoint: String,
    since: Option<OlderCheckpoint>,
}

/// An entry, with the hashes which prove that the checkpoint covers it.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct IncludedEntry {
    index: u64,
    /// The entry is kept as text, so that its bytes survive any tool that handles the file.
    entry: String,
    inclusion: Vec<String>,
}

/// An older checkpoint, with the hashes which prove that the newer one extends it.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct OlderCheckpoint {
    checkpoint: String,
    consistency: Vec<String>,
}

/// What a proof has been found to show.
pub struct Proven {
    pub head: Head,
    /// An older checkpoint that `head` extends.
    pub since: Option<Head>,
    pub receipts: Vec<Receipt>,
    /// How many grants bear the judge's signature, and have the approvals that they need.
    pub grants: usize,
}

/// The reason why no proof was made.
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
    /// Makes a proof that `head` covers the receipt whose id begins with `prefix`, and that `head` extends `since`.
    ///
    /// A proof is checked before it is given out, so a damaged vault vouches for nothing.
    pub fn prove(&mut self, prefix: Option<&str>, head: &Head, since: Option<&Head>) -> Result<Proof, Unproven> {
        let proof = self.write(Durability::WithNextWrite, |writer| build_proof(writer, prefix, head, since))?;
        proof.check(&proof.key)?;
        Ok(proof)
    }
}

fn build_proof(
    writer: &Writer<'_>,
    prefix: Option<&str>,
    head: &Head,
    since: Option<&Head>,
) -> Result<Proof, Unproven> {
    if let Some(since) = since
        && since.size > head.size
    {
        return Err(Break::Truncated { covered: since.size, found: head.size }.into());
    }
    if head.size > writer.size() {
        return Err(Break::Truncated { covered: head.size, found: writer.size() }.into());
    }

    let mut receipt = None;
    let mut stored = Vec::new();
    if let Some(prefix) = prefix {
        let entry = find_entry(writer.database, prefix, head)?;
        receipt = Some(entry.receipt.id.clone());
        stored = related_entries(writer.database, entry)?;
    }
    stored.extend(linked_to(writer.database, KEYS, u32::MAX)?);

    let keys = writer.key.verifier_keys();
    let Some(key) = keys.into_iter().find(|key| head.is_signed_by_one_of(std::slice::from_ref(key))) else {
        return Err(Break::CheckpointSignature.into());
    };

    // The map puts the entries in order and drops those that were found twice.
    let texts: BTreeMap<u64, String> =
        stored.into_iter().map(|entry| (entry.seq.cast_unsigned(), entry.text)).collect();
    let mut entries = Vec::new();
    for (index, entry) in texts {
        if index < head.size {
            entries.push(IncludedEntry { index, entry, inclusion: writer.tree.inclusion(index, head.size)? });
        }
    }
    let since = match since {
        Some(older) => {
            let consistency = writer.tree.consistency(older.size, head.size)?;
            Some(OlderCheckpoint { checkpoint: older.to_string(), consistency })
        }
        None => None,
    };
    Ok(Proof { aforge_proof: PROOF_VERSION, key, receipt, entries, checkpoint: head.to_string(), since })
}

/// Finds the one entry whose id begins with `prefix`. A ticket's id stands for the refusal that raised the ticket.
fn find_entry(database: &Database, prefix: &str, head: &Head) -> Result<StoredEntry, Unproven> {
    let mut found = starting_with(database, prefix)?;
    if found.is_empty() && prefix != KEYS {
        found = linked_to(database, prefix, 1)?;
    }
    let Some(entry) = found.pop() else {
        return Err(Unproven::Missing(prefix.to_owned()));
    };
    if !found.is_empty() {
        return Err(Unproven::Ambiguous(prefix.to_owned()));
    }
    if entry.seq.cast_unsigned() >= head.size {
        return Err(Unproven::Newer(entry.receipt.id));
    }
    Ok(entry)
}

/// Returns `entry`, its run's intent and outcomes, and the first refusal and the answers of its ticket or its plan's.
fn related_entries(database: &Database, entry: StoredEntry) -> Result<Vec<StoredEntry>, VaultError> {
    let run = match entry.receipt.event.outcome() {
        Some((run, _)) => run,
        None => &entry.receipt.id,
    };
    let mut related = starting_with(database, run)?;
    related.extend(linked_to(database, run, u32::MAX)?);
    related.push(entry);
    if let Some(plan) = related.iter().find_map(|entry| entry.receipt.event.plan()) {
        related.extend(starting_with(database, plan)?);
    }
    if let Some(ticket) = related.iter().find_map(|entry| entry.receipt.event.ticket()) {
        let linked = linked_to(database, ticket, u32::MAX)?;
        for (index, entry) in linked.into_iter().enumerate() {
            if index == 0 || entry.receipt.event.request().is_none() {
                related.push(entry);
            }
        }
    }
    Ok(related)
}

impl Proof {
    /// Returns whether a file that begins with `start` is a proof, and not an export.
    pub fn begins(start: &[u8]) -> bool {
        let Some(chunk) = start.utf8_chunks().next() else {
            return false;
        };
        let text = chunk.valid().trim_start_matches(['\u{feff}', '{', ' ', '\t', '\r', '\n']);
        text.starts_with("\"aforge_proof\"")
    }

    /// Parses the text of a proof file, without checking the proof.
    pub fn parse(text: &str) -> Result<Self, Break> {
        let unreadable = |error: serde_json::Error| Break::Proof(format!("it cannot be read: {error}"));
        let value: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(unreadable)?;
        if value.get("aforge_proof").is_none_or(|version| *version != PROOF_VERSION) {
            return Err(Break::Proof("its format is not one that this aforge reads; upgrade aforge".to_owned()));
        }
        serde_json::from_value(value).map_err(unreadable)
    }

    /// Checks every signature, hash and grant in the proof. `key` is the key that signed the checkpoint, or any that
    /// the ledger had before.
    pub fn check(&self, key: &str) -> Result<Proven, Break> {
        let head = Head::parse(&self.checkpoint)?;
        let mut successors = vec![key.to_owned()];
        let mut signers = Vec::new();
        let mut receipts = Vec::new();
        for included in &self.entries {
            let (signer, receipt) = included.check(&head)?;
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
        }
        let newest_key = successors.last().map(std::slice::from_ref).unwrap_or_default();
        if !head.is_signed_by_one_of(newest_key) {
            return Err(Break::CheckpointSignature);
        }
        if let Some(id) = &self.receipt
            && !receipts.iter().any(|receipt| receipt.id == *id)
        {
            return Err(Break::Proof("it does not hold the receipt that it names".to_owned()));
        }
        let since = match &self.since {
            Some(since) => Some(since.check(&head, &[signers, successors].concat())?),
            None => None,
        };
        let grants = check_grants(&receipts)?;
        Ok(Proven { head, since, receipts, grants })
    }
}

impl OlderCheckpoint {
    /// Returns the older checkpoint, if one of `keys` signed it and `head` extends it.
    fn check(&self, head: &Head, keys: &[String]) -> Result<Head, Break> {
        let older = Head::parse(&self.checkpoint)?;
        if !older.is_signed_by_one_of(keys) {
            return Err(Break::CheckpointSignature);
        }
        if !head.extends(older.size, older.root, &self.consistency) {
            return Err(Break::Rewritten { covered: older.size });
        }
        Ok(older)
    }
}

impl IncludedEntry {
    /// Checks the entry's signature and its place under `head`, and returns its signer and its receipt.
    fn check(&self, head: &Head) -> Result<(String, Receipt), Break> {
        let entry = self.index.saturating_add(1);
        let mut canonical = Canonical::default();
        let unreadable = |error: serde_json::Error| Break::Unreadable { entry, cause: error.to_string() };
        canonical.read(self.entry.as_bytes()).map_err(unreadable)?;
        let fields: Value = serde_json::from_slice(&canonical.text).map_err(unreadable)?;
        let signer = fields.get("signer").and_then(Value::as_str).unwrap_or_default().to_owned();
        if !is_signed_by(&fields, &signer) {
            return Err(Break::Changed { entry });
        }
        let is_included = head.includes(self.index, record_hash(&canonical.text), &self.inclusion);
        if !is_included || fields.get("seq") != Some(&self.index.into()) {
            return Err(Break::Proof(format!("entry {entry} is not in the ledger that the checkpoint covers")));
        }
        Ok((signer, serde_json::from_value(fields).map_err(unreadable)?))
    }
}

/// Checks that each grant has its judge's signature and the approvals that it needs, and returns the number of grants.
fn check_grants(receipts: &[Receipt]) -> Result<usize, Break> {
    let mut checked = 0;
    for (index, receipt) in receipts.iter().enumerate() {
        let (Event::Intent { request, grant, ticket, .. } | Event::Decision { request, grant: Some(grant), ticket }) =
            &receipt.event
        else {
            continue;
        };
        let Ok(claims) = grant.verify_as_recorded(&request.action) else {
            return Err(Break::Proof(format!("{} has no grant from its judge", receipt.id)));
        };
        let earlier = receipts.get(..index).unwrap_or_default();
        let has_run = matches!(receipt.event, Event::Intent { .. });
        let needs_person = ticket.is_some() || (has_run && claims.verdict.decision() != Decision::Allow);
        if needs_person
            && !is_covered_by_plan(earlier, receipt, claims)
            && count_approvers(earlier, ticket.as_deref(), claims) < claims.approvers()
        {
            return Err(Break::Proof(format!("{} lacks the approvals that its grant needs", receipt.id)));
        }
        checked += 1;
    }
    Ok(checked)
}

/// Returns whether `step` belongs to an earlier plan whose approval covers it. The plan's own grant and approvals are
/// checked in their turn.
fn is_covered_by_plan(earlier: &[Receipt], step: &Receipt, claims: &Claims) -> bool {
    let Some(plan_id) = step.event.plan() else {
        return false;
    };
    for receipt in earlier {
        if receipt.id != plan_id {
            continue;
        }
        let Event::Intent { request, grant, ticket: Some(_), .. } = &receipt.event else {
            continue;
        };
        if let Ok(plan) = grant.verify_as_recorded(&request.action)
            && plan.times_covered(claims) > 0
        {
            return true;
        }
    }
    false
}

/// Counts the different people who approved `ticket` for the subject or the lease in `claims`.
fn count_approvers(earlier: &[Receipt], ticket: Option<&str>, claims: &Claims) -> usize {
    let mut approvers = BTreeSet::new();
    for receipt in earlier {
        let Event::Approve { ticket: answered, approver, subject: Some(subject), .. } = &receipt.event else {
            continue;
        };
        let is_for_grant = *subject == claims.subject || *subject == claims.lease;
        if ticket == Some(answered.as_str()) && is_for_grant {
            approvers.insert(approver);
        }
    }
    approvers.len()
}
