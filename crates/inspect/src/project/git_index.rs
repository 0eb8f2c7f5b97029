//! Reads the list of tracked files from git's index, versions 2 to 4 and split or not, without starting git.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::reading::bytes_up_to;

/// Over two million files.
const MAX_SIZE: u64 = 256 << 20;

const EXTENDED_FLAGS: u16 = 0x4000;

#[derive(Debug, Default)]
pub(super) struct GitIndex {
    /// In byte order, as git keeps them.
    entries: Vec<Entry>,
    written: (u32, u32),
}

#[derive(Debug)]
pub(super) struct Entry {
    path: Vec<u8>,
    changed: (u32, u32),
    modified: (u32, u32),
    size: u32,
    mode: u32,
    /// The position in the index of the object id and the flags that follow it.
    object: usize,
}

impl GitIndex {
    pub(super) fn read(path: &Path, sha256: bool) -> Option<Self> {
        let file = match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Some(Self::default()),
            file => file.ok()?,
        };
        let hash_length = if sha256 { 32 } else { 20 };
        let bytes = bytes_up_to(path, MAX_SIZE)?;
        let (mut entries, link) = parse(&bytes, hash_length)?;
        if let Some(link) = link {
            entries = with_shared_entries(path, entries, link, hash_length)?;
        }
        Some(Self { entries, written: (file.mtime() as u32, file.mtime_nsec() as u32) })
    }

    /// The entries for `relative` and everything under it.
    pub(super) fn beneath(&self, relative: &Path) -> impl Iterator<Item = &Entry> {
        let prefix = relative.as_os_str().as_bytes();
        let start = self.entries.partition_point(|entry| entry.path.as_slice() < prefix);
        let candidates = self.entries.iter().skip(start).take_while(move |entry| entry.path.starts_with(prefix));
        candidates.filter(move |entry| prefix.is_empty() || matches!(entry.path.get(prefix.len()), None | Some(b'/')))
    }

    /// A file written in the same tick as the index can differ and still look the same.
    pub(super) fn may_differ(&self, entry: &Entry, root: &Path) -> bool {
        root.join(OsStr::from_bytes(&entry.path)).symlink_metadata().is_ok_and(|file| {
            (file.ctime() as u32, file.ctime_nsec() as u32) != entry.changed
                || (file.mtime() as u32, file.mtime_nsec() as u32) != entry.modified
                || file.len() as u32 != entry.size
                || entry.modified >= self.written
        })
    }
}

/// Whether two index files stage the same files, so that they differ at most in the times that they remember.
pub fn stage_the_same(one: &[u8], other: &[u8]) -> bool {
    [20, 32].into_iter().any(|hash_length| {
        let (Some((ones, link)), Some((others, other_link))) = (parse(one, hash_length), parse(other, hash_length))
        else {
            return false;
        };
        let is_same = |(a, b): (&Entry, &Entry)| {
            let ids = (one.get(a.object..a.object + hash_length + 2), other.get(b.object..b.object + hash_length + 2));
            a.path == b.path && a.mode == b.mode && ids.0 == ids.1
        };
        link == other_link && ones.len() == others.len() && ones.iter().zip(&others).all(is_same)
    })
}

/// Returns the entries, and for a split index the extension that says how they change those of the shared one.
fn parse(bytes: &[u8], hash_length: usize) -> Option<(Vec<Entry>, Option<&[u8]>)> {
    let mut rest = bytes.strip_prefix(b"DIRC")?;
    let (version, count) = (number(&mut rest)?, number(&mut rest)?);
    let mut entries: Vec<Entry> = Vec::new();
    for _ in 0..count {
        let start = rest.len();
        let changed = (number(&mut rest)?, number(&mut rest)?);
        let modified = (number(&mut rest)?, number(&mut rest)?);
        rest.split_off(..8)?;
        let mode = number(&mut rest)?;
        rest.split_off(..8)?;
        let size = number(&mut rest)?;
        let object = bytes.len() - rest.len();
        rest.split_off(..hash_length)?;
        if u16::from_be_bytes(rest.split_off(..2)?.try_into().ok()?) & EXTENDED_FLAGS != 0 {
            rest.split_off(..2)?;
        }
        let mut path = Vec::new();
        if version == 4 {
            let previous = entries.last().map_or(&[][..], |entry| &entry.path);
            path.extend(previous.get(..previous.len().checked_sub(offset(&mut rest)?)?)?);
        }
        path.extend(rest.split_off(..rest.iter().position(|&byte| byte == 0)?)?);
        rest.split_off(..if version == 4 { 1 } else { 8 - (start - rest.len()) % 8 })?;
        entries.push(Entry { path, changed, modified, size, mode, object });
    }
    let mut link = None;
    while rest.len() > hash_length {
        let name = rest.split_off(..4)?;
        let length = number(&mut rest)? as usize;
        let extension = rest.split_off(..length)?;
        if name == b"link" {
            link = Some(extension);
        }
    }
    (2..=4).contains(&version).then_some((entries, link))
}

/// Returns all the entries of the split index at `path`. Its own are first those that replace a shared one, then new ones.
fn with_shared_entries(path: &Path, own: Vec<Entry>, mut link: &[u8], hash_length: usize) -> Option<Vec<Entry>> {
    let id = link.split_off(..hash_length)?;
    if id.iter().all(|byte| *byte == 0) {
        return Some(own);
    }
    let shared_file = path.with_file_name(format!("sharedindex.{}", hex::encode(id)));
    let (shared, _) = parse(&bytes_up_to(&shared_file, MAX_SIZE)?, hash_length)?;
    let (deleted, replaced) = (bitmap(&mut link, shared.len())?, bitmap(&mut link, shared.len())?);
    let mut own = own.into_iter();
    let mut entries = Vec::new();
    for ((mut entry, is_deleted), is_replaced) in shared.into_iter().zip(deleted).zip(replaced) {
        if is_replaced {
            entry = Entry { path: entry.path, ..own.next()? };
        }
        if !is_deleted {
            entries.push(entry);
        }
    }
    entries.extend(own);
    entries.sort_by(|one, other| one.path.cmp(&other.path));
    Some(entries)
}

/// Reads the first `length` bits of an EWAH bitmap. Each marker gives a run of equal words, and how many plain ones follow.
fn bitmap(rest: &mut &[u8], length: usize) -> Option<Vec<bool>> {
    const WORD_BITS: usize = 64;
    number(rest)?;
    let word_count = number(rest)? as usize;
    let mut words = rest.split_off(..word_count * 8)?.as_chunks().0.iter().map(|word| u64::from_be_bytes(*word));
    number(rest)?;
    let mut bits = Vec::new();
    while bits.len() < length
        && let Some(marker) = words.next()
    {
        let run = (marker >> 1) as u32 as usize * WORD_BITS;
        bits.resize(bits.len() + run.min(length), marker & 1 == 1);
        for word in words.by_ref().take((marker >> 33) as usize) {
            bits.extend((0..WORD_BITS).map(|bit| word >> bit & 1 == 1));
        }
    }
    bits.resize(length, false);
    Some(bits)
}

fn number(rest: &mut &[u8]) -> Option<u32> {
    rest.split_off(..4)?.try_into().ok().map(u32::from_be_bytes)
}

/// Git's variable-width offset encoding.
pub(super) fn offset(rest: &mut &[u8]) -> Option<usize> {
    let mut value = 0_usize;
    loop {
        let byte = *rest.split_off_first()?;
        value = value.checked_mul(128)? + usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?;
    }
}
