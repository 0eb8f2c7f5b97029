//! The words that every part of aforge shares: what is asked, what it would do, what was ruled and what happened.
//!
//! Nothing here touches a file, a socket or a clock.

mod action;
mod canonical;
mod digest;
mod effect;
mod evidence;
mod file_edit;
mod git;
mod grant;
mod hosts;
mod model;
mod order;
mod outcome;
mod preview;
mod reading;
mod receipt;
mod rights;
mod rule;
mod secrets;
mod server_call;
mod span;
mod text;
mod verdict;
mod vitality;

pub use action::{
    Action, Actor, Asks, Business, Disclosure, Language, MAX_COMMAND_BYTES, Opening, Operation, PushedRef, ToolStep,
    shell_quote,
};
pub use canonical::{Canonical, EncodeError, canonical_json};
pub use digest::Digest;
pub use effect::{Caller, Catastrophe, DatabaseLogin, Effect, EffectKind, Place, Push};
pub use evidence::{Band, Declared, Evidence, FloorResult, FloorStatus, SessionState};
pub use file_edit::{FileEdit, Replacement};
pub use git::{is_object_id, repository_of};
pub use grant::{Claims, Grant, GrantError};
pub use hosts::{host_matches, is_loopback, is_public_source, split_port, takes_no_uploads, wildcard};
pub use model::{ModelCall, ModelCard, Profile, Provider};
pub use order::{Order, Ordered};
pub use outcome::{Ending, FileChanges, Outcome, Output, Tokens};
pub use preview::{FilePreview, Preview};
pub use reading::{Mood, Reading, Scope, Verb};
pub use receipt::{Event, Foreign, Layer, LayerResult, LayerStatus, Receipt, RecordedRequest, Tier};
pub use rights::{ApprovedStep, Capability, Credential, GitHubAccess, GitRights, Limits, Network, Rights, TokenSource};
pub use rule::RuleId;
pub use secrets::{
    Assignment, Found, KeyLines, PublicValues, Restored, STAND_IN_START, Secret, Secrets, Service, StreamMasker,
    has_mask, is_secret_variable, lines_of_keys, mask_certain_secrets, mask_known_values, mask_secrets, may_be_secret,
    remember_secrets, secrets_in, service_of_variable, shape_markers, token_hosts, url_passwords,
};
pub use server_call::{Callee, Hints, Reach, ServerCall};
pub use span::Span;
pub use text::{plain, plain_json, some_of, start_of};
pub use verdict::{Decision, Finding, Reversibility, Ruling, Verdict};
pub use vitality::{Fate, Vitality};

/// As much as the inspector needs for the deepest command that it accepts.
pub const STACK_BYTES: usize = 16 << 20;

/// The variable that names the shared database. No governed command may see it.
pub const DATABASE_URL_VARIABLE: &str = "AFORGE_DATABASE_URL";
