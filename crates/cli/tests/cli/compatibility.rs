//! The two promises: what the manual has shown is still offered, and what a release stored still opens.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};

use crate::database::Postgres;
use crate::machine::{Machine, finish, on_one_sandbox};
use crate::manual::pages;
use crate::scripted::{Scripted, says};
use crate::served::{OPERATOR, Served};

const RELEASED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/released");

/// The names that one page of the manual shows as code, in a span or in a block.
struct Page(BTreeSet<String>);

impl Page {
    fn parse(markdown: &str) -> Self {
        let mut names = BTreeSet::new();
        for (index, part) in markdown.split("```").enumerate() {
            let is_block = index % 2 == 1;
            let pieces: Vec<&str> = if is_block { vec![part] } else { part.split('`').skip(1).step_by(2).collect() };
            for code in pieces {
                let words = code.split(|c: char| !c.is_alphanumeric() && !"_-".contains(c));
                names.extend(words.map(str::to_owned));
                let addresses = code.split(|c: char| !c.is_alphanumeric() && !"_-./{}".contains(c));
                names.extend(addresses.filter_map(|address| Some(route_name(&address[address.find('/')?..]))));
            }
        }
        Self(names)
    }

    fn shows(&self, names: &[String]) -> bool {
        names.iter().all(|name| self.0.contains(name))
    }
}

/// Gives `/jobs/{id}` and `/jobs/ID` the same name.
fn route_name(path: &str) -> String {
    let is_placeholder = |part: &str| part.starts_with('{') || part.starts_with(|c: char| c.is_ascii_uppercase());
    path.split('/').map(|part| if is_placeholder(part) { "*" } else { part }).collect::<Vec<_>>().join("/")
}

/// A line of `surface.txt`, with the names that one page must show for the line to be promised.
struct Item {
    line: String,
    names: Vec<String>,
}

impl Item {
    fn new(line: impl Into<String>, names: &[&str]) -> Self {
        Self { line: line.into(), names: names.iter().map(|name| (*name).to_owned()).collect() }
    }

    /// Continues the line with `text`, which the page must show by `names` too.
    fn then(&self, text: impl AsRef<str>, names: &[&str]) -> Self {
        let mut longer = Self::new(format!("{}{}", self.line, text.as_ref()), names);
        longer.names.extend(self.names.iter().cloned());
        longer
    }
}

/// Everything that the binary offers to a program, whether the manual shows it or not.
#[derive(Default)]
struct Surface(Vec<Item>);

impl Surface {
    fn add_command(&mut self, machine: &Machine, words: &[&str]) {
        let command = Item::new([&["aforge"], words].concat().join(" "), words);
        let help = machine.aforge(&[words, &["-h"]].concat()).exits(0).out;
        let mut section = "";
        for line in help.lines() {
            let Some(entry) = line.strip_prefix("  ").filter(|entry| !entry.starts_with("      ")) else {
                section = if line.starts_with(' ') { section } else { line };
                continue;
            };
            let entry = entry.trim().split("  ").next().unwrap();
            if section != "Commands:" {
                self.add_argument(&command, entry);
            } else if entry != "help" {
                self.add_command(machine, &[words, &[entry]].concat());
            }
        }
        self.0.push(command);
    }

    /// Adds an entry of the help, such as `-o, --output <FILE>` or `[ID]`. What the help calls a value is not promised.
    fn add_argument(&mut self, command: &Item, entry: &str) {
        let value = match entry.chars().find(|c| "<[".contains(*c)) {
            Some('<') => " <VALUE>",
            Some(_) => " [VALUE]",
            None => "",
        };
        if !entry.starts_with('-') {
            self.0.push(command.then(value, &[]));
            // An argument that may be left out can still be given.
            if value == " [VALUE]" {
                self.0.push(command.then(" <VALUE>", &[]));
            }
            return;
        }
        for flag in entry.split([',', ' ', '[']).filter(|word| word.starts_with('-')) {
            if flag != "-h" && flag != "--help" {
                self.0.push(command.then(format!(" {flag}{value}"), &[flag]));
            }
        }
    }

    fn add_shape(&mut self, item: &Item, value: &Value) {
        let kind = match value {
            Value::Object(fields) => {
                for (field, value) in fields {
                    self.add_shape(&item.then(format!(".{field}"), &[field]), value);
                }
                "object"
            }
            Value::Array(values) => {
                for value in values {
                    self.add_shape(&item.then("[]", &[]), value);
                }
                "list"
            }
            Value::String(_) => "text",
            Value::Number(_) => "number",
            Value::Bool(_) => "boolean",
            Value::Null => "null",
        };
        self.0.push(item.then(format!(": {kind}"), &[]));
    }

