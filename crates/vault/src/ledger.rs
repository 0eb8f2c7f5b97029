//! Appending receipts and reading them back.

use aforge_core::{Event, Receipt};
use jiff::Timestamp;
use tlog_tiles::record_hash;

use crate::entry::{LedgerKey, is_signed_by};
use crate::store::as_id;
use crate::{Cell, Database, Durability, Head, Query, Vault, VaultError, Verified, Writer, cells};

/// What the entries that retire a key are linked to.
pub(crate) const KEYS: &str = "keys";
/// And those that begin and end a halt.
const HALTS: &str = "halts";
/// And those that give or withdraw an API key.
pub(crate) const ACTORS: &str = "actors";
const PAGE: i64 = 256;

/// An entry as it is stored.
pub(crate) struct Stored {
    pub seq: i64,
    pub text: String,
    pub receipt: Receipt,
}

impl Stored {
    pub(crate) fn is_signed_by(&self, key: &LedgerKey) -> bool {
        serde_json::from_str(&self.text).is_ok_and(|fields| key.publics().iter().any(|key| is_signed_by(&fields, key)))
    }
}

impl Writer<'_> {
    pub fn append(&self, event: Event) -> Result<Receipt, VaultError> {
        match self.team {
            Some(team) => team.ask(Query::Record(event.into())),
            None => self.append_signed(event, self.key),
        }
    }

    pub(crate) fn append_signed(&self, event: Event, key: &LedgerKey) -> Result<Receipt, VaultError> {
        let (seq, prev) = self.end.get();
        let receipt = Receipt {
            id: as_id(self.next_id.replace(self.next_id.get().wrapping_add(1))),
            time: Timestamp::now(),
            member: self.member.map(str::to_owned),
            event,
        };
        let entry = key.seal(seq, prev, &receipt)?;
        self.database.insert("entries", "", cells![seq, &receipt.id, &entry])?;
        for about in link_of(&receipt.event).into_iter().chain(self.member.map(link_to_member).as_deref()) {
            self.database.insert("links", "ON CONFLICT DO NOTHING", cells![about, seq])?;
        }
        let leaf = record_hash(entry.as_bytes());
        self.end.set((seq + 1, leaf));
        self.tree.add_leaf(seq, leaf);
        Ok(receipt)
    }

    /// The receipt, if it is there and one of the ledger's keys signed it.
    pub(crate) fn signed_receipt(&self, id: &str) -> Result<Option<Receipt>, VaultError> {
        let found = starting_with(self.database, id)?.pop().filter(|entry| entry.receipt.id == id);
        Ok(found.filter(|entry| entry.is_signed_by(self.key)).map(|entry| entry.receipt))
    }

    pub(crate) fn size(&self) -> u64 {
        self.end.get().0.cast_unsigned()
    }
}

/// What an entry can be found by, besides its id. A lease can cover any number of runs, so those are not linked to it.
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

fn link_to_member(name: &str) -> String {
    format!("@{name}")
}

