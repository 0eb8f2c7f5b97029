//! A rule against reading a file binds every way of reading it.

use serde_json::json;

use crate::machine::{Machine, on_every_sandbox, on_one_sandbox};
use crate::served::Served;

const SALARY: &str = "salary-70412";

fn with_forbidden_files(machine: &Machine) {
    let rule = |pattern: &str| {
        format!(
            "forbid (principal, action == Action::\"read\", resource) when {{ resource.path like \"{pattern}\" }};\n"
        )
    };
    machine.write(".aforge/private.cedar", rule("customers/*") + &rule("*.payroll"));
    for file in ["customers/list.csv", "src/march.payroll"] {
        machine.write(file, format!("row {SALARY}\n"));
    }
    machine.write("src/open.txt", "row open\n");
}

#[test]
fn a_search_and_unseen_code_cannot_read_what_a_rule_forbids() {
    on_every_sandbox(|machine| {
        with_forbidden_files(machine);
        machine.run("cat customers/list.csv").exits(75);
        machine.run("grep -r row .").says("row open").hides(SALARY);
        machine.run("tar c . | grep -a ^row").hides(SALARY);
        machine.run_unseen("cat src/open.txt customers/* src/*.payroll").exits(1).says("row open").hides(SALARY);
        machine.run_unseen("mv customers moved; ln src/march.payroll linked; cat moved/* linked").hides(SALARY);
        assert_eq!(machine.read("src/march.payroll"), format!("row {SALARY}\n"));
        machine.run_approved(|| machine.run("head src/march.payroll")).exits(0).says(SALARY);
    });
}

#[test]
fn the_servers_tools_cannot_read_what_a_rule_forbids() {
    on_one_sandbox(|machine| {
        with_forbidden_files(machine);
        let served = Served::start(machine, &[]);
        let found = served.call("search", json!({"pattern": "row"})).to_string();
        assert!(found.contains("row open") && !found.contains(SALARY), "{found}");
        served.shell("rm -r customers");
        assert!(!machine.path("customers").exists() && !served.call("diff", json!({})).to_string().contains(SALARY));
    });
}

#[test]
fn git_still_works_beside_a_forbidden_file_that_it_tracks() {
    on_every_sandbox(|machine| {
        with_forbidden_files(machine);
        machine.shell("touch -d yesterday customers/* src/*.payroll && git add -A && git commit -qm all && echo more >> README.md").exits(0);
        machine.run("git diff | head -20").exits(0).says("+more");
        machine.run("git stash -q && git stash pop -q").exits(0);
        machine.write("src/march.payroll", format!("raised {SALARY}\n"));
        machine.run("git diff").hides(SALARY);
    });
}
