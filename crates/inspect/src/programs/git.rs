//! Git's effects on the work tree and the repository. Its dealings with remotes are in [`super::git_remote`].

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use aforge_core::{Effect, EffectKind, Place};

use super::Call;
use crate::Project;
use crate::args::Args;
use crate::hazards::matches_any;
use crate::project::{GitConfig, is_harmless_git_setting};
use crate::text::{SOME_FILES, SOME_NAME, UNKNOWN, among, base_name, is_known};
use crate::walk::Walk;

const READS: &str = "status diff log show blame annotate grep shortlog describe rev-parse rev-list ls-files ls-tree cat-file
    merge-base name-rev for-each-ref show-ref show-branch whatchanged cherry range-diff diff-tree diff-index diff-files
    count-objects check-ignore check-attr check-mailmap check-ref-format verify-commit verify-tag verify-pack var version
    help stripspace patch-id column show-index get-tar-commit-id interpret-trailers request-pull fast-export";
const EDITS: &str = "add stage mv merge rebase cherry-pick revert am apply commit notes bisect init format-patch archive bundle
    sparse-checkout update-index hash-object write-tree commit-tree mktree mktag symbolic-ref pack-refs repack fsck rerere
    maintenance commit-graph merge-tree merge-file replace read-tree checkout-index multi-pack-index bugreport";
const TAKE_VALUES: &str = "-m --message -F --file -b -B --orphan --source -e --exclude --author --date --format --pretty -o
    --output --output-directory -x --exec --onto -X --strategy-option --depth --branch --origin --push-option --repo --sort";
const COMPARES_FILES: &str = "status diff diff-files diff-index ls-files describe blame";
const STASH_FIRST: &str = "run `git stash -u` first, which keeps the work";

/// One call of git, in the folder where it will run.
pub(super) struct Git<'a> {
    pub args: Args<'a>,
    pub repository: Option<&'a Project>,
}

pub(super) fn git(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let global = Args::parse_leading(call.words, "-C -c --git-dir --work-tree --namespace --config-env");
    let Some((command, words)) = global.words_from(0).split_first() else { return UNKNOWN.to_owned() };
    let settings: Vec<(&str, &str)> =
        global.values("-c").iter().map(|setting| setting.split_once('=').unwrap_or((setting, ""))).collect();
    let is_plain = |(key, value): &(&str, &str)| {
        (is_harmless_git_setting(key, value) && !key.starts_with("remote.")) || among(value, "cat true false")
    };
    if !settings.iter().all(is_plain) || global.has("--git-dir --exec-path --config-env") {
        walk.emit(EffectKind::RunUnknown, "a git setting", Place::Nowhere);
    }
    walk.in_folder(None, |walk| {
        global
            .values("-C --work-tree")
            .iter()
            .filter(|folder| !folder.is_empty())
            .for_each(|folder| walk.enter(folder));
        let folder = Path::new(walk.scope.folder()).to_owned();
        let root = folder
            .ancestors()
            .find(|folder| walk.scope.is_local() && folder.is_absolute() && folder.join(".git").exists());
        let ours = walk.host_env.project.as_ref().filter(|project| Some(project.root.as_path()) == root);
        let other = root.filter(|_| ours.is_none()).map(Project::at);
        let takes_values = if among(command, "clean branch tag config remote push") {
            "-m -F -e --exclude -o --push-option --file --format --sort"
        } else {
            TAKE_VALUES
        };
        let git = Git { args: Args::parse(words, takes_values), repository: ours.or(other.as_ref()) };
        // Git stops at once in a folder that is not there.
        let is_missing = walk.scope.is_local() && is_known(&folder.to_string_lossy()) && !walk.exists(".");
        if git.args.has("--help")
            || (is_missing && global.has("-C") && walk.effects.iter().all(|it| it.kind.is_routine()))
        {
            return UNKNOWN.to_owned();
        }
        git.run(walk, command).unwrap_or_else(|| git.alias(walk, command, &settings, words, call))
    })
}

