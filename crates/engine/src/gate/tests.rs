use std::collections::BTreeMap;

use aforge_core::{Actor, Digest, Event, ModelCard, Rights};
use aforge_vault::{Answer, Approver};
use ed25519_dalek::SigningKey;

use super::*;

const MINUTE: SignedDuration = SignedDuration::from_mins(1);

fn person() -> Approver {
    Approver { id: "uid:1".to_owned(), name: "a person".to_owned() }
}

struct Bench {
    folder: tempfile::TempDir,
    vault: Vault,
    judge: SigningKey,
    now: Timestamp,
    tier: Tier,
}

impl Bench {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("project")).unwrap();
        let vault = Vault::open(&folder.path().join("vault.db")).unwrap();
        Self { folder, vault, judge: SigningKey::from_bytes(&[2; 32]), now: Timestamp::now(), tier: Tier::Landlock }
    }

    fn action(&self, script: &str) -> Action {
        let (operation, cwd) = (Operation::Shell { script: script.to_owned() }, self.folder.path().join("project"));
        Action::new(operation, cwd, aforge_core::Actor::named("cli"))
    }

    fn grant(&self, action: &Action, verdict: Verdict, nonce: &str) -> Grant {
        let digest = action.digest().unwrap();
        let claims = Claims {
            lease: Digest::of_bytes(b"lease"),
            effects: Digest::of_bytes(b"effects"),
            nonce: nonce.to_owned(),
            expires: self.now + MINUTE,
            action: digest.clone(),
            subject: digest,
            policy: Digest::of_bytes(b""),
            project: Some(action.cwd.clone()),
            verdict,
            rights: Rights::default(),
            needs_two: false,
        };
        Grant::sign(claims, &self.judge).unwrap()
    }

    /// The ruling always claims that all is well. Returns the gate's objection, or the ticket.
    fn authorize(&mut self, action: &Action, grant: &Grant) -> Result<(), String> {
        let host_env = HostEnv::survey(&action.cwd, self.folder.path(), &[], BTreeMap::new());
        let models =
            BTreeMap::from([("reader".to_owned(), ModelCard { capability: Capability::Read, ..ModelCard::default() })]);
        let gate = Gate {
            judge: Some(SigningKey::from_bytes(&[2; 32]).verifying_key()),
            host_env: &host_env,
            tools: &Catalog::default(),
            models: &models,
            halt: &Halt::new(self.folder.path().join("halted")),
            tier: self.tier,
            ticket_lifetime: MINUTE,
        };
        let proposal = Proposal::new(action.clone(), Ruling::new(vec![], vec![], "fine"), Some(grant.clone()));
        match gate.authorize(&mut self.vault, proposal, self.now).unwrap() {
            GateResult::Passed(_) => Ok(()),
            GateResult::Refused(refusal) => Err(refusal.ticket.map_or(refusal.ruling.reason, |ticket| ticket.id)),
        }
    }

    fn last_layers(&self) -> Vec<(Layer, LayerStatus)> {
        let mut layers = Vec::new();
        let read = |entry: &[u8]| {
            if let Event::Intent { gate, .. } | Event::Refusal { gate, .. } =
                serde_json::from_slice::<aforge_core::Receipt>(entry)?.event
            {
                layers = gate.iter().map(|result| (result.layer, result.status)).collect();
            }
            Ok::<_, VaultError>(())
        };
        self.vault.each_entry(self.vault.size().unwrap() - 1, read).unwrap();
        layers
    }
}

#[test]
fn a_grant_clears_its_own_action_once() {
    let mut bench = Bench::new();
    let action = bench.action("ls");
    let grant = bench.grant(&action, Verdict::Seal, "a");
    let others = [
        bench.action("ls -l"),
        Action { cwd: bench.folder.path().to_owned(), ..action.clone() },
        Action { session: Some("other".to_owned()), ..action.clone() },
        Action { actor: Actor::named("other"), ..action.clone() },
    ];
    for other in others {
        assert!(bench.authorize(&other, &grant).unwrap_err().contains("for another command"));
    }
    assert_eq!(bench.authorize(&action, &grant), Ok(()));
    assert!(bench.authorize(&action, &grant).unwrap_err().contains("already been used"));
}

