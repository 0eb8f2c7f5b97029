use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};

use aforge_sandbox::{Write, WriteKind};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::clock::Reading;
use crate::recorder::unstoppable;
use crate::*;

const KEEP: Retention = Retention { days: 7, mib: 1024 };
const NAMES: [&[u8]; 7] = [b"a", b"b", b"a b", b"-rf", b"new\nline", b"\xff\xfe", "caf\u{e9}".as_bytes()];

/// Maps each path to its mode, and to its bytes or its symlink's target.
type Tree = BTreeMap<PathBuf, (u32, Vec<u8>)>;

/// A temporary project with a store of its own.
struct Sample {
    root: PathBuf,
    store: Store,
    records: u32,
    _folder: tempfile::TempDir,
}

#[derive(Debug, Clone)]
enum Edit {
    Write(Vec<u8>),
    Folder,
    Link(PathBuf),
    Mode(u32),
    Remove,
    MoveTo(PathBuf),
}

impl Sample {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap().join("project");
        fs::create_dir(&root).unwrap();
        Self {
            store: Snapshots::new(folder.path().join("snapshots")).open(&root).unwrap(),
            root,
            records: 0,
            _folder: folder,
        }
    }

    /// Opens a record that is filled by scanning, for an action that names the whole project.
    fn begin(&mut self) -> Recorder {
        self.begin_for(&Purpose { named: std::slice::from_ref(&self.root.clone()), ..Purpose::default() })
    }

    fn begin_for(&mut self, purpose: &Purpose<'_>) -> Recorder {
        self.records += 1;
        self.store.reopen().unwrap().begin(&self.records.to_string(), purpose, KEEP, &unstoppable).unwrap()
    }

    fn close(mut recorder: Recorder) -> String {
        recorder.close(&unstoppable).unwrap();
        recorder.record().id.clone()
    }

    fn record(&mut self, change: impl FnOnce(&Self)) -> String {
        let recorder = self.begin();
        change(self);
        Self::close(recorder)
    }

    /// Removes a file as a watched run would.
    fn record_removal(&mut self, path: &str) -> String {
        let mut recorder = self.begin_for(&Purpose { is_watched: true, ..Purpose::default() });
        recorder.before(&Write::new(WriteKind::Remove, &self.root.join(path))).unwrap();
        fs::remove_file(self.root.join(path)).unwrap();
        Self::close(recorder)
    }

    fn plan(&self, id: &str, force: bool) -> UndoPlan {
        self.store.plan_undo(&self.store.find(id).unwrap(), Selection { paths: &[], force }).unwrap()
    }

    /// Forces the undo of a record, and returns the undo's own id. A record with no changes is not kept, so it is skipped.
    fn undo(&mut self, id: &str) -> String {
        let mut recorder = self.begin_for(&Purpose { kind: Kind::Reversal, is_watched: true, ..Purpose::default() });
        if self.store.find(id).is_ok() {
            recorder.restore(&self.plan(id, true)).unwrap();
        }
        Self::close(recorder)
    }

    /// Collects when the machine's clock has moved on by `wall_days`, and its uptime by `uptime_days`.
    fn collect(&self, mib: Option<u32>, wall_days: i64, uptime_days: i64) -> Collected {
        let now = Reading::now();
        let later = Reading { wall: now.wall + wall_days * 86_400, uptime: now.uptime + uptime_days * 86_400, ..now };
        let mut collected = Collected::default();
        self.store.collect(None, mib, &later, &mut collected).unwrap();
        collected
    }

    fn write(&self, path: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.root.join(path).parent().unwrap()).unwrap();
        fs::write(self.root.join(path), bytes).unwrap();
    }

    /// Applies the edits, and replaces whatever is in their way. An edit that the modes forbid is skipped.
    fn apply(&self, edits: &[(PathBuf, Edit)]) {
        for (path, edit) in edits {
            let _ = self.apply_one(&self.root.join(path), edit);
        }
    }

    fn apply_one(&self, path: &Path, edit: &Edit) -> std::io::Result<()> {
        let remove = |path: &Path| fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
        let is_folder = |path: &Path| path.symlink_metadata().is_ok_and(|file| file.is_dir());
        let folders: Vec<&Path> = path.ancestors().skip(1).collect();
        for folder in folders.iter().rev() {
            if !is_folder(folder) {
                let _ = remove(folder);
                let _ = fs::create_dir(folder);
            }
        }
        if !folders.into_iter().all(is_folder) {
            return Ok(());
        }
        match edit {
            Edit::Write(bytes) => {
                if !path.symlink_metadata().is_ok_and(|file| file.is_file()) {
                    let _ = remove(path);
                    fs::File::create_new(path)?;
                }
                fs::write(path, bytes)
            }
            Edit::Folder => {
                let _ = fs::remove_file(path);
                fs::create_dir(path)
            }
            Edit::Link(target) => {
                let _ = remove(path);
                symlink(target, path)
            }
            Edit::Mode(_) if path.is_symlink() => Ok(()),
            Edit::Mode(mode) => fs::set_permissions(path, fs::Permissions::from_mode(*mode)),
            Edit::Remove => remove(path),
            Edit::MoveTo(target) => fs::rename(path, self.root.join(target)),
        }
    }

    fn tree(&self) -> Tree {
        fn visit(path: &Path, tree: &mut Tree) {
            let file = path.symlink_metadata().unwrap();
            if file.is_symlink() {
                let target = fs::read_link(path).unwrap();
                tree.insert(path.to_owned(), (0, target.as_os_str().as_bytes().to_vec()));
                return;
            }
            fs::set_permissions(path, fs::Permissions::from_mode(0o700)).unwrap();
            if let Ok(entries) = fs::read_dir(path) {
                for entry in entries {
                    visit(&entry.unwrap().path(), tree);
                }
            }
            tree.insert(path.to_owned(), (file.permissions().mode(), fs::read(path).unwrap_or_default()));
            fs::set_permissions(path, file.permissions()).unwrap();
        }
        let mut tree = Tree::new();
        visit(&self.root, &mut tree);
        tree
    }
}

