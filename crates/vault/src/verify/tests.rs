use aforge_core::{Ending, Event, Outcome};
use jiff::Timestamp;
use tempfile::TempDir;
use tlog_tiles::HashReader;

use super::*;
use crate::key_file::KeyFile;
use crate::{Durability, Unwitnessed, Vault, VaultError, Witness};

fn vault(key: u8) -> (Vault, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("v.key"), [&b"aforge key v1\n"[..], &[key; 32]].concat()).unwrap();
    (Vault::open(&folder.path().join("v.db")).unwrap(), folder)
}

fn grow(vault: &mut Vault, entries: usize) -> Vec<String> {
    let event = |n: usize| Event::Outcome { run: format!("run {n}"), outcome: Outcome::new(Ending::Exited(0)) };
    vault
        .write(Durability::Now, |writer| (0..entries).map(|n| writer.append(event(n)).map(|it| it.id)).collect())
        .unwrap()
}

fn lines_of(vault: &Vault) -> Vec<String> {
    let mut lines = Vec::new();
    let collect = |line: &[u8]| {
        lines.push(String::from_utf8(line.to_vec()).unwrap());
        Ok::<_, VaultError>(())
    };
    vault.each_entry(0, collect).unwrap();
    lines
}

fn ledger(entries: usize, key: u8) -> (Vec<String>, String) {
    let (mut vault, _folder) = vault(key);
    grow(&mut vault, entries);
    (lines_of(&vault), vault.checkpoint(None).unwrap().to_string())
}

fn verify(lines: &[String], checkpoint: Option<&str>) -> Result<Verified, Break> {
    verify_by(None, lines, checkpoint)
}

fn verify_by(key: Option<&str>, lines: &[String], checkpoint: Option<&str>) -> Result<Verified, Break> {
    let mut verifier = Verifier::new(key, checkpoint.map(Head::parse).transpose()?);
    for line in lines {
        verifier.feed(line.as_bytes())?;
    }
    verifier.finish()
}

#[test]
fn every_entry_and_every_earlier_checkpoint_can_be_proved_with_or_without_the_stored_tree() {
    let (mut vault, _folder) = vault(1);
    let mut ids = Vec::new();
    let mut heads = vec![vault.checkpoint(None).unwrap()];
    for more in [1, 14, 1, 1, 15, 33] {
        ids.extend(grow(&mut vault, more));
        heads.push(vault.checkpoint(None).unwrap());
    }
    let head = heads.last().unwrap();
    assert_eq!(verify(&lines_of(&vault), None).unwrap().root, head.root);
    vault.database.execute("DELETE FROM subtrees WHERE place % 2", &[]).unwrap();
    for (id, since) in ids.iter().zip(heads.iter().cycle()).step_by(4) {
        let proven = vault.prove(Some(id), head, Some(since)).unwrap().check(vault.public_key()).unwrap();
        assert!(proven.receipts.iter().any(|it| it.id == *id) && proven.since.unwrap().size == since.size);
    }
    vault.database.execute("UPDATE entries SET entry = replace(entry, 'run 3', 'run 4') WHERE seq = 4", &[]).unwrap();
    assert!(vault.prove(Some(&ids[4]), head, None).is_err());
}

#[test]
fn any_key_of_a_ledger_checks_all_of_it_and_a_retired_key_signs_nothing_more() {
    let (mut vault, folder) = vault(1);
    let mut other_process = Vault::open(&folder.path().join("v.db")).unwrap();
    let first = vault.public_key().to_owned();
    let id = grow(&mut vault, 2).remove(0);
    let old = vault.checkpoint(None).unwrap();
    let keys = [first, vault.rotate("me").unwrap(), vault.rotate("me").unwrap()];
    grow(&mut other_process, 1);
    let lines = lines_of(&vault);
    let head = vault.checkpoint(None).unwrap();
    let proof = vault.prove(Some(&id), &head, Some(&old)).unwrap();
    for key in &keys {
        assert_eq!(verify_by(Some(key), &lines, Some(&old.to_string())).unwrap().signers, keys);
        proof.check(key).unwrap();
    }
    assert_eq!(verify_by(Some(&keys[1]), &lines[..3], None).unwrap_err(), Break::NeverSigned(keys[1].clone()));
    assert!(proof.check(self::vault(2).0.public_key()).is_err());

    let retired = crate::entry::LedgerKey::new(KeyFile { secret: [1; 32].into(), earlier: Vec::new() });
    let halt = Event::Halt { by: String::new() };
    vault.write(Durability::Now, |writer| writer.append_signed(halt, &retired)).unwrap();
    assert!(matches!(verify(&lines_of(&vault), None), Err(Break::OtherSigner { entry: 8, .. })));
}

#[test]
fn a_rotation_that_was_cut_short_is_finished_and_a_lost_key_signs_nothing() {
    let (mut vault, folder) = vault(1);
    let database = folder.path().join("v.db");
    let key = folder.path().join("v.key");
    let waiting = folder.path().join("v.next-key");
    let old = std::fs::read(&key).unwrap();
    let new = vault.rotate("me").unwrap();
    std::fs::rename(&key, &waiting).unwrap();
    std::fs::write(&key, old).unwrap();
    assert_eq!((Vault::open(&database).unwrap().public_key(), waiting.exists()), (new.as_str(), false));

    std::fs::remove_file(&key).unwrap();
    let refused = Vault::open(&database).unwrap().record(Event::Halt { by: String::new() });
    assert!(matches!(refused, Err(VaultError::OtherKey(_))));
}

#[test]
fn a_witness_cosigns_only_what_extends_what_it_has_seen() {
    let (mut honest, folder) = vault(1);
    let (mut forked, _other) = vault(1);
    let mut witness = Witness::open(folder.path(), vec![honest.public_key().to_owned()]).unwrap();
    let key = witness.key().to_string().parse().unwrap();
    let mut offer = |vault: &mut Vault, more: usize, old: u64| {
        grow(vault, more);
        let head = vault.checkpoint(None).unwrap();
        let proof: String = vault.consistency(old, head.size).unwrap().iter().map(|hash| format!("{hash}\n")).collect();
        let answer = witness.add_checkpoint(format!("old {old}\n{proof}\n{head}").as_bytes(), Timestamp::UNIX_EPOCH);
        answer.map(|line| head.with_signatures(&line).cosigned_by(&key))
    };
    for (more, old) in [(0, 0), (3, 0), (0, 3), (17, 3)] {
        assert_eq!(offer(&mut honest, more, old).unwrap(), Some(Timestamp::UNIX_EPOCH));
    }
    assert!(matches!(offer(&mut forked, 5, 0), Err(Unwitnessed::OtherSize { latest: 20, .. })));
    assert!(matches!(offer(&mut forked, 15, 20), Err(Unwitnessed::Fork { .. })));
    assert!(matches!(offer(&mut forked, 1, 20), Err(Unwitnessed::Fork { .. })));
    assert!(matches!(offer(&mut vault(2).0, 1, 0), Err(Unwitnessed::UnknownLedger)));
    honest.rotate("me").unwrap();
    assert!(matches!(offer(&mut honest, 0, 20), Err(Unwitnessed::UnknownSigner)));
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