#[test]
fn a_forged_altered_or_expired_grant_is_refused() {
    let mut bench = Bench::new();
    let action = bench.action("ls");
    let genuine = bench.grant(&action, Verdict::Seal, "a");
    let widened = serde_json::to_string(&genuine).unwrap().replace("\"uncontained\":false", "\"uncontained\":true");
    assert!(
        bench
            .authorize(&action, &serde_json::from_str(&widened).unwrap())
            .unwrap_err()
            .contains("not signed by this judge")
    );
    bench.judge = SigningKey::from_bytes(&[3; 32]);
    assert!(
        bench
            .authorize(&action, &bench.grant(&action, Verdict::Seal, "b"))
            .unwrap_err()
            .contains("not signed by this judge")
    );
    bench.tier = Tier::Uncontained;
    assert!(bench.authorize(&action, &genuine).unwrap_err().contains("counts on a sandbox"));
    bench.now += MINUTE;
    assert!(bench.authorize(&action, &genuine).unwrap_err().contains("expired"));
}

#[test]
fn a_catastrophe_fails_the_first_layer_even_with_a_genuine_grant() {
    use LayerStatus::{Fail, NotApplicable, Pass};
    let mut bench = Bench::new();
    let action = bench.action("rm -rf /");
    assert!(bench.authorize(&action, &bench.grant(&action, Verdict::Seal, "a")).unwrap_err().contains("wipes"));
    let expected = [
        (Layer::Catastrophe, Fail),
        (Layer::ModelCapability, NotApplicable),
        (Layer::Grant, Pass),
        (Layer::Approval, NotApplicable),
    ];
    assert_eq!(bench.last_layers(), expected);
}

#[test]
fn an_approval_counts_once_and_only_until_the_ticket_expires() {
    let mut bench = Bench::new();
    let action = bench.action("git push -f");
    let attempt = |bench: &mut Bench, nonce| bench.authorize(&action, &bench.grant(&action, Verdict::Hold888, nonce));
    let ticket = attempt(&mut bench, "a").unwrap_err();
    assert_eq!(attempt(&mut bench, "b"), Err(ticket.clone()));
    bench.vault.answer(&ticket, Answer::Approve, &person(), bench.now).unwrap();
    assert_eq!(attempt(&mut bench, "c"), Ok(()));

    let second = attempt(&mut bench, "d").unwrap_err();
    assert_ne!(second, ticket);
    bench.vault.answer(&second, Answer::Approve, &person(), bench.now).unwrap();
    bench.now += MINUTE;
    let third = attempt(&mut bench, "e").unwrap_err();
    assert_ne!(third, second);
    assert!(
        bench
            .vault
            .answer(&third, Answer::Approve, &person(), bench.now + MINUTE)
            .unwrap_err()
            .to_string()
            .contains("expired")
    );
}

#[test]
fn a_model_goes_no_further_than_its_capability_without_a_person() {
    let mut bench = Bench::new();
    for (model, script, status) in [
        ("reader", "ls", LayerStatus::Pass),
        ("reader", "touch a", LayerStatus::Fail),
        ("stranger", "ls", LayerStatus::Fail),
    ] {
        let action =
            Action { actor: Actor { model: Some(model.to_owned()), ..Actor::named("agent") }, ..bench.action(script) };
        let pass = bench.authorize(&action, &bench.grant(&action, Verdict::Seal, &format!("{model}{script}")));
        assert_eq!(
            (pass.is_ok(), bench.last_layers()[1]),
            (status == LayerStatus::Pass, (Layer::ModelCapability, status))
        );
    }
}
