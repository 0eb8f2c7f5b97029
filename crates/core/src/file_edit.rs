//! What an agent's own tool says that it will do to a file.

/// One call's change to one file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FileEdit {
    /// The file is given this text.
    Write(String),
    /// Each replacement is made wherever its text first occurs.
    Replace(Vec<Replacement>),
    /// Each hunk is made after the one before it. With `source`, the text comes from that file, which is being moved.
    Patch { source: Option<String>, hunks: Vec<Replacement> },
    /// The file is removed.
    Delete,
    /// The call's arguments do not say what the file will hold.
    Unknown,
}

/// A piece of text, and what takes its place. Empty text stands for the end of the file.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Replacement {
    pub old: String,
    pub new: String,
    /// Whether every occurrence is replaced.
    pub is_everywhere: bool,
}

impl FileEdit {
    /// Returns the text that the edit leaves, or `None` if that cannot be known.
    ///
    /// `read` gives the present text of the named file, or of the edited one, with `\n` for each line ending.
    pub fn applied_to(&self, read: impl Fn(Option<&str>) -> Option<String>) -> Option<String> {
        let (mut text, replacements) = match self {
            Self::Write(text) => return Some(text.clone()),
            Self::Replace(replacements) => (read(None)?, replacements),
            Self::Patch { source, hunks } => (read(source.as_deref())?, hunks),
            Self::Delete | Self::Unknown => return None,
        };
        let is_patch = matches!(self, Self::Patch { .. });
        if is_patch && !text.is_empty() && !text.ends_with('\n') {
            text.push('\n');
        }
        let mut position = 0;
        for Replacement { old, new, is_everywhere } in replacements {
            let (old, new) = (old.replace("\r\n", "\n"), new.replace("\r\n", "\n"));
            if old.is_empty() {
                text.push_str(&new);
            } else if *is_everywhere {
                text = text.replace(&old, &new);
            } else {
                let start = position + text.get(position..)?.find(&old)?;
                text.replace_range(start..start + old.len(), &new);
                position = if is_patch { start + new.len() } else { 0 };
            }
        }
        Some(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replacing(old: &str, new: &str) -> Replacement {
        Replacement { old: old.to_owned(), new: new.to_owned(), is_everywhere: false }
    }

    #[test]
    fn a_patch_goes_through_the_file_in_order_and_other_edits_start_from_the_top() {
        let apply = |edit: FileEdit| edit.applied_to(|_| Some("x\nmiddle\nx".to_owned()));
        let steps = vec![replacing("middle\n", "centre\n"), replacing("x\n", "y\n")];
        assert_eq!(apply(FileEdit::Replace(steps.clone())).unwrap(), "y\ncentre\nx");
        assert_eq!(apply(FileEdit::Patch { source: None, hunks: steps }).unwrap(), "x\ncentre\ny\n");
        assert_eq!(apply(FileEdit::Replace(vec![replacing("absent", "")])), None);
    }
}
