//! Finds the calls in Python or JavaScript, and works out their arguments where the text allows.
//!
//! This only ever adds effects. Interpreted code always counts as not wholly understood, whatever is found here.

use std::collections::HashMap;

use aforge_core::Language;
use tree_sitter::{Node, Parser, Tree};

use crate::text::{UNKNOWN, unescape};
use crate::walk::Walk;

/// Longer code, and deeper expressions, are left to the sandbox.
const MAX_SOURCE_LEN: usize = 128 * 1024;
const DEEPEST_VALUE: usize = 24;

/// A call, such as `shutil.rmtree("src")` or `Path("a").unlink()`.
pub(super) struct Invocation {
    /// The last name of what is called, after undoing any renaming on import.
    pub function: String,
    /// The module or the text before the last dot.
    pub owner: String,
    /// The value of what stands before the last dot.
    pub receiver: String,
    pub arguments: Vec<String>,
    /// The items of each argument that is a list.
    pub lists: Vec<Vec<String>>,
    pub keywords: HashMap<String, String>,
}

struct Reader<'a> {
    source: &'a str,
    home: String,
    values: HashMap<&'a str, String>,
    /// What each imported or required name really is: `rmtree` is `shutil.rmtree`.
    imports: HashMap<&'a str, String>,
}

impl Walk<'_> {
    pub(crate) fn code(&mut self, language: Language, source: &str) {
        if source.len() > MAX_SOURCE_LEN || !self.spend(source.len() / 16) {
            return;
        }
        let source = source.replace(UNKNOWN, "\u{fffd}");
        let Some(tree) = parse(language, &source) else { return };
        let mut reader = Reader { source: &source, home: self.home(), values: HashMap::new(), imports: HashMap::new() };
        let (mut waiting, mut database) = (vec![(tree.root_node(), false)], None);
        // A call's arguments run before it does.
        while let Some((node, is_entered)) = waiting.pop() {
            if !is_entered {
                waiting.push((node, true));
                waiting.extend(children(node).into_iter().rev().map(|child| (child, false)));
                reader.note_binding(node);
                continue;
            }
            if let Some(invocation) = reader.invocation(node, 0).filter(|_| self.spend(2)) {
                let text = crate::text::excerpt(reader.text(node), 200);
                self.blaming(&text, |walk| walk.invoke(&invocation, &mut database));
            }
        }
    }
}

pub(super) fn parse(language: Language, source: &str) -> Option<Tree> {
    let grammar = match language {
        Language::Python => tree_sitter_python::LANGUAGE,
        Language::JavaScript => tree_sitter_javascript::LANGUAGE,
    };
    let mut parser = Parser::new();
    parser.set_language(&grammar.into()).ok().and_then(|()| parser.parse(source, None))
}

