//! Keeps a mask that an agent writes back from destroying the value that it stands for.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use aforge_core::{FileEdit, Restored, has_mask};
use aforge_inspect::{bytes_up_to, real_path, settings_text};
use aforge_snapshot::{Change, Node, Recorder, SnapshotError};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};

use super::{ExecError, Executor, RunReport};

const MAX_FILE_BYTES: u64 = 1 << 20;

impl Executor<'_> {
    /// Puts the real values into each file that the run has rewritten from its masked text.
    pub(super) fn restore_masked(&self, recorder: &mut Recorder, report: &mut RunReport) -> Result<(), SnapshotError> {
        let mut mended = Vec::new();
        for change in recorder.rewritten_files() {
            if !bytes_up_to(&change.path, MAX_FILE_BYTES).is_some_and(|bytes| has_mask(&bytes)) {
                continue;
            }
            let contents = |node: &Node| recorder.store().contents(node, MAX_FILE_BYTES);
            let Some(Ok(old)) = change.before.as_ref().map(contents).transpose()?.flatten().map(String::from_utf8)
            else {
                continue;
            };
            let shown = self.context.relative(&change.path);
            match self.restore_in(&change, &old) {
                Ok(Restored::Unchanged) => continue,
                Ok(Restored::Text(_)) => report.notes.push(format!(
                    "{shown} has its secrets back in place of their masks; if this command also committed it, commit it again"
                )),
                Ok(Restored::Lost(name)) => report.refused_writes.push(lost_value(&shown, &name, "is put back as it was")),
                Err(error) => report.refused_writes.push(format!(
                    "{shown} has a mask in place of a secret, which could not be restored: {error}; `aforge undo` brings it back"
                )),
            }
            mended.push(change);
        }
        if mended.is_empty() {
            return Ok(());
        }
        recorder.note_reverted(&mended)
    }

    fn restore_in(&self, change: &Change, old: &str) -> io::Result<Restored> {
        // A job may still be running, and could put a link in the file's place.
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::openat2(CWD, &change.path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?);
        let Ok(new) = io::read_to_string((&file).take(MAX_FILE_BYTES)) else { return Ok(Restored::Unchanged) };
        let restored = self.context.secrets().restore(old, &new);
        let text = match &restored {
            Restored::Unchanged => return Ok(restored),
            Restored::Text(text) => text,
            Restored::Lost(_) => old,
        };
        file.write_all_at(text.as_bytes(), 0)?;
        file.set_len(text.len() as u64)?;
        Ok(restored)
    }

    /// An agent's own tool writes its text as it is, so an edit that would put a mask over a value is refused.
    pub(super) fn refuse_masked_edits(&self, cwd: &Path) -> Result<(), ExecError> {
        for (path, edit) in self.edits.iter().filter(|(_, edit)| *edit != FileEdit::Delete) {
            let path = real_path(&cwd.join(path));
            let Some(old) = settings_text(&path) else { continue };
            let Some(new) = edit.applied_to(|_| Some(old.replace("\r\n", "\n"))) else { continue };
            if has_mask(new.as_bytes()) && self.context.secrets().restore(&old, &new) != Restored::Unchanged {
                return Err(ExecError::Masked(self.context.relative(&path)));
            }
        }
        Ok(())
    }
}

/// Says why a file that would have lost a value was not changed, and what to do.
pub fn lost_value(file: &str, name: &str, consequence: &str) -> String {
    format!(
        "{file} would lose {name}, since its mask stands under another name, so it {consequence}; rename it with `sed -i`"
    )
}