    /// All that is required stands on one line, since to require more is a break.
    fn add_schema(&mut self, route: &Item, schema: &Value) {
        self.0.push(route.then(format!(" requires {}", schema.get("required").unwrap_or(&json!([]))), &[]));
        for (field, property) in schema["properties"].as_object().into_iter().flatten() {
            let argument = route.then(format!(" takes {field}"), &[field]);
            let listed = |key: &str| property[key].as_array().cloned().unwrap_or(vec![property[key].clone()]);
            for kind in listed("type").iter().filter(|kind| !kind.is_null()) {
                self.0.push(argument.then(format!(": {kind}"), &[]));
            }
            for choice in listed("enum").iter().filter_map(Value::as_str) {
                self.0.push(argument.then(format!(": {choice:?}"), &[choice]));
            }
            self.0.push(argument);
        }
    }

    fn add_server(&mut self, machine: &Machine) {
        let served = Served::start(machine, &["--list-aliases"]);
        for (path, methods) in served.ask("", "/openapi.json", None).1["paths"].as_object().unwrap() {
            // The manual shows a tool by its name, and not by its route.
            let name = match path.strip_prefix("/tools/") {
                Some(tool) if !tool.starts_with('{') => tool.to_owned(),
                _ => route_name(path),
            };
            for (method, operation) in methods.as_object().unwrap() {
                let route = Item::new(format!("{method} {path}"), &[&name]);
                self.0.push(route.then(format!(" is for {}", operation["x-right"]), &[]));
                self.add_schema(&route, &operation["requestBody"]["content"]["application/json"]["schema"]);
                for parameter in operation["parameters"].as_array().unwrap() {
                    let parameter = parameter["name"].as_str().unwrap();
                    self.0.push(route.then(format!(" takes {parameter:?}"), &[parameter]));
                }
            }
        }
        for path in ["/health", "/ready", "/contract", "/approval/pending", "/jobs", "/no-such-route"] {
            self.add_shape(&Item::new(format!("get {path} gives "), &[path]), &served.ask(OPERATOR, path, None).1);
        }
        for (tool, arguments) in [
            ("arif_init", json!({"intent": "work"})),
            ("arif_judge", json!({"candidate": "ls"})),
            ("arif_memory", json!({"mode": "remember", "content": "a fact"})),
            ("shell", json!({"command": "echo more >> README.md"})),
            ("read", json!({"path": "README.md"})),
            ("search", json!({"pattern": "readme"})),
        ] {
            self.add_shape(&Item::new(format!("{tool} gives "), &[tool]), &served.call(tool, arguments));
        }
    }

    fn add_json(&mut self, machine: &Machine) {
        machine.run("rm -r src").exits(0);
        machine
            .aforge(&["approve", "--always", machine.hold("echo a > ~/notes/a.md")["id"].as_str().unwrap()])
            .exits(0);
        machine.hold("echo b > ~/notes/a.md");
        machine.write("plan.toml", "[[step]]\nname = 'a'\nrun = 'true'");
        machine.shell("aforge plan run plan.toml && aforge memory remember tabs").exits(0);
        for command in [
            "check -c 'rm -r data; git push -f'",
            "holds",
            "leases",
            "plan check plan.toml",
            "plan status",
            "memory list",
        ] {
            let name = command.split(" -c").next().unwrap();
            let words: Vec<&str> = name.split(' ').take(2).collect();
            let output = Item::new(format!("{name} --json gives "), &words);
            let lines = machine.shell(&format!("aforge {command} --json")).json_lines();
            assert!(!lines.is_empty(), "{command}");
            lines.iter().for_each(|line| self.add_shape(&output, line));
        }
        for receipt in machine.receipts() {
            let kind = receipt["kind"].as_str().unwrap();
            self.add_shape(&Item::new(format!("receipt {kind:?} "), &[kind]), &receipt);
        }
    }
}