pub(super) fn children(node: Node<'_>) -> Vec<Node<'_>> {
    node.named_children(&mut node.walk()).collect()
}

impl<'a> Reader<'a> {
    fn text(&self, node: Node<'_>) -> &'a str {
        self.source.get(node.byte_range()).unwrap_or_default()
    }

    fn note_binding(&mut self, node: Node<'_>) {
        let field = |names: [&str; 2]| names.into_iter().find_map(|name| node.child_by_field_name(name));
        match (node.kind(), field(["left", "name"]), field(["right", "value"])) {
            ("assignment" | "assignment_expression" | "variable_declarator", Some(name), Some(value)) => {
                let module = self.dotted(value);
                if name.kind() == "object_pattern" {
                    children(name).into_iter().for_each(|member| {
                        drop(self.imports.insert(self.text(member), format!("{module}.{}", self.text(member))))
                    });
                } else if self.text(value).starts_with("require(") {
                    self.imports.insert(self.text(name), module);
                }
                self.values.insert(self.text(name), self.value(value, 0));
            }
            ("augmented_assignment" | "for_statement" | "for_in_statement", Some(name), _) => {
                drop(self.values.remove(self.text(name)))
            }
            ("import_from_statement" | "import_statement", ..) => {
                let module = field(["module_name", "source"])
                    .map(|module| self.text(module).trim_matches(['"', '\'']).trim_start_matches("node:"));
                let mut members = children(node);
                while let Some(member) = members.pop() {
                    let real = member.child_by_field_name("name").unwrap_or(member);
                    let name = self.text(member.child_by_field_name("alias").unwrap_or(real));
                    match (member.kind(), module) {
                        ("import_clause" | "named_imports" | "namespace_import", _) => members.extend(children(member)),
                        ("identifier", Some(module)) => drop(self.imports.insert(name, module.to_owned())),
                        (_, Some(module)) if name != module => {
                            drop(self.imports.insert(name, format!("{module}.{}", self.text(real))))
                        }
                        _ => drop(self.imports.insert(name, self.text(real).to_owned())),
                    }
                }
            }
            _ => {}
        }
    }

    /// The dotted name of an expression, with imports resolved and `require('fs')` read as `fs`.
    fn dotted(&self, node: Node<'_>) -> String {
        let text = self.text(node);
        let text = text.get(..text.floor_char_boundary(200)).unwrap_or_default();
        let loaded =
            ["require(", "__import__("].into_iter().find_map(|loader| text.strip_prefix(loader)?.split_once(')'));
        if let Some((module, rest)) = loaded {
            return format!("{}{rest}", module.trim_matches(['"', '\'']).trim_start_matches("node:"));
        }
        let (first, rest) = text.split_at(text.find('.').unwrap_or(text.len()));
        format!("{}{rest}", self.imports.get(first).map_or(first, String::as_str))
    }

    fn invocation(&self, node: Node<'_>, depth: usize) -> Option<Invocation> {
        let callee =
            node.child_by_field_name("function").filter(|_| matches!(node.kind(), "call" | "call_expression"))?;
        let object = callee.child_by_field_name("object");
        let (owner, function) =
            match (object, callee.child_by_field_name("attribute").or(callee.child_by_field_name("property"))) {
                (Some(object), Some(name)) => (self.dotted(object), self.text(name).to_owned()),
                _ => self.dotted(callee).rsplit_once('.').map_or_else(
                    || (String::new(), self.dotted(callee)),
                    |(owner, name)| (owner.to_owned(), name.to_owned()),
                ),
            };
        let given = node.child_by_field_name("arguments").map(children).unwrap_or_default();
        let (named, given): (Vec<_>, Vec<_>) =
            given.into_iter().take(16).partition(|argument| argument.kind() == "keyword_argument");
        let keyword = |argument: Node<'_>| {
            Some((
                self.text(argument.child_by_field_name("name")?).to_owned(),
                self.value(argument.child_by_field_name("value")?, depth + 1),
            ))
        };
        let lists = given.iter().filter(|argument| matches!(argument.kind(), "list" | "tuple" | "array"));
        Some(Invocation {
            function,
            owner,
            receiver: object.map_or_else(|| UNKNOWN.to_owned(), |object| self.value(object, depth + 1)),
            arguments: given.iter().map(|argument| self.value(*argument, depth + 1)).collect(),
            lists: lists
                .map(|list| children(*list).into_iter().map(|item| self.value(item, depth + 1)).collect())
                .collect(),
            keywords: named.into_iter().filter_map(keyword).collect(),
        })
    }

    /// The string or path that an expression comes to.
    fn value(&self, node: Node<'_>, depth: usize) -> String {
        let all = |nodes: Vec<Node<'_>>| nodes.into_iter().map(|part| self.value(part, depth + 1)).collect::<Vec<_>>();
        let operator = || node.child_by_field_name("operator").map(|operator| self.text(operator));
        let value = match node.kind() {
            _ if depth > DEEPEST_VALUE => None,
            "string_start" | "string_end" => Some(String::new()),
            "string_content" | "string_fragment" | "escape_sequence" => {
                Some(unescape(self.text(node)).replace('\u{fffd}', UNKNOWN))
            }
            "string"
            | "template_string"
            | "concatenated_string"
            | "interpolation"
            | "template_substitution"
            | "parenthesized_expression" => Some(all(children(node)).concat()),
            "binary_operator" | "binary_expression" if operator() == Some("+") => Some(all(children(node)).concat()),
            "binary_operator" if operator() == Some("/") => Some(all(children(node)).join("/")),
            "identifier" => self.values.get(self.text(node)).cloned(),
            "call" | "call_expression" => self.invocation(node, depth).and_then(|call| self.path_from(&call)),
            _ => matches!(self.dotted(node).replace('\'', "\"").as_str(), "process.env.HOME" | "os.environ[\"HOME\"]")
                .then(|| self.home.clone()),
        };
        value.filter(|value| value.len() <= 16 * 1024).unwrap_or_else(|| UNKNOWN.to_owned())
    }

    fn path_from(&self, call: &Invocation) -> Option<String> {
        let first = call.arguments.first();
        match call.function.as_str() {
            "home" | "homedir" => Some(self.home.clone()),
            "getenv" | "get" if first.is_some_and(|name| name == "HOME") => Some(self.home.clone()),
            "getcwd" | "cwd" => Some(".".to_owned()),
            "mkdtemp" | "mkdtempSync" | "gettempdir" | "tmpdir" => Some(format!("/tmp/tmp{UNKNOWN}")),
            "expanduser" => Some(first.unwrap_or(&call.receiver).replacen('~', &self.home, 1)),
            "join" if !call.owner.ends_with("path") => None,
            "joinpath" => Some(format!("{}/{}", call.receiver, call.arguments.join("/"))),
            "resolve" | "absolute" if first.is_none() => Some(call.receiver.clone()),
            "Path" | "join" | "resolve" | "abspath" | "realpath" | "str" | "text" => Some(call.arguments.join("/")),
            _ => None,
        }
    }
}
