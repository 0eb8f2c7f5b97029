//! Saves what a write is about to destroy.

use std::path::Path;

use aforge_inspect::MAX_SAVED_FILE_BYTES;
use aforge_sandbox::{Write, WriteAnswer, WriteKind};
use rustix::fs::{FileType, OFlags};

use super::Recorder;
use super::areas::Area;
use crate::content::{ContentWriter, has_chunk};
use crate::disk::{FolderCursor, Found, identity_of_status};
use crate::git::is_in_git;
use crate::mirror::Stamp;
use crate::node::{ObservedFile, identity_of};
use crate::{Node, SnapshotError};

/// Says what is about to become of a file's bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    /// They stay, under this name or another.
    Survives,
    /// They stay only as long as the file has some name.
    Unlinked,
    /// They may be overwritten.
    Overwritten,
}

impl Recorder {
    /// Saves what `write` would destroy, and notes that the run is making it.
    ///
    /// If this fails, the write must not go ahead unless a person allows it.
    pub fn before(&mut self, write: &Write) -> Result<WriteAnswer, SnapshotError> {
        self.log.catch_up()?;
        if write.destination().is_none()
            && let Area::Cache(folder) = self.area_of(write.path())?
        {
            return Ok(WriteAnswer::Ignore(folder.into()));
        }
        let saved = self.save_for(write, &mut FolderCursor::default());
        self.commit()?;
        saved.map(|()| WriteAnswer::Proceed)
    }

    /// Notes that a person has allowed `path` to be destroyed although it cannot be saved.
    pub fn allow_unsaved(&mut self, path: &Path) {
        self.allowed_unsaved.push(path.to_owned());
    }

    fn save_for(&mut self, write: &Write, cursor: &mut FolderCursor) -> Result<(), SnapshotError> {
        let path = write.path();
        match (&write.kind, write.destination()) {
            (WriteKind::Rename { swaps, .. }, Some(to)) => self.save_for_rename(path, to, *swaps, cursor),
            (WriteKind::Link { .. }, Some(to)) => {
                // Nothing reports a write through a name in a cache.
                let is_unreported = matches!(self.area_of(to)?, Area::Cache(_));
                let node = self.save(path, if is_unreported { Fate::Overwritten } else { Fate::Survives }, cursor)?;
                if let Some(identity) = identity_of(&node) {
                    self.names.entry(identity).or_default().insert(path.to_owned());
                }
                Ok(())
            }
            (WriteKind::Contents, _) => self.save_under_every_name(path, Fate::Overwritten, cursor),
            (WriteKind::Metadata, _) => self.save_under_every_name(path, Fate::Survives, cursor),
            (WriteKind::Remove, _) => self.save(path, Fate::Unlinked, cursor).map(drop),
            _ => self.save(path, Fate::Survives, cursor).map(drop),
        }
    }

    /// A change to an inode shows under each of its names, so those that the run has linked are noted too.
    fn save_under_every_name(
        &mut self,
        path: &Path,
        fate: Fate,
        cursor: &mut FolderCursor,
    ) -> Result<(), SnapshotError> {
        let Some(identity) = identity_of(&self.save(path, fate, cursor)?) else { return Ok(()) };
        for name in self.names.get(&identity).cloned().unwrap_or_default() {
            if name != path && cursor.find(&name)?.is_some_and(|found| identity_of_status(&found.status) == identity) {
                self.save(&name, fate, cursor)?;
            }
        }
        Ok(())
    }

    fn save_for_rename(
        &mut self,
        from: &Path,
        to: &Path,
        swaps: bool,
        cursor: &mut FolderCursor,
    ) -> Result<(), SnapshotError> {
        if swaps {
            self.save_for_move(to, from, cursor)?;
        } else {
            self.save(to, Fate::Unlinked, cursor)?;
        }
        self.save_for_move(from, to, cursor)
    }

    /// Notes each path that a move takes away, and each that it brings.
    fn save_for_move(&mut self, from: &Path, to: &Path, cursor: &mut FolderCursor) -> Result<(), SnapshotError> {
        // Whatever later happens in a cache goes unsaved, so to move there is to be destroyed.
        let is_into_cache = matches!(self.area_of(to)?, Area::Cache(_));
        let paths = cursor.tree(from)?;
        for path in &paths {
            self.save(path, if is_into_cache { Fate::Overwritten } else { Fate::Survives }, cursor)?;
        }
        for path in &paths {
            let inner = path.strip_prefix(from).unwrap_or(path);
            let arrival = if inner.as_os_str().is_empty() { to.to_owned() } else { to.join(inner) };
            self.save(&arrival, Fate::Survives, cursor)?;
        }
        Ok(())
    }

