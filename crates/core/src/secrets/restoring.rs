//! Puts real values back where an agent has written a file from its masked text.

use super::{MASK_START, Secrets};

/// What became of the masks in a file's new text.
#[derive(Debug, PartialEq, Eq)]
pub enum Restored {
    /// No mask stands for a value that the file held.
    Unchanged,
    /// This is the new text with the real values in it.
    Text(String),
    /// The value of this name has gone, and its mask stands where it cannot be restored.
    Lost(String),
}

/// A secret in the file's old text.
struct Original<'a> {
    mask: String,
    name: String,
    variable: &'a str,
    value: &'a str,
    is_used: bool,
}

/// Says whether text may have a mask in it.
pub fn has_mask(bytes: &[u8]) -> bool {
    memchr::memmem::find(bytes, MASK_START.as_bytes()).is_some()
}

/// Returns the name that the line at `at` gives a value to. It is empty if the line has none before that place.
fn variable_at(text: &str, at: usize) -> &str {
    let line = text.get(..at).unwrap_or_default().rsplit('\n').next().unwrap_or_default();
    let name = line.split_once(['=', ':']).map_or("", |(name, _)| name);
    name.split(|c: char| !c.is_alphanumeric() && !"_-.".contains(c)).rfind(|word| !word.is_empty()).unwrap_or_default()
}

impl Secrets {
    /// Replaces each mask in `new` by the value that it hid in `old`, if it still stands under the same variable.
    pub fn restore(&self, old: &str, new: &str) -> Restored {
        let mut originals = Vec::new();
        for found in self.with_public().find(old.as_bytes()) {
            let (variable, value) = (variable_at(old, found.range.start), old.get(found.range.clone()));
            let value = value.unwrap_or_default();
            originals.push(Original { mask: found.mask(), name: found.name(), variable, value, is_used: false });
        }
        // A value that is still there needs no restoring, so a mask beside it stands for one of the others.
        originals.sort_by_key(|original| new.contains(original.value));
        let mut text = String::new();
        let mut position = 0;
        for (at, _) in new.match_indices(MASK_START) {
            let (rest, variable) = (new.get(at..).unwrap_or_default(), variable_at(new, at));
            let fits = |original: &&mut Original<'_>| rest.starts_with(&original.mask) && original.variable == variable;
            if let Some(original) = originals.iter_mut().filter(fits).min_by_key(|original| original.is_used) {
                text.extend([new.get(position..at).unwrap_or_default(), original.value]);
                original.is_used = true;
                position = at + original.mask.len();
            }
        }
        text.push_str(new.get(position..).unwrap_or_default());
        let is_lost = |original: &&Original<'_>| {
            !text.contains(original.value) && text.matches(&original.mask).count() > old.matches(&original.mask).count()
        };
        if let Some(lost) = originals.iter().find(is_lost) {
            return Restored::Lost(lost.name.clone());
        }
        if position == 0 { Restored::Unchanged } else { Restored::Text(text) }
    }
}
