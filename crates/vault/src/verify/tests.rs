use aforge_core::{Ending, Event, Outcome};
use ed25519_dalek::SigningKey;
use tlog_tiles::HashReader;

use super::*;
use crate::{LedgerKey, Vault, VaultError};

fn ledger(entries: usize, key: u8) -> (Vec<String>, String) {
    let folder = tempfile::tempdir().unwrap();
    let mut vault =
        Vault::open(&folder.path().join("v.db"), LedgerKey::new(SigningKey::from_bytes(&[key; 32]))).unwrap();
    for n in 0..entries {
        vault.record(Event::Outcome { run: n.to_string(), outcome: Outcome::new(Ending::Exited(0)) }).unwrap();
    }
    let mut lines = Vec::new();
    let collect = |line: &[u8]| {
        lines.push(String::from_utf8(line.to_vec()).unwrap());
        Ok::<_, VaultError>(())
    };
    vault.each_entry(None, collect).unwrap();
    let checkpoint = vault.checkpoint(&verify(&lines, None).unwrap()).unwrap();
    (lines, checkpoint)
}

fn verify(lines: &[String], checkpoint: Option<&str>) -> Result<Verified, Break> {
    let mut verifier = Verifier::new(None, checkpoint)?;
    lines.iter().try_for_each(|line| verifier.feed(line.as_bytes()))?;
    verifier.finish()
}

#[test]
fn the_root_is_the_one_that_a_transparency_log_computes() {
    struct Stored(Vec<Hash>);
    impl HashReader for Stored {
        fn read_hashes(&self, indexes: &[u64]) -> Result<Vec<Hash>, tlog_tiles::Error> {
            Ok(indexes.iter().map(|&index| self.0[index as usize]).collect())
        }
    }
    let (lines, _) = ledger(13, 1);
    let mut stored = Stored(Vec::new());
    for (n, line) in lines.iter().enumerate() {
        let hashes = tlog_tiles::stored_hashes(n as u64, line.as_bytes(), &stored).unwrap();
        stored.0.extend(hashes);
        assert_eq!(verify(&lines[..=n], None).unwrap().root, tlog_tiles::tree_hash(n as u64 + 1, &stored).unwrap());
    }
}

#[test]
fn an_edit_is_blamed_on_the_entry_that_was_edited() {
    let (lines, _) = ledger(3, 1);
    for n in 0..3 {
        let mut edited = lines.clone();
        edited[n] = edited[n].replace(r#""exit":0"#, r#""exit":1"#);
        assert_eq!(verify(&edited, None).unwrap_err(), Break::Changed { entry: n as u64 + 1 });
    }
}

#[test]
fn a_repeated_key_cannot_show_a_reader_another_value() {
    let (mut lines, _) = ledger(1, 1);
    lines[0] = lines[0].replacen('{', r#"{"exit":9,"#, 1);
    assert!(matches!(verify(&lines, None), Err(Break::Unreadable { entry: 1, .. })));
}

#[test]
fn a_checkpoint_catches_a_cut_tail_and_a_rewrite() {
    let (lines, checkpoint) = ledger(4, 1);
    assert!(verify(&lines, Some(&checkpoint.replace('\n', "\r\n"))).is_ok());
    assert_eq!(verify(&lines[..3], Some(&checkpoint)).unwrap_err(), Break::Truncated { covered: 4, found: 3 });
    assert_eq!(verify(&[], Some(&checkpoint)).unwrap_err(), Break::Truncated { covered: 4, found: 0 });
    assert_eq!(verify(&ledger(5, 1).0, Some(&checkpoint)).unwrap_err(), Break::Rewritten { covered: 4 });
    assert_eq!(verify(&ledger(4, 2).0, Some(&checkpoint)).unwrap_err(), Break::CheckpointSignature);
    let shrunk = checkpoint.replace("\n4\n", "\n3\n");
    assert_eq!(verify(&lines[..3], Some(&shrunk)).unwrap_err(), Break::CheckpointSignature);
}
