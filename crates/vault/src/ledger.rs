//! Appending receipts and reading them back.

use aforge_core::{Event, Receipt};
use jiff::Timestamp;
use tlog_tiles::record_hash;

use crate::entry::{LedgerKey, is_signed_by};
use crate::store::{LedgerEnd, as_id, position_after};
use crate::{Cell, Database, Durability, Head, Query, Vault, VaultError, Verified, Writer, cells};

/// The entries that retire a key are linked to this name.
pub(crate) const KEYS: &str = "keys";
/// The entries that begin or end a halt are linked to this name.
const HALTS: &str = "halts";
/// The entries that give or withdraw an API key are linked to this name.
pub(crate) const ACTORS: &str = "actors";
const PAGE_SIZE: i64 = 256;

/// An entry as it is stored.
pub(crate) struct StoredEntry {
    pub seq: i64,
    pub text: String,
    pub receipt: Receipt,
}

impl StoredEntry {
    /// Returns whether any key that the ledger has had signed this entry.
    pub(crate) fn is_signed_by(&self, key: &LedgerKey) -> bool {
        let Ok(fields) = serde_json::from_str(&self.text) else {
            return false;
        };
        key.verifier_keys().iter().any(|public| is_signed_by(&fields, public))
    }
}

impl Writer<'_> {
    /// Signs `event` and appends it to the ledger. With a team, the team's server does that at once.
    pub fn append(&self, event: Event) -> Result<Receipt, VaultError> {
        match self.team {
            Some(team) => team.ask(Query::Record(event.into())),
            None => self.append_signed(event, self.key),
        }
    }

    /// Appends `event` to the ledger in this database, signed with `key`.
    pub(crate) fn append_signed(&self, event: Event, key: &LedgerKey) -> Result<Receipt, VaultError> {
        let end = self.end.get();
        let seq = end.next_seq;
        let id_number = self.next_id.get();
        self.next_id.set(id_number.wrapping_add(1));
        let receipt =
            Receipt { id: as_id(id_number), time: Timestamp::now(), member: self.member.map(str::to_owned), event };
        let entry = key.sign_entry(seq, end.last_hash, &receipt)?;
        self.database.insert("entries", "", cells![seq, &receipt.id, &entry])?;
        if let Some(about) = link_of(&receipt.event) {
            self.insert_link(about, seq)?;
        }
        if let Event::Seal { actor, .. } = &receipt.event {
            self.insert_link(&link_to_seals(&actor.name), seq)?;
        }
        for link in crate::refunds::links_of_refunds(&receipt) {
            self.insert_link(&link, seq)?;
        }
        if let Some(member) = self.member {
            self.insert_link(&link_to_member(member), seq)?;
        }
        let leaf = record_hash(entry.as_bytes());
        self.end.set(LedgerEnd { next_seq: position_after(seq)?, last_hash: leaf });
        self.tree.add_leaf(seq, leaf);
        Ok(receipt)
    }

    fn insert_link(&self, about: &str, seq: i64) -> Result<(), VaultError> {
        self.database.insert("links", "ON CONFLICT DO NOTHING", cells![about, seq])
    }

    /// Returns the receipt with this id, if the ledger holds it and one of the ledger's keys signed it.
    pub(crate) fn signed_receipt(&self, id: &str) -> Result<Option<Receipt>, VaultError> {
        let Some(entry) = starting_with(self.database, id)?.pop() else {
            return Ok(None);
        };
        if entry.receipt.id != id {
            return Ok(None);
        }
        if !entry.is_signed_by(self.key) {
            tracing::debug!(seq = entry.seq, "ignored an entry that none of the ledger's keys signed");
            return Ok(None);
        }
        Ok(Some(entry.receipt))
    }

    /// Returns the number of entries, counting those appended in this transaction.
    pub(crate) fn size(&self) -> u64 {
        self.end.get().next_seq.cast_unsigned()
    }
}

