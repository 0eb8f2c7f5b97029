//! Turns what several records did to each path into one change, and keeps track of what others did in between.

use std::collections::HashSet;

use crate::Node;
use crate::node::{Identity, are_alike, identity_of, is_folder};
use crate::rows::{Author, Row};

/// What several records did to one path, from its first state to its last.
pub(crate) struct MergedRow {
    pub row: Row,
    /// Whether somebody else changed the path between two of the records, or changed a file that then came to it.
    pub has_gap: bool,
}

/// The rows of one path, oldest first.
pub(crate) struct History {
    pub rows: Vec<Row>,
    /// Whether some row does not begin where the one before it ended.
    pub has_gap: bool,
}

impl History {
    /// Yields each file that somebody else left at the path between two rows.
    fn versions_by_others(&self) -> impl Iterator<Item = &Option<Node>> {
        let original = self.rows.first().map_or(&None, |first| &first.change.before);
        let pairs = self
            .rows
            .iter()
            .zip(self.rows.iter().skip(1))
            .filter(|(_, later)| self.has_gap && !later.change.is_in_git());
        let versions = pairs.filter(|(earlier, later)| !are_alike(&earlier.change.after, &later.change.before));
        versions
            .map(|(_, later)| &later.change.before)
            .filter(move |it| identity_of(it).is_some() && !are_alike(original, it))
    }

    fn received(&self) -> impl Iterator<Item = Identity> {
        let arrivals = self.rows.iter().filter(|row| identity_of(&row.change.before) != identity_of(&row.change.after));
        arrivals.filter_map(|row| identity_of(&row.change.after))
    }
}

/// Merges the histories, which must be sorted by path.
pub(crate) fn merge(histories: &[History]) -> Vec<MergedRow> {
    let by_others: HashSet<Identity> =
        histories.iter().flat_map(History::versions_by_others).filter_map(identity_of).collect();
    let mut merged: Vec<MergedRow> = Vec::new();
    // From the last path to the first, so that what is in a folder has been seen before the folder is.
    for history in histories.iter().rev() {
        let Some(mut row) = combine(&history.rows) else { continue };
        let mut has_gap = history.has_gap || history.received().any(|file| by_others.contains(&file));
        // Only a database whose log was written is recorded without a change.
        if row.is_empty() && !history.rows.iter().any(Row::is_empty) {
            let Some(before) = needed_back(history, &row, &merged) else { continue };
            (row.change.before, has_gap) = (Some(before), false);
        }
        merged.push(MergedRow { row, has_gap });
    }
    merged.reverse();
    merged
}

/// Returns what undo must bring back to a path that the records left as they found it.
///
/// That is a file which somebody else left there and a later record destroyed or moved, or a folder that such a file was in.
fn needed_back(history: &History, whole: &Row, later_paths: &[MergedRow]) -> Option<Node> {
    let is_source =
        |node: &&Option<Node>| node.as_ref().and_then(Node::observed_file).is_some_and(|file| file.is_source);
    if let Some(theirs) = history.versions_by_others().filter(is_source).last() {
        return theirs.clone();
    }
    let mut inside =
        later_paths.iter().rev().map(|it| &it.row.change).take_while(|it| it.path.starts_with(&whole.change.path));
    let is_needed = whole.change.after.is_none() && inside.any(|change| change.before.is_some());
    history.rows.iter().rev().map(|row| &row.change.before).find(|node| is_needed && is_folder(node))?.clone()
}

/// Returns one row that goes from the first state of `rows` to the last.
fn combine(rows: &[Row]) -> Option<Row> {
    let mut row = rows.first()?.clone();
    for later in rows.iter().skip(1) {
        row.change.after.clone_from(&later.change.after);
        row.author = if row.author == later.author { row.author } else { Author::Unsure };
        row.displaced = None;
    }
    Some(row)
}