/// `surface.txt` lists what the manual has shown. With `AFORGE_BLESS=1`, this test adds what the manual now shows too.
/// It never takes a line away, so a promise outlives the sentence that made it.
#[test]
fn every_command_flag_field_route_and_tool_that_the_manual_has_shown_is_still_there() {
    on_one_sandbox(|machine| {
        let mut surface = Surface::default();
        surface.add_command(machine, &[]);
        surface.add_json(machine);
        surface.add_server(machine);

        let file = Path::new(RELEASED).join("surface.txt");
        let text = std::fs::read_to_string(&file).unwrap();
        let promised: BTreeSet<&str> = text.lines().collect();
        let offered: BTreeSet<&str> = surface.0.iter().map(|item| item.line.as_str()).collect();
        let lost = Vec::from_iter(promised.difference(&offered));
        assert!(lost.is_empty(), "programs rely on these: {lost:#?}");

        let manual = Vec::from_iter(pages().iter().map(|page| Page::parse(&std::fs::read_to_string(page).unwrap())));
        let is_shown = |item: &&Item| manual.iter().any(|page| page.shows(&item.names));
        let shown: BTreeSet<&str> = surface.0.iter().filter(is_shown).map(|item| item.line.as_str()).collect();
        if std::env::var_os("AFORGE_BLESS").is_some() {
            let lines: String = promised.union(&shown).map(|line| format!("{line}\n")).collect();
            std::fs::write(file, lines).unwrap();
            return;
        }
        let new = Vec::from_iter(shown.difference(&promised));
        assert!(new.is_empty(), "the manual shows these; to promise them, run this test with AFORGE_BLESS=1: {new:#?}");
    });
}

#[test]
fn a_page_shows_only_the_names_in_its_code() {
    let page =
        Page::parse("Run `plan check\\|run`, not undo, or `GET /jobs/ID`.\n```sh\ncurl host:1/ready --fail\n```\nlog");
    for (name, is_shown) in [
        ("plan", true),
        ("run", true),
        ("--fail", true),
        ("/ready", true),
        (&route_name("/jobs/{id}"), true),
        ("/jobs", false),
        ("fail", false),
        ("undo", false),
        ("log", false),
    ] {
        assert_eq!(page.shows(&[name.to_owned()]), is_shown, "{name}");
    }
}

/// What `scripts/sample-state` left.
const USES: &str = r#"
    set -ex; cd ~/project
    if [[ -e ~/kept/database.sql ]]; then
        export AFORGE_DATABASE_URL=$1
        psql -Xq -v ON_ERROR_STOP=1 -f ~/kept/database.sql "$1"
    fi
    aforge vault export | cmp - ~/kept/ledger
    aforge vault verify --checkpoint ~/kept/checkpoint
    aforge vault verify ~/kept/proof --key "$(< ~/kept/key)"
    aforge undo
    test "$(< src/link)" = first
    cmp -n 1100000 src/large /dev/zero
    aforge check -c 'git push --force'
    aforge check -c 'make clean' | grep denied
    aforge run -c 'echo leased >> ~/notes/leased'
    aforge holds | grep "$(< ~/kept/ticket)"
    aforge approve "$(< ~/kept/ticket)"
    aforge plan status | grep -i completed
    aforge memory recall tabs | grep 'I prefer tabs'
    aforge actors | grep billing
    aforge scoreboard | grep main
    aforge uninstall claude
    test "$(< ~/.claude/settings.json)" = '{"theme": "dark"}'
    aforge chat -c -m main -p 'And on Sundays?'
    aforge vault verify"#;

#[test]
fn all_that_each_release_stored_still_opens_whole() {
    let files = Path::new(RELEASED).read_dir().unwrap().map(|entry| entry.unwrap().path());
    let samples: Vec<_> = files.filter(|file| file.extension().unwrap() == "gz").collect();
    assert!(!samples.is_empty());
    let Some(postgres) = Postgres::start() else { return };
    for sample in samples {
        on_one_sandbox(|machine| {
            let model = Scripted::start(machine, json!({"main": [says("At ten.")]}));
            machine.write("~/sample.tar.gz", std::fs::read(sample).unwrap());
            let script = r#"mkdir ~/sample && tar -xpzf ~/sample.tar.gz --no-same-owner -C ~/sample &&
                bwrap --dev-bind / / --tmpfs /mnt --bind ~/sample /mnt/sample --unshare-user --uid 1000 --gid 1000 \
                env HOME=/mnt/sample bash -c "$0" uses "$1""#;
            let database = postgres.owners_url(&postgres.empty_database());
            finish(machine.command("bash").args(["-c", script, USES, &database]).spawn().unwrap()).exits(0);
            assert!(model.requests().last().unwrap().to_string().contains("At six."));
        });
    }
}
