//! What a command can write to aforge: the journal's log, a push in git's protocol, and a database's dump.
#![no_main]

use aforge_core::Secrets;
use aforge_sandbox::{LogEntry, read_updates, secrets_among};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (_, taken) = LogEntry::<Vec<String>>::decode_all(&mut bytes.to_vec());
    assert!(taken <= bytes.len());

    let mut raw = Vec::new();
    if let Ok(updates) = read_updates(&mut &*bytes, &mut raw) {
        // The remote gets exactly the bytes that were judged.
        assert!(bytes.starts_with(&raw) && updates.iter().all(|update| update.name.starts_with("refs/")));
    }
    let _ = secrets_among(&Secrets::new(Vec::new(), None), bytes);
    let _ = aforge_databases::read_dump(bytes);
});
