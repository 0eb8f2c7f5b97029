//! Signs the digests that a step prints as an in-toto statement with SLSA provenance, in a DSSE envelope.

use aforge_core::{Digest, mask_secrets, some_of};
use aforge_engine::Engine;
use aforge_vault::own_key;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use ed25519_dalek::{Signer, SigningKey};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::manifest::{Part, Step};
use crate::{PlanError, Runner};

const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";
/// What RFC 8410 puts before the bytes of an Ed25519 public key.
const KEY_HEADER: [u8; 12] = [0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00];

fn signing_key(engine: &Engine) -> Result<SigningKey, PlanError> {
    engine.folders.create()?;
    Ok(own_key(&engine.folders.state.join("builder.key"))?)
}

/// The public key, in PEM.
pub fn builder_key(engine: &Engine) -> Result<String, PlanError> {
    let der = [KEY_HEADER.as_slice(), signing_key(engine)?.verifying_key().as_bytes()].concat();
    Ok(format!("-----BEGIN PUBLIC KEY-----\n{}\n-----END PUBLIC KEY-----", BASE64_STANDARD.encode(der)))
}

/// `sha256sum` begins a line with a backslash if it has escaped characters in the file's name.
fn unescaped(line: &str) -> String {
    let Some(escaped) = line.strip_prefix('\\') else { return line.to_owned() };
    let pieces = escaped.split(r"\\").map(|piece| piece.replace(r"\n", "\n").replace(r"\r", "\r"));
    pieces.collect::<Vec<_>>().join("\\")
}

/// Lines as `sha256sum` prints them are artifacts. A commit's id alone, or with `-dirty`, is the source.
fn read_digests(output: &str) -> Result<(Vec<Value>, Vec<Value>), String> {
    let (mut artifacts, mut sources) = (Vec::new(), Vec::new());
    let is_hex = |text: &str, lengths: &[usize]| {
        lengths.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
    };
    for line in output.lines().map(unescaped) {
        let line = line.trim_start_matches("sha256:");
        match (line.split_once(' '), line.trim_end_matches("-dirty")) {
            (Some((digest, name)), _) if is_hex(digest, &[64]) => {
                let name = name.strip_prefix([' ', '*']).unwrap_or(name).trim_start_matches("./");
                artifacts.push(json!({"name": name, "digest": {"sha256": digest}}));
            }
            (None, commit) if is_hex(commit, &[40, 64]) => {
                sources.push(json!({"digest": {"gitCommit": commit}, "annotations": {"dirty": commit != line}}));
            }
            _ => {
                return Err(format!(
                    "it printed a line that is no SHA-256 digest and name: {:.80}",
                    mask_secrets(line)
                ));
            }
        }
    }
    artifacts.sort_by_cached_key(|artifact| artifact.get("name").map(Value::to_string));
    if artifacts.is_empty() {
        Err("it found no artifact that the build wrote; name the files with --artifact, or remove stale ones"
            .to_owned())
    } else {
        Ok((artifacts, sources))
    }
}

impl Runner {
    /// The inner error says what is wrong with the output.
    pub(crate) fn attest(&self, step: &Step, output: &str) -> Result<Result<(), String>, PlanError> {
        let (artifacts, sources) = match read_digests(output) {
            Ok(read) => read,
            Err(cause) => return Ok(Err(cause)),
        };
        let (record, key) = (self.record(), signing_key(&self.plan_context.engine)?);
        let key_id = format!("{:.16}", Digest::of_bytes(key.verifying_key().as_bytes()).as_str());
        let taken = self
            .plan_context
            .plan
            .steps()
            .iter()
            .zip(&record.steps)
            .filter(|(other, state)| state.ran.is_some() || other.place == step.place);
        let (steps, receipts): (Vec<Value>, Vec<Value>) = taken
            .map(|(step, state)| {
                let command = step.text(Part::Run).map(|text| mask_secrets(&text));
                (json!({"name": step.name, "run": command}), json!({"name": step.name, "receipts": state.runs}))
            })
            .unzip();
        let names: Vec<String> =
            artifacts.iter().filter_map(|artifact| Some(artifact.get("name")?.as_str()?.to_owned())).collect();
        let statement = json!({
            "_type": "https://in-toto.io/Statement/v1",
            "subject": artifacts,
            "predicateType": "https://slsa.dev/provenance/v1",
            "predicate": {
                "buildDefinition": {
                    "buildType": "urn:aforge:plan:v1",
                    "externalParameters": {"plan": record.name, "steps": steps},
                    "internalParameters": {"sandbox": self.plan_context.engine.tier()?, "steps": receipts},
                    "resolvedDependencies": sources,
                },
                "runDetails": {
                    "builder": {"id": format!("urn:aforge:builder:{key_id}"), "version": {"aforge": env!("CARGO_PKG_VERSION")}},
                    "metadata": {"invocationId": record.id, "startedOn": record.created, "finishedOn": Timestamp::now()},
                },
            },
        })
        .to_string();
        let signed = format!("DSSEv1 {} {PAYLOAD_TYPE} {} {statement}", PAYLOAD_TYPE.len(), statement.len());
        let signature = json!({"keyid": key_id, "sig": BASE64_STANDARD.encode(key.sign(signed.as_bytes()).to_bytes())});
        let envelope = json!({"payloadType": PAYLOAD_TYPE, "payload": BASE64_STANDARD.encode(&statement), "signatures": [signature]});
        self.seal("provenance", &Digest::of_bytes(statement.as_bytes()), &some_of(&names))?;
        let path = self.write_report(step, "intoto.jsonl", &envelope)?;
        self.journal()
            .change(|record| {
                record.provenance.retain(|known| *known != path);
                record.provenance.push(path);
                record.artifacts = names;
            })
            .map(Ok)
    }
}
