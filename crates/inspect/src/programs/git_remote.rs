//! Git and its remotes: which one a command reaches, what it needs to get there, and what it would lose.

use std::path::Path;
use std::sync::Arc;

use crate::Project;
use crate::project::GitConfig;
use aforge_core::{EffectKind, Place, Push, PushedRef, repository_of};

use super::git::Git;
use crate::files::Made;
use crate::text::{UNKNOWN, among, base_name, is_known};
use crate::walk::Walk;

const WRITES_FILES: &str =
    "checkout switch restore reset merge rebase cherry-pick revert stash worktree sparse-checkout bisect";
const SHOWS_FILES: &str = "log show diff blame grep cat-file format-patch";

impl Git<'_> {
    pub(super) fn remote_command(&self, walk: &mut Walk<'_>, command: &str) {
        let args = &self.args;
        let first = args.operand(0);
        if args.has("--upload-pack --receive-pack --exec --template --config")
            || (command == "clone" && args.has("-u -c"))
        {
            walk.emit(EffectKind::RunUnknown, "a git helper", Place::Nowhere);
        }
        match (command, first.unwrap_or_default()) {
            ("push", _) => return self.push(walk),
            ("ls-remote", _) => return self.reach(walk, EffectKind::Fetch, &self.address(walk, first)),
            ("clone", source) => {
                self.reach(walk, EffectKind::Fetch, source);
                let folder = args.operand(1).unwrap_or_else(|| base_name(source).trim_end_matches(".git"));
                walk.change(EffectKind::Edit, folder);
                return walk.resolve(folder, true).into_iter().for_each(|real| walk.remember(real, Made::Folder));
            }
            (
                "remote" | "submodule" | "lfs",
                "" | "get-url" | "status" | "summary" | "ls-files" | "env" | "version",
            ) => return self.use_lfs_store(walk),
            ("submodule", "foreach") => drop(walk.script_in_child(&args.words_from(1).join(" "), Vec::new(), None)),
            ("submodule", "add") => self.reach(walk, EffectKind::Fetch, args.operand(1).unwrap_or_default()),
            ("remote", "show" | "update" | "prune") => {
                self.reach(walk, EffectKind::Fetch, &self.address(walk, args.operand(1)))
            }
            ("submodule", "update") | ("lfs", "pull" | "fetch") => {
                self.reach(walk, EffectKind::Fetch, &self.address(walk, None))
            }
            ("lfs", "push") => self.reach(walk, EffectKind::Push, &self.address(walk, args.operand(1))),
            ("fetch" | "pull", _) => self.reach(walk, EffectKind::Fetch, &self.address(walk, first)),
            _ => {}
        }
        self.edit(walk);
        if command == "pull" {
            walk.may_sign();
            self.run_hooks(
                walk,
                "post-merge post-rewrite post-checkout pre-merge-commit pre-rebase reference-transaction",
            );
        }
    }

    /// Some commands that are not about remotes read from one all the same, as any may that needs a file in a partial clone or from Git LFS.
    pub(super) fn fetch_on_the_side(&self, walk: &mut Walk<'_>, command: &str) {
        let is_promisor = |(key, value): &(String, String)| {
            let name = key.strip_prefix("remote.")?.strip_suffix(".promisor")?;
            (value == "true").then(|| name.to_owned())
        };
        let remote = match command {
            "archive" => self.args.value("--remote").map(str::to_owned),
            _ if among(command, WRITES_FILES) && self.repository.is_some_and(Project::uses_lfs) => {
                Some(self.remote_name(walk, None))
                    .filter(|name| self.setting(walk, &format!("remote.{name}.url")).is_some())
            }
            _ if among(command, WRITES_FILES) || among(command, SHOWS_FILES) => {
                self.repository.and_then(|it| it.config().entries().iter().find_map(is_promisor))
            }
            _ => None,
        };
        if let Some(remote) = remote {
            self.reach(walk, EffectKind::Fetch, &self.address(walk, Some(&remote)));
        }
    }

    fn push(&self, walk: &mut Walk<'_>) {
        let args = &self.args;
        let for_branch = || self.setting(walk, &format!("branch.{}.pushremote", self.repository?.branch()?));
        let usual = for_branch().or_else(|| self.setting(walk, "remote.pushdefault"));
        let remote = args.operand(0).or(args.value("--repo")).or(usual.as_deref());
        let pushes_to = self.setting(walk, &format!("remote.{}.pushurl", self.remote_name(walk, remote)));
        let address = pushes_to.unwrap_or_else(|| self.address(walk, remote));
        let refs: Vec<&str> = args.operands().into_iter().skip(1).collect();
        let marked = |mark: char| refs.iter().any(|name| name.starts_with(mark));
        let (kind, detail, instead) = if args.has("-n --dry-run") {
            (EffectKind::Fetch, "", "")
        } else if args.has_or_abbreviates("-f --force --force-with-lease --mirror") || marked('+') {
            (
                EffectKind::Destroy,
                "force-pushes, which can erase commits that only the remote has",
                "push to a new branch",
            )
        } else if args.has_or_abbreviates("-d --delete --prune") || marked(':') {
            (EffectKind::Destroy, "deletes a branch or a tag on the remote", "")
        } else if remote.is_some_and(|remote| among(remote, "heroku dokku production prod"))
            || address.contains("heroku.com")
        {
            (EffectKind::Deploy, "pushes to a remote that deploys what it receives", "")
        } else if remote.is_some_and(|remote| remote == address && remote.contains([':', '/'])) {
            (
                EffectKind::Send,
                "pushes the project to an address that is not one of its remotes",
                "push to a named remote",
            )
        } else {
            (EffectKind::Push, "", "")
        };
        let start = walk.effects.len();
        walk.explaining(detail, instead, |walk| self.reach(walk, kind, &address));
        let current = walk.branch.clone().or_else(|| self.repository?.branch()).unwrap_or_else(|| UNKNOWN.to_owned());
        let named = refs.iter().map(|name| {
            name.rsplit(':')
                .next()
                .unwrap_or(name)
                .trim_start_matches('+')
                .trim_start_matches("refs/heads/")
                .trim_start_matches("heads/")
        });
        let mut branches: Vec<String> =
            named.map(|name| if among(name, "HEAD @") { current.clone() } else { name.to_owned() }).collect();
        if args.has("--all --branches --mirror") {
            branches.push(UNKNOWN.to_owned());
        } else if branches.is_empty() && !args.has("--tags") {
            branches.push(current);
        }
        if let Some(effect) = walk.effects.iter_mut().skip(start).find(|effect| effect.kind == kind) {
            effect.branches =
                branches.iter().map(|name| if is_known(name) { name.clone() } else { "*".to_owned() }).collect();
            effect.push = self.repository.filter(|_| kind == EffectKind::Destroy).map(|repository| {
                let updates = self.updates(&refs, &effect.branches);
                Arc::new(Push { repository: repository.root.clone(), address, updates })
            });
        }
        self.edit(walk);
        self.run_hooks(walk, "pre-push reference-transaction");
    }

    /// `branches` are where `refs` go, in the same order.
    fn updates(&self, refs: &[&str], branches: &[String]) -> Vec<(Option<String>, String)> {
        let (args, any) = (&self.args, || vec![(None, "*".to_owned())]);
        if args.has_or_abbreviates("--tags --prune --follow-tags") || !refs.iter().all(|name| is_known(name)) {
            return any();
        }
        let sources = refs.iter().map(|name| name.trim_start_matches('+').split(':').next().unwrap_or_default());
        let sources = sources
            .chain(["HEAD"])
            .map(|source| (!source.is_empty() && !args.has_or_abbreviates("-d --delete")).then(|| source.to_owned()));
        sources.zip(branches.iter().cloned()).collect()
    }

    /// The address behind a remote's name. Without a name, that of the current branch's remote.
    fn address(&self, walk: &Walk<'_>, remote: Option<&str>) -> String {
        let name = self.remote_name(walk, remote);
        self.setting(walk, &format!("remote.{name}.url")).unwrap_or(name)
    }

    fn remote_name(&self, walk: &Walk<'_>, remote: Option<&str>) -> String {
        let tracked = || self.setting(walk, &format!("branch.{}.remote", self.repository?.branch()?));
        remote.map(str::to_owned).or_else(tracked).unwrap_or_else(|| "origin".to_owned())
    }

    /// Applies the longest of the `insteadOf` rules that fit, and for a push first tries the `pushInsteadOf` ones.
    fn rewritten(&self, walk: &Walk<'_>, address: &str, pushes: bool) -> String {
        let global = self.global_settings(walk);
        let settings = || global.iter().chain(self.repository.map(Project::config)).flat_map(GitConfig::entries);
        let by_rules = |ending: &str| {
            let rules =
                settings().filter_map(|(key, start)| Some((key.strip_prefix("url.")?.strip_suffix(ending)?, start)));
            let (base, rest) = rules
                .filter_map(|(base, start)| Some((base, address.strip_prefix(start.as_str())?)))
                .min_by_key(|(_, rest)| rest.len())?;
            Some(format!("{base}{rest}"))
        };
        let for_push = pushes.then(|| by_rules(".pushinsteadof")).flatten();
        for_push.or_else(|| by_rules(".insteadof")).unwrap_or_else(|| address.to_owned())
    }

    fn reach(&self, walk: &mut Walk<'_>, kind: EffectKind, address: &str) {
        let address = &self.rewritten(walk, address, kind != EffectKind::Fetch);
        let path = address.strip_prefix("file://").unwrap_or(address);
        if walk.scope.is_local() && is_known(path) && (path.starts_with(['/', '.']) || walk.is_folder(path)) {
            let root = self.repository.and_then(|repository| repository.root.to_str());
            for real in walk.in_folder(root, |walk| walk.resolve(path, true)) {
                // A push gets the right to write there, so it must really be a repository.
                let is_repository =
                    [".", ".git"].iter().any(|inner| Path::new(&real).join(inner).join("objects").is_dir());
                match kind {
                    EffectKind::Fetch => walk.look(&real),
                    _ if is_repository => drop(walk.emit(kind, &real, Place::Outside)),
                    _ => walk.change_real(EffectKind::Edit, &real),
                }
            }
            return;
        }
        if address.contains("::") && !address.contains('[') {
            walk.emit(EffectKind::RunUnknown, "a git remote helper", Place::Nowhere);
        }
        walk.contact(kind, address);
        let is_brokered = !address.starts_with("git://") && !address.contains("::") && walk.scope.is_local();
        if let Some(effect) = walk.effects.last_mut().filter(|effect| effect.kind == kind && is_brokered) {
            effect.remote = Some(repository_of(address));
        }
        if !address.starts_with("http") {
            return walk.use_ssh();
        }
        for file in [".git-credentials", ".config/git/credentials", ".netrc", ".config/gh"] {
            walk.uses(EffectKind::UseCredential, &format!("{}/{file}", walk.home()));
        }
        walk.uses(EffectKind::UseVariable, "GH_TOKEN GITHUB_TOKEN");
    }
}

