//! What the well-known functions of Python and Node do.

use aforge_core::EffectKind;

use super::tree::Invocation;
use super::{Database, looks_like_sql};
use crate::databases::Connection;
use crate::text::{UNKNOWN, among, is_known};
use crate::walk::Walk;

impl Walk<'_> {
    /// `database` is the one that the code last opened.
    pub(super) fn invoke(&mut self, call: &Invocation, database: &mut Option<Database>) {
        let argument = |index: usize| call.arguments.get(index).map_or(UNKNOWN, String::as_str);
        let module = call.owner.split(['.', '/']).next().unwrap_or_default();
        // A method counts only on a path that is known, since lists and strings have methods of the same names.
        let (on_files, on_path) = (among(module, "os shutil fs fs-extra Deno"), is_known(&call.receiver));
        match call.function.trim_end_matches("Sync") {
            "rmtree" | "remove" | "unlink" | "rm" | "rmdir" | "removedirs" | "emptyDir" if on_files => {
                self.change(EffectKind::Delete, argument(0))
            }
            "unlink" | "rmdir" if on_path || call.arguments.is_empty() => {
                self.change(EffectKind::Delete, &call.receiver)
            }
            "truncate" if on_files => self.change(EffectKind::Overwrite, argument(0)),
            "chmod" | "chown" if on_files => self.change_if_known(EffectKind::Permissions, argument(0)),
            "writeFile" if on_files => self.rewrite(argument(0), argument(1)),
            "require" if argument(0).ends_with(".json") => self.read_by_code(argument(0)),
            "createWriteStream" if on_files => self.change_if_known(EffectKind::Overwrite, argument(0)),
            "appendFile" if on_files => self.change_if_known(EffectKind::Edit, argument(0)),
            "write_text" | "write_bytes" if on_path => self.rewrite(&call.receiver, argument(0)),
            "read_text" | "read_bytes" if on_path => self.read_by_code(&call.receiver),
            "readFile" if on_files => self.read_by_code(argument(0)),
            "rename" | "replace" | "move" | "copy" | "copy2" | "copyfile" | "copyFile" | "copytree" | "cp"
                if on_files =>
            {
                let program = if call.function.starts_with('c') { "cp" } else { "mv" };
                if is_known(argument(0)) && is_known(argument(1)) {
                    self.program(&[program, "--", argument(0), argument(1)].map(str::to_owned), None);
                }
            }
            "open" if among(module, "io fs") || module.is_empty() || on_path => {
                let (path, mode) = if on_path {
                    (call.receiver.as_str(), call.arguments.first())
                } else {
                    (argument(0), call.arguments.get(1))
                };
                match mode.or(call.keywords.get("mode")).map_or("r", String::as_str) {
                    mode if mode.contains('w') => self.rewrite(path, UNKNOWN),
                    mode if mode.contains(['a', 'x', '+']) => self.change_if_known(EffectKind::Edit, path),
                    _ => self.read_by_code(path),
                }
            }
            "system" | "popen" | "run" | "call" | "check_call" | "check_output" | "Popen" | "getoutput" | "exec"
            | "spawn" | "execFile"
                if among(module, "os subprocess child_process") =>
            {
                let program = call.arguments.first().filter(|_| module == "child_process").cloned();
                match call.lists.first() {
                    Some(words) => {
                        drop(self.program(&program.into_iter().chain(words.iter().cloned()).collect::<Vec<_>>(), None))
                    }
                    None if !argument(0).starts_with(UNKNOWN) => {
                        drop(self.script_in_child(argument(0), Vec::new(), None))
                    }
                    None => {}
                }
            }
            "connect" if among(module, "sqlite3 duckdb") => {
                *database = Some(Database::File(argument(0).to_owned()));
                self.read_by_code(argument(0));
            }
            "connect" if let Some(connection) = Connection::to_local(argument(0)).filter(|_| is_known(argument(0))) => {
                // With two connections, there is no telling which of them a statement goes to.
                let is_first = database.is_none();
                *database =
                    Some(if is_first { Database::Named(connection) } else { Database::Server("database".to_owned()) });
            }
            "connect" if matches!(database, Some(Database::Named(_))) => {
                *database = Some(Database::Server("database".to_owned()))
            }
            "execute" | "executescript" | "executemany" | "query" | "exec" if looks_like_sql(argument(0)) => {
                self.sql(argument(0), database.get_or_insert_with(|| Database::Server("database".to_owned())));
            }
            "delete" | "post" | "put" | "patch" if among(module, "requests httpx axios") => {
                self.contact(
                    if call.function == "delete" { EffectKind::Destroy } else { EffectKind::Change },
                    argument(0),
                );
            }
            "get" | "head" | "urlopen" | "urlretrieve" | "fetch" | "Request" => self.fetch_if_named(argument(0)),
            "drop_all" | "dropDatabase" | "drop_database" => {
                self.sql("DROP DATABASE it", &Database::Server("database".to_owned()))
            }
            "delete_bucket"
            | "delete_object"
            | "delete_objects"
            | "terminate_instances"
            | "delete_many"
            | "deleteMany"
            | "flushall"
            | "flushdb" => {
                self.contact(EffectKind::Destroy, module);
            }
            _ => {}
        }
    }

    fn change_if_known(&mut self, kind: EffectKind, path: &str) {
        if !path.starts_with(UNKNOWN) {
            self.change(kind, path);
        }
    }

    /// Code that has read a file and then writes it is editing it.
    fn rewrite(&mut self, path: &str, text: &str) {
        let edits = !text.is_empty() && self.has_read(path);
        self.change_if_known(if edits { EffectKind::Edit } else { EffectKind::Overwrite }, path);
    }

    /// A program in a file may read its own `.env`. A one-liner that does is there to show it.
    fn read_by_code(&mut self, path: &str) {
        match self.calling.is_empty() {
            _ if !is_known(path) => {}
            true => drop(self.read(path)),
            false => self.look(path),
        }
    }
}
