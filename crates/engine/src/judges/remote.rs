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

/// A call must end within the time that an agent's hook has to decide.
const TIMEOUT: Duration = Duration::from_secs(4);
const MAX_ANSWER_BYTES: u64 = 64 << 20;
const MAX_CALLERS: usize = 256;

/// An action that is sent to a remote judge, with all that the sender found out about it.
#[derive(Serialize, Deserialize)]
pub struct RemoteDecisionRequest {
    /// The action to judge.
    pub action: Action,
    effects: Vec<SeenEffect>,
    /// The root of the project on the sender's machine, if the action is in one.
    pub project: Option<PathBuf>,
    /// The home folder on the sender's machine.
    pub(crate) home: PathBuf,
    contained: bool,
    evidence: Evidence,
}

#[derive(Serialize, Deserialize)]
struct SeenEffect {
    effect: Effect,
    /// The commands through which the effect is reached, innermost first.
    callers: Vec<Vec<String>>,
    paths_within: Vec<String>,
}

/// A remote judge's answer.
#[derive(Serialize, Deserialize)]
pub struct SignedRuling {
    /// The ruling, with the rights that would follow.
    pub judgement: Judgement,
    /// The signed grant, without which the ruling can allow nothing.
    pub grant: Option<Grant>,
}

impl RemoteDecisionRequest {
    /// Builds a request, reading from this machine's files what the judge cannot see.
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
        let project = context.project().map(Path::to_owned);
        let home = context.home().to_owned();
        Self { action: action.clone(), effects: effects.iter().map(seen).collect(), project, home, contained, evidence }
    }

    /// Judges the request on the judge's side. `policy` is the judge's own policy, or the mistake that keeps it from
    /// compiling. Nothing is allowed with such a mistake, and only an undo is judged during a halt.
    pub(crate) fn judged_by(&self, policy: Result<&Policy, String>, is_halted: bool) -> Judgement {
        let effects = self.effects.iter().map(SeenEffect::with_callers).collect();
        let within = |effect: &Effect| {
            let same = self
                .effects
                .iter()
                .find(|seen| (seen.effect.kind, &seen.effect.target) == (effect.kind, &effect.target));
            same.map(|seen| seen.paths_within.clone()).unwrap_or_default()
        };
        let policy = match policy {
            Ok(policy) => policy,
            Err(mistake) => return allow_nothing(&mistake, effects),
        };
        if is_halted && !matches!(self.action.operation, Operation::Undo { .. }) {
            return allow_nothing("a person has halted it", effects);
        }
        policy.judge(PolicyInput {
            action: &self.action,
            effects,
            project: self.project.as_deref(),
            home: &self.home,
            contents: &within,
            contained: self.contained,
            evidence: &self.evidence,
            // The sender has applied them, and its findings are among the objections.
            agent_rules: &[],
        })
    }
}

impl SeenEffect {
    /// Returns the effect with its chain of callers rebuilt.
    fn with_callers(&self) -> Effect {
        let mut caller = None;
        for words in self.callers.iter().take(MAX_CALLERS).rev() {
            caller = Some(Arc::new(Caller { words: words.clone(), outer: caller }));
        }
        Effect { caller, ..self.effect.clone() }
    }
}

fn allow_nothing(obstacle: &str, effects: Vec<Effect>) -> Judgement {
    let reason = format!("the judge allows nothing at present: {obstacle}");
    Judgement::policy_unavailable(RuleId::JudgeStopped, reason, effects)
}

/// Encodes a judge's public key as base64.
pub(super) fn show_key(key: &VerifyingKey) -> String {
    BASE64_STANDARD.encode(key)
}

/// Decodes a judge's public key from base64.
pub(super) fn parse_key(text: &str) -> Option<VerifyingKey> {
    VerifyingKey::try_from(BASE64_STANDARD.decode(text.trim()).ok()?.as_slice()).ok()
}

impl Engine {
    /// Asks the team's judge, or else the remote judge that the settings name. An answer that allows anything is
    /// believed only if it comes with a grant signed by the judge's key.
    pub(super) fn refer(
        &self,
        context: &ProjectContext,
        referral: &RemoteDecisionRequest,
    ) -> Result<SignedRuling, Box<dyn Error>> {
        let answer: SignedRuling = if let Some(joined) = &self.joined {
            joined.team.call("referral", referral)?
        } else {
            let judge = context.policy.settings.judge.as_ref().ok_or("none is named")?;
            ask(judge, &self.folders.settings, referral)?
        };
        let key = self.judges_key(context)?.ok_or("its key is not known")?;
        let digest = referral.action.digest()?;
        let ruling = &answer.judgement.ruling;
        let is_genuine = if let Some(grant) = &answer.grant {
            let signed = grant.verify(&key, &digest, Timestamp::now())?.verdict;
            signed == ruling.verdict && ruling.decision == signed.decision()
        } else {
            ruling.verdict.decision() != Decision::Allow && ruling.decision != Decision::Allow
        };
        if !is_genuine {
            return Err("its answer is not the one that it signed".into());
        }
        Ok(answer)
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
    let request =
        client_with_token(&url.to_string(), TIMEOUT, authorities.as_deref()).post(url).header("authorization", login);
    let mut answer = request.send_json(referral)?;
    if !answer.status().is_success() {
        return Err(format!("it answered {}", answer.status()).into());
    }
    Ok(answer.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_json()?)
}
