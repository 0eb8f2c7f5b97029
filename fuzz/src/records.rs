//! What an outsider hands to the vault: ledgers, checkpoints, proofs, keys, addresses and upstream's files.
#![no_main]

use aforge_vault::{DatabaseUrl, Format, Head, Importer, Proof, Verifier, WitnessKey, ledger_key};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (text, lines) = (String::from_utf8_lossy(bytes), || bytes.split(|byte| *byte == b'\n'));
    let mut verifier = Verifier::new(None, Head::parse(&text).ok());
    let _ = lines().try_for_each(|line| verifier.feed(line)).and_then(|()| verifier.finish());
    let _ = Proof::parse(&text).and_then(|proof| proof.check(&proof.key));
    let _ = (ledger_key(&text), text.parse::<WitnessKey>(), DatabaseUrl::parse(&text));
    if let Some(format) = lines().find_map(Format::of_line) {
        let mut importer = Importer::new(format, Some(b"key".to_vec()), None);
        (1..).zip(lines()).try_for_each(|(number, line)| importer.feed(number, line)).unwrap();
    }
});
