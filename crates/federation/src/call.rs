//! One request to an organ: masked, judged, recorded, sent once, and its reply screened.

use std::sync::Arc;
use std::time::Duration;

use aforge_core::{
    Action, Actor, Band, Conduct, Digest, EffectKind, Ending, Evidence, Hints, Operation, Outcome, Output, Reach,
    Ruling, ServerCall,
};
use aforge_forge::{Content, ForgeError, OpenCall, Refusal, ServerSettings, ToolRule, injection_signs, words_of};
use rmcp::model::ServerResult;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::desks::Desk;
use crate::link::{Failure, Link, Method, Outgoing};
use crate::organ::{Organ, State};
use crate::pins::Pins;
use crate::{Federation, FederationError, Offered, Shared, input};

/// For an organ that is starting, or that has said that its tools have changed.
const SETTLING_PATIENCE: Duration = Duration::from_secs(30);
const MOST_HOPS: u32 = 4;

pub enum Request {
    Tool { name: String, arguments: Value },
    Prompt { name: String, arguments: Value },
    Resource { uri: String },
}

pub struct Asker {
    pub actor: Actor,
    pub session: Option<String>,
    pub evidence: Evidence,
    /// How many agents have handed this work on.
    pub hops: u32,
}

/// Goes with work that is handed to an agent. An aforge that gets it gives the work no more than this.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Authority {
    pub band: Option<Band>,
    pub hops: u32,
    pub is_injected: bool,
    pub has_private: bool,
    pub has_untrusted: bool,
}

#[derive(Clone, Default)]
pub struct Following {
    pub progress: Option<mpsc::Sender<Progress>>,
    pub cancellation: CancellationToken,
}

pub struct Progress {
    pub done: f64,
    pub total: Option<f64>,
    pub message: Option<String>,
}

pub enum Called {
    Refused(Box<Refusal>),
    Answered(Box<Answered>),
}

pub struct Answered {
    pub run: String,
    pub organ: String,
    pub ruling: Ruling,
    /// The server's own result, or in words why there is none.
    pub reply: Result<ServerResult, String>,
    pub outcome: Outcome,
    pub injection_signs: Vec<&'static str>,
    pub gives: Vec<Content>,
    /// What the caller should hear besides.
    pub notices: Vec<String>,
}

/// A request whose organ is found, and up.
struct Addressed {
    state: Arc<State>,
    link: Arc<Link>,
    method: Method,
    own_name: String,
    listed_name: String,
    tool: Option<Offered>,
    arguments: Value,
}

impl Authority {
    fn passed_on(asker: &Asker) -> Self {
        let conduct = &asker.evidence.conduct;
        Self {
            band: asker.evidence.band,
            hops: asker.hops.saturating_add(1),
            is_injected: conduct.injected_by.is_some(),
            has_private: !conduct.private_from.is_empty(),
            has_untrusted: conduct.untrusted_from.is_some(),
        }
    }

    pub fn tighten(&self, conduct: &mut Conduct) {
        let source = |is_so: bool| is_so.then(|| "the session of the agent that sent this".to_owned());
        conduct.injected_by = conduct.injected_by.take().or(source(self.is_injected));
        conduct.untrusted_from = conduct.untrusted_from.take().or(source(self.has_untrusted));
        conduct.private_from.extend(source(self.has_private));
    }
}

impl Federation {
    /// Whether a name is an organ's to answer. A tool's own name will do while only one organ has it.
    pub fn has_tool(&self, name: &str) -> bool {
        self.organ_of_tool(name).is_some()
    }

    fn organ_of_tool(&self, name: &str) -> Option<&Arc<Organ>> {
        name.split_once("__").and_then(|(organ, _)| self.organ(organ)).or_else(|| {
            let mut having = self
                .organs
                .iter()
                .filter(|organ| organ.state().offers.tools.iter().any(|tool| tool.current.name == name));
            having.next().filter(|_| having.next().is_none())
        })
    }

