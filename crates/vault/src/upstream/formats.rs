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
/// A session's root is worked out from all of its earlier hashes, so checking it is quadratic. The links cover the rest.
const MAX_ROOTED_SESSION_LEN: usize = 1000;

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

/// What was found of one line.
#[derive(Default)]
pub(super) struct Found {
    pub breaks: Vec<String>,
    /// The fields that its hash covers, with the hashes themselves. With none, all.
    pub covered: Option<String>,
    /// It has no hash, as its format allows.
    pub is_unlinked: bool,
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
    sessions: HashMap<String, (u64, Vec<String>)>,
}

struct Line<'a> {
    fields: &'a Fields,
    found: Found,
}

impl Format {
    pub(super) fn of(fields: &Fields) -> Option<Self> {
        let marks = [
            ("record_id", Self::AForge),
            ("monotonic_counter", Self::Receipts),
            ("previous_hash", Self::SealChain),
            ("seal_hash", Self::Kernel),
            ("chain_hash", Self::Outcomes),
            ("event_id", Self::RealityLedger),
        ];
        marks.into_iter().find(|(mark, _)| fields.contains_key(*mark)).map(|(_, format)| format)
    }

    /// What no import can show, beyond the fields that are not hashed.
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

    fn only(&self, names: &str) -> Json {
        let field = |name: &str| (name.to_owned(), self.fields.get(name).cloned().unwrap_or_else(Json::null));
        Json::Object(names.split_whitespace().map(field).collect())
    }

    fn require(&mut self, holds: bool, otherwise: &str) {
        self.found.breaks.extend((!holds).then(|| otherwise.to_owned()));
    }

    fn require_hash(&mut self, name: &str, expected: &str) {
        self.require(bare(self.text(name)) == expected, &format!("its {name} is not that of its contents"));
    }
}

fn bare(hash: &str) -> &str {
    hash.strip_prefix("sha256:").unwrap_or(hash)
}

impl Chain {
    /// Each line is held against what the one before it says of itself, so one edit is one break.
    pub(super) fn check(&mut self, format: Format, text: &str, fields: &Fields) -> Found {
        let mut line = Line { fields, found: Found::default() };
        match format {
            Format::SealChain => self.seal_chain(&mut line),
            Format::Receipts => self.receipt(&mut line),
            Format::Outcomes => self.outcome(&mut line),
            Format::Kernel => self.kernel(&mut line),
            Format::RealityLedger => {
                let mut rest = fields.clone();
                rest.remove("hash");
                line.require_hash("hash", &sha256(Json::Object(rest).dumped(" ")));
                self.link(&mut line, ZEROS, ["prev_hash", "hash"].map(|name| text_at(fields, name)));
            }
            Format::AForge => {
                let hashed = text.replacen(&format!(",\"record_id\":\"{}\"", line.text("record_id")), "", 1);
                line.require_hash("record_id", &sha256(hashed));
                self.link(&mut line, ZEROS, ["prev_hash", "record_id"].map(|name| text_at(fields, name)));
            }
        }
        self.follows_unlinked = line.found.is_unlinked;
        line.found
    }

    fn link(&mut self, line: &mut Line<'_>, start: &str, [previous, own]: [&str; 2]) {
        let expected = self.last.replace(bare(own).to_owned());
        match expected.as_deref() {
            None => line.require(previous == start, "the lines before it are missing"),
            Some(_) if previous == start => line.require(false, "the chain starts again here"),
            Some(last) => line.require(bare(previous) == last, "it does not follow the line before it"),
        }
    }

    fn seal_chain(&mut self, line: &mut Line<'_>) {
        line.require_hash("receipt_hash", &sha256(line.only(SEAL_FIELDS).dumped("")));
        let (fields, sequence) = (line.fields, line.text("sequence").parse().unwrap_or_default());
        self.link(line, "genesis", ["previous_hash", "receipt_hash"].map(|name| text_at(fields, name)));
        if line.found.breaks.is_empty() {
            line.require(self.sequence.checked_add(1) == Some(sequence), "its sequence number is out of step");
        }
        self.sequence = sequence;
        if let Some(key) = &self.hmac_key {
            let signature = line.text("signature").strip_prefix("hmac-sha256:").and_then(|text| hex::decode(text).ok());
            let is_signed = Hmac::<Sha256>::new_from_slice(key).ok().zip(signature).is_some_and(|(mac, signature)| {
                mac.chain_update(line.text("receipt_hash")).verify_slice(&signature).is_ok()
            });
            line.require(is_signed, "it is not signed with that HMAC key");
        }
        line.found.covered = Some(format!("{SEAL_FIELDS} receipt_hash signature"));
    }

