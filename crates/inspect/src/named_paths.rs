//! Finds the absolute paths that a script names, without following what it does.

use std::path::{Path, PathBuf};

const QUOTES: [char; 2] = ['"', '\''];
const SEPARATORS: &str = "!=;()`|&<>";
const WAYS_TO_HOME: [&str; 3] = ["~/", "$HOME/", "${HOME}/"];

/// Returns each word of `script` that is an absolute path or a path from `home`.
pub fn absolute_paths_in(script: &str, home: &Path) -> Vec<PathBuf> {
    let is_separator = |c: char| c.is_whitespace() || SEPARATORS.contains(c);
    // A quote may stand inside a path, as in `"$HOME"/bin`, or just before one, as in `-i"/key"`.
    let unquoted = script.replace(QUOTES, "");
    let words = unquoted.split(is_separator).chain(script.split(|c| is_separator(c) || QUOTES.contains(&c)));
    let mut paths = Vec::new();
    for word in words {
        let in_home = WAYS_TO_HOME.iter().find_map(|start| word.strip_prefix(start));
        let path = in_home.map_or_else(|| PathBuf::from(word), |rest| home.join(rest));
        if path.is_absolute() {
            paths.push(path);
        }
    }
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_found_however_the_shell_would_reach_it() {
        for script in [
            "!~/app/run",
            "${HOME}/app/run get",
            "\"$HOME\"/app/run",
            "!f() { true;/home/a/app/run; }; f",
            "echo `/home/a/app/run`",
            "cat</home/a/app/run",
            "sh\t/home/a/app/run",
            "ssh -F\"/home/a/app/run\"",
        ] {
            let found = absolute_paths_in(script, Path::new("/home/a"));
            assert!(found.contains(&PathBuf::from("/home/a/app/run")), "{script}: {found:?}");
        }
        assert!(absolute_paths_in("store --file app/run", Path::new("/home/a")).is_empty());
    }
}