    /// The call goes on to its receipt even if this future is dropped.
    pub async fn call(&self, request: Request, asker: Asker, following: Following) -> Result<Called, FederationError> {
        let (found, what, name) = match &request {
            Request::Tool { name, .. } => (self.organ_of_tool(name).map(|organ| (organ, name.as_str())), "tool", name),
            Request::Prompt { name, .. } => {
                (name.split_once("__").and_then(|(organ, _)| Some((self.organ(organ)?, name.as_str()))), "prompt", name)
            }
            Request::Resource { uri } => (self.organ_of_resource(uri), "resource", uri),
        };
        let unknown =
            FederationError::NotFound(format!("there is no {what} {name:.200}; list the {what}s to see them"));
        let Some((organ, name)) = found.map(|(organ, name)| (organ.clone(), name.to_owned())) else {
            return Err(unknown);
        };
        let shared = self.shared.clone();
        let work = async move {
            let down = |cause: &str| FederationError::Down { name: organ.name.clone(), cause: cause.to_owned() };
            let _place = organ.calls.try_acquire().map_err(|_| {
                FederationError::Refused(format!("{} already has 64 calls under way; wait for one to end", organ.name))
            })?;
            let is_settled = timeout(SETTLING_PATIENCE, organ.settled()).await.is_ok();
            let state = organ.state();
            let link = state
                .link
                .clone()
                .filter(|_| is_settled)
                .ok_or_else(|| down("it has not yet listed its tools"))?
                .map_err(|cause| down(&cause))?;
            let addressed = Addressed::new(request, name, state, link).ok_or(unknown)?;
            addressed.govern(&organ, &shared, asker, following).await
        };
        self.shared.work.spawn(work).await?
    }
}

impl Addressed {
    fn new(request: Request, name: String, state: Arc<State>, link: Arc<Link>) -> Option<Self> {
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
        Some(Self { state, link, method, own_name, listed_name, tool, arguments })
    }

    async fn govern(
        self,
        organ: &Organ,
        shared: &Shared,
        asker: Asker,
        following: Following,
    ) -> Result<Called, FederationError> {
        let authority = Authority::passed_on(&asker);
        if self.link.callee.is_agent && authority.hops > MOST_HOPS {
            return Err(FederationError::Refused(format!(
                "this work has already been handed on {MOST_HOPS} times, which is the limit"
            )));
        }
        let opening = shared.desks.work(move |desk| self.open(desk, asker));
        let (call, mut open, ruling, mut notices) = match opening.await? {
            Ok(opened) => opened,
            Err(refusal) => return Ok(Called::Refused(refusal.into())),
        };
        let Self { state, link, method, own_name, tool, arguments, .. } = call;
        if tool.is_some_and(|tool| tool.doubt.is_some()) {
            organ.wishes.add();
        }
        let arguments = if let Value::Object(fields) = arguments { fields } else { Map::new() };
        let outgoing = Outgoing { method, name: own_name, arguments, authority, patience: state.settings.timeout };
        let reply = link.send(&mut open, outgoing, following, &shared.desks.forge).await;
        if matches!(reply, Err(Failure::Broken(_))) {
            organ.wishes.add();
        }
        shared
            .desks
            .work(move |desk| {
                let (run, gives) = (open.run().to_owned(), gives(&state.settings, open.call(), &ruling));
                let (ending, seen) = match &reply {
                    Ok(result) => {
                        let seen = serde_json::to_value(result).unwrap_or_default();
                        (Ending::Exited((seen.get("isError") == Some(&Value::Bool(true))).into()), seen)
                    }
                    Err(failure) => (failure.ending(), failure.to_string().into()),
                };
                let (text, bytes) = (input::texts_in(&seen), seen.to_string());
                notices.extend(link.advice(&state.offers.organ, &text).filter(|_| ending != Ending::Exited(0)));
                let output = Output { bytes: bytes.len() as u64, digest: Digest::of_bytes(bytes.as_bytes()) };
                drop((seen, bytes));
                let ran = desk.forge.close_call(
                    (&mut desk.vault, &desk.workplace),
                    open,
                    (ending, reply.is_ok().then_some(output)),
                )?;
                let (organ, injection_signs, outcome) =
                    (state.offers.organ.clone(), injection_signs(&text), ran.outcome);
                notices.extend((!outcome.reverted.is_empty()).then(|| {
                    format!("aforge put back what only a person may change: {}.", outcome.reverted.join(", "))
                }));
                let reply = reply.map_err(|failure| format!("{organ} {failure}"));
                Ok(Called::Answered(
                    Answered { run, organ, ruling, reply, outcome, injection_signs, gives, notices }.into(),
                ))
            })
            .await
    }

