//! Finds the lines of the private keys in files. A diff, a search or a part of a file can show such a line without the
//! line that begins its key, and then it has no shape.

use std::path::{Path, PathBuf};

use aforge_core::{Effect, EffectKind, KeyLines, Secret, lines_of_keys};
use aforge_inspect::{Project, bytes_up_to, settings_text};

use super::MAX_SECRETS_IN_FILE;

const MAX_READ_FILES_SEARCHED: usize = 16;
const MAX_ENTRIES_WALKED: usize = 200_000;
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Returns each line of the private keys in `text`.
pub(super) fn lines_in(text: &str) -> Vec<Secret> {
    lines_of_keys(text.as_bytes()).iter().take(MAX_SECRETS_IN_FILE).map(|line| Secret::new("key", line, None)).collect()
}

/// Returns the lines of the keys in the files that an action names and reads, wherever those are.
pub(super) fn lines_read_by(effects: &[Effect]) -> Vec<Secret> {
    let reads = effects.iter().filter(|effect| effect.kind == EffectKind::Read).take(MAX_READ_FILES_SEARCHED);
    let texts = reads.filter_map(|effect| settings_text(Path::new(&effect.target)));
    texts.flat_map(|text| lines_in(&text)).take(MAX_SECRETS_IN_FILE).collect()
}

/// Returns the lines of the keys in all the files under `roots`, outside build folders. This reads each of those files.
pub(super) fn lines_under(roots: &[PathBuf]) -> KeyLines {
    let mut lines = KeyLines::default();
    for root in roots {
        let mut walk = ignore::WalkBuilder::new(root);
        walk.standard_filters(false).max_filesize(Some(MAX_FILE_BYTES)).filter_entry(|entry| {
            let is_folder = entry.file_type().is_some_and(|kind| kind.is_dir());
            let name = Path::new(entry.file_name());
            !(is_folder && (name == ".git" || Project::is_named_like_build_output(name)))
        });
        let entries = walk.build().flatten().take(MAX_ENTRIES_WALKED);
        for file in entries.filter(|entry| entry.file_type().is_some_and(|kind| kind.is_file())) {
            lines.add(&bytes_up_to(file.path(), MAX_FILE_BYTES).unwrap_or_default());
        }
    }
    lines
}
