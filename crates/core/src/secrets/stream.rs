//! Masks output as it is written, even where a secret is split between two writes.

use std::ops::Range;

use super::Secrets;
use super::search::write_masked;

/// This many bytes are kept from before what is undecided, to tell whether a token begins a word.
const CONTEXT_LEN: usize = 2;
/// The room begins a page. Some processors copy a pipe's pages several times more slowly to any other place.
const ALIGNMENT: usize = 4096;

/// Passes bytes on with their secrets masked. Only bytes that could begin a secret are kept waiting.
///
/// The caller reads straight into the masker's buffer, since a copy would cost as much as the search.
pub struct StreamMasker {
    secrets: Secrets,
    buffer: Vec<u8>,
    /// This part of the buffer must be searched again, together with what follows it.
    kept: Range<usize>,
    /// This many of the kept bytes have been passed on already.
    passed: usize,
    masked: Vec<u8>,
    has_masked: bool,
}

impl StreamMasker {
    /// Starts a stream.
    pub fn new(secrets: Secrets) -> Self {
        Self { secrets, buffer: Vec::new(), kept: 0..0, passed: 0, masked: Vec::new(), has_masked: false }
    }

    /// Returns room for `length` more bytes. Fill its start, and then call [`Self::advance`].
    pub fn room(&mut self, length: usize) -> &mut [u8] {
        let kept_len = self.kept.len();
        self.buffer.resize((ALIGNMENT + kept_len + length).max(self.buffer.len()), 0);
        let start = (ALIGNMENT - (self.buffer.as_ptr().addr() + kept_len) % ALIGNMENT) % ALIGNMENT;
        self.buffer.copy_within(self.kept.clone(), start);
        self.kept = start..start + kept_len;
        self.buffer.get_mut(self.kept.end..self.kept.end + length).unwrap_or_default()
    }

    /// Takes the first `length` bytes of the room, and returns what can be passed on.
    pub fn advance(&mut self, length: usize) -> &[u8] {
        let bytes = self.buffer.get(self.kept.start..self.kept.end + length).unwrap_or_default();
        let scan = self.secrets.scan(bytes, false);
        let mut decided = scan.undecided;
        // A secret that reaches into the undecided bytes may turn out to be part of a longer one.
        for found in scan.found.iter().rev() {
            if (found.begins..found.range.end).contains(&decided) {
                decided = found.begins;
            }
        }
        let ready = self.passed..decided.max(self.passed);
        let forgotten = decided.saturating_sub(CONTEXT_LEN);
        self.kept = self.kept.start + forgotten..self.kept.start + bytes.len();
        self.passed = ready.end - forgotten;
        if scan.found.is_empty() {
            return bytes.get(ready).unwrap_or_default();
        }
        self.has_masked = true;
        self.masked.clear();
        write_masked(bytes, ready, &scan.found, &mut self.masked);
        &self.masked
    }

    /// Says whether the stream has had a secret in it.
    pub fn has_masked(&self) -> bool {
        self.has_masked
    }

    /// Says whether any bytes are waiting.
    pub fn is_waiting(&self) -> bool {
        self.passed < self.kept.len()
    }

    /// Returns the bytes that are waiting, because the stream has paused or ended. If they then turn out to have been
    /// the start of a secret, the rest of it is still masked.
    pub fn flush(&mut self) -> Vec<u8> {
        let bytes = self.buffer.get(self.kept.clone()).unwrap_or_default();
        let (found, mut out) = (self.secrets.find(bytes), Vec::new());
        self.has_masked |= !found.is_empty();
        write_masked(bytes, self.passed..bytes.len(), &found, &mut out);
        self.passed = bytes.len();
        out
    }
}
