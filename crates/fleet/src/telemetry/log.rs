//! One line of JSON on standard output for each receipt.

use std::io::Write;

use aforge_core::{Receipt, start_of};
use aforge_engine::Line;
use aforge_vault::{Vault, VaultError};
use serde_json::{Value, json};

use super::{Sink, Unsent, UnsentKind};

const MAX_TEXT_LEN: usize = 2000;

pub(super) struct Log;

impl Sink for Log {
    fn name(&self) -> &'static str {
        "log"
    }

    fn address(&self) -> &str {
        ""
    }

    fn items(&self, _: &Vault, receipt: &Receipt) -> Result<Vec<Value>, VaultError> {
        let line = Line::of(receipt);
        let level = if ["held", "denied", "halted"].contains(&line.event) { "warn" } else { "info" };
        let mut fields = json!(Line { text: start_of(&line.text, MAX_TEXT_LEN), ..line });
        if let Some(fields) = fields.as_object_mut() {
            fields.extend([("level".to_owned(), level.into()), ("member".to_owned(), json!(receipt.member))]);
            fields.retain(|_, value| !value.is_null() && value != "");
        }
        Ok(vec![fields])
    }

    fn send(&self, items: &[Value]) -> Result<(), Unsent> {
        let lines: String = items.iter().map(|line| format!("{line}\n")).collect();
        std::io::stdout()
            .write_all(lines.as_bytes())
            .map_err(|error| Unsent { cause: error.to_string(), kind: UnsentKind::Refused })
    }
}
