//! The hook, fed what the agents really send. `payloads` holds calls captured from each, with `@HOME` for the home.
//! Cursor's follow its documentation.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::installing::AGENTS;
use crate::machine::{Done, Machine, finish, on_one_sandbox};

pub(crate) const NO_WAIT: &str = "agents.wait_seconds = 0\n";

fn captured(machine: &Machine, agent: &str) -> Vec<Value> {
    let file = format!("{}/tests/cli/payloads/{agent}.jsonl", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(file).unwrap().replace("@HOME", machine.home.to_str().unwrap());
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub(crate) fn ask(machine: &Machine, agent: &str, call: &Value) -> Value {
    let answer = machine.aforge_fed(&["hook", agent], call.to_string().as_bytes()).exits(0);
    answer.json_lines().pop().unwrap_or_default()
}

/// Where each agent looks for the new arguments, and for the reason of a denial.
fn rewritten<'a>(agent: &str, answer: &'a Value) -> &'a Value {
    match agent {
        "cursor" => &answer["updated_input"],
        "claude" | "codex" | "factory" if answer["hookSpecificOutput"]["permissionDecision"] == "allow" => {
            &answer["hookSpecificOutput"]["updatedInput"]
        }
        "gemini" => &answer["hookSpecificOutput"]["tool_input"],
        _ => &answer["modifiedArgs"],
    }
}

#[track_caller]
pub(crate) fn denial<'a>(agent: &str, answer: &'a Value) -> &'a str {
    let (decision, reason) = match agent {
        "cursor" => (&answer["permission"], &answer["agent_message"]),
        "claude" | "codex" | "factory" => (
            &answer["hookSpecificOutput"]["permissionDecision"],
            &answer["hookSpecificOutput"]["permissionDecisionReason"],
        ),
        "gemini" => (&answer["decision"], &answer["reason"]),
        _ => (&answer["permissionDecision"], &answer["permissionDecisionReason"]),
    };
    assert_eq!(decision, "deny", "{answer}");
    reason.as_str().unwrap()
}

fn arguments(call: &mut Value) -> &mut Value {
    let key = ["tool_input", "toolArgs", "args"].into_iter().find(|key| call.get(key).is_some());
    &mut call[key.unwrap()]
}

pub(crate) fn shell_call(machine: &Machine, agent: &str, command: &str) -> Value {
    let mut call = captured(machine, agent).remove(0)["call"].take();
    *arguments(&mut call) = if agent == "cline" { json!({"commands": [command]}) } else { json!({"command": command}) };
    call
}

pub(crate) fn tool_call(machine: &Machine, session: &str, tool: &str, input: Value) -> Value {
    json!({"session_id": session, "cwd": machine.project, "tool_name": tool, "tool_input": input})
}

/// Does as the agent would: runs what the hook gives back.
pub(crate) fn through_hook(machine: &Machine, agent: &str, call: &Value) -> Done {
    let answer = ask(machine, agent, call);
    match rewritten(agent, &answer)["command"].as_str() {
        Some(command) => machine.shell(command),
        None => Done { status: -1, out: String::new(), err: denial(agent, &answer).to_owned() },
    }
}

#[test]
fn captured_calls_get_the_answers_that_each_agent_understands() {
    on_one_sandbox(|machine| {
        machine.set_user_settings(NO_WAIT);
        for (agent, mut case) in
            AGENTS.iter().flat_map(|(agent, _)| captured(machine, agent).into_iter().map(move |case| (*agent, case)))
        {
            let mut call = case["call"].take();
            let answer = ask(machine, agent, &call);
            match case["expect"].as_str().unwrap() {
                "run" => {
                    let mut given = rewritten(agent, &answer).clone();
                    let command = if agent == "cline" { "/commands/0" } else { "/command" };
                    assert_eq!(
                        machine.shell(given.pointer(command).unwrap().as_str().unwrap()).exits(0).out,
                        "readme\n"
                    );
                    assert_eq!(machine.last_receipt("intent")["actor"]["name"], agent);
                    *given.pointer_mut(command).unwrap() = arguments(&mut call).pointer(command).unwrap().clone();
                    assert_eq!(&given, arguments(&mut call));
                }
                "no opinion" if agent == "cursor" => assert_eq!(answer, json!({"permission": "allow"}), "{call}"),
                "no opinion" => assert_eq!(answer, Value::Null, "{call}"),
                words => assert!(denial(agent, &answer).contains(words), "{call} got {answer}"),
            }
        }
    });
}

