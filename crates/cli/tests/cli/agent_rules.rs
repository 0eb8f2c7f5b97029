//! An agent's own rules for files and hosts bind its commands, seen into or not.

use serde_json::json;

use crate::machine::{Done, Machine, finish, lacks, on_every_sandbox, on_one_sandbox};
use crate::peers::{Listening, PYTHON};

fn run_as(machine: &Machine, agent: &str, script: &str) -> Done {
    machine.aforge(&["run", "--actor", agent, "-c", script])
}

fn run_unseen_as(machine: &Machine, agent: &str, script: &str) -> Done {
    finish(machine.start_unseen(&["--actor", agent], script))
}

fn fill(machine: &Machine) {
    for file in ["private/k.txt", "src/deep/cert.pem", "~/notes/diary.md", "locked/a.sql"] {
        machine.write(file, "hush\n");
    }
}

#[test]
fn a_rule_against_reading_or_editing_binds_every_command() {
    on_every_sandbox(|machine| {
        fill(machine);
        let deny = ["Read(./private/**)", "Read(*.pem)", "Read(~/notes/diary.md)", "Edit(/locked/**)"];
        machine.write(".claude/settings.json", json!({"permissions": {"deny": deny}}).to_string());
        for file in ["private/k.txt", "src/deep/cert.pem", "~/notes/diary.md"] {
            run_as(machine, "claude", &format!("cat {file}")).exits(77).says("own settings deny");
            assert_eq!(run_unseen_as(machine, "claude", &format!("cat {file}")).out, "", "{file}");
            assert_eq!(machine.run(&format!("cat {file}")).out, "hush\n");
        }
        assert_eq!(run_as(machine, "claude", "grep -rl hush .").out, "./locked/a.sql\n");

        for change in ["echo a >> locked/a.sql", "touch locked/new", "rm -r locked", "mv locked other"] {
            run_as(machine, "claude", change).exits(77);
            run_unseen_as(machine, "claude", change).exits(1).says("Edit(/locked/**)");
        }
        assert_eq!(machine.shell("tail locked/*").out, "hush\n");
    });
}

#[test]
fn the_projects_programs_keep_its_variables_packages_and_lock_files() {
    on_one_sandbox(|machine| {
        machine.write("node_modules/a/index.js", "code\n");
        let deny =
            ["Read(.env)", "Read(./node_modules/**)", "Edit(package-lock.json)", "Edit(.git/**)", "Edit(README.md)"];
        machine
            .write("~/.claude/settings.json", json!({"permissions": {"deny": deny, "ask": ["Edit(**)"]}}).to_string());
        run_as(machine, "claude", "cat node_modules/a/index.js").exits(77);
        run_unseen_as(machine, "claude", "grep -q TOKEN .env && cat node_modules/a/index.js > package-lock.json")
            .exits(0);
        machine.shell("git switch -qc other && echo other > README.md && git commit -qm other README.md").exits(0);
        run_as(machine, "claude", "git add src && git commit -qm work && git switch -q main").exits(0);
        assert_eq!(machine.read("README.md"), "readme\n");
    });
}

