//! Proofs, rotation and the witness, as an outsider meets them.

use std::io::{BufRead, BufReader};
use std::process::Child;

use serde_json::Value;

use crate::machine::{Done, Machine, eventually, lacks, on_one_sandbox};
use crate::peers::installed;
use crate::served::Served;
use crate::vault::alterations;

const STATE: &str = "~/.local/state/aforge";

/// It has a home of its own.
struct Witness {
    url: String,
    key: String,
    process: Child,
}

impl Witness {
    fn start(machine: &Machine, logs: &[&str]) -> Self {
        let mut command = machine.command("aforge");
        command.args(["witness", "--port", "0"]).args(logs.iter().flat_map(|key| ["--log", key]));
        let (mut process, mut line) =
            (command.env("AFORGE_HOME", machine.path("~/witness")).spawn().unwrap(), String::new());
        BufReader::new(process.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        let word = |start: &str| line.split_whitespace().find(|word| word.starts_with(start)).unwrap().to_owned();
        let witness = Self { url: word("http"), key: word("aforge-witness/"), process };
        machine.set_user_settings(&format!("[[witness]]\nurl = '{}'\nkey = '{}'", witness.url, witness.key));
        witness
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

fn key_of(machine: &Machine) -> String {
    machine.aforge(&["vault", "key"]).exits(0).out.trim().to_owned()
}

/// With no state at all.
fn as_outsider(machine: &Machine, arguments: &str) -> Done {
    machine.shell(&format!("cd; AFORGE_HOME=/nonexistent aforge vault verify {arguments}"))
}

fn add_receipts(machine: &Machine, pairs: usize) {
    machine.shell(&format!("for n in $(seq {pairs}); do aforge halt && aforge resume; done")).exits(0);
}

fn approved_run(machine: &Machine) -> String {
    machine.run_approved(|| machine.run("echo 'é \u{202e}' >> ~/notes/a.md")).exits(0);
    machine.last_receipt("intent")["id"].as_str().unwrap().to_owned()
}

#[test]
fn a_proof_holds_offline_with_any_key_that_the_ledger_has_had_and_no_change_to_it_does() {
    on_one_sandbox(|machine| {
        let (run, first) = (approved_run(machine), key_of(machine));
        machine.shell("aforge vault checkpoint > ~/old").exits(0);
        let second = machine.aforge(&["vault", "rotate"]).exits(0).out;
        add_receipts(machine, 6);
        machine.aforge(&["vault", "prove", &run[..9], "--since", "../old", "-o", "../proof"]).exits(0);
        for key in [&first, &second] {
            let done = as_outsider(machine, &format!("proof --checkpoint old --key {key}")).exits(0);
            done.says("approved").says("the judge signed it").says("exit 0").says("extends");
            machine.aforge(&["vault", "verify", "--checkpoint", "../old", "--key", key]).exits(0);
        }
        let stranger = machine.shell("AFORGE_HOME=~/other aforge vault key").out;
        as_outsider(machine, &format!("proof --key {stranger}")).exits(1).says("not signed");

        let proof: Value = serde_json::from_str(&machine.read("~/proof")).unwrap();
        let verify = |proof: &Value| {
            machine.aforge_fed(&["vault", "verify", "-", "--key", &first], format!("\u{feff}{proof:#}").as_bytes())
        };
        verify(&proof).exits(0);
        let is_vouched = |altered: &&Value| {
            altered.get("since").is_some() && altered.get("receipt").is_some() && altered["key"] == proof["key"]
        };
        alterations(&proof).iter().filter(is_vouched).for_each(|altered| _ = verify(altered).exits(1));
        let mut unapproved = proof.clone();
        unapproved["entries"]
            .as_array_mut()
            .unwrap()
            .retain(|it| !it["entry"].as_str().unwrap().contains(r#""kind":"approve""#));
        verify(&unapproved).exits(1).says("lacks the approvals");
        machine.aforge(&["vault", "prove", "nothing"]).exits(1).says("aforge log");
    });
}

#[test]
fn gos_transparency_log_code_accepts_the_checkpoints_the_proofs_and_the_cosignature() {
    let Some(verifier) = installed().map(|peers| format!("{peers}/bin/verifier")) else { return };
    if !std::path::Path::new(&verifier).exists() {
        return lacks("the verifier in Go; run scripts/test");
    }
    on_one_sandbox(|machine| {
        let (key, check) =
            (key_of(machine), |arguments: &str| machine.shell(&format!("cd; {verifier} proof export {arguments}")));
        let witness = Witness::start(machine, &[&key]);
        add_receipts(machine, 3);
        machine.shell("aforge vault checkpoint > ~/old").exits(0);
        let run = approved_run(machine);
        add_receipts(machine, 14);
        machine
            .shell(&format!("cd; aforge vault prove {run} --since old > proof && aforge vault export > export"))
            .exits(0);
        check(&format!("{key} {}", witness.key)).exits(0).says("accepted 4 entries");
        as_outsider(machine, &format!("proof --key {key} --witness {}", witness.key)).exits(0).says("cosigned");
        machine.shell("sed -i s/notes/other/ ~/proof").exits(0);
        check(&key).exits(1);
    });
}

#[test]
fn the_witness_catches_a_ledger_that_was_rolled_back_or_rewritten_with_the_real_key() {
    on_one_sandbox(|machine| {
        let (key, checkpoint) = (key_of(machine), || machine.aforge(&["vault", "checkpoint"]));
        machine.run("ls").exits(0);
        machine.shell(&format!("mkdir ~/early ~/true && cp {STATE}/vault.db* ~/early")).exits(0);
        machine.run("rm README.md").exits(0);
        let witness = Witness::start(machine, &[&key]);
        let served = Served::start(machine, &[]);
        let latest =
            format!("curl -fs --noproxy '*' {}/latest/{} > ~/latest", witness.url, key.split('+').next().unwrap());
        eventually("the server has had a checkpoint cosigned", || machine.shell(&latest).status == 0);
        drop((served, witness));
        checkpoint().exits(1).says("not witnessed");

        let witness = Witness::start(machine, &[&key]);
        // Whoever can swap the ledger can remove its length too, and then only the witness knows.
        let swap = |from: &str| {
            machine.shell(&format!("rm -f {STATE}/vault.{{db*,length}} && cp ~/{from}/* {STATE}")).exits(0)
        };
        machine.shell(&format!("cp {STATE}/vault.db* ~/true")).exits(0);
        swap("early");
        checkpoint().exits(1).says("rolled back");
        machine.aforge(&["actors", "add", "agent"]).exits(0);
        for _ in 0..2 {
            machine.run("cat src/main.py").exits(0);
            machine.aforge(&["vault", "verify"]).exits(0);
            assert_eq!(checkpoint().exits(1).says("it was rewritten").out, "");
        }
        machine
            .aforge(&["vault", "verify", "--checkpoint", "../latest", "--witness", &witness.key])
            .exits(1)
            .says("rewritten");

        swap("true");
        checkpoint().exits(0).says("— aforge-witness/");
        let new_key = machine.aforge(&["vault", "rotate"]).exits(0).out;
        checkpoint().exits(1).says("403");
        drop(witness);
        let witness = Witness::start(machine, &[&new_key]);
        checkpoint().exits(0);
        let status = |body: &str| {
            machine.shell(&format!("{body} | curl -so /dev/null -w '%{{http_code}} %{{content_type}}' --noproxy '*' --data-binary @- {}/add-checkpoint", witness.url))
        };
        status("echo nonsense").says("400");
        status("(printf 'old 0\\n\\n'; aforge vault checkpoint)").says("409 text/x.tlog.size");
        status("(printf 'old 0\\n\\n'; AFORGE_HOME=~/other aforge vault checkpoint)").says("404");
    });
}
