//! What every entrance hands to the engine.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use aforge_core::{Action, Asks, Declared, FileEdit, Finding, Operation, Ordered, Preview};
use aforge_sandbox::{Connection, Streams};
use aforge_snapshot::Progress;
use aforge_vault::Ticket;

use crate::{Authority, Principal, ProjectContext};

/// An action and the principal who asks for it. Nothing that an entrance adds to it can loosen a verdict.
#[derive(Debug, Clone)]
pub struct Request {
    pub(crate) principal: Principal,
    /// Its actor and session are always the principal's.
    pub(crate) action: Action,
    /// What the caller says of its own action.
    pub declared: Declared,
    /// Each source that the caller cited, and whether the source bears the citation out.
    pub citations: Vec<(String, bool)>,
    /// What the entrance itself has found against the action.
    pub objections: Vec<Finding>,
    /// An earlier receipt that the gate should look at. The gate checks it, and believes nothing of it unchecked.
    pub approval: Option<ApprovalRef>,
    /// Whether the caller will carry the action out itself, so that no sandbox and no snapshot surround it.
    pub acts_alone: bool,
    /// The JSON arguments of an agent's own tool call, which are shown to the approver.
    pub arguments: Option<serde_json::Value>,
    /// The engine sets this when it already knows what the approver must be shown.
    pub(crate) preview: Option<Box<Preview>>,
}

/// Points to an earlier receipt that a request rests on.
#[derive(Debug, Clone)]
pub enum ApprovalRef {
    /// The request is a step of the plan that this run started.
    Plan(String),
    /// The grant of the decision with this state hash is to be used in place of a new one.
    Decision(String),
    /// The request carries out this order on a worker.
    Order(Box<Ordered>),
}

/// How an entrance wants a command run. None of it can loosen anything.
#[derive(Clone, Copy)]
pub struct RunOptions<'a> {
    /// Where the command's input and output go.
    pub streams: Streams,
    /// A time limit. It can only shorten the time that the grant gives.
    pub timeout: Option<Duration>,
    /// Is told how a snapshot is getting on, and is given `None` when the snapshot is done.
    pub on_progress: &'a dyn Fn(Option<Progress>),
    /// Is told of a ticket that the running command has raised, and of how long the command will wait.
    pub on_hold: fn(&Ticket, Duration),
    /// Setting this flag asks a running command to stop.
    pub cancellation: Option<&'a Arc<AtomicBool>>,
    /// Pipes that take the place of the command's input and output.
    pub connection: Option<&'a Connection>,
    /// Variables that aforge adds to the command's environment. They are in no receipt, so no caller may choose them.
    pub variables: &'a [(&'a str, &'a Path)],
    /// What an agent's own tool says that it will do to each file. Undo takes back only an edit that turns out so.
    pub edits: &'a [(String, FileEdit)],
}

impl Request {
    /// Makes a request to do `operation` in the context's folder.
    pub fn new(principal: Principal, context: &ProjectContext, operation: Operation) -> Self {
        let mut action = context.action(operation, principal.actor.clone());
        action.session.clone_from(&principal.session);
        Self::of_action(principal, action)
    }

    /// Makes the one request that an order lets a worker carry out. Returns `None` if `ordered` is no order.
    pub fn of_order(ordered: Ordered, context: &ProjectContext) -> Option<Self> {
        let action = ordered.action_in(&context.cwd)?;
        let order = ordered.order()?;
        let principal = Principal {
            actor: action.actor.clone(),
            session: action.session.clone(),
            authority: Authority::Carried { band: order.band, state: order.conduct.clone() },
        };
        Some(Self { approval: Some(ApprovalRef::Order(ordered.into())), ..Self::of_action(principal, action) })
    }

    fn of_action(principal: Principal, action: Action) -> Self {
        Self {
            principal,
            action,
            declared: Declared::default(),
            citations: Vec::new(),
            objections: Vec::new(),
            approval: None,
            acts_alone: false,
            arguments: None,
            preview: None,
        }
    }

    /// Asks for rights beyond those that the command shows. They are judged like any other effect.
    #[must_use]
    pub fn asking(mut self, asks: Asks) -> Self {
        self.action.asks = asks;
        self
    }

    /// Gives a plan's step the outputs of earlier steps, as variables.
    #[must_use]
    pub fn with_inputs(mut self, inputs: BTreeMap<String, Option<String>>) -> Self {
        self.action.inputs = inputs;
        self
    }

    /// Starts the command in another folder than the context's.
    #[must_use]
    pub fn in_folder(mut self, cwd: PathBuf) -> Self {
        self.action.cwd = cwd;
        self
    }

    /// Adds findings of the entrance's own.
    #[must_use]
    pub fn objecting(mut self, findings: impl IntoIterator<Item = Finding>) -> Self {
        self.objections.extend(findings);
        self
    }

    /// Returns the action that will be judged.
    pub fn action(&self) -> &Action {
        &self.action
    }

    /// Returns the principal who asks.
    pub fn principal(&self) -> &Principal {
        &self.principal
    }
}

impl Default for RunOptions<'_> {
    fn default() -> Self {
        Self {
            streams: Streams::Quiet,
            timeout: None,
            on_progress: &|_| {},
            on_hold: |_, _| {},
            cancellation: None,
            connection: None,
            variables: &[],
            edits: &[],
        }
    }
}
