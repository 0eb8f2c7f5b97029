//! Reads which branch is checked out, in a repository whose refs are in the `reftable` format.

use std::path::Path;

use super::git_index::offset;
use super::reading::{bytes_up_to, text};

const MAX_TABLE_BYTES: u64 = 16 << 20;
const HEAD: &[u8] = b"HEAD";
const SYMBOLIC: usize = 3;

/// What one table says of `HEAD`.
enum Head {
    NotListed,
    Names(String),
}

/// Returns the ref that `HEAD` names, given the folder of tables. There is none if it is detached or cannot be read.
pub(super) fn head_of(folder: &Path) -> Option<String> {
    for name in text(&folder.join("tables.list"))?.lines().rev() {
        if let Head::Names(target) = head_in(&bytes_up_to(&folder.join(name), MAX_TABLE_BYTES)?)? {
            return Some(target);
        }
    }
    None
}

/// Refs are in order, and `HEAD` comes before `refs/`, so only the start of the first block is read.
fn head_in(table: &[u8]) -> Option<Head> {
    let (header_length, hash_length) = match table.strip_prefix(b"REFT")?.first()? {
        1 => (24, 20),
        2 => (28, if table.get(24..28)? == b"s256" { 32 } else { 20 }),
        _ => return None,
    };
    let [b'r', high, middle, low] = *table.get(header_length..)?.first_chunk()? else {
        return Some(Head::NotListed);
    };
    let block = table.get(header_length + 4..u32::from_be_bytes([0, high, middle, low]) as usize)?;
    let (block, restart_count) = block.split_last_chunk()?;
    let mut records = block.get(..block.len().checked_sub(usize::from(u16::from_be_bytes(*restart_count)) * 3)?)?;
    let mut name = Vec::new();
    while !records.is_empty() {
        name.truncate(offset(&mut records)?);
        let length_and_kind = offset(&mut records)?;
        name.extend(records.split_off(..length_and_kind >> 3)?);
        // This says which update wrote the record.
        offset(&mut records)?;
        let kind = length_and_kind & 7;
        let value_length = if kind == SYMBOLIC { offset(&mut records)? } else { kind * hash_length };
        let value = records.split_off(..value_length)?;
        if name == HEAD {
            return (kind == SYMBOLIC).then(|| Head::Names(String::from_utf8_lossy(value).into_owned()));
        }
        if name.as_slice() > HEAD {
            break;
        }
    }
    Some(Head::NotListed)
}