impl Drop for Sample {
    fn drop(&mut self) {
        for path in self.tree().keys() {
            if !path.is_symlink() {
                fs::set_permissions(path, fs::Permissions::from_mode(0o700)).unwrap();
            }
        }
    }
}

fn edits() -> impl Strategy<Value = Vec<(PathBuf, Edit)>> {
    let path = || {
        prop::collection::vec(prop::sample::select(NAMES.map(OsStr::from_bytes).to_vec()), 1..4)
            .prop_map(PathBuf::from_iter)
    };
    let edit = prop_oneof![
        4 => prop::collection::vec(any::<u8>(), 0..4).prop_map(Edit::Write),
        1 => Just(Edit::Folder),
        1 => path().prop_map(Edit::Link),
        2 => prop::sample::select(vec![0, 0o111, 0o400, 0o555, 0o600, 0o755, 0o1777]).prop_map(Edit::Mode),
        2 => Just(Edit::Remove),
        1 => path().prop_map(Edit::MoveTo),
    ];
    prop::collection::vec((path(), edit), 0..40)
}

proptest! {
    #![proptest_config(Config { cases: 96, rng_seed: RngSeed::Fixed(888), failure_persistence: None, ..Config::default() })]

    #[test]
    fn undo_gives_back_an_identical_tree_and_can_itself_be_undone(start in edits(), run in edits()) {
        let mut sample = Sample::new();
        sample.apply(&start);
        let before = sample.tree();
        let id = sample.record(|sample| sample.apply(&run));
        let after = sample.tree();
        if sample.store.find(&id).is_ok() {
            prop_assert_eq!(sample.plan(&id, false).left, []);
        }
        let undo = sample.undo(&id);
        prop_assert_eq!(sample.tree(), before);
        sample.undo(&undo);
        prop_assert_eq!(sample.tree(), after);
    }

    #[test]
    fn a_forced_undo_loses_nothing_that_came_later(start in edits(), run in edits(), later in edits()) {
        let mut sample = Sample::new();
        sample.apply(&start);
        let id = sample.record(|sample| sample.apply(&run));
        sample.apply(&later);
        let latest = sample.tree();
        let undo = sample.undo(&id);
        sample.undo(&undo);
        prop_assert_eq!(sample.tree(), latest);
    }
}

#[test]
fn files_on_either_side_of_a_chunk_boundary_come_back() {
    let mut sample = Sample::new();
    for size in [0, (1 << 20) - 1, 1 << 20, (1 << 20) + 1, 2 << 20] {
        sample.write(&format!("data/{size}"), (0..size).map(|at| (at % 251) as u8).collect::<Vec<_>>());
    }
    let before = sample.tree();
    let id = sample.record(|sample| fs::remove_dir_all(&sample.root).unwrap());
    sample.undo(&id);
    assert!(sample.tree() == before);
}

#[test]
fn overlapping_runs_hide_nothing_from_each_other() {
    let mut sample = Sample::new();
    sample.write("a", "old");
    let first = sample.begin();
    sample.write("a", "new");
    let second = sample.begin();
    sample.write("b", "new");
    Sample::close(second);
    let id = Sample::close(first);
    assert!(sample.store.find(&id).unwrap().is_shared);
    assert_eq!(sample.plan(&id, false).left, [Left { path: sample.root.join("b"), reason: Reason::Unsure }]);
    sample.undo(&id);
    assert_eq!(fs::read(sample.root.join("a")).unwrap(), b"old");
}

