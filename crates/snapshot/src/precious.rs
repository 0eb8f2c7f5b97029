//! Chooses which saved contents to keep when they do not all fit.
//!
//! The choice is made file by file, so that a large scratch file cannot push out the only copy of a small one.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aforge_inspect::Project;
use rusqlite::OptionalExtension;

use crate::content::{chunks_of, has_chunk};
use crate::mirror::Listing;
use crate::node::Hash;
use crate::{DatabaseState, Kind, Node, Record, SnapshotError, Store};

const LARGE_FILE_BYTES: u64 = 1 << 20;

/// What a collection must leave in the store.
#[derive(Default)]
pub(crate) struct Needed {
    pub chunks: HashSet<Hash>,
    /// These are paths in the folder of kept files.
    pub files: HashSet<PathBuf>,
    /// These records have nothing left that undo could restore.
    pub emptied: Vec<Record>,
}

/// One saved version of a file or of a database.
enum Saved {
    File(Node),
    Checkpoint(PathBuf),
}

/// How much a saved file matters. The first variant matters most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Worth {
    /// It belongs to the newest run or to one that is going on, and is kept whatever its size.
    Current,
    Small,
    /// It is small, but was in a folder that is named like build output.
    SmallOutput,
    /// It has this size, and the largest go first.
    Large(u64),
    /// A package manager or another tool made it, and can make it again.
    Regenerable,
    /// The run left it, so undo does not need it, and only a diff would.
    Result,
}

impl Worth {
    fn of_earlier_version(path: &Path, size: u64) -> Self {
        if path.ancestors().any(Project::is_named_like_tool_output) {
            return Self::Regenerable;
        }
        if size > LARGE_FILE_BYTES {
            return Self::Large(size);
        }
        if path.ancestors().any(Project::is_named_like_build_output) { Self::SmallOutput } else { Self::Small }
    }
}

impl Store {
    /// Returns the mirror's contents, the `latest` checkpoints, and the most precious of what `records` have saved that
    /// fits in `budget` bytes.
    pub(crate) fn most_precious(
        &self,
        records: &[Record],
        latest: Vec<PathBuf>,
        budget: u64,
    ) -> Result<Needed, SnapshotError> {
        let closed = || records.iter().filter(|record| !record.is_open);
        let newest = closed().map(|record| record.seq).max();
        let newest_run =
            closed().filter(|record| matches!(record.kind, Kind::Run | Kind::Tool)).map(|record| record.seq).max();
        let mut files: Vec<(Worth, Reverse<i64>, Saved)> = Vec::new();
        let mut earlier_versions = Vec::new();
        for record in records {
            let is_current = record.is_open || [newest, newest_run].contains(&Some(record.seq));
            let rows = [self.rows(record)?, self.logged_rows(record)?].concat();
            for row in &rows {
                for node in row.nodes().filter(|node| node.is_file()) {
                    let is_result = row.change.after.as_ref().is_some_and(|after| std::ptr::eq(after, node));
                    let worth = match (is_current, is_result) {
                        (true, _) => Worth::Current,
                        (false, true) => Worth::Result,
                        (false, false) => Worth::of_earlier_version(&row.change.path, size_of_file(node)),
                    };
                    files.push((worth, Reverse(record.seq), Saved::File(node.clone())));
                }
            }
            let mut versions: Vec<Option<Saved>> =
                rows.into_iter().map(|row| row.change.before.map(Saved::File)).collect();
            for change in self.database_changes(record)? {
                let path_of = |state: &DatabaseState| state.checkpoint().map(|it| self.checkpoint_path(it));
                let (before, after) = (path_of(&change.before), path_of(&change.after));
                // A checkpoint is as precious as a source file of its size. An undo needs only the earlier one.
                let size = before.as_deref().map_or(0, space_taken_by);
                let worth = if is_current { Worth::Current } else { Worth::of_earlier_version(Path::new(""), size) };
                files.extend(before.clone().map(|path| (worth, Reverse(record.seq), Saved::Checkpoint(path))));
                files.extend(after.map(|path| (Worth::Result, Reverse(record.seq), Saved::Checkpoint(path))));
                versions.push(before.map(Saved::Checkpoint));
            }
            earlier_versions.push((record, versions));
        }
        files.sort_by_key(|(worth, age, _)| (*worth, *age));

        let mut needed =
            Needed { chunks: self.mirrored_chunks()?, files: HashSet::from_iter(latest), ..Needed::default() };
        let mut bytes_left = budget;
        for (worth, _, saved) in &files {
            let (chunks, paths, size) = self.cost_of(saved, &needed)?;
            // The newest run is kept on top of the budget, or its scratch files would push out all the rest.
            if *worth != Worth::Current {
                let Some(left) = bytes_left.checked_sub(size) else { continue };
                bytes_left = left;
            }
            needed.chunks.extend(chunks);
            needed.files.extend(paths);
        }
        for (record, versions) in earlier_versions {
            let is_dropped = |version: &Option<Saved>| match version {
                Some(Saved::File(node)) => node.is_file() && !self.is_among(node, &needed),
                Some(Saved::Checkpoint(path)) => !needed.files.contains(path),
                None => false,
            };
            if !record.is_open && versions.iter().all(is_dropped) {
                needed.emptied.push(record.clone());
            }
        }
        Ok(needed)
    }