/// Returns the name that an entry can be found by, besides its id. A lease can cover any number of runs, so runs are
/// not linked to it.
fn link_of(event: &Event) -> Option<&str> {
    match event {
        Event::Intent { order, .. } => order.as_deref(),
        Event::Decision { .. } => None,
        Event::Actor { .. } => Some(ACTORS),
        Event::Retire { .. } => Some(KEYS),
        Event::Halt { .. } | Event::Resume { .. } => Some(HALTS),
        Event::Imported(record) => Some(&record.sha256),
        _ => event.ticket().or(event.outcome().map(|(run, _)| run)),
    }
}

fn link_to_seals(actor: &str) -> String {
    format!("seals by {actor}")
}

fn link_to_member(name: &str) -> String {
    format!("@{name}")
}

fn select(database: &Database, rest: &str, cells: &[Cell<'_>]) -> Result<Vec<StoredEntry>, VaultError> {
    database.rows(&format!("SELECT seq, entry FROM entries {rest}"), cells, |row| {
        Ok(StoredEntry { seq: row.integer(0)?, receipt: row.json(1)?, text: row.text(1)?.to_owned() })
    })
}

/// Returns up to two entries whose ids begin with `prefix`. Two are enough to tell that a prefix is ambiguous.
pub(crate) fn starting_with(database: &Database, prefix: &str) -> Result<Vec<StoredEntry>, VaultError> {
    select(database, "WHERE ?1 != '' AND id >= ?1 AND id < ?1 || '~' LIMIT 2", cells![prefix])
}

/// Returns up to `max` entries that are linked to `about`, oldest first, such as a run's outcomes or a ticket's
/// refusals and answers.
pub(crate) fn linked_to(database: &Database, about: &str, max: u32) -> Result<Vec<StoredEntry>, VaultError> {
    select(
        database,
        "JOIN links USING (seq) WHERE about = ?1 ORDER BY links.seq LIMIT ?2",
        cells![about, i64::from(max)],
    )
}

impl Vault {
    /// Appends `event` to the ledger. The entry is on the disk when this returns.
    pub fn record(&mut self, event: Event) -> Result<Receipt, VaultError> {
        self.record_with(Durability::Now, event)
    }

    /// Appends `event` to the ledger in a transaction of its own, with the given durability.
    pub fn record_with(&mut self, durability: Durability, event: Event) -> Result<Receipt, VaultError> {
        match &self.team {
            Some(team) => team.ask(Query::Record(event.into())),
            None => self.write(durability, |writer| writer.append(event)),
        }
    }

    /// Appends `event`, unless it ends a run whose ending is already recorded, in which case the earlier receipt is
    /// returned. A run's ending is sent again if the reply to it was lost.
    pub fn record_once(&mut self, event: Event) -> Result<Receipt, VaultError> {
        self.write(Durability::Now, |writer| {
            if let Some((run, _)) = event.outcome() {
                for earlier in linked_to(writer.database, run, 8)? {
                    if std::mem::discriminant(&earlier.receipt.event) == std::mem::discriminant(&event) {
                        return Ok(earlier.receipt);
                    }
                }
            }
            writer.append(event)
        })
    }

    /// Returns the entries' receipts. When a member is being served, other members' receipts are left out.
    fn visible_receipts(&self, stored: Vec<StoredEntry>) -> Vec<Receipt> {
        let receipts = stored.into_iter().map(|entry| entry.receipt);
        receipts.filter(|receipt| self.member.is_none() || receipt.member == self.member).collect()
    }

    /// Returns a page of the lines that the member recorded, each with its position. `range` is SQL that compares
    /// `links.seq` with `?2`, which is `position`, and gives the order.
    pub(crate) fn members_page(&self, range: &str, position: i64) -> Result<Vec<(i64, String)>, VaultError> {
        let about = link_to_member(self.member.as_deref().unwrap_or_default());
        let rest = format!("JOIN links USING (seq) WHERE about = ?1 AND {range} LIMIT {PAGE_SIZE}");
        let entries = select(&self.database, &rest, cells![&about, position])?;
        Ok(entries.into_iter().map(|entry| (entry.seq, entry.text)).collect())
    }

    /// Returns the receipt with exactly this id. Its signature is not checked.
    pub fn receipt(&self, id: &str) -> Result<Option<Receipt>, VaultError> {
        Ok(self.receipts_starting_with(id)?.into_iter().find(|receipt| receipt.id == id))
    }

    /// Returns up to two receipts whose ids begin with `prefix`, which is enough to tell that a prefix is ambiguous.
    pub fn receipts_starting_with(&self, prefix: &str) -> Result<Vec<Receipt>, VaultError> {
        match &self.team {
            Some(team) => team.ask(Query::StartingWith(prefix.to_owned())),
            None => Ok(self.visible_receipts(starting_with(&self.database, prefix)?)),
        }
    }

    /// Returns up to `max` of a run's outcomes, or of a ticket's refusals and answers, oldest first.
    pub fn receipts_about(&self, id: &str, max: u32) -> Result<Vec<Receipt>, VaultError> {
        match &self.team {
            Some(team) => team.ask(Query::About(id.to_owned(), max)),
            None => Ok(self.visible_receipts(linked_to(&self.database, id, max)?)),
        }
    }

    /// Returns up to `max` of what an actor has sealed, newest first.
    pub fn seals_by(&self, actor: &str, max: u32) -> Result<Vec<Receipt>, VaultError> {
        let link = link_to_seals(actor);
        if self.team.is_some() {
            return Ok(self.receipts_about(&link, max)?.into_iter().rev().collect());
        }
        let newest = "JOIN links USING (seq) WHERE about = ?1 ORDER BY links.seq DESC LIMIT ?2";
        Ok(self.visible_receipts(select(&self.database, newest, cells![&link, i64::from(max)])?))
    }

    /// Returns the number of entries in the ledger.
    pub fn size(&self) -> Result<i64, VaultError> {
        match &self.team {
            Some(team) => team.ask(Query::Size),
            None => self.database.number("SELECT coalesce(max(seq) + 1, 0) FROM entries", &[]),
        }
    }

    /// Returns whether the ledger has a halt that no later entry has lifted.
    pub fn is_halted(&self) -> Result<bool, VaultError> {
        let last = select(&self.database, "WHERE seq = (SELECT max(seq) FROM links WHERE about = ?1)", cells![HALTS])?;
        Ok(last.iter().any(|entry| matches!(entry.receipt.event, Event::Halt { .. })))
    }

    /// Calls `visit` with each stored line from position `first` on, up to the last that there is now.
    pub fn each_entry<E: From<VaultError>>(
        &self,
        mut first: i64,
        mut visit: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some(team) = &self.team else {
            return self.each_between(first..self.size()?, visit);
        };
        loop {
            let page: Vec<(i64, String)> = team.ask(Query::From(first))?;
            let Some((last, _)) = page.last() else {
                return Ok(());
            };
            for (_, entry) in &page {
                visit(entry.as_bytes())?;
            }
            first = position_after(*last)?;
        }
    }

    /// Returns the next few stored lines from position `first` on, each with its position.
    pub fn page_from(&self, first: i64) -> Result<Vec<(i64, String)>, VaultError> {
        if let Some(team) = &self.team {
            return team.ask(Query::From(first));
        }
        let sql = "SELECT seq, entry FROM entries WHERE seq >= ?1 ORDER BY seq LIMIT ?2";
        self.database.rows(sql, cells![first, PAGE_SIZE], |row| Ok((row.integer(0)?, row.text(1)?.to_owned())))
    }

    /// Returns the stored lines at these positions, in the same order. A position that has none is passed over.
    pub fn lines_at(&self, positions: &[i64]) -> Result<Vec<(i64, String)>, VaultError> {
        if let Some(team) = &self.team {
            return team.ask(Query::At(positions.to_vec()));
        }
        let mut lines = Vec::new();
        for position in positions {
            let found = select(&self.database, "WHERE seq = ?1", cells![*position])?.into_iter();
            let visible = found.filter(|entry| self.member.is_none() || entry.receipt.member == self.member);
            lines.extend(visible.map(|entry| (entry.seq, entry.text)));
        }
        Ok(lines)
    }

    /// Calls `visit` with each line in this vault's own database whose position is in `positions`, oldest first.
    pub fn each_between<E: From<VaultError>>(
        &self,
        positions: std::ops::Range<i64>,
        mut visit: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let sql = "SELECT seq, entry FROM entries WHERE seq >= ?1 AND seq < ?2 ORDER BY seq LIMIT ?3";
        let end = positions.end;
        let mut next = Some(positions.start);
        while let Some(first) = next.take() {
            self.database.each(sql, cells![first, end, PAGE_SIZE], |row| {
                next = Some(position_after(row.integer(0)?)?);
                // A row that is not text was not written by aforge. The verifier reports it as unreadable.
                visit(row.bytes(1).unwrap_or(b"null"))?;
                Ok::<_, E>(true)
            })?;
        }
        Ok(())
    }

    /// Calls `visit` with each receipt before position `end` and its position, newest first, until `visit` returns
    /// `false`.
    pub fn each_before(
        &self,
        end: i64,
        mut visit: impl FnMut(i64, Receipt) -> Result<bool, VaultError>,
    ) -> Result<(), VaultError> {
        let sql = "SELECT seq, entry FROM entries WHERE seq < ?1 ORDER BY seq DESC LIMIT ?2";
        let mut next = Some(end);
        while let Some(end) = next.take() {
            if let Some(team) = &self.team {
                for (seq, entry) in team.ask::<Vec<(i64, String)>>(Query::Before(end))? {
                    if !visit(seq, serde_json::from_str(&entry)?)? {
                        return Ok(());
                    }
                    next = Some(seq);
                }
                continue;
            }
            self.database.each(sql, cells![end, PAGE_SIZE], |row| {
                let seq = row.integer(0)?;
                let wants_more = visit(seq, row.json(1)?)?;
                next = if wants_more { Some(seq) } else { None };
                Ok::<_, VaultError>(wants_more)
            })?;
        }
        Ok(())
    }

    /// Returns how many entries the ledger had once the receipt `id` was appended, and that entry's leaf hash, which
    /// covers them all.
    pub fn position_of(&self, id: &str) -> Result<(i64, String), VaultError> {
        if let Some(team) = &self.team {
            return team.ask(Query::Position(id.to_owned()));
        }
        let found = self.database.row("SELECT seq, entry FROM entries WHERE id = ?1", cells![id], |row| {
            let size = position_after(row.integer(0)?)?;
            Ok((size, record_hash(row.bytes(1)?).to_string()))
        })?;
        found.ok_or(VaultError::Malformed)
    }

    /// Returns the ledger's current public key, as a C2SP signed-note verifier key.
    pub fn public_key(&self) -> &str {
        &self.key.public
    }

    /// Signs a checkpoint of what `verified` found to be intact. Without `verified`, it covers the tree as it is
    /// stored.
    pub fn checkpoint(&mut self, verified: Option<&Verified>) -> Result<Head, VaultError> {
        self.insist_on_own_ledger()?;
        let note = self.write(Durability::WithNextWrite, |writer| {
            let Some(verified) = verified else {
                let size = writer.size();
                return writer.key.checkpoint(size, writer.tree.root(size)?);
            };
            if writer.tree.root(verified.entries)? != verified.root {
                tracing::debug!("the stored subtrees disagree with the verified entries, so they are dropped");
                writer.tree.forget()?;
            }
            writer.key.checkpoint(verified.entries, verified.root)
        })?;
        // If a power cut took back an entry that a checkpoint covers, that would look like tampering.
        self.sync()?;
        Head::parse(&note).map_err(|cause| VaultError::Sign(cause.to_string()))
    }

    /// Returns the hashes which prove that the first `size` entries begin with the first `old` entries.
    pub fn consistency(&mut self, old: u64, size: u64) -> Result<Vec<String>, VaultError> {
        self.write(Durability::WithNextWrite, |writer| writer.tree.consistency(old, size))
    }
}
