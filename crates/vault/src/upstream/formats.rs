//! The six formats of upstream's VAULT999: what each one hashes, and how its lines are linked.

use std::collections::HashMap;

use ed25519_dalek::{Signature, VerifyingKey};
use hmac::{Hmac, Mac};
use sha2::Sha256;
use strum::{Display, EnumString};

use super::python_json::{Fields, Json};
use super::sha256;

const SEAL_FIELDS: &str = "sequence previous_hash timestamp actor_id session_id trace_id operation_id tool_name \
    input_hash authority_state decision_reference result_hash reversibility software_release epoch_id";
const RECEIPT_GROUPS: [(&str, &str); 7] = [
    ("identity", "receipt_id ts monotonic_counter"),
    ("chain", "parent_hash session_id session_merkle_root"),
    ("provenance", "actor_id organ_id actor_pubkey_epoch actor_signature"),
    (
        "constitutional",
        "intent_hash requested_authority pre_state_hash decision verdict_hash floors_evaluated floors_violated \
        self_modification_receipt amendment_target judge_verdict_ref",
    ),
    ("conflict", "conflict_resolved conflict_resolution"),
    ("latency", "decision_class latency_ms within_budget"),
    ("witness", "witness_count witness_dissent"),
];
const TOOL_CALL_FIELDS: &str = "ts event actor session tool verdict detail";
const KERNEL_FIELDS: &str = "session_id ledger_id summary verdict approved_by approval_reference telemetry timestamp";
const ZEROS: &str = "0000000000000000000000000000000000000000000000000000000000000000";
/// A session's root is worked out from all of its earlier hashes, so checking it is quadratic. In a session longer than
/// this, only the links are checked.
const MAX_ROOTED_SESSION_LEN: usize = 1000;

/// One of the formats in which upstream wrote its vault files.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum Format {
    SealChain,
    Receipts,
    Outcomes,
    Kernel,
    RealityLedger,
    AForge,
}

/// What checking one line found.
#[derive(Default)]
pub(super) struct LineReport {
    pub breaks: Vec<String>,
    /// The names of the fields that the line's hash covers, and of the hashes themselves, with spaces between. `None`
    /// means every field.
    pub covered: Option<String>,
    /// The line has no hash, which its format allows.
    pub is_unlinked: bool,
    /// The chain starts again at this line, after a line with no hash.
    pub restarts: bool,
}

/// What the lines so far require of the next.
#[derive(Default)]
pub(super) struct Chain {
    pub hmac_key: Option<Vec<u8>>,
    last: Option<String>,
    sequence: u64,
    follows_unlinked: bool,
    signer: Option<String>,
    sessions: HashMap<String, Session>,
}

/// The lines so far of one session, in the format that chains each session on its own.
#[derive(Default)]
struct Session {
    counter: u64,
    hashes: Vec<String>,
}

struct Line<'a> {
    fields: &'a Fields,
    found: LineReport,
}

impl Format {
    /// Recognises a line's format by a field that is typical of the format.
    pub(super) fn of(fields: &Fields) -> Option<Self> {
        let marks = [
            ("record_id", Self::AForge),
            ("monotonic_counter", Self::Receipts),
            ("previous_hash", Self::SealChain),
            ("seal_hash", Self::Kernel),
            ("chain_hash", Self::Outcomes),
            ("event_id", Self::RealityLedger),
        ];
        for (field, format) in marks {
            if fields.contains_key(field) {
                return Some(format);
            }
        }
        None
    }

    /// Describes the tampering that no import of this format can detect, beyond changes to fields that are not hashed.
    pub fn weakness(self) -> &'static str {
        match self {
            Self::SealChain => "only its HMAC signatures, where it has them, stand against a rewrite",
            Self::Receipts => "each session is a chain of its own, so a whole session can be removed unseen",
            Self::Outcomes => {
                "its hashes are cut to 64 bits and link only neighbours, so one edit needs two lines changed"
            }
            Self::Kernel => "each line names its own signing key, and the signature does not cover its place",
            Self::RealityLedger | Self::AForge => "it is not signed, so anyone could have rewritten it whole",
        }
    }
}

impl Line<'_> {
    fn text(&self, name: &str) -> &str {
        self.fields.get(name).and_then(Json::text).unwrap_or_default()
    }

    /// Returns an object with only the named fields, in which a missing field is `null`.
    fn only(&self, names: &str) -> Json {
        let field = |name: &str| (name.to_owned(), self.fields.get(name).cloned().unwrap_or_else(Json::null));
        Json::Object(names.split_whitespace().map(field).collect())
    }

    fn require(&mut self, holds: bool, otherwise: &str) {
        if !holds {
            self.found.breaks.push(otherwise.to_owned());
        }
    }

    fn require_hash(&mut self, name: &str, expected: &str) {
        self.require(without_prefix(self.text(name)) == expected, &format!("its {name} is not that of its contents"));
    }
}