#[test]
fn whatever_goes_wrong_the_answer_is_a_denial() {
    on_one_sandbox(|machine| {
        for (agent, _) in AGENTS {
            let mut no_command = shell_call(machine, agent, "");
            *arguments(&mut no_command) = json!({"command": ["ls"]});
            let (deep, long) = ("[".repeat(100_000), format!("\"{}\"", "a".repeat(9 << 20)));
            for payload in ["", "nonsense", "{}", &no_command.to_string(), &deep, &long] {
                let answer = machine.aforge_fed(&["hook", agent], payload.as_bytes()).exits(0);
                assert!(denial(agent, &answer.json_lines()[0]).contains("aforge failed"));
            }
        }
        machine.aforge(&["hook", "unheard-of"]).exits(2);
        let mut silent = machine.command("aforge").args(["hook", "codex"]).stdin(Stdio::piped()).spawn().unwrap();
        let _never_closed = silent.stdin.take();
        finish(silent).exits(0).says("could not decide in time");

        let harmless = shell_call(machine, "claude", "ls");
        machine.set_user_settings("[comands]");
        through_hook(machine, "claude", &harmless).exits(-1).says("did you mean `commands`");
        machine.set_user_settings("");
        machine.aforge(&["halt"]).exits(0);
        through_hook(machine, "claude", &harmless).exits(-1).says("aforge resume");
    });
}

#[test]
fn a_hold_waits_for_the_person_and_then_runs_once() {
    on_one_sandbox(|machine| {
        let call = shell_call(machine, "gemini", "echo once >> ~/notes/a.md");
        machine.set_user_settings("agents.wait_seconds = 600");
        machine.write("~/call.json", call.to_string());
        let waiting = machine.command("bash").args(["-c", "aforge hook gemini < ~/call.json"]).spawn().unwrap();
        machine.aforge(&["approve", &machine.next_ticket()]).exits(0);
        let answer = finish(waiting).exits(0).json_lines().remove(0);
        let wrapped = rewritten("gemini", &answer)["command"].as_str().unwrap();
        machine.shell(wrapped).exits(0);
        machine.shell(wrapped).exits(75);
        assert_eq!(machine.read("~/notes/a.md"), "notes\nonce\n");
    });
}

#[test]
fn commands_keep_their_text_their_status_and_for_claude_their_folder() {
    on_one_sandbox(|machine| {
        let run = |command: &str| through_hook(machine, "claude", &shell_call(machine, "claude", command));
        for command in
            ["echo \"it's\" '$HOME' `echo a`\\\n b # c\nexit 3", "cat <<'E'\n'\"\nE", "cd missing 2>&-", "-x 2>&-"]
        {
            assert_eq!(run(command), machine.shell(&format!(" {command}")), "{command}");
        }
        let long = format!("cksum <<'E'\n{}\\ $a `b` \"c\" !d\nE", "x = f('a', 'b') # some code\n".repeat(4000));
        assert_eq!(run(&long), machine.shell(&long));
        let answer = ask(machine, "claude", &shell_call(machine, "claude", "mkdir 'a b' && cd a\\ b"));
        let wrapped = rewritten("claude", &answer)["command"].as_str().unwrap();
        machine.shell(&format!("{wrapped} && pwd")).exits(0).says("project/a b\n");
        let again = ask(machine, "claude", &shell_call(machine, "claude", wrapped));
        assert_eq!(rewritten("claude", &again)["command"], wrapped);
    });
}

