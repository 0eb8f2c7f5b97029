//! Reads the receipts that a filter admits, and the list of sessions, with the index's help.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use aforge_core::Receipt;
use aforge_snapshot::{SnapshotError, Store};
use aforge_vault::{Vault, VaultError};
use jiff::{SignedDuration, Timestamp};

use super::index::Index;
use super::{Filter, SessionSummary};
use crate::{Engine, EngineError};

const PAGE_SIZE: i64 = 64;
/// A session that has been quiet for this long has no record left open, so the count of its files can be kept.
const SETTLING_TIME: SignedDuration = SignedDuration::from_mins(10);

/// A reader of the ledger. It sees what had been recorded when it was first asked to search.
pub struct Timeline<'a> {
    engine: &'a Engine,
    pub vault: Vault,
    index: OnceCell<Index>,
    stores: RefCell<HashMap<PathBuf, Option<Store>>>,
}

impl Engine {
    /// Opens the ledger for reading.
    pub fn timeline(&self) -> Result<Timeline<'_>, EngineError> {
        Ok(Timeline { engine: self, vault: self.vault()?, index: OnceCell::new(), stores: RefCell::default() })
    }
}

impl Timeline<'_> {
    fn index(&self) -> Result<&Index, VaultError> {
        if let Some(index) = self.index.get() {
            return Ok(index);
        }
        let index = Index::current(&self.engine.folders.state, &self.vault)?;
        Ok(self.index.get_or_init(|| index))
    }

    /// Calls `visit` with each admitted receipt before position `end`, newest first, until it returns `false`.
    pub fn each_newest(
        &self,
        filter: &Filter,
        end: i64,
        mut visit: impl FnMut(i64, Receipt) -> Result<bool, VaultError>,
    ) -> Result<(), VaultError> {
        let mut admit = |position, receipt| {
            Ok::<_, VaultError>(!filter.admits(&self.vault, &receipt)? || visit(position, receipt)?)
        };
        let mut within = self.narrow(filter, 0..end);
        while let Some(positions) = self.candidates(filter, &within, true)? {
            let Some(last) = positions.last() else { return Ok(()) };
            within.end = *last;
            for (position, line) in self.vault.lines_at(&positions)? {
                if !admit(position, serde_json::from_str(&line)?)? {
                    return Ok(());
                }
            }
        }
        self.vault
            .each_before(within.end, |position, receipt| Ok(position >= within.start && admit(position, receipt)?))
    }

    /// Calls `visit` with each admitted receipt from position `first` on, and with its stored line, oldest first.
    pub fn each_oldest<E: From<VaultError>>(
        &self,
        filter: &Filter,
        first: i64,
        mut visit: impl FnMut(Receipt, &str) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut within = self.narrow(filter, first..self.vault.size()?);
        while !within.is_empty() {
            let page = match self.candidates(filter, &within, false)? {
                Some(positions) => self.vault.lines_at(&positions)?,
                None => self.vault.page_from(within.start)?,
            };
            let Some((last, _)) = page.last() else { break };
            within.start = last.saturating_add(1);
            for (_, line) in page.iter().filter(|(position, _)| *position < within.end) {
                let receipt = serde_json::from_str(line).map_err(VaultError::from)?;
                if filter.admits(&self.vault, &receipt)? {
                    visit(receipt, line)?;
                }
            }
        }
        Ok(())
    }

    /// Returns the position at which the last `count` admitted receipts start. Only those that `counts` are counted.
    pub fn start_of_last(
        &self,
        filter: &Filter,
        count: u32,
        counts: impl Fn(&Receipt) -> bool,
    ) -> Result<i64, VaultError> {
        let (mut first, mut found) = (self.vault.size()?, 0);
        if count == 0 {
            return Ok(first);
        }
        self.each_newest(filter, first, |position, receipt| {
            first = position;
            found += u32::from(counts(&receipt));
            Ok(found < count)
        })?;
        Ok(first)
    }

    /// With no index, as on a full disk, every receipt is looked at.
    fn narrow(&self, filter: &Filter, within: Range<i64>) -> Range<i64> {
        if *filter == Filter::default() {
            return within;
        }
        let narrowed = self.index().and_then(|index| index.narrow(filter, within.clone()));
        narrowed.inspect_err(|error| tracing::warn!(%error, "the index cannot be used")).unwrap_or(within)
    }

    fn candidates(
        &self,
        filter: &Filter,
        within: &Range<i64>,
        newest_first: bool,
    ) -> Result<Option<Vec<i64>>, VaultError> {
        self.index.get().map_or(Ok(None), |index| index.candidates(filter, within, newest_first, PAGE_SIZE))
    }

    /// Returns up to `max` of the sessions whose last receipt is before position `end`, newest first.
    pub fn sessions(&self, end: i64, max: u32) -> Result<Vec<SessionSummary>, EngineError> {
        self.index()?.sessions(end, max)?.into_iter().map(|summary| self.with_files(summary)).collect()
    }

    /// Returns the session whose id is `prefix`, or else the only one that begins so.
    pub fn session(&self, prefix: &str) -> Result<SessionSummary, EngineError> {
        let mut found = self.index()?.sessions_starting_with(prefix)?.into_iter();
        let first = found.next().ok_or_else(|| EngineError::NoSuchSession(prefix.to_owned()))?;
        if first.id != prefix && found.next().is_some() {
            return Err(SnapshotError::AmbiguousSession(prefix.to_owned()).into());
        }
        self.with_files(first)
    }

    /// Returns the last session that worked in `project`, or with none the last of all.
    pub fn last_session(&self, project: Option<&Path>) -> Result<SessionSummary, EngineError> {
        let mut end = i64::MAX;
        loop {
            let page = self.index()?.sessions(end, 256)?;
            end = page.last().ok_or(EngineError::NoSessionHere)?.position;
            let is_here = |summary: &SessionSummary| project.is_none_or(|root| summary.projects().any(|it| it == root));
            if let Some(found) = page.into_iter().find(is_here) {
                return self.with_files(found);
            }
        }
    }

    fn with_files(&self, mut summary: SessionSummary) -> Result<SessionSummary, EngineError> {
        let is_elsewhere = summary.member.is_some() && self.vault.team().is_none();
        if summary.files_changed.is_some() || is_elsewhere {
            return Ok(summary);
        }
        let mut count = 0;
        for root in summary.projects() {
            count += self.in_store(root, |store| store.count_files_of(&summary.id)).unwrap_or(0) as u64;
        }
        let age = Timestamp::now().duration_since(summary.ended);
        let kept_days = self.engine.own_settings().map_or(0, |settings| settings.snapshot_days);
        summary.files_changed = (count > 0 || age.as_hours() < 24 * i64::from(kept_days)).then_some(count);
        if age > SETTLING_TIME && summary.files_changed.is_some() {
            self.index()?.keep_count(&summary)?;
        }
        Ok(summary)
    }

    /// Asks the project's store, if it has one that can be read. No record is closed or recovered.
    pub(super) fn in_store<T>(&self, root: &Path, ask: impl FnOnce(&Store) -> Result<T, SnapshotError>) -> Option<T> {
        let snapshots = &self.engine.snapshots;
        let open = || snapshots.has(root).then(|| snapshots.open(root).ok()).flatten();
        ask(self.stores.borrow_mut().entry(root.to_owned()).or_insert_with(open).as_ref()?).ok()
    }
}
