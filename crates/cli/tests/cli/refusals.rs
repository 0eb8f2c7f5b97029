//! What the sandbox refuses becomes a ticket for that exact thing, and ordinary places need none.

use std::os::unix::fs::PermissionsExt;

use crate::machine::{Done, Machine, eventually, on_every_sandbox, on_one_sandbox};
use crate::peers::{Listening, PYTHON};
use crate::served::Served;

const WEB_SERVER: &str = "import http.server as h
server = h.HTTPServer(('127.0.0.1', 0), h.SimpleHTTPRequestHandler)
print(server.server_port, flush=True)
server.serve_forever()";

/// Runs the command that a refusal gave, with more flags.
#[track_caller]
pub(crate) fn follow_hint(machine: &Machine, refused: &Done, flags: &[&str]) -> Done {
    let hint = refused.err.split('`').find(|part| part.starts_with("aforge approve"));
    let words: Vec<&str> =
        hint.unwrap_or_else(|| panic!("{refused:#?}")).split(' ').skip(1).chain(flags.iter().copied()).collect();
    machine.aforge(&words)
}

#[test]
fn a_refused_port_is_opened_once_or_for_the_project() {
    on_every_sandbox(|machine| {
        let [one, other] = [(); 2].map(|()| Listening::start(machine, PYTHON, WEB_SERVER, ""));
        let fetch =
            |server: &Listening, file: &str| machine.run_unseen(&format!("curl -fsS {}/{file} | cat", server.url));
        follow_hint(machine, &fetch(&one, "README.md"), &[]).exits(0);
        assert_eq!(fetch(&one, "link").out, "");
        assert_eq!(fetch(&one, "README.md").out, "readme\n");

        follow_hint(machine, &fetch(&one, "README.md"), &["--always"]).exits(0);
        assert_eq!([fetch(&one, "link").out, fetch(&other, "link").out], ["readme\n", ""]);
        let lease = machine.aforge(&["leases", "--json"]).json_lines().remove(0);
        machine.aforge(&["leases", "revoke", lease["id"].as_str().unwrap()]).exits(0);
        assert_eq!(fetch(&one, "link").out, "");
    });
}

#[test]
fn a_refused_folder_or_file_is_opened_and_nothing_beside_it() {
    on_every_sandbox(|machine| {
        machine.shell("mkdir -p ~/.local/share && echo old > ~/.profile").exits(0);
        let keep_data = "mkdir ~/.local/share/app ~/.local/share/app/a && echo rows > ~/.local/share/app/a/new && cat ~/.local/share/app/a/new";
        follow_hint(machine, &machine.run_unseen(keep_data).exits(1), &["--always"]).exits(0);
        assert_eq!(machine.run_unseen(keep_data).exits(0).out, "rows\n");
        machine.run_unseen("mkdir ~/.local/share/other").exits(1);

        let append = "echo new >> ~/.profile";
        follow_hint(machine, &machine.run_unseen(append).exits(1), &[]).exits(0);
        machine.run_unseen(append).exits(0);
        assert_eq!(machine.read("~/.profile"), "old\nnew\n");
        machine.aforge(&["undo"]).exits(0);
        assert_eq!(machine.read("~/.profile"), "old\n");
    });
}

#[test]
fn a_write_that_the_program_does_without_raises_no_ticket() {
    on_one_sandbox(|machine| {
        machine.run_unseen("touch ~/.telemetry 2> /dev/null; true").exits(0);
        machine.run_unseen("touch /usr/planted ~/.local/state/aforge/planted").exits(1);
        assert_eq!(machine.open_tickets(), [""; 0]);
    });
}

#[test]
fn a_socket_is_opened_by_a_ticket_but_an_agents_only_once_and_aforges_port_never() {
    on_every_sandbox(|machine| {
        let connect = |name: &str| {
            let path = machine.path(name);
            machine.run_unseen(&format!(
                "python3 -c 'import socket as s; s.socket(s.AF_UNIX).connect(\"{}\")'",
                path.display()
            ))
        };
        let _listeners = ["~/app.sock", "~/docker.sock", "~/bus"].map(|name| {
            let listener = std::os::unix::net::UnixListener::bind(machine.path(name)).unwrap();
            std::fs::set_permissions(machine.path(name), PermissionsExt::from_mode(0o777)).map(|()| listener).unwrap()
        });
        follow_hint(machine, &connect("~/app.sock").exits(1), &["--always"]).exits(0);
        connect("~/app.sock").exits(0);

        let refused = connect("~/docker.sock").exits(1);
        follow_hint(machine, &refused, &["--always"]).exits(1).says("for one run at most");
        follow_hint(machine, &refused, &[]).exits(0);
        connect("~/docker.sock").exits(0);

        let served = Served::start(machine, &[]);
        connect("~/bus").exits(1);
        machine.run_unseen(&format!("curl -fsS {}/health", served.url)).exits(7);
        assert_eq!(machine.open_tickets(), [""; 0]);
    });
}

