//! `find`: which files it would pick, and what it would do to them.

use std::path::Path;

use aforge_core::EffectKind;

use super::Call;
use crate::shell::wildcard_matches;
use crate::text::{UNKNOWN, among, is_known};
use crate::walk::Walk;

/// A search is tried on this many entries, and may pick this many. Past either, it picks "some files".
const MAX_VISITED: usize = 4000;
const MAX_PICKED: usize = 200;
/// Tests that say nothing about which files are wanted.
const NEUTRAL: &str = "-depth -xdev -mount -print -print0 -prune -a -and -delete -ls -noleaf -follow -daystart";

#[derive(Default)]
struct Search<'a> {
    /// Alternatives: a file must match one of them, if there are any.
    names: Vec<(&'a str, bool)>,
    kind: Option<&'a str>,
    max_depth: Option<usize>,
    has_min_depth: bool,
    /// There is a test that is not followed, so the files picked may be fewer.
    narrowed: bool,
    /// There is an `-o` or a negation that is not followed, so the files picked may be others.
    tangled: bool,
    deletes: bool,
    commands: Vec<&'a [String]>,
}

pub(super) fn find(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let words = call
        .words
        .iter()
        .position(|word| !among(word, "-H -L -P --"))
        .and_then(|at| call.words.get(at..))
        .unwrap_or_default();
    let (roots, expression) =
        words.split_at(words.iter().take_while(|word| !word.starts_with('-') && !among(word, "( !")).count());
    let search = read_expression(walk, expression);
    let here = [".".to_owned()];
    let mut output = String::new();
    for root in if roots.is_empty() { &here } else { roots } {
        walk.glance(root);
        let acts = search.deletes || !search.commands.is_empty() || walk.forks > 0 || walk.depth > 2;
        for path in if acts { search.pick(walk, root) } else { vec![format!("{root}/{UNKNOWN}")] } {
            if search.deletes {
                walk.change(EffectKind::Delete, &path);
            }
            for command in &search.commands {
                let argv: Vec<String> = command.iter().map(|word| word.replace("{}", &path)).collect();
                walk.program(&argv, None);
            }
            output.extend([&path, "\n"]);
        }
    }
    if search.commands.is_empty() && !expression.iter().any(|word| among(word, "-printf -ls")) {
        output
    } else {
        UNKNOWN.to_owned()
    }
}

fn read_expression<'a>(walk: &mut Walk<'_>, expression: &'a [String]) -> Search<'a> {
    let (mut search, mut words, mut previous) = (Search::default(), expression.iter(), "");
    while let Some(word) = words.next() {
        let negated = among(previous, "! -not");
        match word.as_str() {
            "-exec" | "-execdir" | "-ok" | "-okdir" => {
                let rest = words.as_slice();
                let length = words.by_ref().take_while(|word| !among(word, "; +")).count();
                search.commands.extend(rest.get(..length));
            }
            "-name" | "-iname" if !negated => {
                search.names.extend(words.next().map(|name| (name.as_str(), word == "-iname")))
            }
            "-type" if !negated => search.kind = words.next().map(String::as_str),
            "-maxdepth" => search.max_depth = words.next().and_then(|depth| depth.parse().ok()),
            "-mindepth" => search.has_min_depth = words.next().is_some_and(|depth| depth != "0"),
            "-fprint" | "-fprint0" | "-fprintf" | "-fls" => {
                words.next().into_iter().for_each(|file| walk.write(file, UNKNOWN, false))
            }
            "-o" | "-or" | "," => {
                let joins_names = among(previous, "-name -iname")
                    && words.as_slice().first().is_some_and(|next| among(next, "-name -iname"));
                search.tangled |= !joins_names;
            }
            "(" => search.tangled |= negated,
            test => {
                search.deletes |= test == "-delete";
                search.narrowed |= test.starts_with('-') && !among(test, NEUTRAL);
            }
        }
        previous = word;
    }
    search
}

impl Search<'_> {
    fn pick(&self, walk: &mut Walk<'_>, root: &str) -> Vec<String> {
        let some = vec![format!("{}/{UNKNOWN}", root.trim_end_matches('/'))];
        let picks_all = self.names.iter().all(|(name, _)| *name == "*") && !self.narrowed && !self.tangled;
        if picks_all && self.kind != Some("l") && (self.max_depth.is_none() || self.kind.is_none()) {
            let whole = walk.resolve(root, true).iter().all(|real| walk.place(real) != aforge_core::Place::Repository);
            return if whole || !(self.has_min_depth || self.kind.is_some()) { vec![root.to_owned()] } else { some };
        }
        let followable = walk.scope.is_local()
            && !self.tangled
            && !self.names.is_empty()
            && self.names.iter().all(|(name, _)| is_known(name));
        match walk.resolve(root, true).as_slice() {
            [real] if followable && walk.place(real).is_in_project() && is_known(real) => {
                self.try_in(walk, Path::new(real)).unwrap_or(some)
            }
            _ => some,
        }
    }

    fn try_in(&self, walk: &mut Walk<'_>, root: &Path) -> Option<Vec<String>> {
        let project = walk.host_env.project.as_ref()?;
        let (mut picked, mut waiting, mut visited) = (Vec::new(), vec![(root.to_owned(), 1)], 0);
        while let Some((folder, depth)) = waiting.pop() {
            for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
                let (path, is_folder) = (entry.path(), entry.file_type().is_ok_and(|kind| kind.is_dir()));
                visited += 1;
                if self.matches(&entry.file_name().to_string_lossy(), is_folder) {
                    picked.push(path.to_string_lossy().into_owned());
                } else if is_folder && project.is_regenerable(&path) {
                    picked.push(format!("{}/{UNKNOWN}", path.display()));
                } else if is_folder && self.max_depth.is_none_or(|max| depth < max) && !path.ends_with(".git/objects") {
                    waiting.push((path, depth + 1));
                }
                if visited > MAX_VISITED || picked.len() > MAX_PICKED {
                    return walk.spend(visited / 16).then(|| self.by_name_alone(walk, root)).flatten();
                }
            }
        }
        // The commands are looked at even if nothing matches yet.
        picked.push(format!("{}/{}", root.display(), self.names.first()?.0));
        walk.spend(visited / 16).then_some(picked)
    }

    /// In a tree too large to search, names such as `*.pyc` still say enough.
    fn by_name_alone(&self, walk: &Walk<'_>, root: &Path) -> Option<Vec<String>> {
        let project = walk.host_env.project.as_ref()?;
        let paths = self.names.iter().map(|(name, _)| root.join(name));
        paths.map(|path| project.is_regenerable(&path).then(|| path.to_string_lossy().into_owned())).collect()
    }

    fn matches(&self, name: &str, is_folder: bool) -> bool {
        let named = |(pattern, any_case): &(&str, bool)| match any_case {
            true => wildcard_matches(&pattern.to_lowercase(), &name.to_lowercase()),
            false => wildcard_matches(pattern, name),
        };
        self.kind != Some(if is_folder { "f" } else { "d" }) && self.names.iter().any(named)
    }
}
