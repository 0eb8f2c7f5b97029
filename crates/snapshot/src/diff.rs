//! Shows what a change did to a file's contents.

use std::time::Duration;

use similar::TextDiff;

use crate::content::copy_out;
use crate::{Change, Node, SnapshotError, Store};

/// After this long, a diff that is correct but not the shortest is accepted.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);

impl Store {
    /// Returns the hunks of a unified diff, or `None` if either side is binary or a file of more than `max` bytes.
    pub fn hunks(&self, change: &Change, max: u64) -> Result<Option<String>, SnapshotError> {
        let old = self.text(change.before.as_ref(), max)?;
        let new = self.text(change.after.as_ref(), max)?;
        let Some(old) = old else { return Ok(None) };
        let Some(new) = new else { return Ok(None) };
        let diff = TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(&old, &new);
        Ok(Some(diff.unified_diff().to_string()))
    }

    /// Returns one side of a diff, or `None` if it is binary or too long. Only files and symlinks have any text.
    fn text(&self, node: Option<&Node>, max: u64) -> Result<Option<String>, SnapshotError> {
        let Some(node @ (Node::File { .. } | Node::Link(_))) = node else { return Ok(Some(String::new())) };
        let Some(bytes) = self.contents(node, max)? else { return Ok(None) };
        let Ok(text) = String::from_utf8(bytes) else { return Ok(None) };
        if text.contains('\0') {
            return Ok(None);
        }
        Ok(Some(text))
    }

    /// Returns a file's bytes or a symlink's target.
    ///
    /// Returns `None` for any other node, and for a file of more than `max` bytes.
    pub fn contents(&self, node: &Node, max: u64) -> Result<Option<Vec<u8>>, SnapshotError> {
        match node {
            Node::File { content, size, .. } if *size <= max => {
                let mut bytes = Vec::new();
                copy_out(&self.connection, content, *size, &mut bytes, &self.file)?;
                Ok(Some(bytes))
            }
            Node::Link(target) => Ok(Some(target.clone())),
            _ => Ok(None),
        }
    }
}
