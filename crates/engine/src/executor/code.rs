//! How code mode starts its interpreter. Each prelude defines `tool`, and then runs the code in its last argument.

use std::path::Path;

use aforge_core::Language;

use super::ExecError;

/// Isolated code can read only the system's folders, so the search path is of no use.
const FOLDERS: [&str; 3] = ["/usr/local/bin", "/usr/bin", "/run/current-system/sw/bin"];

/// Returns the command line that runs `source` after its language's prelude. Fails if the kernel cannot isolate the
/// code, or if the interpreter is missing.
pub(super) fn argv(language: Language, source: &str) -> Result<Vec<String>, ExecError> {
    let (name, arguments) = match language {
        Language::Python => ("python3", ["-ISB", "-Xutf8", "-uc", include_str!("prelude.py")].as_slice()),
        Language::JavaScript => {
            ("node", ["--v8-pool-size=1", "--max-old-space-size=80", "-e", include_str!("prelude.js"), "--"].as_slice())
        }
    };
    if aforge_sandbox::landlock_version() == 0 {
        return Err(ExecError::NoCodeMode("this kernel has no Landlock".to_owned()));
    }
    let program = FOLDERS.iter().map(|folder| format!("{folder}/{name}")).find(|path| Path::new(path).is_file());
    let Some(program) = program else {
        return Err(ExecError::NoCodeMode(format!("install {name} in /usr/bin or /usr/local/bin")));
    };
    let mut argv = vec![program];
    argv.extend(arguments.iter().map(|argument| (*argument).to_owned()));
    argv.push(source.to_owned());
    Ok(argv)
}
