//! Lists the files that are named like secrets, without walking a large tree for every command.
//!
//! A note in aforge's state holds the folders nearest the top, each with its time of change. Only those that have
//! changed are read again. Deeper folders are read when the tree's shape changes, and at least every ten minutes.

use std::collections::VecDeque;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aforge_inspect::{HostEnv, Project, has_secret_name};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::notes::{note_path, store_note};

pub(super) const FOLDER: &str = "secret-files";
const MAX_WATCHED_FOLDERS: usize = 500;
const MAX_FILES: usize = 200;
const TTL_SECONDS: i64 = 600;
/// A folder's time can be this coarse, so a second change within it would not show.
const SETTLING_SECONDS: i64 = 2;

/// How far a walk goes.
#[derive(Clone, Copy)]
struct Bounds {
    entries: usize,
    depth: usize,
    /// Whether it is a walk among other projects, in which dot-folders are passed over and only `.env` files count.
    is_among_others: bool,
}

const IN_PROJECT: Bounds = Bounds { entries: 200_000, depth: 32, is_among_others: false };
const AMONG_OTHERS: Bounds = Bounds { entries: 30_000, depth: 5, is_among_others: true };

#[derive(Serialize, Deserialize)]
struct Note {
    walked: i64,
    watched: Vec<Listing>,
    deeper_files: Vec<PathBuf>,
}

#[derive(Serialize, Deserialize, PartialEq)]
struct Listing {
    folder: PathBuf,
    /// There is none if the folder had only just changed.
    changed: Option<(i64, i64)>,
    subfolder_count: usize,
    /// This is the sum of the hashes of the subfolders' names.
    subfolder_sum: u64,
    files: Vec<PathBuf>,
}

/// Returns the project's files that are named like secrets.
pub(super) fn of_project(root: &Path, host_env: &HostEnv) -> Vec<PathBuf> {
    files_under(root, IN_PROJECT, host_env)
}

/// Says whether a file at `path` would be among those of the project at `root`.
pub(super) fn is_listed(root: &Path, path: &Path) -> bool {
    let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else { return false };
    let Ok(inside) = folder.strip_prefix(root) else { return false };
    !inside.iter().any(|name| is_passed_over(&name.to_string_lossy(), IN_PROJECT))
        && may_hold_secrets(folder, &name.to_string_lossy(), IN_PROJECT)
}

/// Returns the `.env` files in the folders under `root`.
pub(super) fn of_others(root: &Path, host_env: &HostEnv) -> Vec<PathBuf> {
    files_under(root, AMONG_OTHERS, host_env)
}

fn files_under(root: &Path, bounds: Bounds, host_env: &HostEnv) -> Vec<PathBuf> {
    let now = Timestamp::now().as_second();
    let path = note_path(FOLDER, &root.join(bounds.depth.to_string()), host_env).unwrap_or_default();
    let stored: Option<Note> = std::fs::read(&path).ok().and_then(|bytes| postcard::from_bytes(&bytes).ok());
    let mut stored = stored.filter(|note| (0..TTL_SECONDS).contains(&(now - note.walked)));
    let refreshed = stored.as_mut().and_then(|note| refresh(note, bounds, now));
    let note = stored.filter(|_| refreshed.is_some()).unwrap_or_else(|| walk(root, bounds, now));
    if refreshed != Some(false) {
        store_note(&path, &note);
    }
    note.watched.into_iter().flat_map(|listing| listing.files).chain(note.deeper_files).take(MAX_FILES).collect()
}

/// Reads the folders that have changed. Returns whether the note now differs, or `None` if it must be made afresh.
fn refresh(note: &mut Note, bounds: Bounds, now: i64) -> Option<bool> {
    let mut differs = false;
    for listing in &mut note.watched {
        if listing.changed.is_some() && listing.changed == settled_time(&listing.folder, now) {
            continue;
        }
        let (current, _) = list(&listing.folder, bounds, now, &mut 0);
        if (current.subfolder_count, current.subfolder_sum) != (listing.subfolder_count, listing.subfolder_sum) {
            return None;
        }
        differs |= current != *listing;
        *listing = current;
    }
    Some(differs)
}

fn walk(root: &Path, bounds: Bounds, now: i64) -> Note {
    let mut note = Note { walked: now, watched: Vec::new(), deeper_files: Vec::new() };
    let mut waiting = VecDeque::from([(root.to_owned(), 0)]);
    let mut entries = 0;
    while entries < bounds.entries
        && let Some((folder, depth)) = waiting.pop_front()
    {
        let (listing, subfolders) = list(&folder, bounds, now, &mut entries);
        if depth < bounds.depth {
            waiting.extend(subfolders.into_iter().map(|subfolder| (subfolder, depth + 1)));
        }
        if note.watched.len() < MAX_WATCHED_FOLDERS && folder.to_str().is_some() {
            note.watched.push(listing);
        } else {
            note.deeper_files.extend(listing.files);
        }
    }
    note
}

fn settled_time(folder: &Path, now: i64) -> Option<(i64, i64)> {
    let status = folder.metadata().ok()?;
    (now - status.ctime() >= SETTLING_SECONDS).then(|| (status.ctime(), status.ctime_nsec()))
}

/// Reads one folder, and returns its subfolders too. `entries` counts what has been read.
fn list(folder: &Path, bounds: Bounds, now: i64, entries: &mut usize) -> (Listing, Vec<PathBuf>) {
    let changed = settled_time(folder, now);
    let mut listing =
        Listing { folder: folder.to_owned(), changed, subfolder_count: 0, subfolder_sum: 0, files: Vec::new() };
    let mut subfolders = Vec::new();
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten().take(bounds.entries) {
        *entries += 1;
        let name = entry.file_name();
        let name = name.to_string_lossy();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            if !is_passed_over(&name, bounds) {
                let hash = name.bytes().fold(0_u64, |hash, byte| hash.wrapping_mul(1_000_003) ^ u64::from(byte));
                listing.subfolder_sum = listing.subfolder_sum.wrapping_add(hash.wrapping_mul(hash | 1));
                subfolders.push(entry.path());
            }
        } else if may_hold_secrets(folder, &name, bounds) && entry.path().to_str().is_some() {
            listing.files.push(entry.path());
        }
    }
    listing.subfolder_count = subfolders.len();
    (listing, subfolders)
}

/// Says whether a walk stays out of a folder with this name.
fn is_passed_over(name: &str, bounds: Bounds) -> bool {
    name == ".git"
        || (bounds.is_among_others && (name.starts_with('.') || name == "snap"))
        || Project::is_named_like_build_output(Path::new(name))
}

/// Some files mix a token with settings. They may be read, but what is secret in them is masked.
fn may_hold_secrets(folder: &Path, name: &str, bounds: Bounds) -> bool {
    if bounds.is_among_others {
        return (name.starts_with(".env") || name.ends_with(".env")) && has_secret_name(name);
    }
    name == ".npmrc" || name.ends_with(".tfvars") || has_secret_name(name) || folder.iter().any(|it| it == ".envs")
}
