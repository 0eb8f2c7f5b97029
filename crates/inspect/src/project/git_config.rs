//! Git's config files, and which of their settings cannot make code run.

use std::iter::Peekable;
use std::path::Path;
use std::str::Chars;

use crate::hazards::matches_any;

const HARMLESS: &str = "branch.*.remote branch.*.merge branch.*.rebase branch.*.description branch.*.pushremote
    branch.*.vscode-merge-base branch.*.gh-merge-base remote.*.url remote.*.pushurl remote.*.fetch remote.*.tagopt
    remote.*.prune remote.*.promisor remote.*.partialclonefilter remote.*.gh-resolved submodule.*.url submodule.*.active
    submodule.*.branch submodule.active user.name user.email user.signingkey commit.gpgsign tag.gpgsign
    core.repositoryformatversion core.filemode core.bare core.logallrefupdates core.ignorecase core.symlinks
    core.precomposeunicode core.autocrlf core.eol core.quotepath core.sparsecheckout core.sparsecheckoutcone index.sparse
    extensions.objectformat extensions.refstorage extensions.worktreeconfig init.defaultbranch pull.rebase pull.ff
    push.default push.autosetupremote fetch.prune rebase.autostash rebase.autosquash merge.conflictstyle merge.ff
    diff.algorithm diff.renames rerere.enabled gc.auto color.* advice.* lfs.repositoryformatversion lfs.*.access
    lfs.*.locksverify";

/// Keys are `section.subsection.name`, with the section and the name in lower case.
#[derive(Debug, Default)]
pub(crate) struct GitConfig(Vec<(String, String)>);

impl GitConfig {
    pub(crate) fn read(path: &Path) -> Self {
        super::reading::text(path).and_then(|text| Self::parse(&text)).unwrap_or_default()
    }

    pub(crate) fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().rev().find(|(name, _)| name == key).map(|(_, value)| value.as_str())
    }

    pub(crate) fn entries(&self) -> &[(String, String)] {
        &self.0
    }

    /// Returns the name and the address of each remote.
    pub(crate) fn remotes(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|(key, url)| Some((key.strip_prefix("remote.")?.strip_suffix(".url")?, url.as_str())))
    }

    /// Gives up on anything unusual, so that it never reads a file more kindly than git does.
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let (mut chars, mut section, mut entries) = (text.chars().peekable(), String::new(), Vec::new());
        while let Some(c) = chars.next() {
            match c {
                ' ' | '\t' | '\n' => {}
                '#' | ';' => while chars.next_if(|&c| c != '\n').is_some() {},
                '[' => section = section_name(&mut chars)?,
                _ if c.is_ascii_alphabetic() => {
                    let rest = std::iter::from_fn(|| chars.next_if(|&c| c.is_ascii_alphanumeric() || c == '-'));
                    let name = [c].into_iter().chain(rest).collect::<String>().to_ascii_lowercase();
                    while chars.next_if(|&c| c == ' ' || c == '\t').is_some() {}
                    let value = match chars.next() {
                        Some('=') => value(&mut chars)?,
                        Some('\n') | None => "true".to_owned(),
                        Some(_) => return None,
                    };
                    entries.push((format!("{section}.{name}"), value));
                }
                _ => return None,
            }
        }
        Some(Self(entries))
    }
}

fn section_name(chars: &mut Peekable<Chars<'_>>) -> Option<String> {
    let name = std::iter::from_fn(|| chars.next_if(|&c| c.is_ascii_alphanumeric() || c == '-' || c == '.'));
    let mut name = name.collect::<String>().to_ascii_lowercase();
    if chars.next_if_eq(&' ').is_some() {
        chars.next_if_eq(&'"')?;
        name.push('.');
        while let Some(c) = chars.next_if(|&c| c != '"') {
            name.push(Some(if c == '\\' { chars.next()? } else { c }).filter(|c| !c.is_control())?);
        }
        chars.next();
    }
    chars.next_if_eq(&']').map(|_| name)
}

fn value(chars: &mut Peekable<Chars<'_>>) -> Option<String> {
    let (mut value, mut quoted) = (String::new(), false);
    while let Some(c) = chars.next_if(|&c| c != '\n') {
        match c {
            '"' => quoted = !quoted,
            '#' | ';' if !quoted => while chars.next_if(|&c| c != '\n').is_some() {},
            '\\' => match chars.next()? {
                '\n' => {}
                'n' => value.push('\n'),
                't' => value.push('\t'),
                escaped => value.push(escaped),
            },
            _ => value.push(c),
        }
    }
    (!quoted).then(|| value.trim().to_owned())
}

/// A remote such as `ext::sh -c …` is a command, not an address.
pub(crate) fn is_harmless_git_setting(key: &str, value: &str) -> bool {
    let is_command =
        (value.contains("::") && !value.contains('[')) || value.starts_with("ext::") || value.starts_with('-');
    matches_any(HARMLESS, &key.to_ascii_lowercase()) && (key.ends_with(".description") || !is_command)
}

/// Returns the name and the address of each remote in the text of a config file.
pub fn remotes_in(config: &[u8]) -> Vec<(String, String)> {
    let settings = GitConfig::parse(&String::from_utf8_lossy(config)).unwrap_or_default();
    settings.remotes().map(|(name, url)| (name.to_owned(), url.to_owned())).collect()
}

/// Returns every address that the text of a config file gives to a remote or a submodule.
pub fn addresses_in(config: &[u8]) -> Vec<String> {
    let settings = GitConfig::parse(&String::from_utf8_lossy(config)).unwrap_or_default().0;
    let is_address = |key: &str| matches_any("remote.*.url remote.*.pushurl submodule.*.url", key);
    settings.into_iter().filter(|(key, _)| is_address(key)).map(|(_, address)| address).collect()
}

/// Whether every setting that `after` adds is harmless. A submodule's config also names its work tree.
pub fn is_harmless_git_config_change(path: &Path, before: &[u8], after: &[u8]) -> bool {
    let parse = |bytes| GitConfig::parse(&String::from_utf8_lossy(bytes));
    let before = parse(before).unwrap_or_default();
    let is_submodule = path.components().any(|part| part.as_os_str() == "modules");
    parse(after).is_some_and(|after| {
        let mut added = after.0.iter().filter(|entry| !before.0.contains(entry));
        added.all(|(key, value)| is_harmless_git_setting(key, value) || (is_submodule && key == "core.worktree"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_settings_that_run_nothing_may_be_added() {
        let before = "[core]\n\tpager = less\n";
        let allows = |added: &str| {
            is_harmless_git_config_change(
                Path::new(".git/config"),
                before.as_bytes(),
                format!("{before}{added}").as_bytes(),
            )
        };
        assert!(allows("[remote \"a.b\"]\n\turl = git@example.com:a/b.git\n[branch \"main\"]\n\tremote = a.b\n"));
        for added in [
            "fsmonitor = ./x\n",
            "[user] name = a\n[CORE] hooksPath = x\n",
            "[user]\nname = a # \\\n[core]\npager = x\n",
            "[include]\npath = ../x\n",
            "[remote \"a\"]\nurl = ext::sh -c x\n",
            "[alias]\nst = !x\n",
            "[user]\rname = a\n",
        ] {
            assert!(!allows(added), "{added:?}");
        }
    }
}
