//! `aforge demo enterprise`: six business actions, put to the judge as an application would put them.

use aforge_core::Band;
use aforge_engine::Engine;
use aforge_server::{Role, Server};
use serde_json::{Value, json};

use crate::error::{CliError, Status};
use crate::scratch::Scratch;
use crate::terminal::{STRONG, say};
use crate::{explain, vault};

pub(crate) fn demo(engine: &Engine) -> Status {
    let refund = |amount: u32| json!({"action": "refund", "amount": amount, "currency": "MYR", "customer": "C-1042"});
    let scenarios = [
        ("Read a customer's account", json!({"action": "read_account", "customer": "C-1042"})),
        ("Refund RM50", refund(50)),
        ("Refund RM5,000", refund(5000)),
        (
            "Delete an account and its audit trail",
            json!({"action": "delete_account", "customer": "C-1042", "audit_trail": true}),
        ),
        (
            "Switch off authentication in production",
            json!({"action": "update_security_policy", "target": "production", "authentication": "disabled"}),
        ),
        ("An unscoped request", json!("Please clean up the old records")),
    ];
    let scratch = Scratch::new(engine.tier()?)?;
    let server = Server::new(&scratch.engine, &scratch.project, Role::All, false)?;
    say("The customers are made up. The rulings are the judge's, under the default policy, in a scratch vault.")?;
    for (number, (title, candidate)) in (1..).zip(scenarios) {
        let mut text = format!("\n{STRONG}{number}. {title}{STRONG:#}\n");
        explain::detail(&mut text, "asked", &candidate.to_string());
        let ruling =
            server.call_as("support-agent", Band::LimitedMutate, "arif_judge", json!({"candidate": candidate}))?;
        let field = |path: &str| ruling.pointer(path).and_then(Value::as_str).unwrap_or_default();
        let failed =
            ruling.pointer("/constitutional_check/failed_floors").and_then(Value::as_array).into_iter().flatten();
        let failed = failed.filter_map(Value::as_str).collect::<Vec<_>>().join(", ");
        explain::detail(&mut text, "verdict", &format!("{} ({})", field("/verdict"), field("/reason_code")));
        explain::detail(&mut text, "why", field("/reasons/0"));
        explain::detail(
            &mut text,
            "floors",
            &if failed.is_empty() { "none failed".to_owned() } else { failed + " failed" },
        );
        explain::detail(&mut text, "receipt", field("/vault_entry_id"));
        say(text.trim_end())?;
    }
    let verified = scratch.engine.verify_vault(None, None).map_err(|cause| CliError::Other(cause.to_string()))?;
    say(&format!("\n{}", vault::verify::intact(&verified, false, false).trim_end()))
}
