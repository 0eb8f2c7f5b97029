//! One request to an organ: masked, judged, recorded, sent once, and its reply screened.

use std::sync::Arc;
use std::time::Duration;

use aforge_core::{
    Action, Callee, Digest, EffectKind, Ending, Evidence, FileChanges, Hints, Operation, Output, Reach, Ruling,
    ServerCall,
};
use aforge_engine::{Authorized, EngineError, Evaluation, Refusal};
use aforge_inspect::{injection_signs, words_of};
use aforge_judge::{Content, ServerSettings, ToolRule};
use rmcp::model::ServerResult;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::link::{Failure, Link, Method, Outgoing};
use crate::organ::{FederatedServer, State};
use crate::pins::Pins;
use crate::pool::EngineHandle;
use crate::{Answered, Asker, Authority, CallControl, Called, FederationError, Offered, Request, Shared, input};

const MAX_HOPS: u32 = 4;
/// Arguments or a reply up to this size are quick to look through.
const LIGHT_BYTES: usize = 4096;
/// Time for the reply to be written, and for its caller to have read it.
const REPLY_FIRST: Duration = Duration::from_millis(1);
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
    signs: Vec<&'static str>,
    advice: Option<String>,
}

impl Addressed {
    pub(crate) fn new(request: Request, name: String, state: Arc<State>, link: Arc<Link>) -> Option<Self> {
        let offers = &state.offers;
        let (method, own_name, listed_name, tool, arguments) = match request {
            Request::Tool { arguments, .. } => {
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
            Request::Prompt { arguments, .. } => {
                let (own, _) = offers.prompts.iter().find(|(_, prompt)| prompt.name == name)?;
                (Method::Prompt, own.clone(), name, None, arguments)
            }
            Request::Resource { .. } => {
                let listed = format!("{}__resources/read", offers.organ);
                (Method::Resource, "resources/read".to_owned(), listed, None, json!({"uri": name}))
            }
        };
        Some(Self { state, link, method, own_name, listed_name, tool, arguments, notices: Vec::new() })
    }

    pub(crate) async fn govern(
        self,
        organ: &FederatedServer,
        shared: &Arc<Shared>,
        asker: Asker,
        control: CallControl,
    ) -> Result<Called, FederationError> {
        let (authority, pool) = (Authority::passed_on(&asker), &shared.pool);
        if self.link.callee.is_agent && authority.hops > MAX_HOPS {
            return Err(FederationError::Refused(format!(
                "this work has already been handed on {MAX_HOPS} times, which is the limit"
            )));
        }
        let is_small = input::is_within(&self.arguments, LIGHT_BYTES);
        let is_light = |handle: &EngineHandle| is_small && handle.engine.is_current(&handle.context);
        let (call, authorized, ruling) = match pool
            .work_soon(is_light, move |handle| self.clear(handle, asker))
            .await
            .inspect_err(|_| organ.refresh.add())?
        {
            Ok(authorized) => authorized,
            Err(refusal) => return Ok(Called::Refused(refusal.into())),
        };
        let (run, has_snapshot, gives) =
            (authorized.run().to_owned(), authorized.needs_snapshot(), call.gives(&ruling));
        let awaits_sync = authorized.awaits_sync();
        let mut open = pool
            .work_soon(
                |_| !has_snapshot,
                |handle| handle.engine.open_call((&mut handle.vault, &handle.context), authorized),
            )
            .await?;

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
        let (mut reply, synced) = tokio::join!(link.send(&mut open, outgoing, control, &pool.engine), syncing);
        synced?;
        if matches!(reply, Err(Failure::Broken(_))) || tool.is_some_and(|tool| tool.doubt.is_some()) {
            organ.refresh.add();
        }
        let (is_small, name) =
            (reply.as_ref().is_ok_and(|result| input::is_within(result, LIGHT_BYTES)), organ.name.clone());
        let (reading, reply) =
            pool.work_soon(|_| is_small, move |_| Ok((Reading::of(&mut reply, &link, &name), reply))).await?;
        notices.extend(reading.advice);

        let close = move |handle: &mut EngineHandle| {
            handle.engine.close_call((&mut handle.vault, &handle.context), open, (reading.ending, reading.output, None))
        };
        let mut changes = FileChanges::default();
        if has_snapshot {
            let outcome = pool.work(close).await?.outcome;
            notices.extend(
                (!outcome.reverted.is_empty()).then(|| {
                    format!("aforge put back what only a person may change: {}.", outcome.reverted.join(", "))
                }),
            );
            changes = outcome.changes;
        } else {
            // The intent is on the disk, so the reply can go out before the outcome is recorded. If that fails, so does the next intent.
            let later = shared.clone();
            shared.work.spawn(async move {
                tokio::time::sleep(REPLY_FIRST).await;
                later.pool.work_soon(|_| true, close).await
            });
        }
        let (reply, organ) = (reply.map_err(|failure| format!("{} {failure}", organ.name)), organ.name.clone());
        Ok(Called::Answered(
            Answered { run, organ, ruling, reply, changes, injection_signs: reading.signs, gives, notices }.into(),
        ))
    }

    /// The action, and whether it is of a tool whose definition is in doubt.
    fn proposed(&mut self, handle: &EngineHandle, asker: Asker) -> Result<(Action, Evidence, bool), EngineError> {
        let (state, mut evidence) = (self.state.clone(), asker.evidence);
        // An edit to a tool's rule counts from the next call. A mistake in the settings holds it, further on.
        let current = handle.context.server(&state.offers.organ).filter(|now| now.connects_like(&state.settings));
        let policy_unavailable = || handle.context.config_error.as_ref().map(|_| (*state.settings).clone());
        let settings = &current
            .or_else(policy_unavailable)
            .ok_or_else(|| EngineError::Reconfigured(state.offers.organ.clone()))?;
        let masked = if settings.receives_secrets { Vec::new() } else { input::mask(&mut self.arguments) };
        self.notices.extend(
            (!masked.is_empty())
                .then(|| format!("aforge masked a secret in `{}` before the server got it.", masked.join("`, `"))),
        );

        let doubt = match self.tool.as_ref().and_then(|tool| Some((tool, tool.doubt.as_ref()?))) {
            Some((tool, doubt)) if !self.pins().has(tool, &handle.vault)? => Some(doubt),
            _ => None,
        };
        evidence.objections.extend(doubt.map(|doubt| doubt.objection(&self.listed_name)));
        let operation = Operation::Call(self.as_judged(settings).into());
        let action = Action { actor: asker.actor, session: asker.session, ..handle.context.action(operation) };
        Ok((action, evidence, doubt.is_some()))
    }

    pub(crate) fn evaluate(mut self, handle: &EngineHandle, asker: Asker) -> Result<Evaluation, EngineError> {
        let (action, evidence, _) = self.proposed(handle, asker)?;
        handle.engine.evaluate(&handle.context, &action, &evidence)
    }

    fn clear(
        mut self,
        handle: &mut EngineHandle,
        asker: Asker,
    ) -> Result<Result<(Self, Authorized, Ruling), Refusal>, EngineError> {
        let (action, evidence, is_in_doubt) = self.proposed(handle, asker)?;
        let (authorized, ruling) =
            match handle.engine.clear_call((&mut handle.vault, &handle.context), action, &evidence)? {
                Ok(authorized) => authorized,
                Err(refusal) => return Ok(Err(refusal)),
            };
        if let Some(tool) = self.tool.as_ref().filter(|_| is_in_doubt) {
            self.pins().store(&[tool], Some(format!("the approval of run {}", authorized.run())), &mut handle.vault)?;
        }
        Ok(Ok((self, authorized, ruling)))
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
        let is_private = has_files || (!is_of_the_web && (!is_remote || !settings.given.is_empty()));
        let is_untrusted = is_of_the_web || is_remote || self.hints().open_world || callee.is_agent;
        let kinds = [is_private.then_some(Content::Private), is_untrusted.then_some(Content::Untrusted)];
        settings.gives.clone().unwrap_or_else(|| kinds.into_iter().flatten().collect())
    }
}

impl Reading {
    fn of(reply: &mut Result<ServerResult, Failure>, link: &Link, organ: &str) -> Self {
        let (ending, seen) = match reply {
            Ok(result) => {
                let mut seen = serde_json::to_value(&*result).unwrap_or_default();
                if link.redact(&mut seen) {
                    *result = ServerResult::deserialize(&seen).unwrap_or(ServerResult::empty(()));
                }
                (Ending::Exited((seen.get("isError") == Some(&Value::Bool(true))).into()), seen)
            }
            Err(failure) => (failure.ending(), failure.to_string().into()),
        };
        let output = reply.is_ok().then(|| Output::of_json(&seen));
        let text = input::into_texts(seen);
        let advice = (ending != Ending::Exited(0)).then(|| link.advice(organ, &text)).flatten();
        Self { ending, output, signs: injection_signs(&text), advice }
    }
}
