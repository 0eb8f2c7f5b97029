//! Masks output as it is written, even where a secret is split between two writes.

use super::Secrets;
use super::search::write_masked;

/// This many bytes are kept from before what is undecided, to tell whether a token begins a word.
const CONTEXT_LEN: usize = 2;

/// Passes bytes on with their secrets masked. Only bytes that could begin a secret are kept waiting.
pub struct StreamMasker {
    secrets: Secrets,
    pending: Vec<u8>,
    /// This many of the pending bytes have been passed on already.
    passed: usize,
    has_masked: bool,
}

impl StreamMasker {
    /// Starts a stream.
    pub fn new(secrets: Secrets) -> Self {
        Self { secrets, pending: Vec::new(), passed: 0, has_masked: false }
    }

    /// Takes more bytes, and returns what can be passed on. `scratch` may be used to hold that.
    pub fn feed<'a>(&mut self, bytes: &'a [u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
        scratch.clear();
        self.pending.extend_from_slice(bytes);
        let scan = self.secrets.scan(&self.pending, false);
        let mut decided = scan.undecided;
        // A secret that reaches into the undecided bytes may turn out to be part of a longer one.
        for found in scan.found.iter().rev() {
            if (found.begins..found.range.end).contains(&decided) {
                decided = found.begins;
            }
        }
        let end = decided.max(self.passed);
        let start_of_new = self.pending.len() - bytes.len();
        let is_untouched = scan.found.is_empty() && self.passed == start_of_new;
        self.has_masked |= !scan.found.is_empty();
        if !is_untouched {
            write_masked(&self.pending, self.passed..end, &scan.found, scratch);
        }
        let forgotten = decided.saturating_sub(CONTEXT_LEN);
        self.pending.drain(..forgotten);
        self.passed = end - forgotten;
        if is_untouched { bytes.get(..end - start_of_new).unwrap_or_default() } else { scratch }
    }

    /// Says whether the stream has had a secret in it.
    pub fn has_masked(&self) -> bool {
        self.has_masked
    }

    /// Says whether any bytes are waiting.
    pub fn is_waiting(&self) -> bool {
        self.passed < self.pending.len()
    }

    /// Returns the bytes that are waiting, because the stream has paused or ended. If they then turn out to have been
    /// the start of a secret, the rest of it is still masked.
    pub fn flush(&mut self) -> Vec<u8> {
        let mut out = Vec::new();
        let found = self.secrets.find(&self.pending);
        self.has_masked |= !found.is_empty();
        write_masked(&self.pending, self.passed..self.pending.len(), &found, &mut out);
        self.passed = self.pending.len();
        out
    }
}
