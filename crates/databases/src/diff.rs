//! Says in words what a run did to a database's tables.

use std::collections::{BTreeMap, BTreeSet};

use aforge_snapshot::{DatabaseState, Table};

/// Returns a line for each table whose schema or rows differ between two states of a database.
pub fn table_changes(before: &DatabaseState, after: &DatabaseState) -> Vec<String> {
    if matches!(after, DatabaseState::Unknown) {
        return vec![
            "what the run left is not known, since it was killed or the database could not be read".to_owned(),
        ];
    }
    let none = BTreeMap::new();
    let [earlier, later] = [before, after].map(|state| state.checkpoint().map_or(&none, |it| &it.contents.tables));
    let mut lines = Vec::new();
    for name in earlier.keys().chain(later.keys()).collect::<BTreeSet<_>>() {
        let words = match (earlier.get(name), later.get(name)) {
            (None, Some(table)) => format!("created, with {}", rows(table.rows)),
            (Some(table), None) => format!("dropped, with {}", rows(table.rows)),
            (Some(old), Some(new)) if old != new => differences(old, new),
            _ => continue,
        };
        lines.push(format!("{name}: {words}"));
    }
    if lines.is_empty() && before.checkpoint().is_some() && after.checkpoint().is_some() {
        lines.push("every table has the same schema and as many rows".to_owned());
    }
    lines
}

fn differences(old: &Table, new: &Table) -> String {
    let mut words = Vec::new();
    if old.schema != new.schema {
        words.push("schema changed".to_owned());
    }
    if old.rows != new.rows {
        words.push(format!("from {} to {}", old.rows, rows(new.rows)));
    } else if old.contents != new.contents {
        words.push(format!("still {}, with other values", rows(new.rows)));
    }
    words.join(", ")
}

fn rows(count: u64) -> String {
    if count == 1 { "1 row".to_owned() } else { format!("{count} rows") }
}
