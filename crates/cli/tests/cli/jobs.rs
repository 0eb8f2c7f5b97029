//! Servers that outlive the command that started them, and work that outlives its terminal.

use std::net::{TcpListener, TcpStream};

use crate::machine::{Machine, eventually, finish, on_every_sandbox, on_one_sandbox};
use crate::scripted::{Scripted, runs};

pub(crate) fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub(crate) fn is_served(port: u16) -> bool {
    TcpStream::connect(("127.0.0.1", port)).is_ok()
}

fn job_ids(machine: &Machine) -> Vec<String> {
    let jobs = machine.aforge(&["jobs", "--json"]).exits(0).json_lines();
    jobs.iter().map(|job| job["id"].as_str().unwrap().to_owned()).collect()
}

/// Ends whatever a failed test leaves.
pub(crate) struct Halting<'a>(pub &'a Machine);

impl Drop for Halting<'_> {
    fn drop(&mut self) {
        self.0.aforge(&["halt"]);
        eventually("the jobs have gone", || job_ids(self.0).is_empty());
    }
}

#[test]
fn a_dev_server_is_reached_by_the_next_command_and_the_browser_and_can_be_stopped() {
    on_every_sandbox(|machine| {
        let (_halting, port) = (Halting(machine), free_port());
        let start = || {
            machine
                .run(&format!("python3 -m http.server {port} & echo $! > pid"))
                .exits(0)
                .says("left a background job");
            eventually("the server is up", || is_served(port));
            job_ids(machine).remove(0)
        };
        let assert_stopped = || eventually("the job has gone", || !is_served(port) && job_ids(machine).is_empty());

        let job = start();
        assert_eq!(machine.run(&format!("curl -s localhost:{port}/README.md")).exits(0).out, "readme\n");
        machine.run(&format!("curl -s -d a=1 localhost:{port}")).exits(0).says("501");
        machine.run_unseen(&format!("curl -s 127.0.0.1:{port}/README.md")).exits(0).says("readme");
        eventually("its output is kept", || machine.aforge(&["jobs", "log", &job]).out.contains("GET /README.md"));
        let from_elsewhere = format!("cd ~/notes && aforge run -- ~/tool -c 'curl -s localhost:{port}'");
        machine.shell(&from_elsewhere).exits(7).says("refused");
        machine.aforge(&["deny", &machine.next_ticket()]).exits(0);
        machine.aforge(&["jobs", "cancel", &job]).exits(0);
        assert_eq!(machine.last_receipt("job_ended")["run"], job);
        assert_stopped();

        for stop in ["kill $(cat pid)".to_owned(), format!("pkill -f 'http.server {port}'")] {
            start();
            assert_eq!(machine.run(&stop).exits(0).err, "", "{stop}");
            assert_stopped();
        }
        start();
        machine.aforge(&["halt"]).exits(0);
        assert_stopped();
        assert!(machine.open_tickets().is_empty());
    });
}

#[test]
fn a_job_opens_no_way_to_other_processes_or_ports() {
    on_every_sandbox(|machine| {
        let (_halting, stranger) = (Halting(machine), TcpListener::bind("127.0.0.1:0").unwrap());
        let mut bystander = machine.command("sleep").arg("600").spawn().unwrap();
        machine.write("pid", bystander.id().to_string());
        machine.run("sleep 600 &").exits(0);
        let (hidden, named) = (machine.run("kill $(cat pid)"), machine.run(&format!("kill {}", bystander.id())));
        let has_survived = bystander.try_wait().unwrap().is_none();
        bystander.kill().and_then(|()| bystander.wait()).unwrap();
        assert!(has_survived && (hidden.status, named.status) == (1, 75), "{hidden:?} {named:?}");

        let port = stranger.local_addr().unwrap().port();
        machine.run(&format!("python3 -c pass & curl -sm 5 -X DELETE localhost:{port}")).exits(7).says("refused");
        machine.aforge(&["deny", &machine.next_ticket()]).exits(0);
    });
}

