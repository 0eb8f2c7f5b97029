//! A walk that leaves out what git ignores. The `ignore` crate's own walk opens ignore files unguarded, so a pipe
//! or a link to a device under such a name would hang the server or use up its memory.

use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use aforge_engine::ProjectContext;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::files::open_text;

/// The weakest first.
const GIT_IGNORE_FILES: [&str; 2] = [".git/info/exclude", ".gitignore"];
const IGNORE_FILE: &str = ".ignore";

/// What holds in one folder: the rules of each folder down to it, the outermost first.
#[derive(Clone, Default)]
struct Rules {
    layers: Vec<Rc<Gitignore>>,
    in_repository: bool,
}

impl Rules {
    fn entering(&self, folder: &Path, context: &ProjectContext) -> Self {
        let mut rules = self.clone();
        if !rules.in_repository && folder.join(".git").exists() {
            rules.in_repository = true;
            rules.layers.push(Rc::new(GitignoreBuilder::new(folder).build_global().0));
        }
        let mut own = GitignoreBuilder::new(folder);
        let names = GIT_IGNORE_FILES.into_iter().filter(|_| rules.in_repository).chain([IGNORE_FILE]);
        for text in names.filter_map(|name| open_text(context, folder.join(name))) {
            // As in git, a line that is no pattern matches nothing.
            text.trim_start_matches('\u{feff}').lines().for_each(|line| _ = own.add_line(None, line));
        }
        rules.layers.extend(own.build().ok().filter(|own| !own.is_empty()).map(Rc::new));
        rules
    }

    fn ignore(&self, path: &Path, is_folder: bool) -> bool {
        let mut rulings = self.layers.iter().rev().map(|layer| layer.matched(path, is_folder));
        path.ends_with(".git") || rulings.find(|ruling| !ruling.is_none()).is_some_and(|ruling| ruling.is_ignore())
    }
}

/// In the order of their names.
pub(crate) fn unignored_files(context: &ProjectContext, root: &Path) -> impl Iterator<Item = PathBuf> {
    let above: Vec<_> = root.ancestors().skip(1).collect();
    let rules = above.iter().rev().fold(Rules::default(), |rules, folder| rules.entering(folder, context));
    let mut waiting = Vec::from_iter(root.symlink_metadata().map(|found| (root.to_owned(), found.file_type(), rules)));
    std::iter::from_fn(move || {
        loop {
            let (path, kind, rules) = waiting.pop()?;
            if kind.is_file() {
                return Some(path);
            }
            let Some(Ok(entries)) = kind.is_dir().then(|| fs::read_dir(&path)) else { continue };
            let rules = rules.entering(&path, context);
            let entries = entries.flatten().filter_map(|entry| Some((entry.path(), entry.file_type().ok()?)));
            let mut kept: Vec<_> = entries.filter(|(path, kind)| !rules.ignore(path, kind.is_dir())).collect();
            kept.sort_by(|a, b| b.0.cmp(&a.0));
            waiting.extend(kept.into_iter().map(|(path, kind)| (path, kind, rules.clone())));
        }
    })
}