    fn is_among(&self, node: &Node, needed: &Needed) -> bool {
        // A file that was only moved, or given another mode, has its bytes in the project.
        let Some((hash, _)) = node.content() else { return true };
        needed.chunks.contains(&hash) || self.kept_paths(node).iter().any(|path| needed.files.contains(path))
    }

    /// Returns the chunks and the kept files of a version that are not needed already, and the space that they take.
    fn cost_of(&self, saved: &Saved, needed: &Needed) -> Result<(HashSet<Hash>, Vec<PathBuf>, u64), SnapshotError> {
        let (mut chunks, mut paths) = match saved {
            Saved::File(node) => (HashSet::from_iter(self.chunks_for(node)?), self.kept_paths(node)),
            Saved::Checkpoint(path) => (HashSet::new(), vec![path.clone()]),
        };
        chunks.retain(|hash| !needed.chunks.contains(hash));
        let mut size: u64 = 0;
        let mut query = self.connection.prepare_cached("SELECT length(data) FROM chunks WHERE hash = ?1")?;
        for hash in &chunks {
            let length: Option<u32> = query.query_row([hash], |row| row.get(0)).optional()?;
            size = size.saturating_add(length.unwrap_or(0).into());
        }
        paths.retain(|path| !needed.files.contains(path));
        for path in &paths {
            size = size.saturating_add(space_taken_by(path));
        }
        Ok((chunks, paths, size))
    }

    fn kept_paths(&self, node: &Node) -> Vec<PathBuf> {
        node.observed_file().map_or_else(Vec::new, |file| vec![self.kept.link_path(file), self.kept.copy_path(file)])
    }

    fn mirrored_chunks(&self) -> Result<HashSet<Hash>, SnapshotError> {
        let mut query = self.connection.prepare("SELECT listing FROM folders")?;
        let mut hashes = HashSet::new();
        for stored in query.query_map([], |row| row.get::<_, Vec<u8>>(0))? {
            let listing: Listing = postcard::from_bytes(&stored?)?;
            for entry in listing.values() {
                hashes.extend(self.chunks_for(&entry.node)?);
            }
        }
        Ok(hashes)
    }

    /// Returns every chunk that a node needs. For a long file, that includes the chunk that lists the others.
    fn chunks_for(&self, node: &Node) -> Result<Vec<Hash>, SnapshotError> {
        let Some((content, size)) = node.content() else { return Ok(Vec::new()) };
        if size > LARGE_FILE_BYTES && !has_chunk(&self.connection, &content)? {
            return Ok(Vec::new());
        }
        let mut hashes = chunks_of(&self.connection, &content, size)?;
        hashes.push(content);
        Ok(hashes)
    }
}

fn space_taken_by(path: &Path) -> u64 {
    path.symlink_metadata().map_or(0, |file| file.blocks().saturating_mul(512))
}

fn size_of_file(node: &Node) -> u64 {
    match node {
        Node::File { size, .. } => *size,
        Node::ObservedFile(file) => file.size,
        _ => 0,
    }
}
