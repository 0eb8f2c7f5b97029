//! File contents, stored once each as compressed chunks.
//!
//! A file of one chunk is named by that chunk's hash. A longer one is named by the hash of its list of chunks.

use std::cell::RefCell;
use std::io::{self, Read, Write};
use std::path::Path;

use rusqlite::{Connection, OptionalExtension};
use zstd::bulk::{Compressor, Decompressor};

use crate::node::Hash;
use crate::room::has_room_for;
use crate::{SnapshotError, file_error};

const CHUNK_BYTES: u64 = 1 << 20;
/// With less room than this to begin with, a small file would be read in many pieces.
const SMALL_FILE_BYTES: usize = 16 << 10;
const COMPRESSION_LEVEL: i32 = 1;

thread_local! {
    /// The decompressor is reused, because making one costs more than decompressing a small file.
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

/// Writes file contents into the store. It reuses one buffer and one compressor for all files.
pub(crate) struct ContentWriter<'a> {
    connection: &'a Connection,
    compressor: Option<Compressor<'static>>,
    chunk: Vec<u8>,
    /// A file of several chunks is stored whole or not at all.
    has_savepoint: bool,
    is_storing: bool,
    /// The compressed size of the chunks that were not in the store already.
    pub added_bytes: u64,
}

/// The hash that names a saved file's contents, and their size before compression.
pub(crate) struct SavedContent {
    pub hash: Hash,
    pub size: u64,
}

impl<'a> ContentWriter<'a> {
    /// Makes a writer that allocates nothing until it is used, since most scans find no new contents.
    pub(crate) fn new(connection: &'a Connection) -> Self {
        Self { connection, compressor: None, chunk: Vec::new(), has_savepoint: false, is_storing: true, added_bytes: 0 }
    }

    /// Makes a writer that only works out the hash which would name the contents.
    pub(crate) fn hashing_only(connection: &'a Connection) -> Self {
        Self { is_storing: false, ..Self::new(connection) }
    }

    /// Saves all that `file` holds. Returns `None` if it cannot be read to its end, or if the disk has no room for it.
    pub(crate) fn save(&mut self, file: impl Read) -> Result<Option<SavedContent>, SnapshotError> {
        let saved = self.save_chunks(file);
        if std::mem::take(&mut self.has_savepoint) {
            let is_whole = matches!(saved, Ok(Some(_)));
            self.connection.execute_batch(if is_whole { "RELEASE file" } else { "ROLLBACK TO file; RELEASE file" })?;
        }
        saved
    }

    fn save_chunks(&mut self, mut file: impl Read) -> Result<Option<SavedContent>, SnapshotError> {
        let mut hashes = Vec::new();
        let mut size: u64 = 0;
        self.chunk.reserve(SMALL_FILE_BYTES);
        loop {
            self.chunk.clear();
            let length = match file.by_ref().take(CHUNK_BYTES).read_to_end(&mut self.chunk) {
                Ok(length) => length as u64,
                Err(error) => {
                    tracing::debug!(%error, "could not read a file to its end");
                    return Ok(None);
                }
            };
            // Only an empty file has an empty chunk.
            if length == 0 && size > 0 {
                break;
            }
            if size == 0 && length == CHUNK_BYTES && self.is_storing {
                self.connection.execute_batch("SAVEPOINT file")?;
                self.has_savepoint = true;
            }
            size = size.saturating_add(length);
            let Some(hash) = self.save_chunk()? else { return Ok(None) };
            hashes.push(hash);
            if length < CHUNK_BYTES {
                break;
            }
        }
        if let [only] = hashes.as_slice() {
            return Ok(Some(SavedContent { hash: *only, size }));
        }
        self.chunk = hashes.concat();
        Ok(self.save_chunk()?.map(|hash| SavedContent { hash, size }))
    }

    fn save_chunk(&mut self) -> Result<Option<Hash>, SnapshotError> {
        let hash: Hash = blake3::hash(&self.chunk).into();
        if !self.is_storing || has_chunk(self.connection, &hash)? {
            return Ok(Some(hash));
        }
        let data = self.compress_chunk().map_err(|error| SnapshotError::Damaged(error.to_string()))?;
        if !has_room_for(self.connection, data.len()) {
            tracing::debug!("a file is not stored, because the disk is nearly full");
            return Ok(None);
        }
        self.added_bytes = self.added_bytes.saturating_add(data.len() as u64);
        self.connection.prepare_cached("INSERT INTO chunks (hash, data) VALUES (?1, ?2)")?.execute((hash, data))?;
        Ok(Some(hash))
    }

    fn compress_chunk(&mut self) -> io::Result<Vec<u8>> {
        let compressor = match &mut self.compressor {
            Some(compressor) => compressor,
            None => self.compressor.insert(Compressor::new(COMPRESSION_LEVEL)?),
        };
        compressor.compress(&self.chunk)
    }
}

/// Returns whether the store has this chunk. A file is there whole if the chunk that names it is.
pub(crate) fn has_chunk(connection: &Connection, hash: &Hash) -> Result<bool, SnapshotError> {
    Ok(connection.prepare_cached("SELECT 1 FROM chunks WHERE hash = ?1")?.exists([hash])?)
}

/// Returns the hashes of the chunks that hold a file's bytes, in order.
pub(crate) fn chunks_of(connection: &Connection, content: &Hash, size: u64) -> Result<Vec<Hash>, SnapshotError> {
    if size <= CHUNK_BYTES {
        return Ok(vec![*content]);
    }
    let list = load_chunk(connection, content)?;
    let (hashes, _remainder) = list.as_chunks();
    Ok(hashes.to_vec())
}

/// Writes a saved file's bytes to `sink`. If a write fails, the error names `path`.
pub(crate) fn copy_out(
    connection: &Connection,
    content: &Hash,
    size: u64,
    mut sink: impl Write,
    path: &Path,
) -> Result<(), SnapshotError> {
    for hash in chunks_of(connection, content, size)? {
        let chunk = load_chunk(connection, &hash)?;
        sink.write_all(&chunk).map_err(file_error(path))?;
    }
    Ok(())
}

/// Reads one chunk, and checks it against its hash.
fn load_chunk(connection: &Connection, hash: &Hash) -> Result<Vec<u8>, SnapshotError> {
    let damaged = |reason: &str| {
        tracing::debug!(reason, "a chunk cannot be loaded");
        SnapshotError::Damaged("a file's contents are missing or altered".to_owned())
    };
    let data: Option<Vec<u8>> = connection
        .prepare_cached("SELECT data FROM chunks WHERE hash = ?1")?
        .query_row([hash], |row| row.get(0))
        .optional()?;
    let Some(data) = data else {
        return Err(damaged("it is not in the store"));
    };
    let Ok(chunk) = decompress(&data) else {
        return Err(damaged("it cannot be decompressed"));
    };
    if blake3::hash(&chunk) != *hash {
        return Err(damaged("it does not match its hash"));
    }
    Ok(chunk)
}

fn decompress(data: &[u8]) -> io::Result<Vec<u8>> {
    let capacity = match zstd::zstd_safe::get_frame_content_size(data) {
        Ok(Some(size)) => size.min(CHUNK_BYTES),
        Ok(None) | Err(_) => CHUNK_BYTES,
    };
    DECOMPRESSOR.with_borrow_mut(|decompressor| decompressor.decompress(data, capacity as usize))
}
