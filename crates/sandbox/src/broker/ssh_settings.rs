//! Works out which ssh command git runs, and whether a command in the sandbox could have chosen what that does.

use std::path::{Path, PathBuf};

use aforge_core::{shell_quote, wildcard};
use aforge_inspect::settings_text;

use super::User;

/// After each of these keywords, ssh's settings name a file that it reads as settings, runs or loads.
const NAMES_CODE: [&str; 6] =
    ["include", "proxycommand", "match", "knownhostscommand", "pkcs11provider", "securitykeyprovider"];
const MAX_FILES: usize = 200;

/// Returns the command that git runs, given the values of `GIT_SSH_COMMAND` and `core.sshCommand`.
pub(super) fn chosen_command(variable: Option<String>, setting: Option<String>) -> String {
    let program = || std::env::var("GIT_SSH").ok().map(|program| shell_quote(program.as_bytes()));
    variable.or(setting).or_else(program).unwrap_or_else(|| "ssh".to_owned())
}

impl User {
    /// Returns the user's ssh command, or the reason why the broker may not run it.
    pub(super) fn ssh_command(&self) -> Result<String, String> {
        let setting = self.program(&["core.sshcommand"], only_chooses_key)?.map(str::to_owned);
        let command = chosen_command(std::env::var("GIT_SSH_COMMAND").ok(), setting);
        if self.names_writable_path(&command) {
            return Err("a command could have chosen what git's ssh command runs".to_owned());
        }
        match self.exposed_ssh_settings() {
            Some(file) => Err(format!("{} leads to a file that commands can change", file.display())),
            None => Ok(command),
        }
    }

    /// Returns a file of ssh's settings that commands can change, or that names code which they can.
    fn exposed_ssh_settings(&self) -> Option<PathBuf> {
        let folder = self.home.join(".ssh");
        let mut waiting = vec![folder.join("config")];
        for _ in 0..MAX_FILES {
            let file = waiting.pop()?;
            if self.is_writable(&file) {
                return Some(file);
            }
            for line in settings_text(&file).unwrap_or_default().lines() {
                let Some((keyword, rest)) = line.trim().split_once([' ', '\t', '=']) else { continue };
                let keyword = keyword.to_ascii_lowercase();
                if NAMES_CODE.contains(&keyword.as_str()) && self.names_writable_path(rest) {
                    return Some(file);
                }
                for name in rest.split([' ', '\t', '=', '"']).filter(|name| keyword == "include" && !name.is_empty()) {
                    let pattern = name.strip_prefix("~/").map_or_else(|| folder.join(name), |it| self.home.join(it));
                    // A command could add a file that the pattern matches.
                    if self.is_writable(&pattern) {
                        return Some(file);
                    }
                    waiting.extend(files_matching(&pattern));
                }
            }
        }
        waiting.pop()
    }
}

fn files_matching(pattern: &Path) -> Vec<PathBuf> {
    let mut found = vec![PathBuf::new()];
    for part in pattern {
        let text = part.to_string_lossy().replace('?', "*");
        if !text.contains('*') {
            found.iter_mut().for_each(|path| path.push(part));
            continue;
        }
        let entries = found.iter().flat_map(|folder| folder.read_dir().into_iter().flatten().flatten());
        let matching = entries.filter(|entry| wildcard(&text, &entry.file_name().to_string_lossy()));
        found = matching.map(|entry| entry.path()).take(MAX_FILES).collect();
    }
    found
}

/// Says whether an ssh command does no more than pick one of the user's keys or set a time-out, as a repository's own often does.
fn only_chooses_key(command: &str) -> bool {
    let is_path = |word: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || "~/._-@+".contains(c));
    let words: Vec<&str> = command.split(' ').filter(|word| !word.is_empty()).collect();
    let Some((&"ssh", options)) = words.split_first() else { return false };
    options.chunks(2).all(|option| match option {
        ["-i", file] => is_path(file),
        ["-o", "IdentitiesOnly=yes"] | ["-F", "/dev/null"] => true,
        ["-o", setting] => setting.split_once('=').is_some_and(|(name, value)| {
            ["ConnectTimeout", "ServerAliveInterval"].contains(&name) && value.parse::<u32>().is_ok()
        }),
        _ => false,
    })
}
