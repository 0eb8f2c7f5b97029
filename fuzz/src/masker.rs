//! The masker of output. However the stream around a secret is made and cut, the secret does not get through.
#![no_main]

use aforge_core::{Secret, Secrets, StreamMasker};

const SECRET: &str = "kq3Zp9-Vw7_tYx2Lm8Rb";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [place, piece_len, text @ ..] = bytes else { return };
    let (before, after) = text.split_at(usize::from(*place).min(text.len()));
    let stream = [before, SECRET.as_bytes(), after].concat();
    let mut masker = StreamMasker::new(Secrets::new(vec![Secret::new("KEY", SECRET, None)], None));
    let mut shown = Vec::new();
    for piece in stream.chunks(usize::from(*piece_len) + 1) {
        masker.room(piece.len()).copy_from_slice(piece);
        shown.extend(masker.advance(piece.len()));
    }
    shown.extend(masker.flush());
    assert!(!shown.windows(SECRET.len()).any(|window| window == SECRET.as_bytes()));
});