    fn receipt(&mut self, line: &mut Line<'_>) {
        let mut groups: Fields = RECEIPT_GROUPS.iter().map(|(name, of)| ((*name).to_owned(), line.only(of))).collect();
        let fields = groups.values_mut().filter_map(|group| if let Json::Object(of) = group { Some(of) } else { None });
        for field in fields.flat_map(Fields::values_mut) {
            if let Json::List(items) = field {
                items.sort_by(|a, b| a.text().cmp(&b.text()));
            }
        }
        let evidence = line.fields.get("f2_resolution_evidence").filter(|evidence| **evidence != Json::null());
        let evidence = sha256(evidence.map_or_else(|| "{}".to_owned(), |evidence| evidence.dumped("")));
        let status = line.fields.get("f2_identity_status").cloned().unwrap_or_else(Json::null);
        let identity = [("status".to_owned(), status), ("evidence_hash".to_owned(), Json::Text(evidence))];
        groups.insert("f2_identity".to_owned(), Json::Object(identity.into()));
        line.require_hash("receipt_hash", &sha256(Json::Object(groups).dumped("")));

        let (count, earlier) = self.sessions.entry(line.text("session_id").to_owned()).or_default();
        let counter: u64 = line.text("monotonic_counter").parse().unwrap_or_default();
        let follows = line.text("parent_hash") == earlier.last().map_or("", String::as_str);
        line.require(follows && count.checked_add(1) == Some(counter), "it does not follow its session's last line");
        if follows && earlier.len() as u64 == *count && earlier.len() <= MAX_ROOTED_SESSION_LEN {
            let root = earlier.iter().rev().fold(String::new(), |root, hash| sha256(format!("{hash}{root}")));
            let root = if earlier.is_empty() { sha256("empty") } else { root };
            line.require(line.text("session_merkle_root") == root, "its session_merkle_root is not its session's");
        }
        *count = counter;
        earlier.truncate(MAX_ROOTED_SESSION_LEN);
        earlier.push(line.text("receipt_hash").to_owned());
        let grouped = RECEIPT_GROUPS.map(|(_, names)| names).join(" ");
        line.found.covered = Some(format!("{grouped} f2_identity_status f2_resolution_evidence receipt_hash"));
    }

    fn outcome(&mut self, line: &mut Line<'_>) {
        if ["payload_hash", "prev_hash", "chain_hash"].iter().all(|name| !line.fields.contains_key(*name)) {
            return line.found = Found::unlinked();
        }
        let (hashed, covered) = match line.text("event") {
            "tool_call" => (line.only(TOOL_CALL_FIELDS).dumped(" "), TOOL_CALL_FIELDS),
            _ => (line.fields.get("payload").unwrap_or(&Json::null()).dumped(""), "payload"),
        };
        let [previous, own] = ["prev_hash", "payload_hash"].map(|name| text_at(line.fields, name));
        line.require_hash("payload_hash", &format!("{:.16}", sha256(hashed)));
        line.require_hash("chain_hash", &format!("{:.16}", sha256(format!("{own}:{previous}"))));
        line.found.restarts = self.follows_unlinked && previous == "GENESIS" && self.last.take().is_some();
        self.link(line, "GENESIS", [previous, own]);
        line.found.covered = Some(format!("{covered} payload_hash prev_hash chain_hash"));
    }

    fn kernel(&mut self, line: &mut Line<'_>) {
        let Some(Json::Object(chain)) = line.fields.get("chain") else { return line.found = Found::unlinked() };
        let [payload, previous, own] =
            ["payload_hash", "prev_entry_hash", "entry_hash"].map(|name| text_at(chain, name));
        let seal = text_at(line.fields, "seal_hash");
        line.require_hash("seal_hash", &blake3::hash(line.only(KERNEL_FIELDS).dumped("").as_bytes()).to_hex());
        line.require(payload == seal && own == sha256(format!("{previous}{seal}")), "its chain hashes do not agree");
        self.link(line, &format!("0x{ZEROS}"), [previous, own]);
        let [signer, signature] = ["signer_pubkey", "bls_signature"].map(|name| text_at(line.fields, name));
        let is_signed = || {
            let key = VerifyingKey::try_from(hex::decode(signer).ok()?.as_slice()).ok()?;
            key.verify_strict(&hex::decode(seal).ok()?, &Signature::from_slice(&hex::decode(signature).ok()?).ok()?)
                .ok()
        };
        line.require(signature.is_empty() || is_signed().is_some(), "its signature does not verify");
        let is_same_signer = self.signer.replace(signer.to_owned()).is_none_or(|last| last == signer);
        line.require(is_same_signer, "its signing key is not that of the line before it");
        line.found.covered = Some(format!("{KERNEL_FIELDS} seal_hash chain bls_signature signer_pubkey"));
    }
}

impl Found {
    fn unlinked() -> Self {
        Self { is_unlinked: true, covered: Some(String::new()), ..Self::default() }
    }
}

fn text_at<'a>(fields: &'a Fields, name: &str) -> &'a str {
    fields.get(name).and_then(Json::text).unwrap_or_default()
}