fn without_prefix(hash: &str) -> &str {
    hash.strip_prefix("sha256:").unwrap_or(hash)
}

impl Chain {
    /// Starts before the first line. Without `hmac_key`, HMAC signatures are not checked.
    pub(super) fn new(hmac_key: Option<Vec<u8>>) -> Self {
        Self { hmac_key, ..Self::default() }
    }

    /// Checks the next line. Each line is compared with the hash that the line before it claims, so one edit is one
    /// break.
    pub(super) fn check(&mut self, format: Format, text: &str, fields: &Fields) -> LineReport {
        let mut line = Line { fields, found: LineReport::default() };
        match format {
            Format::SealChain => self.seal_chain(&mut line),
            Format::Receipts => self.receipt(&mut line),
            Format::Outcomes => self.outcome(&mut line),
            Format::Kernel => self.kernel(&mut line),
            Format::RealityLedger => {
                let mut rest = fields.clone();
                rest.remove("hash");
                line.require_hash("hash", &sha256(Json::Object(rest).dumps(" ")));
                self.link(&mut line, ZEROS, text_at(fields, "prev_hash"), text_at(fields, "hash"));
            }
            Format::AForge => {
                let hashed = text.replacen(&format!(",\"record_id\":\"{}\"", line.text("record_id")), "", 1);
                line.require_hash("record_id", &sha256(hashed));
                self.link(&mut line, ZEROS, text_at(fields, "prev_hash"), text_at(fields, "record_id"));
            }
        }
        self.follows_unlinked = line.found.is_unlinked;
        line.found
    }

    /// Checks that `previous` is the last line's hash, or `start` on the first line, and remembers `own` for the next.
    fn link(&mut self, line: &mut Line<'_>, start: &str, previous: &str, own: &str) {
        let expected = self.last.replace(without_prefix(own).to_owned());
        match expected.as_deref() {
            None => line.require(previous == start, "the lines before it are missing"),
            Some(_) if previous == start => line.require(false, "the chain starts again here"),
            Some(last) => line.require(without_prefix(previous) == last, "it does not follow the line before it"),
        }
    }

    fn seal_chain(&mut self, line: &mut Line<'_>) {
        line.require_hash("receipt_hash", &sha256(line.only(SEAL_FIELDS).dumps("")));
        let fields = line.fields;
        let sequence = line.text("sequence").parse().unwrap_or_default();
        self.link(line, "genesis", text_at(fields, "previous_hash"), text_at(fields, "receipt_hash"));
        if line.found.breaks.is_empty() {
            line.require(self.sequence.checked_add(1) == Some(sequence), "its sequence number is out of step");
        }
        self.sequence = sequence;
        if let Some(key) = &self.hmac_key {
            let is_signed = is_valid_hmac(key, line.text("receipt_hash"), line.text("signature"));
            line.require(is_signed, "it is not signed with that HMAC key");
        }
        line.found.covered = Some(format!("{SEAL_FIELDS} receipt_hash signature"));
    }

    fn receipt(&mut self, line: &mut Line<'_>) {
        line.require_hash("receipt_hash", &receipt_hash(line));

        let session = self.sessions.entry(line.text("session_id").to_owned()).or_default();
        let counter: u64 = line.text("monotonic_counter").parse().unwrap_or_default();
        let has_right_parent = line.text("parent_hash") == session.hashes.last().map_or("", String::as_str);
        let has_next_counter = session.counter.checked_add(1) == Some(counter);
        line.require(has_right_parent && has_next_counter, "it does not follow its session's last line");
        let has_every_hash = session.hashes.len() as u64 == session.counter;
        if has_right_parent && has_every_hash && session.hashes.len() <= MAX_ROOTED_SESSION_LEN {
            let root = session_root(&session.hashes);
            line.require(line.text("session_merkle_root") == root, "its session_merkle_root is not its session's");
        }
        session.counter = counter;
        session.hashes.truncate(MAX_ROOTED_SESSION_LEN);
        session.hashes.push(line.text("receipt_hash").to_owned());
        let grouped = RECEIPT_GROUPS.map(|(_, names)| names).join(" ");
        line.found.covered = Some(format!("{grouped} f2_identity_status f2_resolution_evidence receipt_hash"));
    }

    fn outcome(&mut self, line: &mut Line<'_>) {
        if ["payload_hash", "prev_hash", "chain_hash"].iter().all(|name| !line.fields.contains_key(*name)) {
            line.found = LineReport::unlinked();
            return;
        }
        let is_tool_call = line.text("event") == "tool_call";
        let covered = if is_tool_call { TOOL_CALL_FIELDS } else { "payload" };
        let hashed = if is_tool_call {
            line.only(TOOL_CALL_FIELDS).dumps(" ")
        } else {
            line.fields.get("payload").unwrap_or(&Json::null()).dumps("")
        };
        let previous = text_at(line.fields, "prev_hash");
        let own = text_at(line.fields, "payload_hash");
        line.require_hash("payload_hash", &format!("{:.16}", sha256(hashed)));
        line.require_hash("chain_hash", &format!("{:.16}", sha256(format!("{own}:{previous}"))));
        if self.follows_unlinked && previous == "GENESIS" {
            line.found.restarts = self.last.is_some();
            self.last = None;
        }
        self.link(line, "GENESIS", previous, own);
        line.found.covered = Some(format!("{covered} payload_hash prev_hash chain_hash"));
    }

