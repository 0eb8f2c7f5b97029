//! Lets a project that has been renamed or moved keep its history.
//!
//! A store is named after its project's path. Beside it is a marker, named after the folder's inode, that holds that path.

use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags};

use crate::disk::identity_of_status;
use crate::store::Durability;
use crate::{SnapshotError, Snapshots, Store, file_error};

/// The markers have this extension.
pub(crate) const MARKER_EXTENSION: &str = "project";

impl Snapshots {
    /// Returns the path that the project at `root` had when it last ran, if that was another and has a store.
    pub(crate) fn former_root(&self, root: &Path) -> Option<PathBuf> {
        let marker = self.marker_for(root)?;
        let former = std::fs::read_link(&marker).ok()?;
        // With a bind mount or a symlink, the folder is still at its former path too.
        let is_elsewhere = self.marker_for(&former) != Some(marker);
        (is_elsewhere && self.file_for(&former).exists()).then_some(former)
    }

    /// Moves the history of the project at `root` from its former path, if it has one, and remembers the present path.
    pub(crate) fn follow_rename(&self, root: &Path) -> Result<(), SnapshotError> {
        let Some(marker) = self.marker_for(root) else { return Ok(()) };
        if std::fs::read_link(&marker).is_ok_and(|known| known == root) {
            return Ok(());
        }
        if !self.file_for(root).exists()
            && let Some(former) = self.former_root(root)
        {
            self.move_store(&former, root)?;
        }
        // Without a marker, a later rename only starts a new history.
        let _ = std::fs::create_dir_all(&self.folder);
        let _ = std::fs::remove_file(&marker);
        let _ = std::os::unix::fs::symlink(root, &marker);
        Ok(())
    }

    /// The database is copied and not renamed, since a process that has it open would go on using its old log.
    fn move_store(&self, former: &Path, root: &Path) -> Result<(), SnapshotError> {
        tracing::debug!(?former, ?root, "moving the history of a renamed project");
        let old = Store::open(&self.file_for(former), former)?;
        let file = self.file_for(root);
        let partial = file.with_extension(format!("{}.partial", std::process::id()));
        old.connection.execute("VACUUM INTO ?1", [partial.to_string_lossy()])?;
        let copy = Store::open(&partial, root)?;
        copy.rewrite_paths(former)?;
        copy.connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?;
        drop(copy);

        let kept = crate::kept::Kept::beside(&file).folder;
        if old.kept.folder.exists() && !kept.exists() {
            std::fs::rename(&old.kept.folder, &kept).map_err(file_error(&kept))?;
        }
        // If another process has got there first, its copy stands.
        let _ = rustix::fs::renameat_with(CWD, &partial, CWD, &file, rustix::fs::RenameFlags::NOREPLACE);
        let old_file = old.file.clone();
        drop(old);
        for leftover in [partial, old_file].iter().filter(|_| file.exists()) {
            for suffix in ["", "-wal", "-shm"] {
                let mut name = leftover.clone().into_os_string();
                name.push(suffix);
                // Not all of them exist.
                let _ = std::fs::remove_file(name);
            }
        }
        Ok(())
    }

    fn marker_for(&self, root: &Path) -> Option<PathBuf> {
        let status =
            rustix::fs::statx(CWD, root, AtFlags::empty(), StatxFlags::BASIC_STATS | StatxFlags::BTIME).ok()?;
        // Without a time of birth, a new folder could be taken for one that was deleted.
        if status.stx_mask & StatxFlags::BTIME.bits() == 0 {
            return None;
        }
        Some(self.folder.join(hex::encode(identity_of_status(&status))).with_extension(MARKER_EXTENSION))
    }
}

impl Store {
    /// Moves every path beneath `former` to the same place beneath the store's root.
    fn rewrite_paths(&self, former: &Path) -> Result<(), SnapshotError> {
        let moved = |path: &Path| match path.strip_prefix(former) {
            Ok(rest) => self.root.iter().chain(rest).collect(),
            Err(_) => path.to_owned(),
        };
        let transaction = self.lock(Durability::Immediate)?;
        for record in self.records("1", [])? {
            let mut rows = [self.rows(&record)?, self.logged_rows(&record)?].concat();
            for row in &mut rows {
                row.change.path = moved(&row.change.path);
            }
            crate::rows::sort_rows(&mut rows);
            rows.dedup_by(|a, b| a.change.path == b.change.path);
            rows.retain(|row| !row.is_empty());
            self.replace_rows(&record, &rows)?;
        }
        self.move_databases(moved)?;
        // A run that was still going on has its log under the former paths, so its record ends here. The next
        // scan makes the mirror again.
        transaction.execute_batch("UPDATE records SET open = 0, closed = opened WHERE open; DELETE FROM folders")?;
        Ok(transaction.commit()?)
    }
}
