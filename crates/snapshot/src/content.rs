//! File contents, stored once each as compressed chunks.
//!
//! A file of one chunk is named by that chunk's hash. A longer one is named by the hash of its list of chunks.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::path::Path;

use rusqlite::{Connection, OptionalExtension};

use crate::node::Hash;
use crate::{SnapshotError, at};

const CHUNK_BYTES: u64 = 1 << 20;
const COMPRESSION_LEVEL: i32 = 1;

thread_local! {
    /// Making one costs more than a small file does.
    static DECOMPRESSOR: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
}

pub(crate) struct Saver<'a> {
    connection: &'a Connection,
    compressor: Option<zstd::bulk::Compressor<'static>>,
    chunk: Vec<u8>,
    pub added_bytes: u64,
}

impl<'a> Saver<'a> {
    pub(crate) fn new(connection: &'a Connection) -> Self {
        Self { connection, compressor: None, chunk: Vec::new(), added_bytes: 0 }
    }

    /// Returns the content's name and size, or `None` if the file cannot be read to its end.
    pub(crate) fn save(&mut self, mut file: impl Read) -> Result<Option<(Hash, u64)>, SnapshotError> {
        let (mut hashes, mut size) = (Vec::new(), 0);
        while hashes.is_empty() || self.chunk.len() as u64 == CHUNK_BYTES {
            self.chunk.clear();
            match file.by_ref().take(CHUNK_BYTES).read_to_end(&mut self.chunk) {
                Ok(0) if size > 0 => break,
                Ok(length) => size += length as u64,
                Err(_) => return Ok(None),
            }
            hashes.push(self.save_chunk()?);
        }
        if let [only] = hashes.as_slice() {
            return Ok(Some((*only, size)));
        }
        self.chunk = hashes.concat();
        Ok(Some((self.save_chunk()?, size)))
    }

    fn save_chunk(&mut self) -> Result<Hash, SnapshotError> {
        let hash: Hash = blake3::hash(&self.chunk).into();
        if !self.connection.prepare_cached("SELECT 1 FROM chunks WHERE hash = ?1")?.exists([hash])? {
            let failed = |error: std::io::Error| SnapshotError::Damaged(error.to_string());
            let compressor = self
                .compressor
                .take()
                .map_or_else(|| zstd::bulk::Compressor::new(COMPRESSION_LEVEL), Ok)
                .map_err(failed)?;
            let data = self.compressor.insert(compressor).compress(&self.chunk).map_err(failed)?;
            self.added_bytes += data.len() as u64;
            self.connection.prepare_cached("INSERT INTO chunks (hash, data) VALUES (?1, ?2)")?.execute((hash, data))?;
        }
        Ok(hash)
    }
}

/// The chunks that hold a file's bytes, in order.
pub(crate) fn chunks_of(connection: &Connection, content: &Hash, size: u64) -> Result<Vec<Hash>, SnapshotError> {
    Ok(if size <= CHUNK_BYTES { vec![*content] } else { load_chunk(connection, content)?.as_chunks().0.to_vec() })
}

/// `path` is named if writing fails.
pub(crate) fn copy_out(
    connection: &Connection,
    content: &Hash,
    size: u64,
    mut sink: impl Write,
    path: &Path,
) -> Result<(), SnapshotError> {
    chunks_of(connection, content, size)?
        .iter()
        .try_for_each(|hash| sink.write_all(&load_chunk(connection, hash)?).map_err(at(path)))
}

fn load_chunk(connection: &Connection, hash: &Hash) -> Result<Vec<u8>, SnapshotError> {
    let data: Option<Vec<u8>> = connection
        .prepare_cached("SELECT data FROM chunks WHERE hash = ?1")?
        .query_row([hash], |row| row.get(0))
        .optional()?;
    let chunk = data.and_then(|data| {
        let size =
            zstd::zstd_safe::get_frame_content_size(&data).ok().flatten().unwrap_or(CHUNK_BYTES).min(CHUNK_BYTES);
        DECOMPRESSOR.with_borrow_mut(|decompressor| decompressor.decompress(&data, size as usize).ok())
    });
    chunk
        .filter(|chunk| blake3::hash(chunk) == *hash)
        .ok_or_else(|| SnapshotError::Damaged("a file's contents are missing or altered".to_owned()))
}
