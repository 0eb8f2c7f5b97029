//! One request to an organ: masked, judged, recorded, sent once, and its reply screened.

use std::sync::Arc;

use aforge_core::{
    Callee, Digest, EffectKind, Ending, Hints, Operation, Output, Reach, RuleId, Ruling, Secrets, ServerCall,
};
use aforge_engine::{
    Admission, ApprovalRef, Completed, EngineError, Evaluation, Principal, Request, RunOptions, Shown, WorkResult,
};
use aforge_inspect::words_of;
use aforge_judge::{Content, ServerSettings, ToolRule};
use rmcp::model::ServerResult;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::link::{Failure, Link, Method, Outgoing};
use crate::organ::{FederatedServer, State};
use crate::pins::Pins;
use crate::pool::EngineHandle;
use crate::{Answered, CallControl, Called, FederatedRequest, FederationError, Offered, Shared, input};

const MAX_HOPS: u32 = 4;
/// Arguments or a reply up to this size are quick to look through.
const LIGHT_BYTES: usize = 4096;
const RUNNING_WORDS: [&str; 7] = ["sql", "query", "execute", "exec", "run", "db", "database"];

/// A request whose organ is found, and up.
pub(crate) struct Addressed {
    state: Arc<State>,
    link: Arc<Link>,
    method: Method,
    own_name: String,
    listed_name: String,
    tool: Option<Offered>,
    arguments: Value,
    notices: Vec<String>,
}

/// What a reply comes to.
struct Reading {
    ending: Ending,
    output: Option<Output>,
    text: String,
    advice: Option<String>,
}

impl Addressed {
    pub(crate) fn new(request: FederatedRequest, name: String, state: Arc<State>, link: Arc<Link>) -> Option<Self> {
        let offers = &state.offers;
        let (method, own_name, listed_name, tool, arguments) = match request {
            FederatedRequest::Tool { arguments, .. } => {
                let own = name.strip_prefix(&format!("{}__", offers.organ)).unwrap_or(&name);
                let tool = offers.tools.iter().find(|tool| tool.listed.name == name || tool.current.name == own)?;
                (
                    Method::Tool,
                    tool.current.name.to_string(),
                    tool.listed.name.to_string(),
                    Some(tool.clone()),
                    arguments,
                )
            }
            FederatedRequest::Prompt { arguments, .. } => {
                let (own, _) = offers.prompts.iter().find(|(_, prompt)| prompt.name == name)?;
                (Method::Prompt, own.clone(), name, None, arguments)
            }
            FederatedRequest::Resource { .. } => {
                let listed = format!("{}__resources/read", offers.organ);
                (Method::Resource, "resources/read".to_owned(), listed, None, json!({"uri": name}))
            }
        };
        Some(Self { state, link, method, own_name, listed_name, tool, arguments, notices: Vec::new() })
    }