#[test]
fn only_large_untracked_build_output_is_left_out() {
    let mut sample = Sample::new();
    sample.write("node_modules/small.js", "kept");
    let before = sample.tree();
    let recorder = sample.begin();
    fs::File::create(sample.root.join("node_modules/large")).unwrap().set_len(33 << 20).unwrap();
    let after = sample.tree();
    let grew = Sample::close(recorder);
    assert!(sample.collect(None, 0, 0).kept_bytes < 200 << 10);
    let undo = sample.undo(&grew);
    assert!(sample.tree() == before);
    sample.undo(&undo);
    assert!(sample.tree() == after);
}

fn noise(seed: u8, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&[seed]).finalize_xof().fill(&mut bytes);
    bytes
}

#[test]
fn collecting_forgets_by_size_and_by_age_and_keeps_the_rest_undoable() {
    let mut sample = Sample::new();
    sample.write("data", noise(9, 700 << 10));
    let ids: Vec<String> =
        (0..4).map(|seed| sample.record(|sample| sample.write("data", noise(seed, 700 << 10)))).collect();
    assert_eq!(sample.collect(None, 1, 1).forgotten_runs, 0);
    let by_size = sample.collect(Some(0), 1, 1);
    assert!(by_size.forgotten_runs == 3 && by_size.freed_bytes > 1 << 20, "{by_size:?}");
    sample.undo(&ids[3]);
    assert!(fs::read(sample.root.join("data")).unwrap() == noise(2, 700 << 10));
    let by_age = sample.collect(None, 9, 9);
    assert!(by_age.forgotten_runs == 2 && by_age.kept_bytes < 100 << 10, "{by_age:?}");
}

#[test]
fn what_is_large_or_regenerable_is_dropped_before_an_older_small_file() {
    let mut sample = Sample::new();
    let files = [
        ("notes", 10),
        ("node_modules/a/index.js", 900 << 10),
        ("medium", 1500 << 10),
        ("large", 2500 << 10),
        ("last", 5 << 20),
    ];
    let mut ids = Vec::new();
    for (seed, (path, length)) in (0..).zip(files) {
        sample.write(path, noise(seed, length));
        ids.push(sample.record_removal(path));
    }
    sample.record(|_| {});
    sample.collect(Some(2), 0, 0);
    for id in &ids {
        if sample.store.find(id).is_ok() && sample.plan(id, false).left.is_empty() {
            sample.undo(id);
        }
    }
    assert_eq!(files.map(|(path, _)| sample.root.join(path).exists()), [true, false, true, false, true]);
}

#[test]
fn a_wrong_clock_forgets_nothing() {
    let mut sample = Sample::new();
    sample.write("only", "copy");
    let id = sample.record_removal("only");
    for wall_days in [3650, -20_000, 0, 3650, 0] {
        assert_eq!(sample.collect(None, wall_days, 0).forgotten_runs, 0);
    }
    let after_restart = Reading { wall: i64::MAX, boot: "another".to_owned(), uptime: 1 };
    sample.store.collect(None, None, &after_restart, &mut Collected::default()).unwrap();
    sample.undo(&id);
    assert_eq!(fs::read(sample.root.join("only")).unwrap(), b"copy");
}

#[test]
fn many_files_come_back_whole_among_folders_that_shut_their_owner_out() {
    let mut sample = Sample::new();
    let folders = || (0..40).map(|number| format!("{}/{number}", number % 4));
    let files = || folders().flat_map(|folder| (0..20).map(move |number| format!("{folder}/{number}")));
    let set_modes = |sample: &Sample, mode: u32| {
        for folder in folders().step_by(3).chain(["0".to_owned(), "1".to_owned()]) {
            fs::set_permissions(sample.root.join(folder), fs::Permissions::from_mode(mode)).unwrap();
        }
    };
    for file in files() {
        sample.write(&file, &file);
    }
    set_modes(&sample, 0);
    let before = sample.tree();
    let run = sample.record(|sample| {
        for folder in ["0", "1"] {
            fs::set_permissions(sample.root.join(folder), fs::Permissions::from_mode(0o700)).unwrap();
        }
        set_modes(sample, 0o700);
        for file in files() {
            fs::remove_file(sample.root.join(file)).unwrap();
        }
        set_modes(sample, 0);
    });
    assert_ne!(sample.tree(), before);
    sample.undo(&run);
    assert_eq!(sample.tree(), before);
}