    /// Notes what is at `path` before the run writes it, and saves as much as `fate` calls for. Returns what is there.
    pub(crate) fn save(
        &mut self,
        path: &Path,
        fate: Fate,
        cursor: &mut FolderCursor,
    ) -> Result<Option<Node>, SnapshotError> {
        let area = self.area_of(path)?;
        if matches!(area, Area::Cache(_)) {
            return Ok(None);
        }
        if area == Area::Source || is_in_git(path) {
            self.note_if_guarded(path);
        }
        let is_own_version = self.log.is_unsettled(path);
        let Some(found) = cursor.find(path)? else {
            if !is_own_version {
                self.log.note_before(path, None)?;
            }
            return Ok(None);
        };
        let mut node = found.node();
        let Node::ObservedFile(file) = &mut node else {
            // What a cache held was not saved, so the folder alone is not worth restoring.
            if fate == Fate::Unlinked && matches!(self.area_of(&path.join("any"))?, Area::Cache(_)) {
                node = Node::Omitted;
            }
            if !is_own_version {
                self.log.note_before(path, Some(node.clone()))?;
            }
            return Ok(Some(node));
        };
        if !is_own_version {
            self.read_if_source(&found, file, &area, MAX_SAVED_FILE_BYTES)?;
            // The entry comes first, so that a collection which sees the kept file also sees that it is needed.
            self.log.note_before(path, Some(Node::ObservedFile(file.clone())))?;
            let is_left_by_run = self.log.row(path).is_some_and(|row| {
                !row.is_empty() && row.change.after.as_ref().and_then(Node::observed_file) == Some(&**file)
            });
            if file.content.is_none() && !is_left_by_run {
                self.unkept.insert(file.identity);
            }
            if fate == Fate::Unlinked && file.has_other_names && file.content.is_some() {
                // With this link undo can join the names again. Without it, the file comes back by itself.
                let _ = self.store.kept.link(&found, file);
            }
        }
        if fate != Fate::Survives && self.unkept.contains(&file.identity) {
            self.keep(&found, file, fate)?;
        }
        Ok(Some(node))
    }

    /// Gives `file` its content, from the mirror if that has it, and otherwise by storing a source file of up to `max` bytes.
    pub(super) fn read_if_source(
        &mut self,
        found: &Found<'_>,
        file: &mut ObservedFile,
        area: &Area,
        max: u64,
    ) -> Result<(), SnapshotError> {
        file.is_source = *area == Area::Source && file.size <= MAX_SAVED_FILE_BYTES;
        if let Some((content, size)) = self.restored.remove(found.path.as_os_str())
            && size == file.size
            && has_chunk(&self.store.connection, &content)?
        {
            file.content = Some(content);
            return Ok(());
        }
        if *area != Area::Scratch
            && let Some(entry) = self.mirror.entry(&self.store.connection, found.path)?
            && entry.stamp == Some(Stamp::of_statx(&found.status))
        {
            file.content = entry.node.content().map(|(hash, _)| hash);
        }
        if file.content.is_none() && file.is_source && file.size <= max {
            self.read(found, file)?;
        }
        Ok(())
    }

    /// Stores a file's bytes. If they cannot be read, `file` is left without its content.
    pub(super) fn read(&mut self, found: &Found<'_>, file: &mut ObservedFile) -> Result<(), SnapshotError> {
        let Ok(opened) = found.open(OFlags::empty()) else { return Ok(()) };
        if !opened.file.metadata().is_ok_and(|now| now.is_file()) || found.file_type() != FileType::RegularFile {
            return Ok(());
        }
        self.begin_transaction()?;
        let mut writer = ContentWriter::new(&self.store.connection);
        if let Some(saved) = writer.save(std::io::Read::take(&opened.file, MAX_SAVED_FILE_BYTES))? {
            file.content = Some(saved.hash);
            file.size = saved.size;
        }
        self.store.added_bytes = self.store.added_bytes.saturating_add(writer.added_bytes);
        Ok(())
    }

    /// Puts a file that the store does not hold among the kept files.
    pub(crate) fn keep(&mut self, found: &Found<'_>, file: &ObservedFile, fate: Fate) -> Result<(), SnapshotError> {
        let kept = &self.store.kept;
        let is_linked = fate == Fate::Unlinked && kept.link(found, file).is_ok();
        // A write through another name would change the link too. Package managers share files, and never write them.
        let may_change = file.has_other_names && !found.path.iter().any(|name| name == "node_modules");
        if (!is_linked || may_change)
            && let Err(source) = kept.copy(found, file)
            && !self.allowed_unsaved.iter().any(|allowed| found.path.starts_with(allowed))
        {
            return Err(SnapshotError::CannotSave { path: found.path.to_owned(), source });
        }
        // A link is kept in vain if the call then fails, so the file may need saving again.
        if !is_linked {
            self.unkept.remove(&file.identity);
            // Only a copy takes more of the disk, and so is a reason to hurry a collection.
            self.store.added_bytes = self.store.added_bytes.saturating_add(found.status.stx_blocks.saturating_mul(512));
        }
        Ok(())
    }
}
