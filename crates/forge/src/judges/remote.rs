//! A judge in another process. It cannot see this machine's files, so it is sent the effects that were found here.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aforge_core::{Action, Caller, Decision, Effect, Evidence, Grant};
use aforge_judge::{Case, Judgement, RemoteJudge};
use base64::prelude::{BASE64_STANDARD, Engine};
use ed25519_dalek::VerifyingKey;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use ureq::tls::{PemItem, RootCerts};

use crate::{Workplace, read_text};

/// Within the time that an agent's hook has to decide.
const PATIENCE: Duration = Duration::from_secs(4);
const LARGEST_ANSWER: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
pub struct Referral {
    pub action: Action,
    effects: Vec<SeenEffect>,
    pub project: Option<PathBuf>,
    home: PathBuf,
    contained: bool,
    evidence: Evidence,
}

#[derive(Serialize, Deserialize)]
struct SeenEffect {
    effect: Effect,
    /// Innermost first.
    callers: Vec<Vec<String>>,
    paths_within: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Verdict {
    pub judgement: Judgement,
    pub grant: Option<Grant>,
}

impl Referral {
    pub(super) fn new(
        workplace: &Workplace,
        action: &Action,
        effects: &[Effect],
        contained: bool,
        evidence: Evidence,
    ) -> Self {
        let seen = |effect: &Effect| SeenEffect {
            effect: effect.clone(),
            callers: effect.callers().map(<[String]>::to_vec).collect(),
            paths_within: aforge_inspect::paths_within(effect),
        };
        let (project, home) = (workplace.project().map(Path::to_owned), workplace.home().to_owned());
        Self { action: action.clone(), effects: effects.iter().map(seen).collect(), project, home, contained, evidence }
    }

    /// The judge's side, under its own policy.
    pub(crate) fn judged_at(&self, court: &Workplace, is_halted: bool) -> Judgement {
        let with_callers = |seen: &SeenEffect| {
            let caller = seen
                .callers
                .iter()
                .take(256)
                .rev()
                .fold(None, |outer, words| Some(Arc::new(Caller { words: words.clone(), outer })));
            Effect { caller, ..seen.effect.clone() }
        };
        let effects = self.effects.iter().map(with_callers).collect();
        let within = |effect: &Effect| {
            let same = self
                .effects
                .iter()
                .find(|seen| (seen.effect.kind, &seen.effect.target) == (effect.kind, &effect.target));
            same.map(|seen| seen.paths_within.clone()).unwrap_or_default()
        };
        let obstacle = court.mistake.clone().or(is_halted.then(|| "a person has halted it".to_owned()));
        if let Some(obstacle) = obstacle {
            return Judgement::in_abeyance(
                "judge.stopped",
                format!("the judge allows nothing at present: {obstacle}"),
                effects,
            );
        }
        let (action, project, home) = (&self.action, self.project.as_deref(), &self.home);
        court.policy.judge(Case {
            action,
            effects,
            project,
            home,
            contents: &within,
            contained: self.contained,
            evidence: &self.evidence,
        })
    }
}

pub(super) fn show_key(key: &VerifyingKey) -> String {
    BASE64_STANDARD.encode(key)
}

pub(super) fn parse_key(text: &str) -> Option<VerifyingKey> {
    VerifyingKey::try_from(BASE64_STANDARD.decode(text.trim()).ok()?.as_slice()).ok()
}

/// An answer that allows anything is believed only if it comes with a grant signed by the judge's key.
pub(super) fn refer(
    judge: &RemoteJudge,
    settings: &Path,
    referral: Referral,
) -> Result<Verdict, Box<dyn std::error::Error>> {
    let key = parse_key(&judge.key)
        .ok_or("`judge.key` in aforge.toml is not a key; copy it from `aforge judge-key` there")?;
    let url: ureq::http::Uri = format!("{}/judge/referrals", judge.url.trim().trim_end_matches('/')).parse()?;
    if url.scheme_str() != Some("https") && !url.host().is_some_and(aforge_core::is_loopback) {
        return Err("a judge on another machine needs an https address".into());
    }
    let mut roots = RootCerts::WebPki;
    if let Some(file) = &judge.certificate_file {
        let text = read_text(&settings.join(file))?;
        let items = ureq::tls::parse_pem(text.as_bytes()).flatten();
        roots = items
            .filter_map(|item| if let PemItem::Certificate(certificate) = item { Some(certificate) } else { None })
            .into();
    }
    let login = format!("Bearer {}", read_text(&settings.join(&judge.token_file))?.trim());
    let mut answer = super::client(PATIENCE, roots).post(url).header("authorization", login).send_json(&referral)?;
    if !answer.status().is_success() {
        return Err(format!("it answered {}", answer.status()).into());
    }
    let verdict: Verdict = answer.body_mut().with_config().limit(LARGEST_ANSWER).read_json()?;
    let ruling = &verdict.judgement.ruling;
    let signed = verdict.grant.as_ref().map(|grant| {
        Ok::<_, Box<dyn std::error::Error>>(grant.verify(&key, &referral.action.digest()?, Timestamp::now())?.verdict)
    });
    match signed.transpose()? {
        Some(signed) if signed == ruling.verdict && ruling.decision == signed.decision() => Ok(verdict),
        None if ruling.verdict.decision() != Decision::Allow && ruling.decision != Decision::Allow => Ok(verdict),
        _ => Err("its answer is not the one that it signed".into()),
    }
}