impl Walk<'_> {
    /// Whether git signs depends on settings that may be anywhere, so the broker is always ready to.
    pub(crate) fn may_sign(&mut self) {
        if self.scope.is_local() {
            self.emit(EffectKind::UseCredential, Effect::SIGNING_KEY, Place::Nowhere);
        }
    }
}

impl Git<'_> {
    /// `None` for a command that git does not have.
    fn run(&self, walk: &mut Walk<'_>, command: &str) -> Option<String> {
        let args = &self.args;
        let first = args.operand(0).unwrap_or_default();
        self.fetch_on_the_side(walk, command);
        match command {
            _ if among(command, READS) => return Some(self.read(walk, command)),
            "branch" | "tag" => return Some(self.refs(walk, command)),
            "push" | "fetch" | "pull" | "clone" | "ls-remote" | "submodule" | "remote" | "lfs" => {
                self.remote_command(walk, command)
            }
            "config" => self.config(walk),
            "checkout" | "switch" | "restore" => self.checkout(walk, command),
            "clean" => self.clean(walk),
            "rm" if args.has("-n --dry-run") => {}
            "rm" if args.has_or_abbreviates("-f --force") && !args.has("--cached") => {
                self.edit(walk);
                args.operands().iter().for_each(|path| walk.change(EffectKind::Delete, path));
            }
            "reset" if args.has_or_abbreviates("--hard") => {
                self.destroy(walk, "discards every uncommitted change", STASH_FIRST)
            }
            "read-tree" | "checkout-index" if args.has("--reset -f --force") => {
                self.destroy(walk, "discards uncommitted changes", STASH_FIRST)
            }
            "stash" if among(first, "drop clear") => {
                self.destroy(walk, "throws away stashed work", "keep it on a branch with `git stash branch`")
            }
            "reflog" if among(first, "expire delete drop") && !args.has("-n --dry-run") => {
                self.destroy(walk, "erases the way back to lost commits", "")
            }
            "gc" if args.values("--prune").iter().any(|age| among(age, "now all")) => {
                self.destroy(walk, "erases lost commits for good", "leave out `--prune`")
            }
            "prune" if !args.has("-n --dry-run") => self.destroy(walk, "erases lost commits for good", "use `git gc`"),
            "update-ref" if args.has("-d") => self.destroy(walk, "deletes a ref", ""),
            "filter-branch" | "filter-repo" => {
                walk.emit(EffectKind::RunCode, command, Place::Nowhere);
                self.destroy(walk, "rewrites the whole history", "try it in a fresh clone");
            }
            "stash" | "reflog" | "worktree" | "notes" if among(first, "list show") => {}
            "reflog" | "prune" => {}
            "worktree" => self.worktree(walk, first),
            "init" if !first.is_empty() => walk.change(EffectKind::Edit, first),
            "credential" => drop(walk.emit(EffectKind::ReadSecret, "git's stored credentials", Place::Nowhere)),
            _ if among(command, EDITS) || among(command, "rm reset stash gc update-ref") => {
                self.ordinary_edit(walk, command)
            }
            _ => return None,
        }
        Some(UNKNOWN.to_owned())
    }

    /// To compare a file with its pointer, Git LFS copies it into its store. Of another project's, only the scratch part is lent.
    pub(super) fn use_lfs_store(&self, walk: &mut Walk<'_>) {
        let Some(git) = self.repository.filter(|it| it.uses_lfs()).and_then(|it| it.git.as_ref()) else { return };
        let store = git.common.join("lfs").to_string_lossy().into_owned();
        let folder = if walk.place(&store).is_in_project() { store } else { format!("{store}/tmp") };
        // A symlink here would lend whatever it leads to.
        if crate::real_path(Path::new(&folder)) == Path::new(&folder) {
            walk.uses(EffectKind::UseCache, &folder);
        }
    }

    fn read(&self, walk: &mut Walk<'_>, command: &str) -> String {
        if among(command, COMPARES_FILES) {
            self.use_lfs_store(walk);
        }
        self.args.values("--output").iter().for_each(|path| walk.write(path, UNKNOWN, false));
        if self.args.has("--ext-diff --open-files-in-pager") || (command == "grep" && self.args.has("-O")) {
            walk.emit(EffectKind::RunUnknown, "a git helper", Place::Nowhere);
        }
        if self.args.has("--no-index") {
            walk.read_all(self.args.operands(), None);
        }
        match (command, self.repository) {
            ("rev-parse", Some(repository)) if self.args.has("--show-toplevel") => {
                format!("{}\n", repository.root.display())
            }
            ("rev-parse" | "describe" | "merge-base" | "rev-list" | "for-each-ref", _) => format!("{SOME_NAME}\n"),
            _ if command == "ls-files" || self.args.has("--name-only -l") => SOME_FILES.to_owned(),
            _ => UNKNOWN.to_owned(),
        }
    }

    fn ordinary_edit(&self, walk: &mut Walk<'_>, command: &str) {
        self.edit(walk);
        if among(command, "commit merge rebase am cherry-pick revert") {
            self.run_hooks(walk, "*");
        }
        if among(command, "commit merge rebase am cherry-pick revert commit-tree") {
            walk.may_sign();
        }
        self.args
            .values("-o --output --output-directory")
            .iter()
            .filter(|_| command != "commit")
            .for_each(|path| walk.change(EffectKind::Edit, path));
        for source in self.args.values("-x --exec").into_iter().filter(|_| command == "rebase") {
            walk.script_in_child(source, Vec::new(), None);
        }
        if command == "bisect" && self.args.operand(0) == Some("run") {
            walk.program(self.args.words_from(1), None);
        }
    }

    /// A repository's hooks usually run its tests or linters, which are code that aforge does not see into.
    pub(super) fn run_hooks(&self, walk: &mut Walk<'_>, names: &str) {
        let folder = self.repository.and_then(Project::hooks_folder).filter(|_| !self.args.has("--no-verify"));
        let mut hooks = folder
            .and_then(|folder| std::fs::read_dir(folder).ok())
            .into_iter()
            .flatten()
            .flatten()
            .map(|hook| hook.path());
        if hooks.any(|hook| {
            hook.extension().is_none()
                && matches_any(names, base_name(&hook.to_string_lossy()))
                && hook.metadata().is_ok_and(|file| file.permissions().mode() & 0o111 != 0)
        }) {
            walk.emit(EffectKind::RunCode, "the repository's hooks", Place::Nowhere);
        }
    }

    fn touch(&self, walk: &mut Walk<'_>, kind: EffectKind) {
        let Some(repository) = self.repository else { return walk.change_within(kind, ".") };
        let root = repository.root.to_string_lossy();
        let place = walk.place(&root);
        walk.emit(kind, root, if place == Place::Repository { Place::Project } else { place });
    }

    pub(super) fn edit(&self, walk: &mut Walk<'_>) {
        self.touch(walk, EffectKind::Edit);
    }

    fn destroy(&self, walk: &mut Walk<'_>, detail: &str, instead: &str) {
        walk.explaining(detail, instead, |walk| self.touch(walk, EffectKind::Overwrite));
    }

    fn refs(&self, walk: &mut Walk<'_>, command: &str) -> String {
        let args = &self.args;
        let forces = args.has("-D -M -C") || args.has_or_abbreviates("-f --force");
        if command == "branch" && forces {
            self.destroy(
                walk,
                "drops a branch even if its commits are merged nowhere",
                "use `git branch -d`, which refuses to lose commits",
            );
        } else if args.has("--unset-upstream --edit-description --set-upstream-to")
            || (args.operand(0).is_some()
                && !args.has("-l --list --contains --no-contains --merged --no-merged --points-at"))
        {
            self.edit(walk);
            if command == "tag" {
                walk.may_sign();
            }
        }
        format!("{SOME_NAME}\n")
    }

    fn checkout(&self, walk: &mut Walk<'_>, command: &str) {
        let args = &self.args;
        self.edit(walk);
        if command != "restore" && args.has_or_abbreviates("-f --force --discard-changes") {
            return self.destroy(walk, "discards every uncommitted change", STASH_FIRST);
        }
        let switched_to = args.value("-b -B --orphan").or(args.operand(0).filter(|name| {
            command == "switch" || (command == "checkout" && args.operand(1).is_none() && !walk.exists(name))
        }));
        walk.branch =
            switched_to.map(|name| if name == "-" { UNKNOWN } else { name }.to_owned()).or(walk.branch.take());
        let branch =
            args.value("-B").or(args.operand(0).filter(|_| command == "switch" && args.has("-C --force-create")));
        let moves_branch = args.operands().len() > usize::from(command == "switch");
        if moves_branch && branch.zip(self.repository).is_some_and(|(branch, repository)| repository.has_branch(branch))
        {
            return self.destroy(
                walk,
                "moves a branch, and drops the commits that only it has",
                "start a branch with a new name",
            );
        }
        let only_unstages = command == "restore" && args.has("-S --staged") && !args.has("-W --worktree");
        if only_unstages || command == "switch" || args.has("-b -B --orphan --ours --theirs") {
            return;
        }
        let operands = args.operands();
        let may_be_revision = |word: &&&str| {
            command == "checkout"
                && !args.follows_double_dash(0)
                && !walk.exists(word)
                && !word.starts_with("./")
                && !word.contains('*')
        };
        let revision = operands.first().filter(may_be_revision);
        let from_index = revision.is_none() && !args.has("-s --source -S --staged");
        for path in operands.iter().skip(usize::from(revision.is_some())) {
            let is_pattern = path.contains(['*', '?', ':']) || !is_known(path);
            for real in walk.resolve(if is_pattern { "." } else { path }, false) {
                if !from_index
                    || self.repository.is_none_or(|repository| repository.has_unstaged_edits(Path::new(&real)))
                {
                    walk.explaining("discards the uncommitted changes there", STASH_FIRST, |walk| {
                        match walk.is_folder(&real) {
                            true => walk.change_within(EffectKind::Overwrite, &real),
                            false => walk.change_real(EffectKind::Overwrite, &real),
                        }
                    });
                }
            }
        }
    }

    fn clean(&self, walk: &mut Walk<'_>) {
        let args = &self.args;
        if args.has("-n --dry-run") {
            return;
        }
        let paths = Some(args.operands()).filter(|paths| !paths.is_empty()).unwrap_or_else(|| vec!["."]);
        for real in paths.iter().flat_map(|path| walk.resolve(path, false)).collect::<Vec<_>>() {
            walk.explaining(
                "deletes untracked files, which git cannot bring back",
                "list them first with `git clean -n`",
                |walk| match walk.is_folder(&real) && walk.place(&real) != Place::Regenerable {
                    true => walk.change_within(EffectKind::Delete, &real),
                    false => walk.change_real(EffectKind::Delete, &real),
                },
            );
        }
    }

    fn worktree(&self, walk: &mut Walk<'_>, action: &str) {
        self.edit(walk);
        match (action, self.args.operand(1)) {
            ("remove" | "move", Some(path)) if self.args.has("-f --force") => walk.change(EffectKind::Delete, path),
            ("add", Some(path)) if let Some(folder) = self.spare_tree(walk, path) => {
                walk.emit(EffectKind::UseCache, &folder, Place::Outside);
                walk.resolve(path, true).into_iter().for_each(|real| walk.remember(real, crate::files::Made::Folder));
            }
            ("remove", Some(path)) if let Some(folder) = self.clean_tree(walk, path) => {
                walk.emit(EffectKind::Discard, folder, Place::Outside);
            }
            ("add" | "remove" | "move", Some(path)) => walk.change(EffectKind::Edit, path),
            _ => {}
        }
    }

    /// Git refuses to remove a work tree with uncommitted work, but deletes its ignored files without a word.
    fn clean_tree(&self, walk: &Walk<'_>, path: &str) -> Option<String> {
        let [real] = <[String; 1]>::try_from(walk.resolve(path, true)).ok()?;
        let (ours, tree) = (walk.host_env.project.as_ref()?.git.as_ref()?, Project::at(Path::new(&real)));
        let is_linked = tree.git.as_ref().is_some_and(|git| git.common == ours.common && git.own != git.common);
        let is_untouched = walk.made.keys().all(|made| !made.starts_with(&real));
        (is_linked && is_untouched && walk.place(&real) == Place::Outside && tree.holds_only_tracked_files())
            .then_some(real)
    }

    /// A new work tree beside the project overwrites nothing, so it gets its folder without asking.
    fn spare_tree(&self, walk: &Walk<'_>, path: &str) -> Option<String> {
        let [real] = <[String; 1]>::try_from(walk.resolve(path, true)).ok()?;
        let rest = Path::new(&real).strip_prefix(walk.host_env.project.as_ref()?.root.parent()?).ok()?;
        // A new `~/bin` or dot folder would be run from, or read as settings.
        let is_plain =
            rest.iter().all(|name| name.to_str().is_some_and(|name| !name.starts_with('.') && name != "bin"));
        let top = walk.host_env.project.as_ref()?.root.with_file_name(rest.iter().next()?);
        let is_new = !walk.exists(&real) && (!top.exists() || top.to_string_lossy().ends_with("trees"));
        let is_free = is_plain && is_new && is_known(&real) && walk.scope.is_local();
        (is_free && walk.place(&real) == Place::Outside && !walk.host_env.is_hidden(Path::new(&real))).then_some(real)
    }

    fn config(&self, walk: &mut Walk<'_>) {
        let args = &self.args;
        let mut operands = args.operands();
        let verb = operands.first().copied().filter(|verb| among(verb, "get set unset list edit"));
        operands.drain(..usize::from(verb.is_some()));
        let removes = verb == Some("unset") || args.has("--unset --unset-all --remove-section");
        let edits = verb == Some("edit") || args.has("--edit -e --rename-section");
        let sets =
            operands.len() > 1 && verb != Some("get") && !args.flag_names().any(|flag| flag.starts_with("--get"));
        let is_harmless = removes || matches!(operands.as_slice(), [key, value] if is_harmless_git_setting(key, value));
        match (args.value("--file"), self.repository.and_then(|repository| repository.git.as_ref())) {
            _ if !(removes || edits || sets) => {}
            (Some(file), _) => walk.change(EffectKind::Edit, file),
            _ if args.has("--global") => walk.change(EffectKind::Edit, &format!("{}/.gitconfig", walk.home())),
            _ if args.has("--system") => walk.change(EffectKind::Edit, "/etc/gitconfig"),
            (_, Some(git)) if !is_harmless || edits => {
                walk.change(EffectKind::Edit, &git.common.join("config").to_string_lossy())
            }
            _ => self.edit(walk),
        }
    }

    pub(super) fn setting(&self, walk: &Walk<'_>, key: &str) -> Option<String> {
        let own = self.repository.and_then(|repository| repository.config().get(key)).map(str::to_owned);
        own.or_else(|| self.global_settings(walk).iter().find_map(|settings| settings.get(key).map(str::to_owned)))
    }

    /// The first of these wins.
    pub(super) fn global_settings(&self, walk: &Walk<'_>) -> Vec<GitConfig> {
        let files = [".gitconfig", ".config/git/config"].into_iter().filter(|_| walk.scope.is_local());
        files.map(|file| GitConfig::read(&walk.host_env.home.join(file))).collect()
    }

    fn alias(
        &self,
        walk: &mut Walk<'_>,
        command: &str,
        settings: &[(&str, &str)],
        words: &[String],
        call: &Call<'_>,
    ) -> String {
        let key = format!("alias.{}", command.to_ascii_lowercase());
        let given = settings
            .iter()
            .rev()
            .find(|(name, _)| name.eq_ignore_ascii_case(&key))
            .map(|(_, meaning)| (*meaning).to_owned());
        let Some(meaning) = given.or_else(|| self.setting(walk, &key)) else {
            if !is_known(command) {
                walk.unseen_code(command);
            }
            return walk.unknown_program(&Call {
                name: "git",
                words: &[&[command.to_owned()], words].concat(),
                input: call.input,
            });
        };
        let source = meaning.strip_prefix('!').map_or_else(|| format!("git {meaning}"), str::to_owned);
        let root = self.repository.filter(|_| meaning.starts_with('!')).and_then(|repository| repository.root.to_str());
        walk.in_folder(root, |walk| {
            walk.script_in_child(&format!("{source} \"$@\""), [&["git".to_owned()], words].concat(), call.input)
        })
    }
}