#[test]
fn each_agents_way_of_writing_a_rule_is_read() {
    on_one_sandbox(|machine| {
        fill(machine);
        let profile = "default_permissions = 'mine'\n[permissions.mine]\nextends = 'base'\n[permissions.base.filesystem.':workspace_roots']\n'private/**' = 'deny'";
        let opencode = r#"{"permission": {"read": {"*": "allow", "*.txt": "deny", "open.txt": "allow"}}}"#;
        let gemini = "[[rule]]\ntoolName = 'run_shell_command'\ncommandRegex = 'cat .*private/'\ndecision = 'deny'";
        machine.write("open.txt", "open\n");
        for (agent, file, rules) in [
            ("codex", "~/.codex/config.toml", profile),
            ("opencode", "opencode.json", opencode),
            ("gemini", "~/.gemini/policies/a.toml", gemini),
            ("cursor", ".cursor/cli.json", r#"{"permissions": {"deny": ["Read(private/*)"]}}"#),
            ("factory", "~/.factory/settings.json", r#"{"commandBlocklist": ["cat private/k.txt"]}"#),
            (
                "claude",
                "~/.claude/settings.json",
                r#"{"sandbox": {"filesystem": {"denyRead": ["~/project/private"]}}}"#,
            ),
        ] {
            machine.write(file, format!("\u{feff}{}", rules.replace('\n', "\r\n")));
            run_as(machine, agent, "cat private/k.txt").exits(77);
            assert_eq!(run_as(machine, agent, "cat open.txt").exits(0).out, "open\n", "{agent}");
        }
        assert_eq!(run_unseen_as(machine, "opencode", "cat open.txt private/k.txt").out, "open\n");
    });
}

#[test]
fn a_rule_against_fetching_binds_the_proxy_though_the_host_is_open() {
    on_one_sandbox(|machine| {
        let server = "import http.server as h\ns = h.HTTPServer(('127.0.0.1', 0), h.SimpleHTTPRequestHandler)\nprint(s.server_port, flush=True)\ns.serve_forever()";
        let server = Listening::start(machine, PYTHON, server, "");
        // The user's own proxy stands in for the registry, so that no request can leave this machine.
        machine.variables.borrow_mut().extend(["HTTP_PROXY", "HTTPS_PROXY"].map(|name| (name, server.url.clone())));
        machine.write("~/.claude/settings.json", r#"{"permissions": {"deny": ["WebFetch(domain:pypi.org)"]}}"#);
        machine.write("~/.copilot/settings.json", r#"{"deniedUrls": ["https://pypi.org"]}"#);
        let fetch = "curl -s http://$(echo pypi).org/a";
        run_unseen_as(machine, "codex", fetch).exits(0).says("404");
        for agent in ["claude", "copilot"] {
            run_as(machine, agent, "curl https://pypi.org/simple").exits(77);
            run_unseen_as(machine, agent, fetch).says("own settings deny");
        }
    });
}

#[test]
fn an_administrators_rules_bind_too() {
    const PRIVATE_ETC: &str = r#"set -e; cp -a /etc ~/etc; mount --bind ~/etc /etc; mkdir -p /etc/claude-code/managed-settings.d /etc/codex
        echo '{"permissions": {"deny": ["Bash(mkdir *)", "Read(//**/README.md)"]}}' > /etc/claude-code/managed-settings.d/10.json
        echo 'rules.prefix_rules = [{pattern = [{any_of = ["mkdir"]}], decision = "forbidden"}]' > /etc/codex/requirements.toml
        echo 'permissions.filesystem.deny_read = ["./README.md"]' >> /etc/codex/requirements.toml
        for agent in claude codex; do for command in 'mkdir a' 'cat README.md' ls; do
            aforge check --actor $agent -c "$command" > /dev/null && echo -n '0 ' || echo -n "$? "
        done; done"#;
    let machine = Machine::as_user("auto", None);
    if machine.shell("unshare --mount true").status != 0 {
        return lacks("a mount namespace, which takes root");
    }
    machine.write("~/script", PRIVATE_ETC);
    assert_eq!(machine.shell("unshare --mount bash ~/script").exits(0).out, "77 77 0 77 77 0 ");
}

#[test]
fn git_commits_and_stashes_a_tracked_file_that_may_not_be_read() {
    on_every_sandbox(|machine| {
        fill(machine);
        machine.shell("git add private && git commit -qam private && echo more >> private/k.txt").exits(0);
        machine.write("~/.claude/settings.json", json!({"permissions": {"deny": ["Read(./private/**)"]}}).to_string());
        run_as(machine, "claude", "git stash -q && sort README.md && git stash pop -q").exits(0);
        machine.write("private/untracked.txt", "hush\n");
        let shown = run_as(machine, "claude", "git commit -qam more && git show --stat && grep -rl hush .").out;
        assert!(shown.contains("k.txt | 1 +") && !shown.contains("untracked"), "{shown}");
    });
}
