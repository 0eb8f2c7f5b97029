//! What code mode refuses before it starts. The sandbox would stop all of it; this says why, and on which line.

use aforge_core::Language;
use tree_sitter::Node;

use super::tree::{children, parse};
use crate::text::among;

/// It travels as one argument, and Linux takes none over 128 KiB.
const MAX_SOURCE_LEN: usize = 100 << 10;
const FORBIDDEN_MODULES: [(&str, &str); 4] = [
    ("reaches files and processes", "os posix shutil pathlib glob tempfile fileinput dbm shelve mmap fs v8"),
    ("starts processes", "subprocess multiprocessing pty child_process cluster"),
    ("uses the network", "socket ssl socketserver http https http2 urllib.request ftplib smtplib net tls dgram dns"),
    ("loads code that cannot be scanned", "ctypes importlib runpy vm module worker_threads inspector wasi"),
];
const FORBIDDEN_CALLS: [(&str, &str); 3] = [
    ("opens a file", "open io.open codecs.open"),
    ("uses the network", "fetch WebSocket"),
    ("runs code that cannot be scanned", "eval exec compile Function process.binding process.dlopen"),
];

/// The first thing that is wrong with the code, if anything is.
pub fn forbidden_in(language: Language, source: &str) -> Option<String> {
    if source.len() > MAX_SOURCE_LEN {
        return Some("the code is over the limit of 100 KiB".to_owned());
    }
    let Some(tree) = parse(language, source) else { return Some("the code cannot be read".to_owned()) };
    let mut waiting = vec![tree.root_node()];
    while let Some(node) = waiting.pop() {
        if let Some(fault) = fault_of(node, source) {
            return Some(format!("line {} {fault}, which code mode does not allow", node.start_position().row + 1));
        }
        waiting.extend(children(node).into_iter().rev());
    }
    None
}

fn fault_of(node: Node<'_>, source: &str) -> Option<String> {
    let text = |node: Node<'_>| source.get(node.byte_range()).unwrap_or_default();
    let field = |names: [&str; 2]| names.into_iter().find_map(|name| node.child_by_field_name(name));
    match node.kind() {
        "import_statement" | "import_from_statement" => match field(["module_name", "source"]) {
            Some(module) => module_fault(text(module)),
            None => children(node)
                .into_iter()
                .find_map(|it| module_fault(text(it.child_by_field_name("name").unwrap_or(it)))),
        },
        "call" | "call_expression" | "new_expression" => match text(field(["function", "constructor"])?) {
            "require" | "import" | "__import__" => match node.child_by_field_name("arguments")?.named_child(0)? {
                name if name.kind() == "string" => module_fault(text(name)),
                _ => Some("loads a module whose name cannot be seen".to_owned()),
            },
            callee => {
                let (does, _) = FORBIDDEN_CALLS.iter().find(|(_, names)| among(callee, names))?;
                Some(format!("{does}, with `{callee}`"))
            }
        },
        _ => None,
    }
}

fn module_fault(written: &str) -> Option<String> {
    let name = written.trim_matches(['"', '\'']).trim_start_matches("node:");
    let package = name.split(['.', '/']).next().unwrap_or_default();
    let (does, _) = FORBIDDEN_MODULES.iter().find(|(_, names)| among(name, names) || among(package, names))?;
    Some(format!("{does}, with the module {package}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn imports_and_calls_count_and_words_in_strings_and_methods_do_not() {
        let cases = [
            (Language::Python, "import json, os.path as p", Some("line 1 reaches files")),
            (Language::Python, "def f():\n  from urllib.request import urlopen", Some("line 2 uses the network")),
            (Language::Python, "__import__('o' + 's')", Some("cannot be seen")),
            (Language::Python, "print([open(n) for n in 'ab'])", Some("opens a file")),
            (Language::Python, "import re, urllib.parse\nre.compile('open(x)') # import os", None),
            (Language::JavaScript, "const { rm } = require('node:fs/promises')", Some("the module fs")),
            (Language::JavaScript, "new Function('return 1')", Some("cannot be scanned")),
            (Language::JavaScript, "/a/.exec('fetch(x)'); require('crypto')", None),
        ];
        for (language, source, fault) in cases {
            let found = forbidden_in(language, source);
            assert!(
                fault.map_or(found.is_none(), |fault| found.iter().any(|it| it.contains(fault))),
                "{source}: {found:?}"
            );
        }
    }
}
