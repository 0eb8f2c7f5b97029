//! Undoes a ref by its value, since git moves refs between files of their own and `packed-refs`.

use std::path::{Path, PathBuf};

use super::{Planner, Step};
use crate::content::ContentWriter;
use crate::git::MAX_INDEX_BYTES;
use crate::node::{Access, is_folder};
use crate::{Change, GitPart, Node, SnapshotError};

impl Planner<'_> {
    /// Plans the undo of each of the run's refs that somebody has since packed without moving it, as `git gc` does.
    pub(super) fn follow_packed_refs(
        &mut self,
        repository: &Path,
        changes: &[(&Change, GitPart)],
    ) -> Result<(), SnapshotError> {
        let packed = repository.join("packed-refs");
        if changes.iter().any(|(change, _)| change.path == packed) {
            return Ok(());
        }
        let Some(bytes) = self.read(&packed)? else { return Ok(()) };
        let text = String::from_utf8_lossy(&bytes);
        let mut lines: Vec<&str> = text.lines().collect();
        let count = lines.len();
        for (change, _) in changes.iter().filter(|(_, part)| *part == GitPart::History) {
            let Some(access) = change.after.as_ref().filter(|node| node.is_file()).and_then(Node::access) else {
                continue;
            };
            let name = change.path.strip_prefix(repository).unwrap_or(&change.path);
            if !name.starts_with("refs") || self.cursor.find(&change.path)?.is_some() {
                continue;
            }
            let line = format!("{} {}", self.text_of(&change.after)?.trim(), name.display());
            let Some(position) = lines.iter().position(|packed| *packed == line) else { continue };
            self.edited.remove(&change.path);
            self.left.remove(&change.path);

            // A ref that had no file of its own may have been packed before too. Then its log says what it was.
            let log = repository.join("logs").join(name);
            let log = changes.iter().find(|(other, _)| other.path == log).map_or(&None, |(log, _)| &log.before);
            let logged = self.text_of(log)?.lines().last().and_then(|entry| entry.split(' ').nth(1)).map(str::to_owned);
            let earlier = if change.before.is_some() { Some(self.text_of(&change.before)?) } else { logged };
            if let Some(id) = earlier {
                self.write_file(&change.path, None, &format!("{}\n", id.trim()), access)?;
                continue;
            }
            lines.remove(position);
            // The commit that a tag stands for is on the next line.
            if lines.get(position).is_some_and(|next| next.starts_with('^')) {
                lines.remove(position);
            }
        }
        if lines.len() < count
            && let Some(current) = self.current(&packed, std::iter::empty())?
            && let Some(access) = current.access()
        {
            self.write_file(&packed, Some(current), &format!("{}\n", lines.join("\n")), access)?;
        }
        Ok(())
    }

    /// Gives a file of its own to each remote-tracking ref that restoring `packed-refs` would otherwise rewind.
    ///
    /// Returns whether there was one.
    pub(super) fn keep_packed_remote_refs(&mut self, repository: &Path) -> Result<bool, SnapshotError> {
        let packed = repository.join("packed-refs");
        let Some(Step { current: Some(current), wanted }) = self.steps.get(&packed).cloned() else { return Ok(false) };
        let restored = self.text_of(&wanted)?;
        let now = String::from_utf8_lossy(&self.read(&packed)?.unwrap_or_default()).into_owned();
        let mut has_kept = false;
        for line in now.lines() {
            let Some((id, name)) = line.split_once(' ') else { continue };
            let path: PathBuf = repository.join(name);
            if !name.starts_with("refs/remotes/") || name.contains("..") || self.cursor.find(&path)?.is_some() {
                continue;
            }
            let stays = match self.steps.get(&path).cloned() {
                Some(step) => self.text_of(&step.wanted)?.trim() == id,
                None => restored.lines().any(|restored| restored == line),
            };
            if !stays && let Some(access) = current.access() {
                self.write_file(&path, None, &format!("{id}\n"), access)?;
                has_kept = true;
            }
        }
        Ok(has_kept)
    }

    /// Adds the steps that put `text` at `path` in place of `current`, and make any folder on the way.
    fn write_file(
        &mut self,
        path: &Path,
        current: Option<Node>,
        text: &str,
        access: Access,
    ) -> Result<(), SnapshotError> {
        let Some(saved) = ContentWriter::new(&self.store.connection).save(text.as_bytes())? else {
            return Ok(());
        };
        let wanted = Some(Node::File { access, size: saved.size, content: saved.hash });
        self.steps.insert(path.to_owned(), Step { current, wanted });
        for folder in path.ancestors().skip(1) {
            if self.cursor.find(folder)?.is_some() || self.steps.get(folder).is_some_and(|step| is_folder(&step.wanted))
            {
                break;
            }
            self.steps.insert(folder.to_owned(), Step { current: None, wanted: Some(Node::new_folder()) });
        }
        Ok(())
    }

    /// Returns the text of a saved file, which is empty if there is none.
    pub(super) fn text_of(&self, node: &Option<Node>) -> Result<String, SnapshotError> {
        self.store.lossy_text(node.as_ref(), MAX_INDEX_BYTES)
    }
}