    /// Takes the call through the pipeline. The steps are apart because the server must be awaited between them.
    pub(crate) async fn govern(
        self,
        organ: &FederatedServer,
        shared: &Arc<Shared>,
        principal: Principal,
        control: CallControl,
    ) -> Result<Called, FederationError> {
        let pool = &shared.pool;
        let authority = pool.engine.scope_to_delegate(&principal)?;
        if self.link.callee.is_agent && authority.hops > MAX_HOPS {
            return Err(FederationError::Refused(format!(
                "this work has already been handed on {MAX_HOPS} times, which is the limit"
            )));
        }
        let is_small = input::is_within(&self.arguments, LIGHT_BYTES);
        let is_light = |handle: &EngineHandle| is_small && handle.engine.is_current(&handle.context);
        let plan = control.plan.clone();
        let admitted = pool.work_soon(is_light, move |handle| self.authorize(handle, principal, plan)).await;
        let (call, admission) = admitted.inspect_err(|_| organ.refresh.add())?;
        let authorized = match admission.allowed() {
            Ok(authorized) => authorized,
            Err(refusal) => return Ok(Called::Refused(refusal.into())),
        };
        let has_snapshot = authorized.needs_snapshot();
        let awaits_sync = authorized.awaits_sync();
        let content = call.gives(authorized.ruling());
        let mut running =
            pool.work_soon(|_| !has_snapshot, |handle| authorized.begin(&mut handle.vault, &handle.context)).await?;

        let Self { state, link, method, own_name, tool, arguments, mut notices, .. } = call;
        let arguments = if let Value::Object(fields) = arguments { fields } else { Map::new() };
        let outgoing = Outgoing { method, name: own_name, arguments, authority, timeout: state.settings.timeout };
        let syncing = async {
            if !awaits_sync {
                return Ok(());
            }
            // This lets the request be written first.
            tokio::task::yield_now().await;
            pool.work_soon(|_| true, |handle| Ok(handle.vault.sync()?)).await
        };
        let (mut reply, synced) = tokio::join!(link.send(&mut running, outgoing, control, &pool.engine), syncing);
        synced?;
        if matches!(reply, Err(Failure::Broken(_))) || tool.is_some_and(|tool| tool.doubt.is_some()) {
            organ.refresh.add();
        }

        let is_light = !has_snapshot && reply.as_ref().is_ok_and(|result| input::is_within(result, LIGHT_BYTES));
        let name = organ.name.clone();
        let finish = move |handle: &mut EngineHandle| {
            let secrets = running.secrets(&handle.context);
            let Reading { ending, output, text, advice } = Reading::of(&mut reply, &link, &name, &secrets);
            let shown = Some(Shown { source: format!("a result from {name}"), text, content });
            let result = WorkResult { ending, output, tokens: None, shown };
            Ok((running.finish(&mut handle.vault, &handle.context, result)?, reply, advice))
        };
        let (completed, reply, advice) = pool.work_soon(|_| is_light, finish).await?;
        let Completed { run, judgement, report, injection_signs } = completed;
        notices.extend(advice);
        if !report.outcome.reverted.is_empty() {
            notices.push(format!(
                "aforge put back what only a person may change: {}.",
                report.outcome.reverted.join(", ")
            ));
        }
        let answered = Answered {
            run,
            organ: organ.name.clone(),
            ruling: judgement.ruling,
            reply: reply.map_err(|failure| format!("{} {failure}", organ.name)),
            changes: report.outcome.changes,
            injection_signs,
            notices,
        };
        Ok(Called::Answered(answered.into()))
    }

    /// Masks the arguments, and returns the request that the judge will see.
    fn request(&mut self, handle: &EngineHandle, principal: Principal) -> Result<Request, EngineError> {
        let state = self.state.clone();
        // An edit to a tool's rule counts from the next call. A mistake in the settings holds it, further on.
        let settings = match handle.context.server(&state.offers.organ) {
            Some(current) if current.connects_like(&state.settings) => current,
            _ if handle.context.config_error.is_some() => (*state.settings).clone(),
            _ => return Err(EngineError::Reconfigured(state.offers.organ.clone())),
        };
        // The arguments are masked by the values that have been found by then.
        handle.context.secrets();
        if !settings.receives_secrets {
            let masked = input::mask(&mut self.arguments);
            if !masked.is_empty() {
                self.notices
                    .push(format!("aforge masked a secret in `{}` before the server got it.", masked.join("`, `")));
            }
        }
        let mut request = Request::new(principal, &handle.context, Operation::Call(self.as_judged(&settings).into()));
        if let Some(tool) = &self.tool
            && let Some(mismatch) = &tool.doubt
            && !self.pins().has(tool, &handle.vault)?
        {
            request.objections.push(mismatch.objection(&self.listed_name));
        }
        Ok(request)
    }

    pub(crate) fn evaluate(mut self, handle: &EngineHandle, principal: Principal) -> Result<Evaluation, EngineError> {
        let request = self.request(handle, principal)?;
        handle.engine.evaluate(&handle.context, request)
    }