    #[expect(clippy::type_complexity, reason = "it is taken apart at its one use")]
    fn open(
        mut self,
        desk: &mut Desk,
        asker: Asker,
    ) -> Result<Result<(Self, OpenCall, Ruling, Vec<String>), Refusal>, ForgeError> {
        let (state, mut evidence) = (self.state.clone(), asker.evidence);
        // An edit to a tool's rule counts from the next call.
        let settings = desk.workplace.server(&state.offers.organ).unwrap_or(&state.settings);
        let masked = if settings.receives_secrets { Vec::new() } else { input::mask(&mut self.arguments) };
        let notices = Vec::from_iter(
            (!masked.is_empty())
                .then(|| format!("aforge masked a secret in `{}` before the server got it.", masked.join("`, `"))),
        );

        let pins = Pins::of(&state.offers.organ, &state.settings);
        let doubted = match &self.tool {
            Some(tool) if tool.doubt.is_some() && !pins.has(tool, &desk.vault)? => Some(tool),
            _ => None,
        };
        evidence
            .objections
            .extend(doubted.and_then(|tool| tool.doubt.as_ref()).map(|doubt| doubt.objection(&self.listed_name)));
        let operation = Operation::Call(self.as_judged(settings).into());
        let action = Action { actor: asker.actor, session: asker.session, ..desk.workplace.action(operation) };
        let (open, ruling) = match desk.forge.open_call((&mut desk.vault, &desk.workplace), action, &evidence)? {
            Ok(opened) => opened,
            Err(refusal) => return Ok(Err(refusal)),
        };
        pins.store(doubted.as_slice(), Some(format!("the approval of run {}", open.run())), &mut desk.vault)?;
        Ok(Ok((self, open, ruling, notices)))
    }

    fn as_judged(&self, settings: &ServerSettings) -> ServerCall {
        let (tool, mut callee) = (self.tool.as_ref().map(|tool| &tool.current), self.link.callee.clone());
        callee.is_trusted = settings.is_trusted;
        let annotations = tool.and_then(|tool| tool.annotations.clone()).unwrap_or_default();
        let described = tool.map(|tool| format!("{:?}{:?}", tool.description, tool.input_schema.get("properties")));
        let hints = Hints {
            read_only: annotations.read_only_hint,
            destructive: annotations.destructive_hint,
            open_world: annotations.open_world_hint == Some(true),
            takes_sql: described.is_some_and(|text| text.contains("SQL")),
        };
        let own_word = match self.method {
            Method::Tool => (callee.is_agent && self.own_name == "delegate").then_some(EffectKind::Send),
            Method::Prompt | Method::Resource => Some(EffectKind::Fetch),
        };
        let is_code = hints.takes_sql
            || words_of(&self.own_name)
                .iter()
                .any(|word| ["sql", "query", "execute", "exec", "run", "db", "database"].contains(&word.as_str()));
        // Not canonical JSON, in which two large ids could be the same number.
        let mut whole = json!([self.arguments, self.tool.as_ref().map(|tool| &tool.digest)]);
        whole.sort_all_objects();
        let mut arguments = input::abridged(&self.arguments, is_code);
        arguments.sort_all_objects();
        ServerCall {
            server: self.state.offers.organ.clone(),
            tool: self.own_name.clone(),
            name: self.listed_name.clone(),
            arguments,
            input: Digest::of_bytes(whole.to_string().as_bytes()),
            declared: settings.rule_for(&self.own_name).and_then(ToolRule::kind).or(own_word),
            hints,
            callee,
        }
    }
}

/// What comes from here, or with the user's token, is private. What comes from elsewhere may be a stranger's.
fn gives(settings: &ServerSettings, call: Option<&ServerCall>, ruling: &Ruling) -> Vec<Content> {
    let by_default = || {
        let is_of_the_web = ruling.effects.iter().any(|effect| effect.web);
        let is_remote = call.is_none_or(|call| call.callee.reach > Reach::Machine);
        let is_open = call.is_none_or(|call| call.hints.open_world || call.callee.is_agent);
        let has_files =
            ruling.effects.iter().any(|effect| effect.kind == EffectKind::Read && effect.target.starts_with('/'));
        let is_private = has_files || (!is_of_the_web && (!is_remote || !settings.given.is_empty()));
        let kinds = [(is_private, Content::Private), (is_of_the_web || is_remote || is_open, Content::Untrusted)];
        kinds.into_iter().filter_map(|(is_so, kind)| is_so.then_some(kind)).collect()
    };
    settings.gives.clone().unwrap_or_else(by_default)
}