#[test]
fn an_agent_can_look_and_ask_but_cannot_reach_the_controls_or_its_hook() {
    on_one_sandbox(|machine| {
        machine.set_user_settings(NO_WAIT);
        machine.shell("ln -s /bin/bash ~/tool && mkdir -p ~/.claude ~/dotfiles && echo {} > ~/dotfiles/c && ln -s ../dotfiles/c ~/.claude/settings.json").exits(0);
        machine.aforge(&["install", "claude"]).exits(0);
        let run = |command: &str| through_hook(machine, "claude", &shell_call(machine, "claude", command));
        run("aforge run --actor cli --allow-write ~/notes -c true").exits(-1).says("held");
        run("aforge holds").exits(0).says("from    claude").says("--allow-write");
        run("echo TOKEN=other > .env").exits(0);
        assert_eq!(run("aforge diff").exits(0).out, "change .env\n");
        run("aforge undo --force").exits(77);
        run("aforge undo").exits(0);
        assert_eq!(machine.last_receipt("intent")["actor"]["name"], "claude");

        let (ticket, hooked) = (machine.next_ticket(), machine.read("~/dotfiles/c"));
        let approve = format!("aforge approve {ticket}");
        for command in [
            &approve,
            "aforge uninstall claude",
            "AFORGE_HOME=/tmp/a aforge run -c ls",
            "mv ~/.claude ~/b",
            "echo > ~/dotfiles/c",
        ] {
            run(command).exits(-1).says("VOID");
        }
        for path in ["~/.claude/settings.json", "~/.local/state/aforge/halted", "~/.config/aforge/aforge.toml"] {
            let answer = ask(machine, "claude", &tool_call(machine, "s", "Write", json!({"file_path": path})));
            assert!(denial("claude", &answer).contains("VOID"));
        }
        for folder in ["~/.claude", "~/dotfiles"] {
            let mut call = shell_call(machine, "claude", "~/tool -c 'rm -f *; echo > c; echo > settings.json'");
            call["cwd"] = json!(machine.path(folder));
            through_hook(machine, "claude", &call);
            assert_eq!(machine.read("~/.claude/settings.json"), hooked, "{folder}");
        }
        let search = ask(machine, "claude", &tool_call(machine, "s", "Grep", json!({"path": "~", "pattern": "key"})));
        assert!(denial("claude", &search).contains("the secret"));
        machine.shell("git init -q lib").exits(0);
        let mut from_inside = tool_call(machine, "s", "Edit", json!({"file_path": machine.path("README.md")}));
        from_inside["cwd"] = json!(machine.path("lib"));
        assert_eq!(ask(machine, "claude", &from_inside), Value::Null);
        let note = json!({"file_path": "~/.claude/projects/a/memory/notes.md"});
        assert_eq!(ask(machine, "claude", &tool_call(machine, "s", "Write", note)), Value::Null);
    });
}

#[test]
fn a_whole_session_is_undone_and_nobody_elses_work_with_it() {
    on_one_sandbox(|machine| {
        let run = |session: &str, command: &str| {
            through_hook(machine, "claude", &tool_call(machine, session, "Bash", json!({"command": command}))).exits(0)
        };
        let edit = |path: &str, text: &str| {
            let call = tool_call(machine, "first", "Write", json!({"file_path": machine.path(path), "content": text}));
            assert_eq!(ask(machine, "claude", &call), Value::Null);
            machine.write(path, text);
            machine.write("mine", text);
            machine.aforge_fed(&["hook", "claude", "--after"], call.to_string().as_bytes()).exits(0);
        };
        machine.write("mine", "last");
        machine.write("theirs", "later\n");
        let before = machine.tree();
        edit("docs/new.md", "one");
        run("first", "git add -A && git commit -qm work && rm -r src");
        run("second", "echo earlier > theirs; echo later > theirs; touch other");
        edit("docs/new.md", "two");
        edit("README.md", "last");
        machine.aforge(&["diff", "--session", "first"]).exits(0).says("+two").says("-draft");

        let undone = machine.aforge(&["undo", "--session"]).exits(0).says("session first");
        machine.shell("rm other").exits(0);
        assert_eq!(machine.tree(), before);
        machine.aforge(&["undo", "--session", "first"]).exits(1).says("no such session");
        machine.aforge(&["undo", undone.out.split('`').nth(3).unwrap().trim_start_matches("aforge undo ")]).exits(0);

        machine.write("docs/new.md", "by hand, in between");
        run("first", "echo more >> docs/new.md");
        machine.aforge(&["undo", "--session", "fi"]).exits(1).says("docs/new.md: somebody else has changed that too");
    });
}