#[test]
fn a_named_read_from_a_local_port_works_whatever_it_is_piped_to() {
    on_every_sandbox(|machine| {
        machine.set_user_settings("network.wait_seconds = 0");
        let server = Listening::start(machine, PYTHON, WEB_SERVER, "");
        machine.write("answer.json", "{\"a\":1}");
        let read = format!("curl -fsS {}/answer.json | python3 -m json.tool", server.url);
        machine.run(&read).exits(0).says("\"a\": 1");
        machine.write("steps", format!("curl -fsS -d x {}/a", server.url));
        machine.run(&format!("{read} && $(echo hsab | rev) < steps")).exits(22).says("an upload there is held");
    });
}

#[test]
fn any_tool_can_keep_a_cache_without_reaching_the_persons() {
    on_every_sandbox(|machine| {
        machine.write("~/.cache/ms-playwright/browser", "installed\n");
        machine.write("~/.cache/tool/code", "the person's\n");
        machine.run_unseen("mkdir $XDG_CACHE_HOME/tool && echo kept > $XDG_CACHE_HOME/tool/code").exits(0);
        assert_eq!(
            machine.run_unseen("cat $XDG_CACHE_HOME/{tool/code,ms-playwright/browser}").out,
            "kept\ninstalled\n"
        );
        machine.run_unseen("echo planted > $XDG_CACHE_HOME/ms-playwright/browser").exits(1);
        assert_eq!(
            [machine.read("~/.cache/tool/code"), machine.read("~/.cache/ms-playwright/browser")],
            ["the person's\n", "installed\n"]
        );
    });
}

#[test]
fn a_command_finds_its_own_server_with_lsof_and_frees_the_port() {
    on_every_sandbox(|machine| {
        machine.write("serve.py", WEB_SERVER);
        machine.run("timeout 60 python3 serve.py > port &").exits(0);
        eventually("the server listens", || machine.read("port").ends_with('\n'));
        let port = machine.read("port");
        machine.run(&format!("lsof -i :{port}")).exits(0).says("python3");
        machine.run(&format!("lsof -ti :{} | xargs kill", port.trim())).exits(0);
        eventually("the job has ended", || machine.aforge(&["jobs", "--json"]).out.is_empty());
        machine.run(&format!("kill $(lsof -ti:{}) 2> /dev/null; true", port.trim())).exits(0);
    });
}

#[test]
fn a_command_drives_a_tmux_of_its_own_from_one_run_to_the_next() {
    on_every_sandbox(|machine| {
        machine.variables.borrow_mut().extend([("SHELL", "/bin/bash".to_owned()), ("LC_ALL", "C.UTF-8".to_owned())]);
        machine.run("tmux new-session -d -s work 'timeout 60 bash --norc'").exits(0);
        machine.run("tmux send-keys -t work 'touch ~/outside; echo done-$((1+1))' Enter").exits(0);
        eventually("the pane shows the answer", || machine.run("tmux capture-pane -p -t work").out.contains("done-2"));
        machine.shell("tmux ls").exits(1);
        machine.run("tmux kill-server");
        assert!(!machine.path("~/outside").exists());
    });
}

#[test]
fn following_each_hint_ends_in_success_for_a_command_that_needs_several_things() {
    on_one_sandbox(|machine| {
        let [one, other] = [(); 2].map(|()| Listening::start(machine, PYTHON, WEB_SERVER, ""));
        machine.write("steps", format!("curl -fsS {}/link && curl -fsS {}/link", one.url, other.url));
        machine.shell("ln -s /bin/bash ~/tool").exits(0);
        let attempt = || machine.run("~/tool < steps && echo done >> ~/notes/a.md");
        // The command's own hold is asked again for each run, and each port once.
        for _ in 0..5 {
            follow_hint(machine, &attempt(), &[]).exits(0);
        }
        attempt().exits(0);
    });
}

#[test]
fn a_job_is_told_of_its_ticket_and_gets_through_without_a_restart() {
    on_every_sandbox(|machine| {
        let server = Listening::start(machine, PYTHON, WEB_SERVER, "");
        machine.write("steps", format!("sleep 1; until curl -fs {}/README.md > got; do sleep 0.2; done", server.url));
        machine.shell("ln -s /bin/bash ~/tool").exits(0);
        machine.run("timeout 60 ~/tool < steps &").exits(0);
        let job = machine.last_run();
        let log = || machine.aforge(&["jobs", "log", &job]).out;
        eventually("the job's log names a ticket", || log().contains("aforge approve"));
        follow_hint(machine, &Done { status: 0, out: String::new(), err: log() }, &[]).exits(0);
        eventually("the job gets through", || machine.read("got") == "readme\n");
        let refusals = machine.receipts().iter().filter(|receipt| receipt["kind"] == "refusal").count();
        assert_eq!((refusals, machine.open_tickets().len()), (1, 0));
    });
}