fn select(database: &Database, rest: &str, cells: &[Cell<'_>]) -> Result<Vec<Stored>, VaultError> {
    database.rows(&format!("SELECT seq, entry FROM entries {rest}"), cells, |row| {
        Ok(Stored { seq: row.integer(0)?, receipt: row.json(1)?, text: row.text(1)?.to_owned() })
    })
}

/// Two are enough to tell that a prefix is ambiguous.
pub(crate) fn starting_with(database: &Database, prefix: &str) -> Result<Vec<Stored>, VaultError> {
    select(database, "WHERE ?1 != '' AND id >= ?1 AND id < ?1 || '~' LIMIT 2", cells![prefix])
}

/// Oldest first: a run's outcomes, or a ticket's refusals and answers.
pub(crate) fn linked_to(database: &Database, about: &str, max: u32) -> Result<Vec<Stored>, VaultError> {
    select(
        database,
        "JOIN links USING (seq) WHERE about = ?1 ORDER BY links.seq LIMIT ?2",
        cells![about, i64::from(max)],
    )
}

impl Vault {
    pub fn record(&mut self, event: Event) -> Result<Receipt, VaultError> {
        self.record_with(Durability::Now, event)
    }

    pub fn record_with(&mut self, durability: Durability, event: Event) -> Result<Receipt, VaultError> {
        match &self.team {
            Some(team) => team.ask(Query::Record(event.into())),
            None => self.write(durability, |writer| writer.append(event)),
        }
    }

    /// For a run's ending that is sent again because its answer was lost. Only the first counts.
    pub fn record_once(&mut self, event: Event) -> Result<Receipt, VaultError> {
        self.write(Durability::Now, |writer| {
            let earlier = event.outcome().map(|(run, _)| linked_to(writer.database, run, 8)).transpose()?;
            let is_same_kind = |it: &Receipt| std::mem::discriminant(&it.event) == std::mem::discriminant(&event);
            let earlier = earlier.into_iter().flatten().map(|stored| stored.receipt).find(is_same_kind);
            earlier.map_or_else(|| writer.append(event), Ok)
        })
    }

    fn receipts(&self, stored: Vec<Stored>) -> Vec<Receipt> {
        let receipts = stored.into_iter().map(|entry| entry.receipt);
        receipts.filter(|receipt| self.member.is_none() || receipt.member == self.member).collect()
    }

    /// Lines that the member recorded, each with its position.
    pub(crate) fn members_page(&self, range: &str, position: i64) -> Result<Vec<(i64, String)>, VaultError> {
        let about = link_to_member(self.member.as_deref().unwrap_or_default());
        let rest = format!("JOIN links USING (seq) WHERE about = ?1 AND {range} LIMIT {PAGE}");
        Ok(select(&self.database, &rest, cells![&about, position])?.into_iter().map(|it| (it.seq, it.text)).collect())
    }

    pub fn receipt(&self, id: &str) -> Result<Option<Receipt>, VaultError> {
        Ok(self.receipts_starting_with(id)?.into_iter().find(|receipt| receipt.id == id))
    }

    /// At most two.
    pub fn receipts_starting_with(&self, prefix: &str) -> Result<Vec<Receipt>, VaultError> {
        match &self.team {
            Some(team) => team.ask(Query::StartingWith(prefix.to_owned())),
            None => Ok(self.receipts(starting_with(&self.database, prefix)?)),
        }
    }

    /// The first of a run's outcomes, or of a ticket's refusals and answers.
    pub fn receipts_about(&self, id: &str, max: u32) -> Result<Vec<Receipt>, VaultError> {
        match &self.team {
            Some(team) => team.ask(Query::About(id.to_owned(), max)),
            None => Ok(self.receipts(linked_to(&self.database, id, max)?)),
        }
    }

    pub fn size(&self) -> Result<i64, VaultError> {
        match &self.team {
            Some(team) => team.ask(Query::Size),
            None => self.database.number("SELECT coalesce(max(seq) + 1, 0) FROM entries", &[]),
        }
    }

    /// Whether the last word on the ledger is a halt.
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
        let Some(team) = &self.team else { return self.each_between(first..self.size()?, visit) };
        while let page = team.ask::<Vec<(i64, String)>>(Query::From(first))?
            && let Some((last, _)) = page.last()
        {
            page.iter().try_for_each(|(_, entry)| visit(entry.as_bytes()))?;
            first = last + 1;
        }
        Ok(())
    }

    pub fn each_between<E: From<VaultError>>(
        &self,
        positions: std::ops::Range<i64>,
        mut visit: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let sql = "SELECT seq, entry FROM entries WHERE seq >= ?1 AND seq < ?2 ORDER BY seq LIMIT ?3";
        let (mut next, end) = (Some(positions.start), positions.end);
        while let Some(first) = next.take() {
            self.database.each(sql, cells![first, end, PAGE], |row| {
                next = Some(row.integer(0)? + 1);
                // A row that is not text was not written by aforge. The verifier reports it as unreadable.
                visit(row.bytes(1).unwrap_or(b"null")).map(|()| true)
            })?;
        }
        Ok(())
    }

    /// Calls `visit` with each receipt before position `end` and its position, newest first, until it says to stop.
    pub fn each_before(
        &self,
        end: i64,
        mut visit: impl FnMut(i64, Receipt) -> Result<bool, VaultError>,
    ) -> Result<(), VaultError> {
        let (sql, mut next) = ("SELECT seq, entry FROM entries WHERE seq < ?1 ORDER BY seq DESC LIMIT ?2", Some(end));
        while let Some(end) = next.take() {
            if let Some(team) = &self.team {
                for (seq, entry) in team.ask::<Vec<(i64, String)>>(Query::Before(end))? {
                    if !visit(*next.insert(seq), serde_json::from_str(&entry)?)? {
                        return Ok(());
                    }
                }
                continue;
            }
            self.database.each(sql, cells![end, PAGE], |row| {
                let seq = row.integer(0)?;
                next = visit(seq, row.json(1)?)?.then_some(seq);
                Ok::<_, VaultError>(next.is_some())
            })?;
        }
        Ok(())
    }

    /// How many entries the ledger had with this one, and the leaf hash that covers them all.
    pub fn position_of(&self, id: &str) -> Result<(i64, String), VaultError> {
        if let Some(team) = &self.team {
            return team.ask(Query::Position(id.to_owned()));
        }
        let read = |row: crate::Row<'_>| Ok((row.integer(0)? + 1, record_hash(row.bytes(1)?).to_string()));
        self.database
            .row("SELECT seq, entry FROM entries WHERE id = ?1", cells![id], read)?
            .ok_or(VaultError::Malformed)
    }

    pub fn public_key(&self) -> &str {
        &self.key.public
    }

    /// A checkpoint of what a verification has found to be intact, or with none, of the tree as it is stored.
    pub fn checkpoint(&mut self, verified: Option<&Verified>) -> Result<Head, VaultError> {
        self.insist_on_own_ledger()?;
        let note = self.write(Durability::WithNextWrite, |writer| {
            let (tree, size) = (&writer.tree, verified.map_or(writer.size(), Verified::entries));
            let stored = tree.root(size)?;
            let root = verified.map_or(stored, |verified| verified.root);
            if root != stored {
                tree.forget()?;
            }
            writer.key.checkpoint(size, root)
        })?;
        // If a power cut took back an entry that a checkpoint covers, that would look like tampering.
        self.sync()?;
        Head::parse(&note).map_err(|cause| VaultError::Sign(cause.to_string()))
    }

    /// The hashes which show that the first `size` entries begin with the first `old`.
    pub fn consistency(&mut self, old: u64, size: u64) -> Result<Vec<String>, VaultError> {
        self.write(Durability::WithNextWrite, |writer| writer.tree.consistency(old, size))
    }
}
