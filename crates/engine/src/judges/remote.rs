//! A judge in another process. It cannot see this machine's files, so it is sent the effects that were found here.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aforge_core::{Action, Caller, Decision, Effect, Evidence, Grant, Operation, RuleId};
use aforge_judge::{Judgement, Policy, PolicyInput, RemoteJudge};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use ed25519_dalek::VerifyingKey;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::http::client_with_token;
use crate::{Engine, ProjectContext, read_text};

/// Within the time that an agent's hook has to decide.
const TIMEOUT: Duration = Duration::from_secs(4);
const MAX_ANSWER_BYTES: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
pub struct RemoteDecisionRequest {
    pub action: Action,
    effects: Vec<SeenEffect>,
    pub project: Option<PathBuf>,
    pub(crate) home: PathBuf,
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
pub struct SignedRuling {
    pub judgement: Judgement,
    pub grant: Option<Grant>,
}

impl RemoteDecisionRequest {
    pub(super) fn new(
        context: &ProjectContext,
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
        let (project, home) = (context.project().map(Path::to_owned), context.home().to_owned());
        Self { action: action.clone(), effects: effects.iter().map(seen).collect(), project, home, contained, evidence }
    }

    /// The judge's side, under its own policy or with the mistake in that.
    pub(crate) fn judged_by(&self, policy: Result<&Policy, String>, is_halted: bool) -> Judgement {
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
        let is_stopped = is_halted && !matches!(self.action.operation, Operation::Undo { .. });
        let policy = match policy
            .and_then(|policy| if is_stopped { Err("a person has halted it".into()) } else { Ok(policy) })
        {
            Ok(policy) => policy,
            Err(obstacle) => {
                let reason = format!("the judge allows nothing at present: {obstacle}");
                return Judgement::policy_unavailable(RuleId::JudgeStopped, reason, effects);
            }
        };
        let (action, project, home) = (&self.action, self.project.as_deref(), &self.home);
        policy.judge(PolicyInput {
            action,
            effects,
            project,
            home,
            contents: &within,
            contained: self.contained,
            evidence: &self.evidence,
            // The sender has applied them, and its findings are among the objections.
            agent_rules: &[],
        })
    }
}

pub(super) fn show_key(key: &VerifyingKey) -> String {
    BASE64_STANDARD.encode(key)
}

pub(super) fn parse_key(text: &str) -> Option<VerifyingKey> {
    VerifyingKey::try_from(BASE64_STANDARD.decode(text.trim()).ok()?.as_slice()).ok()
}

impl Engine {
    /// An answer that allows anything is believed only if it comes with a grant signed by the judge's key.
    pub(super) fn refer(
        &self,
        context: &ProjectContext,
        referral: &RemoteDecisionRequest,
    ) -> Result<SignedRuling, Box<dyn Error>> {
        let verdict: SignedRuling = match (&self.joined, &context.policy.settings.judge) {
            (Some(joined), _) => joined.team.call("referral", referral)?,
            (None, judge) => ask(judge.as_ref().ok_or("none is named")?, &self.folders.settings, referral)?,
        };
        let (ruling, key, action) = (
            &verdict.judgement.ruling,
            self.judges_key(context)?.ok_or("its key is not known")?,
            referral.action.digest()?,
        );
        let signed =
            verdict.grant.as_ref().map(|grant| grant.verify(&key, &action, Timestamp::now()).map(|it| it.verdict));
        match signed.transpose()? {
            Some(signed) if signed == ruling.verdict && ruling.decision == signed.decision() => Ok(verdict),
            None if ruling.verdict.decision() != Decision::Allow && ruling.decision != Decision::Allow => Ok(verdict),
            _ => Err("its answer is not the one that it signed".into()),
        }
    }
}

fn ask(judge: &RemoteJudge, settings: &Path, referral: &RemoteDecisionRequest) -> Result<SignedRuling, Box<dyn Error>> {
    parse_key(&judge.key).ok_or("`judge.key` in aforge.toml is not a key; copy it from `aforge judge-key` there")?;
    let url: ureq::http::Uri = format!("{}/judge/referrals", judge.url.trim().trim_end_matches('/')).parse()?;
    if url.scheme_str() != Some("https") && !url.host().is_some_and(aforge_core::is_loopback) {
        return Err("a judge on another machine needs an https address".into());
    }
    let authorities = judge.certificate_file.as_ref().map(|file| read_text(&settings.join(file))).transpose()?;
    let login = format!("Bearer {}", read_text(&settings.join(&judge.token_file))?.trim());
    let request = client_with_token(TIMEOUT, authorities.as_deref()).post(url).header("authorization", login);
    let mut answer = request.send_json(referral)?;
    if !answer.status().is_success() {
        return Err(format!("it answered {}", answer.status()).into());
    }
    Ok(answer.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_json()?)
}
