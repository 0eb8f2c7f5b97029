use crate::machine::{eventually, finish, on_every_sandbox, on_one_sandbox};

const APPEND: &str = "echo once >> ~/notes/a.md";

#[test]
fn a_held_command_runs_only_after_approval_and_exactly_once() {
    on_every_sandbox(|machine| {
        machine.run(APPEND).exits(75).says("aforge approve");
        machine.run(APPEND).exits(75);
        let [ticket] = machine.open_tickets().try_into().unwrap();
        machine.aforge(&["approve", &ticket]).exits(0).says(APPEND);
        machine.run("echo twice >> ~/notes/a.md").exits(75);
        machine.aforge(&["run", "--cwd", "src", "-c", APPEND]).exits(75);
        assert_eq!(machine.read("~/notes/a.md"), "notes\n");

        let racing: Vec<_> = (0..4).map(|_| machine.start(&["run", "-c", APPEND])).collect();
        let mut statuses: Vec<i32> = racing.into_iter().map(|child| finish(child).status).collect();
        statuses.sort_unstable();
        assert_eq!((statuses, machine.read("~/notes/a.md").as_str()), (vec![0, 75, 75, 75], "notes\nonce\n"));
        machine.aforge(&["approve", &ticket]).exits(1);
    });
}

#[test]
fn a_force_push_reaches_the_remote_only_after_approval() {
    on_every_sandbox(|machine| {
        machine.shell("git commit -q --amend -m rewritten").exits(0);
        let remote = || machine.shell("git -C ~/remote.git log --format=%s main").out;
        machine.run_approved(|| {
            assert_eq!(remote(), "first\n");
            machine.run("git push -q --force")
        });
        assert_eq!(remote(), "rewritten\n");
    });
}

#[test]
fn a_waiting_command_gets_the_persons_answer() {
    on_one_sandbox(|machine| {
        for (answer, status, notes) in [("deny", 77, "notes\n"), ("approve", 0, "notes\nonce\n")] {
            let waiting = machine.start(&["run", "--wait", "60", "-c", APPEND]);
            eventually("there is a ticket", || !machine.open_tickets().is_empty());
            machine.aforge(&[answer, &machine.open_tickets()[0]]).exits(0);
            finish(waiting).exits(status);
            assert_eq!(machine.read("~/notes/a.md"), notes);
        }
        machine.aforge(&["run", "--wait", "0.1", "-c", APPEND]).exits(75).says("nobody answered");
    });
}

#[test]
fn an_approval_does_not_outlive_its_ticket_or_an_edit_to_the_script() {
    on_one_sandbox(|machine| {
        machine.write("job.sh", APPEND);
        machine.run("sh job.sh").exits(75);
        machine.aforge(&["approve", &machine.open_tickets()[0]]).exits(0);
        machine.write("job.sh", format!("{APPEND}\n./anything"));
        machine.run("sh job.sh").exits(75);

        machine.set_user_settings("[tickets]\nseconds = 1");
        machine.run(APPEND).exits(75);
        let ticket = machine.receipts().last().unwrap()["ticket"].as_str().unwrap().to_owned();
        eventually("the ticket expires", || !machine.open_tickets().contains(&ticket));
        machine.aforge(&["approve", &ticket]).exits(1).says("expired");
        assert_eq!(machine.read("~/notes/a.md"), "notes\n");
    });
}

#[test]
fn a_denial_is_recorded_and_cannot_be_approved() {
    on_one_sandbox(|machine| {
        machine.aforge(&["run", "--wait", "60", "-c", "rm -rf ~"]).exits(77).says("VOID");
        let refusal = machine.receipts().remove(0);
        assert!(refusal["kind"] == "refusal" && machine.open_tickets().is_empty());
        machine.aforge(&["approve", refusal["id"].as_str().unwrap()]).exits(1);
        assert!(machine.path("~/notes").exists());
    });
}

#[test]
fn a_lease_covers_one_action_until_it_ends_or_is_revoked() {
    on_one_sandbox(|machine| {
        let script = "echo x >> ~/notes/new.md";
        let lease = |flags: &[&str]| {
            machine.run(script).exits(75);
            let ticket = machine.next_ticket();
            machine.aforge(&[&["approve", &ticket], flags].concat()).exits(0).says("leased:");
            ticket
        };
        let leases = || machine.aforge(&["leases", "--json"]).exits(0).json_lines();
        let always = lease(&["--always"]);
        (0..3).for_each(|_| _ = machine.run(script).exits(0));
        assert_eq!(machine.last_receipt("intent")["ticket"], always);
        assert_eq!(leases()[0]["id"], always);
        for other in ["echo y >> ~/notes/new.md", &format!("{script}; git push -f")] {
            machine.run(other).exits(75);
            machine.aforge(&["deny", &machine.next_ticket()]).exits(0);
        }
        machine.aforge(&["leases", "revoke", &always]).exits(0).says("revoked:");

        lease(&["--for", "1s"]);
        eventually("the lease has ended", || leases().is_empty());
        machine.run(script).exits(75);
        assert_eq!(machine.read("~/notes/new.md"), "x\nx\nx\n");
        machine.aforge(&["approve", &machine.next_ticket(), "--for", "soon"]).exits(125).says("such as 30m");
    });
}
