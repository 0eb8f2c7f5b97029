//! What a change did to a file's contents.

use std::time::Duration;

use crate::content::copy_out;
use crate::{Change, Node, SnapshotError, Store};

/// After this long a correct but longer diff is taken.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);

impl Store {
    /// The hunks of a unified diff, unless either side is binary or longer than `most`.
    pub fn hunks(&self, change: &Change, max: u64) -> Result<Option<String>, SnapshotError> {
        let diff = |[old, new]: [String; 2]| {
            similar::TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(&old, &new).unified_diff().to_string()
        };
        Ok(self.texts(change, max)?.map(diff))
    }

    /// What a path held before and after, unless either is binary or longer than `most`.
    fn texts(&self, change: &Change, max: u64) -> Result<Option<[String; 2]>, SnapshotError> {
        let text = |node: &Option<Node>| match node {
            Some(node @ (Node::File { .. } | Node::Link(_))) => self
                .contents(node, max)
                .map(|bytes| bytes.and_then(|bytes| String::from_utf8(bytes).ok()).filter(|text| !text.contains('\0'))),
            _ => Ok(Some(String::new())),
        };
        Ok(text(&change.before)?.zip(text(&change.after)?).map(Into::into))
    }

    /// A file's bytes or a symlink's target. `None` for anything else, or if it is longer than `most`.
    pub fn contents(&self, node: &Node, max: u64) -> Result<Option<Vec<u8>>, SnapshotError> {
        let mut bytes = Vec::new();
        match node {
            Node::File { content, size, .. } if *size <= max => {
                copy_out(&self.connection, content, *size, &mut bytes, &self.file)?
            }
            Node::Link(target) => bytes.clone_from(target),
            _ => return Ok(None),
        }
        Ok(Some(bytes))
    }
}
