//! Shows what a change did to a file's contents.

use std::time::Duration;

use similar::TextDiff;

use crate::content::{copy_out, has_chunk};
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
        let Some(node @ (Node::File { .. } | Node::ObservedFile(_) | Node::Link(_))) = node else {
            return Ok(Some(String::new()));
        };
        let Some(bytes) = self.contents(node, max)? else { return Ok(None) };
        let Ok(text) = String::from_utf8(bytes) else { return Ok(None) };
        if text.contains('\0') {
            return Ok(None);
        }
        Ok(Some(text))
    }

    /// Returns a file's bytes or a symlink's target.
    ///
    /// Returns `None` for any other node, for a file of more than `max` bytes, and for one whose bytes are not held.
    pub fn contents(&self, node: &Node, max: u64) -> Result<Option<Vec<u8>>, SnapshotError> {
        if let Node::Link(target) = node {
            return Ok(Some(target.clone()));
        }
        if let Some((content, size)) = node.content()
            && size <= max
            && has_chunk(&self.connection, &content)?
        {
            let mut bytes = Vec::new();
            copy_out(&self.connection, &content, size, &mut bytes, &self.file)?;
            return Ok(Some(bytes));
        }
        let kept = node.observed_file().and_then(|file| self.kept.source_of(file));
        let small = kept.filter(|path| path.metadata().is_ok_and(|file| file.len() <= max));
        Ok(small.and_then(|path| std::fs::read(path).ok()))
    }

    /// Returns a node's contents as text. That is empty if there is no node, or if [`Self::contents`] gives none.
    pub fn lossy_text(&self, node: Option<&Node>, max: u64) -> Result<String, SnapshotError> {
        let Some(node) = node else { return Ok(String::new()) };
        Ok(String::from_utf8_lossy(&self.contents(node, max)?.unwrap_or_default()).into_owned())
    }

    /// Returns whether the store still has all that is needed to restore `node`.
    pub fn holds(&self, node: &Node) -> Result<bool, SnapshotError> {
        if !node.is_file() {
            return Ok(node.is_saved());
        }
        if let Some((content, _)) = node.content()
            && has_chunk(&self.connection, &content)?
        {
            return Ok(true);
        }
        Ok(node.observed_file().is_some_and(|file| self.kept.source_of(file).is_some()))
    }
}
