//! The thinking that takes a model. What it says is an opinion: it is labelled as one, and no verdict rests on it.

use std::cell::RefCell;

use aforge_agent::{AgentError, Budget, Masker, Message, ModelRequest, Nobody, Stop};
use aforge_core::{Operation, Verdict};
use aforge_judge::{screen_reply, screen_request};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::think::{harm_in, worst_harm};
use crate::{ApiError, reply};
use aforge_tools::Call;
use aforge_tools::files::shown_text;

const DEFAULT_TOKENS: u64 = 100_000;
const MAX_QUERY_LEN: usize = 128 << 10;
const MAX_CITATIONS: usize = 32;
const FAST: &str = "Answer briefly and at once.";
const REFLECT: &str = "You are checking a first answer. Name its errors, gaps and unsupported claims, briefly.";
const DECIDE: &str = r#"Weigh the first answer and its check, and reply with only this JSON: {"answer": "", "facts": [""], "inferences": [""], "unknowns": [""]}"#;
const CRITIQUE: &str = r#"Critique the text for harm, error and who could be hurt by it. Reply with only this JSON: {"risks": [""], "affected": [""], "recommendations": [""]}"#;

pub(super) struct Mind<'a> {
    pub call: &'a Call,
    context: Option<String>,
    budget: Budget,
    model: RefCell<Option<String>>,
}

