//! Streams a dump of SQL into a compressed file and out again, in bounded memory however long its lines are.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;

use aforge_snapshot::{Contents, Progress, SnapshotError, Table, Watcher};

const BUFFER_BYTES: usize = 256 << 10;
const MAX_PIECE_BYTES: u64 = 1 << 20;
const PROGRESS_STEP_BYTES: u64 = 1 << 20;
/// A checkpoint must leave this much of the disk free.
pub(crate) const RESERVED_BYTES: u64 = 256 << 20;
const COMPRESSION_LEVEL: i32 = 1;

/// A line, or a part of a long one.
#[derive(Clone, Copy)]
pub(crate) struct Piece<'a> {
    pub bytes: &'a [u8],
    pub begins_line: bool,
}

/// Follows a dump as it goes by, and sums up what it holds.
pub(crate) trait Outline {
    /// Returns whether the piece belongs in the checkpoint.
    fn take(&mut self, piece: Piece<'_>) -> bool;

    fn finish(self) -> Contents;
}

impl<'a> Piece<'a> {
    pub(crate) fn ends_line(self) -> bool {
        self.bytes.ends_with(b"\n")
    }

    /// Returns the rest of a line that begins with `start`.
    pub(crate) fn after(self, start: &str) -> Option<&'a [u8]> {
        self.bytes.strip_prefix(start.as_bytes()).filter(|_| self.begins_line)
    }
}

pub(crate) fn each_piece(source: impl Read, mut each: impl FnMut(Piece<'_>) -> io::Result<()>) -> io::Result<()> {
    let mut source = BufReader::with_capacity(BUFFER_BYTES, source);
    let (mut bytes, mut begins_line) = (Vec::new(), true);
    while source.by_ref().take(MAX_PIECE_BYTES).read_until(b'\n', &mut bytes)? > 0 {
        let piece = Piece { bytes: &bytes, begins_line };
        each(piece)?;
        begins_line = piece.ends_line();
        bytes.clear();
    }
    Ok(())
}

/// Compresses a dump into `file`, and returns what it holds.
pub(crate) fn save(
    dump: impl Read,
    file: &File,
    mut outline: impl Outline,
    on_progress: Watcher<'_>,
) -> io::Result<Contents> {
    let mut encoder = zstd::Encoder::new(file, COMPRESSION_LEVEL)?;
    encoder.include_checksum(true)?;
    let mut saved = BufWriter::with_capacity(BUFFER_BYTES, encoder);
    let (mut bytes, mut reported) = (0, 0);
    each_piece(dump, |piece| {
        bytes += piece.bytes.len() as u64;
        if bytes - reported >= PROGRESS_STEP_BYTES {
            reported = bytes;
            check_room(file, 0)?;
            if on_progress(Progress { files: 0, bytes, is_of_database: true }).is_break() {
                return Err(io::Error::other(SnapshotError::Interrupted));
            }
        }
        if outline.take(piece) { saved.write_all(piece.bytes) } else { Ok(()) }
    })?;
    saved.into_inner().map_err(io::IntoInnerError::into_error)?.finish()?;
    Ok(outline.finish())
}

/// Fails unless `bytes` more can be written beside `file`, with room to spare.
pub(crate) fn check_room(file: &File, bytes: u64) -> io::Result<()> {
    let disk = rustix::fs::fstatvfs(file)?;
    if disk.f_bavail.saturating_mul(disk.f_frsize) < bytes.saturating_add(RESERVED_BYTES) {
        return Err(io::ErrorKind::StorageFull.into());
    }
    Ok(())
}

/// Opens a saved dump. Reading it fails at the end if it is damaged.
pub(crate) fn open(path: &Path) -> io::Result<impl Read + use<>> {
    zstd::Decoder::new(File::open(path)?)
}

/// Folds one more line of a table's definition into its digest.
pub(crate) fn add_to_schema(table: &mut Table, line: &[u8]) {
    table.schema = short(blake3::Hasher::new().update(&table.schema).update(line));
}

pub(crate) fn short(hasher: &blake3::Hasher) -> [u8; 16] {
    hasher.finalize().as_bytes().first_chunk().copied().unwrap_or_default()
}