    fn kernel(&mut self, line: &mut Line<'_>) {
        let Some(Json::Object(chain)) = line.fields.get("chain") else {
            line.found = LineReport::unlinked();
            return;
        };
        let payload = text_at(chain, "payload_hash");
        let previous = text_at(chain, "prev_entry_hash");
        let own = text_at(chain, "entry_hash");
        let seal = text_at(line.fields, "seal_hash");
        line.require_hash("seal_hash", &blake3::hash(line.only(KERNEL_FIELDS).dumps("").as_bytes()).to_hex());
        line.require(payload == seal && own == sha256(format!("{previous}{seal}")), "its chain hashes do not agree");
        self.link(line, &format!("0x{ZEROS}"), previous, own);
        let signer = text_at(line.fields, "signer_pubkey");
        let signature = text_at(line.fields, "bls_signature");
        if !signature.is_empty() {
            line.require(is_valid_signature(signer, seal, signature), "its signature does not verify");
        }
        let is_same_signer = self.signer.replace(signer.to_owned()).is_none_or(|last| last == signer);
        line.require(is_same_signer, "its signing key is not that of the line before it");
        line.found.covered = Some(format!("{KERNEL_FIELDS} seal_hash chain bls_signature signer_pubkey"));
    }
}

impl LineReport {
    /// Returns whether the line's hash covers the field `name`.
    pub(super) fn covers(&self, name: &str) -> bool {
        match &self.covered {
            Some(names) => names.split(' ').any(|covered| covered == name),
            None => true,
        }
    }

    /// Returns the report for a line that has no hash.
    fn unlinked() -> Self {
        Self { is_unlinked: true, covered: Some(String::new()), ..Self::default() }
    }
}

fn is_valid_hmac(key: &[u8], message: &str, signature: &str) -> bool {
    let Some(encoded) = signature.strip_prefix("hmac-sha256:") else {
        return false;
    };
    let Ok(tag) = hex::decode(encoded) else {
        return false;
    };
    let Ok(mac) = Hmac::<Sha256>::new_from_slice(key) else {
        return false;
    };
    mac.chain_update(message).verify_slice(&tag).is_ok()
}

/// Checks an Ed25519 signature. All three arguments are in hexadecimal.
fn is_valid_signature(signer: &str, message: &str, signature: &str) -> bool {
    let Ok(signer) = hex::decode(signer) else { return false };
    let Ok(message) = hex::decode(message) else { return false };
    let Ok(signature) = hex::decode(signature) else { return false };
    let Ok(key) = VerifyingKey::try_from(signer.as_slice()) else { return false };
    let Ok(signature) = Signature::from_slice(&signature) else { return false };
    key.verify_strict(&message, &signature).is_ok()
}

/// Computes the hash that a line of [`Format::Receipts`] should have.
fn receipt_hash(line: &Line<'_>) -> String {
    let mut groups = Fields::new();
    for (name, field_names) in RECEIPT_GROUPS {
        let mut group = line.only(field_names);
        sort_lists(&mut group);
        groups.insert(name.to_owned(), group);
    }
    let evidence = match line.fields.get("f2_resolution_evidence") {
        Some(evidence) if *evidence != Json::null() => evidence.dumps(""),
        _ => "{}".to_owned(),
    };
    let status = line.fields.get("f2_identity_status").cloned().unwrap_or_else(Json::null);
    let identity = [("status".to_owned(), status), ("evidence_hash".to_owned(), Json::Text(sha256(evidence)))];
    groups.insert("f2_identity".to_owned(), Json::Object(identity.into()));
    sha256(Json::Object(groups).dumps(""))
}

/// Sorts each list that is a field of `object`.
fn sort_lists(object: &mut Json) {
    let Json::Object(fields) = object else {
        return;
    };
    for value in fields.values_mut() {
        if let Json::List(items) = value {
            items.sort_by(|a, b| a.text().cmp(&b.text()));
        }
    }
}

/// Computes the `session_merkle_root` of the line that follows the lines with these hashes.
fn session_root(hashes: &[String]) -> String {
    if hashes.is_empty() {
        return sha256("empty");
    }
    let mut root = String::new();
    for hash in hashes.iter().rev() {
        root = sha256(format!("{hash}{root}"));
    }
    root
}

fn text_at<'a>(fields: &'a Fields, name: &str) -> &'a str {
    fields.get(name).and_then(Json::text).unwrap_or_default()
}