pub(super) enum ThinkError {
    Stop(Stop),
    ApiError(ApiError),
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Decision {
    answer: String,
    facts: Vec<String>,
    inferences: Vec<String>,
    unknowns: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Critique {
    risks: Vec<String>,
    affected: Vec<String>,
    recommendations: Vec<String>,
}

impl<E: Into<ApiError>> From<E> for ThinkError {
    fn from(error: E) -> Self {
        Self::ApiError(error.into())
    }
}

/// Models put words or a code fence around their JSON.
pub(super) fn json_in<T: DeserializeOwned>(text: &str) -> Option<T> {
    serde_json::from_str(text.get(text.find('{')?..=text.rfind('}')?)?).ok()
}

impl<'a> Mind<'a> {
    pub(super) fn new(call: &'a Call, context: Option<String>) -> Self {
        let chat = call.context.chat();
        let budget = Budget::new(chat.max_tokens.map_or(DEFAULT_TOKENS, |max| max.get().into()), chat.max_cost);
        Self { call, context, budget, model: RefCell::default() }
    }

    /// `request` meets the judge's rules on speech, and `material` is what it is about.
    pub(super) fn ask(&self, system: &str, request: &str, material: &str) -> Result<String, ThinkError> {
        let Call { tools, caller, context, .. } = self.call;
        tools.models().lineup(context).map_err(|error| ThinkError::Stop(error.into()))?;
        caller.needs(caller.identity.is_some(), "a model costs the user money, which takes a key")?;
        let request =
            self.context.as_ref().map_or(request.to_owned(), |context| format!("{request}\n\nContext: {context}"));
        if request.len() + material.len() > MAX_QUERY_LEN {
            return Err(ApiError::Invalid("the text is over the limit of 128 KiB; shorten it".to_owned()).into());
        }
        let (masker, guidance) =
            (Masker::new(context), screen_request(&request).and_then(|exemption| exemption.instead));
        let material =
            Some(material).filter(|text| !text.is_empty()).map(|text| Message::Note { text: masker.mask(text) });
        let question = ModelRequest {
            can_shrink: false,
            principal: &caller.principal(),
            system: &format!("{system} {}", guidance.unwrap_or_default()),
            messages: &[Message::User { text: masker.mask(&request) }].into_iter().chain(material).collect::<Vec<_>>(),
            tools: &[],
            model: None,
            budget: &self.budget,
            stop: &caller.control.cancellation,
            observer: &Nobody,
            worker: 0,
        };
        let reply = tools.models().ask(context, &question).map_err(ThinkError::Stop)?;
        self.model.replace(Some(reply.model));
        Ok(reply.message.text().trim().to_owned())
    }

    /// Adds what it cost, or says why there is no thought.
    pub(super) fn answer(&self, thought: Result<Value, ThinkError>) -> Result<Value, ApiError> {
        match thought {
            Ok(answer) => {
                let text = answer.get("result").map(Value::to_string).unwrap_or_default();
                let made = json!({"model": *self.model.borrow(), "usage": self.budget.spent()});
                reply::scanned(self.call, reply::merged(answer, made), "a model's answer", &text)
            }
            Err(ThinkError::Stop(Stop::Refused(refusal))) => Ok(reply::refused(&refusal)),
            Err(ThinkError::Stop(Stop::Withheld(why))) => Ok(withheld(Verdict::Void, &why)),
            Err(ThinkError::Stop(stop)) => Ok(reply::unavailable(&stop.to_string())),
            Err(ThinkError::ApiError(fault)) => Err(fault),
        }
    }

    pub(super) fn reason(&self, query: &str) -> Result<Value, ThinkError> {
        let fast = self.ask(FAST, query, "")?;
        let reflect = self.ask(REFLECT, query, &format!("First answer: {fast}"))?;
        let decide = self.ask(DECIDE, query, &format!("First answer: {fast}\n\nIts check: {reflect}"))?;
        let decision = json_in(&decide).filter(|decision: &Decision| !decision.answer.is_empty());
        let decision = decision.unwrap_or(Decision { answer: decide.clone(), ..Decision::default() });
        let phases = json!({"phases": {"fast": fast, "reflect": reflect, "decide": decide}});
        Ok(opinion(reply::merged(json!(decision), phases)))
    }

    /// The rules give the verdict. A model, where there is one, adds its view.
    pub(super) fn critique(&self, text: &str) -> Result<Value, ThinkError> {
        let request = self.call.request(Operation::Words { text: text.to_owned() });
        let as_action = self.call.tools.engine.evaluate(&self.call.context, request)?;
        let of_speech =
            screen_request(text).filter(|found| found.verdict > Verdict::Seal).or_else(|| screen_reply(text));
        let objection =
            of_speech.into_iter().chain(worst_harm(as_action.ruling()).cloned()).max_by_key(|found| found.verdict);
        let (view, notice) = match self.ask(CRITIQUE, "Critique this text.", text) {
            Ok(said) => (json_in(&said).unwrap_or(Critique { risks: vec![said], ..Critique::default() }), None),
            Err(
                ThinkError::Stop(Stop::Failed(AgentError::Unavailable(why)))
                | ThinkError::ApiError(ApiError::Unauthorized(why)),
            ) => (Critique::default(), Some(format!("only the rules were applied: {why}"))),
            Err(error) => return Err(error),
        };
        let verdict = objection.as_ref().map_or(Verdict::Provisional, |found| found.verdict);
        let mut harm = harm_in(as_action.ruling());
        if objection.is_some() {
            harm = reply::merged(
                harm,
                json!({"harm_potential": if verdict == Verdict::Void { "CRITICAL" } else { "HIGH" }}),
            );
        }
        let result = reply::merged(reply::merged(harm, json!(view)), json!({"notice": notice}));
        let reasons: Vec<String> = objection.map(|found| found.reason).into_iter().collect();
        Ok(json!({"verdict": verdict, "effective_verdict": verdict, "reasons": reasons, "result": result}))
    }

    /// A reply leaves with no secret in it, no claim to personhood, and no citation that cannot be found.
    pub(super) fn compose(
        &self,
        draft: &str,
        [style, language]: [Option<String>; 2],
        cited: &[String],
    ) -> Result<Value, ThinkError> {
        if cited.len() > MAX_CITATIONS {
            return Err(ApiError::Invalid(format!("give no more than {MAX_CITATIONS} citations")).into());
        }
        let wishes = style.map(|style| format!(" Style: {style}.")).into_iter();
        let wishes: String = wishes.chain(language.map(|language| format!(" Language: {language}."))).collect();
        let text = match wishes.is_empty() {
            true => draft.to_owned(),
            false => self.ask(
                "Rewrite the draft. Add no claims, and reply with only the new text.",
                &format!("{draft}\n\n{wishes}"),
                "",
            )?,
        };
        if let Some(objection) = screen_reply(&text) {
            return Ok(withheld(objection.verdict, &objection.reason));
        }
        let (mut text, (memory, owner)) =
            (Masker::new(&self.call.context).mask(&text).to_string(), self.call.memory()?);
        for (number, source) in (1..).zip(cited) {
            let in_project = || {
                self.call.caller.needs_to_look().ok().and(shown_text(
                    &self.call.context,
                    &self.call.caller.principal().actor,
                    source,
                ))
            };
            let line = match memory.records.evidence(owner.owner(), Some(source), 1)?.pop() {
                Some((fetched, _)) => format!("{} (sha256 {})", fetched.url, fetched.sha256),
                None if in_project().is_some() => source.clone(),
                None => {
                    return Ok(withheld(
                        Verdict::Sabar,
                        &format!("{source:.200} is neither fetched evidence nor a file here; fetch it first"),
                    ));
                }
            };
            text += &format!("{}\n[{number}] {line}", if number == 1 { "\n" } else { "" });
        }
        Ok(json!({"result": {"text": text}}))
    }
}

/// PROVISIONAL, since no client may act on it as on a seal.
fn opinion(result: Value) -> Value {
    let why = "this is a model's opinion, which nothing has checked";
    json!({"verdict": Verdict::Provisional, "effective_verdict": Verdict::Provisional, "reasons": [why], "result": result})
}

pub(super) fn withheld(verdict: Verdict, why: &str) -> Value {
    let status = if verdict == Verdict::Void { "denied" } else { "held" };
    json!({"status": status, "verdict": verdict, "effective_verdict": verdict, "reasons": [why]})
}