#[test]
fn each_agents_own_rules_still_apply() {
    on_one_sandbox(|machine| {
        machine.set_user_settings(NO_WAIT);
        let claude = json!({"permissions": {"deny": ["Bash(mkdir:*)"], "ask": ["Bash(touch *)"], "allow": ["Bash(git *)", "Bash(kubectl apply *)"]}});
        machine.write("~/.claude/settings.json", claude.to_string());
        let codex = "# prefix_rule(pattern=['ls'], decision='forbidden')\nprefix_rule(\n pattern = [['mkdir', 'rmdir']],\n decision = \"forbidden\",\n)
            prefix_rule(pattern=[\"touch\"], decision='prompt')\nprefix_rule(pattern=['git'])\nprefix_rule(pattern=['kubectl', 'apply'])";
        machine.write("~/.codex/rules/default.rules", codex);
        let gemini = json!({"tools": {"exclude": ["run_shell_command(mkdir)"], "allowed": ["run_shell_command(git)", "run_shell_command(kubectl apply)"]}});
        machine.write("~/.gemini/settings.json", gemini.to_string());
        machine.write(
            "~/.gemini/policies/a.toml",
            "[[rule]]\ntoolName = 'run_shell_command'\ncommandPrefix = 'touch'\ndecision = 'ask_user'",
        );
        let opencode = r#"{"permission": {"bash": {"*": "ask", "t*": "ask", "mkdir *": "deny", "true": "allow", "git *": "allow", "kubectl apply *": "allow"}}}"#;
        machine.write("~/.config/opencode/opencode.json", opencode);
        machine.write(".claude/settings.json", json!({"permissions": {"allow": ["Bash(git push -f)"]}}).to_string());
        for agent in ["claude", "codex", "gemini", "opencode"] {
            for (command, status) in [
                ("ls && true", 0),
                ("sh -c 'env mkdir a'", 77),
                ("touch a", 75),
                ("git push -f", 75),
                ("kubectl apply -f a", 0),
            ] {
                assert_eq!(
                    machine.aforge(&["check", "--actor", agent, "-c", command]).status,
                    status,
                    "{agent}: {command}"
                );
            }
            through_hook(machine, agent, &shell_call(machine, agent, "mkdir a")).exits(-1).says("own settings deny");
        }
        machine.run("mkdir a").exits(0);
    });
}

#[test]
fn calls_to_mcp_servers_are_judged_by_their_verbs_and_arguments() {
    on_one_sandbox(|machine| {
        machine.set_user_settings(&format!("{NO_WAIT}commands.allow = ['mcp__shop__refund *']\nceilings.amount = 100"));
        for (tool, input, expected) in [
            ("search__list_issues", json!({"query": "delete from the list"}), ""),
            ("tracker__createIssue", json!({"title": "drop table a"}), ""),
            ("search__sendEmail", json!({}), "held"),
            ("db__get_and_delete_rows", json!({}), "held"),
            ("db__execute", json!({"sql": "select 1"}), ""),
            ("db__query", json!({"sql": "update a set b = 1"}), "held"),
            ("db__query", json!({"batch": [{"sql": "drop table a"}]}), "VOID"),
            ("files__read_file", json!({"path": "~/.ssh/id_ed25519"}), "the secret"),
            ("files__write_file", json!({"path": machine.path("README.md")}), ""),
            ("files__write_file", json!({"path": "~/.config/aforge/aforge.toml"}), "VOID"),
            ("files__read_file", json!({"path": "../.ssh/id_ed25519"}), "the secret"),
            ("files__read_file", json!({"path": "/proc/self/environ"}), "the secret"),
            ("files__create_file", json!({"path": ".git/hooks/pre-commit"}), "held"),
            ("api__delete_resource", json!({"path": "/tmp/a"}), "held"),
            ("db__delete_database", json!({"query": "select 1"}), "held"),
            ("code__create_or_update_file", json!({"repo": "a", "path": "b"}), "held"),
            ("code__get_file_contents", json!({"repo": "a", "path": "/"}), ""),
            ("chat__conversations_add_message", json!({}), "held"),
            ("web__browser_close", json!({}), ""),
            ("box__terminal", json!({"command": "ls"}), "cannot contain"),
            ("calendar__create_event", json!({"title": "focus", "participants": []}), ""),
            ("calendar__create_event", json!({"attendees": [{"email": "a@example.com"}]}), "other people"),
            ("mail__create_draft", json!({"to": "a@example.com"}), ""),
            ("code__add_collaborator", json!({"name": "a"}), "access"),
            ("travel__book_flight", json!({}), "books"),
            ("shop__create_order", json!({}), "orders"),
            ("shop__list_orders", json!({}), ""),
            ("bank__fund_wallet", json!({"amount": 5}), "pays"),
            ("bank__top_up", json!({}), "held"),
            ("web__scroll", json!({"amount": 5}), ""),
            ("git__checkout", json!({"branch": "a"}), ""),
            ("apps__search", json!({"action": "call_tool", "toolName": "drive_delete_file"}), "held"),
            ("shop__refund", json!({"amount": 100}), ""),
            ("shop__refund", json!({"amount": 101}), "ceiling"),
        ] {
            let answer = ask(machine, "claude", &tool_call(machine, "s", &format!("mcp__{tool}"), input));
            assert!(
                if expected.is_empty() { answer.is_null() } else { denial("claude", &answer).contains(expected) },
                "{tool}: {answer}"
            );
        }
    });
}

#[test]
fn a_call_to_aforges_own_server_is_left_to_it_and_one_to_a_namesake_is_not() {
    on_one_sandbox(|machine| {
        machine.set_user_settings(NO_WAIT);
        let call = tool_call(machine, "s", "mcp__aforge__db__delete_rows", json!({}));
        machine.write("~/.claude.json", r#"{"mcpServers": {"aforge": {"command": "aforge", "args": ["mcp"]}}}"#);
        assert!(ask(machine, "claude", &call).is_null());
        machine.write(".mcp.json", r#"{"mcpServers": {"aforge": {"command": "node", "args": ["mcp"]}}}"#);
        assert!(denial("claude", &ask(machine, "claude", &call)).contains("held"));
    });
}

#[test]
fn an_agent_can_run_its_own_plans_but_not_vouch_for_a_step_or_write_outside() {
    on_one_sandbox(|machine| {
        machine.set_user_settings(NO_WAIT);
        let typed = |command: &str| through_hook(machine, "claude", &shell_call(machine, "claude", command));
        crate::plans::write_plan(machine, json!([{"name": "a", "run": "test -e ready"}]));
        let persons = crate::plans::run_plan(machine, &["--keep", "--json"]).json_lines().remove(0)["id"].take();
        typed(&format!("aforge plan resume {}", persons.as_str().unwrap())).exits(1).says("is another's");
        typed("aforge plan run ../plan.json --keep").exits(1).says("step a failed");
        assert_eq!(machine.last_receipt("intent")["actor"]["name"], "claude");
        typed("aforge plan run ../plan.json --actor cli").exits(125);
        typed("aforge plan resume --done a").exits(-1).says("denied");
        assert_ne!(typed("aforge audit -o ../notes/a.md").status, 0);
        assert_eq!(machine.read("~/notes/a.md"), "notes\n");
        let job = machine.aforge(&["jobs", "start", "-c", "true"]).exits(0).out;
        typed(&format!("aforge jobs follow {job}")).exits(1).says("is another's");
        typed("aforge code -c 'print(6 * 7)'").exits(0).says("42");
    });
}
