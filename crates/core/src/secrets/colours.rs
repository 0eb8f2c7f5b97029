//! Takes the colour codes out of some output, since a highlight can begin or end in the middle of a secret.

use std::ops::Range;

const ESCAPE: u8 = 0x1b;
const MAX_CODE_LEN: usize = 48;

/// Some bytes without their colour codes.
pub(super) struct Uncoloured {
    pub bytes: Vec<u8>,
    /// For each code, the place in `bytes` where it stood, and the length of all the codes up to its end.
    removed: Vec<(usize, usize)>,
    /// A code that the end of the bytes cuts short is left out too. It began here.
    pub cut_code: Option<usize>,
}

/// Yields the place of each colour code. The last may be cut short, and then it ends past the bytes.
pub(super) fn codes_in(bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
    memchr::memchr_iter(ESCAPE, bytes).filter_map(|at| {
        let rest = bytes.get(at + 1..)?;
        let is_parameter = |byte: &&u8| byte.is_ascii_digit() || b";:".contains(byte);
        let parameters = rest.iter().skip(1).take(MAX_CODE_LEN).take_while(is_parameter).count();
        // grep follows each change of colour with the code that clears the rest of the line.
        let is_code =
            matches!(rest.first(), None | Some(b'[')) && matches!(rest.get(parameters + 1), None | Some(b'm' | b'K'));
        is_code.then_some(at..at + parameters + 3)
    })
}

impl Uncoloured {
    /// Returns `None` if `coloured` has no code in it.
    pub(super) fn of(coloured: &[u8]) -> Option<Self> {
        let mut plain = Self { bytes: Vec::new(), removed: Vec::new(), cut_code: None };
        let mut position = 0;
        for code in codes_in(coloured) {
            plain.bytes.extend_from_slice(coloured.get(position..code.start)?);
            plain.removed.push((plain.bytes.len(), code.end - plain.bytes.len()));
            plain.cut_code = (code.end > coloured.len()).then_some(code.start);
            position = code.end;
        }
        if position == 0 {
            return None;
        }
        plain.bytes.extend_from_slice(coloured.get(position..).unwrap_or_default());
        Some(plain)
    }

    /// Returns the place among the coloured bytes of the byte that is at `at` here.
    pub(super) fn original(&self, at: usize) -> usize {
        let codes_before = self.removed.partition_point(|(place, _)| *place <= at);
        at + self.removed.get(codes_before.wrapping_sub(1)).map_or(0, |(_, length)| *length)
    }
}
