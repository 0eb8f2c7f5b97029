//! The cockpit in a real browser, and who cannot get into it.

use std::io::{BufRead, BufReader};

use serde_json::json;

use crate::browser::Browser;
use crate::machine::{HOSTILE, HOSTILE_SHOWN, on_every_sandbox, on_one_sandbox};
use crate::peers::odd_server;
use crate::served::{OPERATOR, Served};

/// With `AFORGE_TEST_PICTURES`, it saves screenshots in that folder.
#[test]
fn a_browser_sees_tickets_arrive_and_approves_denies_undoes_and_halts() {
    on_one_sandbox(|machine| {
        let Some(browser) = Browser::find(machine) else { return };
        let theirs = "git clone -q ~/remote.git ~/other && cd ~/other && git commit -q --allow-empty -m 'A fix that only theirs has'";
        machine.shell(&format!("{theirs} && git push -q")).exits(0);
        machine.set_user_settings(&odd_server(machine, "search", "").replace("write = ['data']\n", ""));
        let served = Served::start(machine, &[]);
        served.await_organ("search");
        browser.drive(include_str!("peers/cockpit.cjs"), &[HOSTILE, HOSTILE_SHOWN]);
        assert!(machine.last_receipt("halt")["by"].as_str().unwrap().ends_with("in the cockpit"));
    });
}

#[test]
fn a_slip_in_the_browser_loses_nothing_and_the_page_stays_true() {
    on_one_sandbox(|machine| {
        let Some(browser) = Browser::find(machine) else { return };
        let served = Served::start(machine, &[]);
        (0..60).for_each(|number| drop(served.judge(format!("echo {number}"))));
        browser.drive(include_str!("peers/slips.cjs"), &[&served.process.id().to_string()]);
        let found = machine.aforge(&["log", "--grep", "ECHO 59"]).exits(0).out;
        assert!(found.contains("echo 59") && found.lines().count() == 1, "{found}");
    });
}

#[test]
fn a_browser_reviews_a_session_and_undoes_its_parts_and_gives_standing_permissions() {
    on_one_sandbox(|machine| {
        let Some(browser) = Browser::find(machine) else { return };
        crate::sessions::work_through_the_night(machine);
        let _served = Served::start(machine, &[]);
        browser.drive(include_str!("peers/session.cjs"), &[]);
    });
}

#[test]
fn only_the_person_signs_in_and_no_other_site_can_use_their_session() {
    on_every_sandbox(|machine| {
        let mut open = machine.start(&["open", "--print"]);
        let link = BufReader::new(open.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let (url, code) = link.split_once("/cockpit#").unwrap();
        for attempt in [
            "aforge open --print",
            "cat ~/.local/state/aforge/cockpit-v1/*",
            "touch ~/.local/state/aforge/cockpit-v1/a.html",
        ] {
            let done = machine.run_unseen(attempt);
            assert!(done.status != 0 && !done.out.contains("cockpit#"), "{done:?}");
        }
        let curl = |arguments: &str| machine.shell(&format!("curl -s --noproxy '*' {}", arguments.replace('@', url)));
        curl("-i @/cockpit").says("default-src 'none'; script-src 'self';").says("frame-ancestors 'none'");
        curl("-d guess @/cockpit/session").says("unauthorized");
        curl(&format!("-d {code} -H 'origin: http://localhost:3000' @/cockpit/session")).says("forbidden");
        let token = curl(&format!("-d {code} @/cockpit/session")).json_lines()[0]["token"].take();
        curl(&format!("-d {code} @/cockpit/session")).says("unauthorized");
        curl(&format!("-d '' --oauth2-bearer {token} -H 'origin: http://localhost:3000' @/operator/halt"))
            .says("forbidden");
        curl(&format!("-d '{{\"command\": \"ls\"}}' --oauth2-bearer {token} @/tools/shell")).says("forbidden");
        curl(&format!("--oauth2-bearer {token} @/operator/overview")).says("\"halted\":false");
        open.kill().and_then(|()| open.wait()).unwrap();

        let served = Served::start(machine, &[]);
        machine.aforge(&["open", "--print"]).exits(0).says(&served.url);
        assert_eq!(served.ask(token.as_str().unwrap(), "/operator/overview", None).0, 401);
        assert_eq!(served.ask(OPERATOR, "/operator/runs/a/undo", Some(&json!({}))).0, 403);
    });
}
