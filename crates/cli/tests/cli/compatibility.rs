//! The two promises: what a release offered is still offered, and what it stored still opens.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};

use crate::database::Postgres;
use crate::machine::{Machine, finish, on_one_sandbox};
use crate::scripted::{Scripted, says};
use crate::served::{OPERATOR, Served};

const RELEASED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/released");

/// One line for each thing that a program may rely on.
#[derive(Default)]
struct Surface(BTreeSet<String>);

impl Surface {
    fn add_command(&mut self, machine: &Machine, words: &[&str]) {
        let (help, name, mut section) = (machine.aforge(&[words, &["-h"]].concat()).exits(0).out, words.join(" "), "");
        for line in help.lines() {
            let Some(entry) = line.strip_prefix("  ").filter(|entry| !entry.starts_with("      ")) else {
                section = if line.starts_with(' ') { section } else { line };
                continue;
            };
            let entry = entry.trim().split("  ").next().unwrap();
            if section == "Commands:" && entry != "help" {
                self.add_command(machine, &[words, &[entry]].concat());
            } else if section != "Commands:" {
                self.0
                    .extend(entry.split(", ").filter(|flag| *flag != "-h").map(|flag| format!("aforge {name} {flag}")));
            }
        }
    }

    fn add_shape(&mut self, name: &str, value: &Value) {
        let kind = match value {
            Value::Object(fields) => {
                return fields.iter().for_each(|(field, value)| self.add_shape(&format!("{name}.{field}"), value));
            }
            Value::Array(items) if !items.is_empty() => {
                return items.iter().for_each(|item| self.add_shape(&format!("{name}[]"), item));
            }
            Value::Array(_) => "list",
            Value::String(_) => "text",
            Value::Number(_) => "number",
            Value::Bool(_) => "boolean",
            Value::Null => "null",
        };
        self.0.insert(format!("{name}: {kind}"));
    }

    /// All that is required stands on one line, since to require more is a break.
    fn add_schema(&mut self, name: &str, schema: &Value) {
        self.0.insert(format!("{name} requires {}", schema.get("required").unwrap_or(&json!([]))));
        for (field, property) in schema["properties"].as_object().into_iter().flatten() {
            let listed = |key: &str| property[key].as_array().cloned().unwrap_or(vec![property[key].clone()]);
            let accepted = [listed("type"), listed("enum")].concat().into_iter().filter(|it| !it.is_null());
            self.0.extend(
                accepted.map(|it| format!("{name} takes {field}: {it}")).chain([format!("{name} takes {field}")]),
            );
        }
    }

    fn add_server(&mut self, machine: &Machine) {
        let served = Served::start(machine, &["--list-aliases"]);
        for (path, methods) in served.ask("", "/openapi.json", None).1["paths"].as_object().unwrap() {
            for (method, operation) in methods.as_object().unwrap() {
                let name = format!("{method} {path}");
                self.0.insert(format!("{name} is for {}", operation["x-right"]));
                self.add_schema(&name, &operation["requestBody"]["content"]["application/json"]["schema"]);
                let parameters = operation["parameters"].as_array().unwrap();
                self.0.extend(parameters.iter().map(|parameter| format!("{name} takes {}", parameter["name"])));
            }
        }
        for path in ["/health", "/ready", "/contract", "/approval/pending", "/jobs", "/no-such-route"] {
            self.add_shape(&format!("get {path} gives "), &served.ask(OPERATOR, path, None).1);
        }
        for (tool, arguments) in [
            ("arif_init", json!({"intent": "work"})),
            ("arif_judge", json!({"candidate": "ls"})),
            ("arif_memory", json!({"mode": "remember", "content": "a fact"})),
            ("shell", json!({"command": "echo more >> README.md"})),
            ("read", json!({"path": "README.md"})),
            ("search", json!({"pattern": "readme"})),
        ] {
            self.add_shape(&format!("{tool} gives "), &served.call(tool, arguments));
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
            let name = format!("{} --json gives ", command.split(" -c").next().unwrap());
            let lines = machine.shell(&format!("aforge {command} --json")).json_lines();
            assert!(!lines.is_empty(), "{command}");
            lines.iter().for_each(|line| self.add_shape(&name, line));
        }
        machine.receipts().iter().for_each(|receipt| self.add_shape(&format!("receipt {} ", receipt["kind"]), receipt));
    }
}

#[test]
fn every_released_command_flag_field_route_and_tool_is_still_there() {
    on_one_sandbox(|machine| {
        let (mut surface, file) = (Surface::default(), Path::new(RELEASED).join("surface.txt"));
        surface.add_command(machine, &[]);
        surface.add_json(machine);
        surface.add_server(machine);
        let released: BTreeSet<String> = std::fs::read_to_string(&file).unwrap().lines().map(str::to_owned).collect();
        let [lost, new] = [(&released, &surface.0), (&surface.0, &released)]
            .map(|(one, other)| Vec::from_iter(one.difference(other)));
        assert!(lost.is_empty(), "programs rely on these: {lost:#?}");
        if std::env::var_os("AFORGE_BLESS").is_some() {
            return std::fs::write(file, surface.0.iter().map(|line| format!("{line}\n")).collect::<String>()).unwrap();
        }
        assert!(new.is_empty(), "to promise these too, run this test with AFORGE_BLESS=1: {new:#?}");
    });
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