impl Walk<'_> {
    /// Emits the effect of using the user's login for a repository that the command's words do not call for.
    pub(crate) fn strange_remote(&mut self, repository: &str, pushes: bool) {
        let (kind, verb) = if pushes { (EffectKind::Send, "push to") } else { (EffectKind::Connect, "fetch from") };
        let detail = format!(
            "is not a remote that the command names and the project already had, and git would {verb} it with your login"
        );
        let instead = "name, in a git command, a remote that the project had before this session";
        self.blaming(repository, |walk| {
            walk.explaining(&detail, instead, |walk| walk.emit(kind, repository, Place::Remote).web = true);
        });
    }

    /// Emits the effects of the refs that git is really about to push.
    pub(crate) fn pushed_refs(&mut self, remote: &str, refs: &[PushedRef]) {
        self.blaming("git push", |walk| {
            for PushedRef { name, is_deleted, erased } in refs {
                let (kind, detail) = match erased.as_ref().map(|id| id.get(..10).unwrap_or(id)) {
                    _ if *is_deleted => (EffectKind::Destroy, format!("would delete {name} at {remote}")),
                    Some(id) => {
                        (EffectKind::Destroy, format!("would force {name} at {remote}, and erase commit {id} from it"))
                    }
                    None => (EffectKind::Push, String::new()),
                };
                walk.explaining(&detail, "name the remote and a branch of your own", |walk| {
                    walk.emit(kind, remote, Place::Remote).branches = vec![name.clone()];
                });
            }
        });
    }
}