#[test]
fn what_a_job_changes_is_guarded_and_can_be_undone() {
    on_one_sandbox(|machine| {
        let _halting = Halting(machine);
        machine.shell("ln -s /bin/bash ~/tool").exits(0);
        let later = "until test -e go; do sleep 0.05; done; rm -r src; echo {} > .mcp.json; touch planted; sleep 600";
        machine.run(&format!("~/tool -c '{later}' &")).exits(0);
        let job = job_ids(machine).remove(0);
        machine.run_approved(|| machine.run("echo '# mine' > aforge.toml")).exits(0);
        machine.write("go", "");
        eventually("the planted file is put back", || {
            machine.path("planted").exists() && !machine.path(".mcp.json").exists()
        });
        machine.aforge(&["jobs", "cancel", &job]).exits(0);
        machine.aforge(&["undo", &format!("{job}-job")]).exits(0);
        assert_eq!([machine.read("src/draft.py"), machine.read("aforge.toml")], ["draft\n", "# mine\n"]);
    });
}

#[test]
fn a_session_that_logged_a_job_into_the_project_can_be_undone() {
    on_one_sandbox(|machine| {
        let (_halting, before) = (Halting(machine), machine.tree());
        let run = |script| machine.aforge(&["run", "--session", "s", "-c", script]).exits(0);
        run("(until test -e go; do sleep 0.05; done; echo later) > job.log &");
        run("touch go");
        eventually("the job has ended", || job_ids(machine).is_empty());
        machine.aforge(&["undo", "--session"]).exits(0);
        assert_eq!(machine.tree(), before);
    });
}

#[test]
fn a_server_in_a_run_that_has_not_ended_is_reached_too() {
    on_one_sandbox(|machine| {
        let (_halting, port) = (Halting(machine), free_port());
        let server = machine.start(&["run", "-c", &format!("python3 -m http.server {port}")]);
        eventually("the server is up", || is_served(port));
        machine.run_unseen(&format!("curl -s localhost:{port}/README.md")).exits(0).says("readme");
        machine.run(&format!("pkill -f 'http.server {port}'")).exits(0);
        finish(server).exits(143);
        assert_eq!(machine.run("sleep 0.1 & sleep 0.1 & wait; exit 3").exits(3).err, "");
    });
}

#[test]
fn a_started_job_outlives_its_terminal_waits_for_holds_and_obeys_halt() {
    on_one_sandbox(|machine| {
        let _halting = Halting(machine);
        let waits = "touch begun; until test -e go; do sleep 0.02; done";
        machine.write("~/plan.toml", format!("[[step]]\nname = 'a'\nrun = '{waits}; echo a >> ~/notes/a.md'"));
        // The terminal closes as soon as its shell has started the jobs.
        let started = format!(
            "aforge jobs start -c \"{waits}; echo out; exit 3\" > ~/ids; aforge jobs start plan run ~/plan.toml >> ~/ids; kill -HUP 0"
        );
        machine.shell(&format!("script -qc '{started}' /dev/null"));
        let ids = machine.read("~/ids");
        let [command, plan] = ids.lines().collect::<Vec<_>>().try_into().unwrap();
        machine.aforge(&["approve", &machine.next_ticket()]).exits(0);
        assert_eq!(job_ids(machine), [command, plan]);
        let following = machine.start(&["jobs", "follow", command]);
        machine.write("go", "");
        finish(following).exits(3).says("out\n");
        machine.aforge(&["jobs", "follow", plan]).exits(0).says("completed");
        assert_eq!(machine.read("~/notes/a.md"), "notes\na\n");

        let start = |work: &[&str]| machine.aforge(&[&["jobs", "start"], work].concat()).exits(0).out.trim().to_owned();
        let _model = Scripted::start(machine, serde_json::json!({"main": [runs("touch by-agent; sleep 600")]}));
        let jobs = [
            start(&["--", "sleep", "600"]),
            start(&["-c", "touch by-hand; sleep 600"]),
            start(&["chat", "-p", "wait"]),
        ];
        eventually("they run", || machine.path("by-agent").exists() && machine.path("by-hand").exists());
        machine.aforge(&["jobs", "cancel", &jobs[0]]).exits(0);
        machine.aforge(&["halt"]).exits(0);
        assert_eq!(jobs.map(|job| machine.aforge(&["jobs", "follow", &job]).status), [143, 137, 75]);
    });
}