    /// A person who approves a call of a tool that has changed also approves its new definition.
    fn authorize(
        mut self,
        handle: &mut EngineHandle,
        principal: Principal,
        plan: Option<String>,
    ) -> Result<(Self, Admission), EngineError> {
        let mut request = self.request(handle, principal)?;
        request.approval = plan.map(ApprovalRef::Plan);
        let has_changed = request.objections.iter().any(|finding| finding.rule == RuleId::ServersPin);
        let admission = handle.engine.authorize(&mut handle.vault, &handle.context, request, &RunOptions::default())?;
        if let Admission::Allowed(authorized) = &admission
            && let Some(tool) = &self.tool
            && has_changed
        {
            self.pins().store(&[tool], Some(format!("the approval of run {}", authorized.run())), &mut handle.vault)?;
        }
        Ok((self, admission))
    }

    fn pins(&self) -> Pins<'_> {
        Pins::of(&self.state.offers.organ, &self.state.settings)
    }

    fn hints(&self) -> Hints {
        self.tool.as_ref().map(|tool| tool.hints).unwrap_or_default()
    }

    fn as_judged(&self, settings: &ServerSettings) -> ServerCall {
        let callee = Callee { is_trusted: settings.is_trusted, ..self.link.callee.clone() };
        let own_word = match self.method {
            Method::Tool => (callee.is_agent && self.own_name == "delegate").then_some(EffectKind::Send),
            Method::Prompt | Method::Resource => Some(EffectKind::Fetch),
        };
        let is_code = self.hints().takes_sql
            || words_of(&self.own_name).iter().any(|word| RUNNING_WORDS.contains(&word.as_str()));
        // Not canonical JSON, in which two large ids could be the same number.
        let mut arguments = self.arguments.clone();
        arguments.sort_all_objects();
        let input = Digest::of_bytes(
            format!("{arguments}{}", self.tool.as_ref().map_or("", |tool| tool.digest.as_str())).as_bytes(),
        );
        if settings.receives_secrets {
            input::mask(&mut arguments);
        }
        if !is_code {
            input::abridge(&mut arguments);
        }
        ServerCall {
            server: self.state.offers.organ.clone(),
            tool: self.own_name.clone(),
            name: self.listed_name.clone(),
            arguments,
            input,
            declared: settings.rule_for(&self.own_name).and_then(ToolRule::kind).or(own_word),
            hints: self.hints(),
            callee,
        }
    }

    /// What comes from here, or with the user's token, is private. What comes from elsewhere may be a stranger's.
    fn gives(&self, ruling: &Ruling) -> Vec<Content> {
        let (settings, callee) = (&self.state.settings, &self.link.callee);
        let (is_of_the_web, is_remote) =
            (ruling.effects.iter().any(|effect| effect.web), callee.reach > Reach::Machine);
        let has_files =
            ruling.effects.iter().any(|effect| effect.kind == EffectKind::Read && effect.target.starts_with('/'));
        let is_private =
            has_files || (!is_of_the_web && (!is_remote || !settings.given.is_empty() || self.link.is_signed_in));
        let is_untrusted = is_of_the_web || is_remote || self.hints().open_world || callee.is_agent;
        let kinds = [is_private.then_some(Content::Private), is_untrusted.then_some(Content::Untrusted)];
        settings.gives.clone().unwrap_or_else(|| kinds.into_iter().flatten().collect())
    }
}

impl Reading {
    fn of(reply: &mut Result<ServerResult, Failure>, link: &Link, organ: &str, secrets: &Secrets) -> Self {
        let (ending, seen) = match reply {
            Ok(result) => {
                let mut seen = serde_json::to_value(&*result).unwrap_or_default();
                if link.redact(&mut seen) | secrets.mask_json(&mut seen) {
                    *result = ServerResult::deserialize(&seen).unwrap_or(ServerResult::empty(()));
                }
                (Ending::Exited((seen.get("isError") == Some(&Value::Bool(true))).into()), seen)
            }
            Err(failure) => (failure.ending(), failure.to_string().into()),
        };
        let output = reply.is_ok().then(|| Output::of_json(&seen));
        let text = input::into_texts(seen);
        let advice = (ending != Ending::Exited(0)).then(|| link.advice(organ, &text)).flatten();
        Self { ending, output, text, advice }
    }
}
