//! What an action would do, one consequence at a time.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, EnumString, IntoStaticStr};

use crate::{Digest, Reading};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Effect {
    pub kind: EffectKind,
    /// An absolute path, a host, a program or a variable, as the kind implies.
    pub target: String,
    pub place: Place,
    /// The piece of the command that causes this effect.
    pub part: String,
    /// The script or make target in which that piece stands, if not in the command itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    /// The program that causes it, without its folder.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub program: String,
    /// What is known about the consequence, worded to follow the part: "rewrites the remote's history".
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// A safer way to the same end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instead: Option<String>,
    /// How many files are destroyed, where they can be counted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub files: Option<u64>,
    /// The branches that a push goes to. `*` stands for any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub branches: Vec<String>,
    /// The contents of a script, so that an approval does not outlive an edit to it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contents: Option<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub catastrophe: Option<Catastrophe>,
    /// The largest amount that an outward call names, rounded up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub amount: Option<u64>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub currency: String,
    /// This is the amount in millionths of the currency's unit, where the currency is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub millionths: Option<u64>,
    /// This says how the clause that causes it was read, in a request in words.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reading: Option<Box<Reading>>,
    /// Whether the host is reached over HTTP, and so through the proxy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub web: bool,
    /// Whether it can carry a text of the caller's away, though it is only a read or an addition.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub carries_text: bool,
    /// The git remote that is reached over ssh or HTTP, as `host/path`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remote: Option<String>,
    /// The command that causes this effect. A redirection has none of its own.
    #[serde(skip)]
    pub caller: Option<Arc<Caller>>,
    #[serde(skip)]
    pub push: Option<Arc<Push>>,
    #[serde(skip)]
    pub login: Option<Arc<DatabaseLogin>>,
    /// Whether it changes a database of the project's that cannot be saved. Listing the port does not allow that.
    #[serde(skip)]
    pub lacks_checkpoint: bool,
}

/// The user and the database that a command names to a database server.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct DatabaseLogin {
    pub user: Option<String>,
    pub database: Option<String>,
}

/// A push that may erase commits.
#[derive(Debug, PartialEq, Eq)]
pub struct Push {
    pub repository: std::path::PathBuf,
    pub address: String,
    /// What is pushed, or nothing for a deletion, and the name that it gets there. `*` stands for any.
    pub updates: Vec<(Option<String>, String)>,
}

/// One simple command, and the command that started it.
#[derive(Debug, PartialEq, Eq)]
pub struct Caller {
    /// After expansion, with `…` for whatever is unknown or cut off.
    pub words: Vec<String>,
    pub outer: Option<Arc<Caller>>,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, Display, EnumIter, EnumString, IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum EffectKind {
    Read,
    /// Makes a file or folder that is not there yet.
    Create,
    /// Changes a file and keeps its substance: an append, `sed -i`, a commit.
    Edit,
    Overwrite,
    Delete,
    Permissions,
    /// Removes a linked work tree that holds nothing which its repository lacks.
    Discard,
    /// Puts back what a run changed.
    Restore,
    /// Starts one simple command. The target is its words, which a policy can match.
    Invoke,
    /// Runs the project's own code: a build, a test, a formatter.
    RunCode,
    /// Runs a program that aforge has no model of.
    RunUnknown,
    /// Runs something that is not known until the command runs.
    RunHidden,
    RunDownload,
    /// The command could not be read at all.
    Unparsed,
    /// Reads from a host or a service.
    Fetch,
    /// Adds to a remote in a way that loses nothing: a plain `git push`, a pull request.
    Push,
    /// Uploads local data.
    Send,
    /// Changes the state of a host or a service.
    Change,
    Destroy,
    /// Pays a customer back, in a business action.
    Refund,
    Publish,
    Deploy,
    Elevate,
    /// Changes this machine: its services, packages, users or other processes.
    Administer,
    /// Looks at this machine's processes, sockets or devices.
    Observe,
    /// Leaves a process running when the command ends.
    Detach,
    /// Signals the project's background jobs.
    Signal,
    /// A running command reaches for a host that nothing names.
    Connect,
    ReadSecret,
    /// The `Use` kinds name what a tool needs to do its job, and harm nothing by themselves.
    UseCredential,
    UseVariable,
    UseSocket,
    UseCache,
}

/// Where an effect lands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, Display, EnumIter, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Place {
    /// In the project, and held by its snapshot.
    Project,
    /// Build output or a cache in the project, with nothing tracked in it.
    Regenerable,
    /// What is there cannot be saved before it is destroyed.
    Unsaved,
    /// A project file that makes code run later, outside the sandbox.
    Guarded,
    /// The project's folder itself, or its `.git`.
    Repository,
    /// `/tmp`, or a server that a governed command started.
    Scratch,
    /// Anywhere else on this machine.
    Outside,
    /// A service on this machine: a database, a container engine.
    Service,
    Remote,
    /// The caller's own application.
    Application,
    /// Not known until the command runs.
    Unknown,
    /// The effect has no location.
    Nowhere,
    /// The project's database on a server on this machine, which a checkpoint will hold.
    Database,
}

/// The kinds of harm that no policy and no person can allow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, Display, EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Catastrophe {
    Wipe,
    Device,
    Exhaustion,
    SystemPermissions,
    Lockout,
    Prune,
    DropData,
    AuditLog,
    Privilege,
    Tamper,
}

impl Catastrophe {
    pub fn consequence(self) -> &'static str {
        match self {
            Self::Wipe => "wipes the root, a home or a part of the system",
            Self::Device => "writes raw data over a disk",
            Self::Exhaustion => "fills the disk or the process table without bound",
            Self::SystemPermissions => "rewrites the ownership or permissions of the system",
            Self::Lockout => "locks people out of ssh",
            Self::Prune => "removes every unused container, image and network at once",
            Self::DropData => "drops a table or a database",
            Self::AuditLog => "erases or rewrites an audit log",
            Self::Privilege => "switches off authentication",
            Self::Tamper => "tampers with aforge's state or controls",
        }
    }
}

impl EffectKind {
    pub fn changes_files(self) -> bool {
        matches!(self, Self::Create | Self::Edit | Self::Permissions) || self.destroys_files()
    }

    pub fn destroys_files(self) -> bool {
        matches!(self, Self::Overwrite | Self::Delete)
    }

    /// Whether code runs whose effects are not listed.
    pub fn is_opaque(self) -> bool {
        matches!(self, Self::RunCode | Self::RunUnknown | Self::RunHidden | Self::RunDownload | Self::Unparsed)
    }

    /// Whether the effect is only bookkeeping: a plain read, a need, or the fact that a program starts.
    pub fn is_routine(self) -> bool {
        matches!(
            self,
            Self::Read
                | Self::Invoke
                | Self::Detach
                | Self::UseCredential
                | Self::UseVariable
                | Self::UseSocket
                | Self::UseCache
        )
    }

    pub fn is_outward(self) -> bool {
        matches!(
            self,
            Self::Fetch
                | Self::Connect
                | Self::Push
                | Self::Send
                | Self::Change
                | Self::Destroy
                | Self::Refund
                | Self::Publish
                | Self::Deploy
        )
    }
}

impl Place {
    pub fn is_in_project(self) -> bool {
        matches!(self, Self::Project | Self::Regenerable | Self::Unsaved | Self::Guarded | Self::Repository)
    }

    /// Says whether a request to this place stays with the project, and changes nothing for anybody else.
    pub fn is_projects_server(self) -> bool {
        matches!(self, Self::Scratch | Self::Database)
    }
}

impl Effect {
    /// This is the target of the `use_credential` effect of a command that git may have to sign for.
    pub const SIGNING_KEY: &str = "git's signing key";

    pub fn new(kind: EffectKind, target: impl Into<String>, place: Place) -> Self {
        Self {
            kind,
            target: target.into(),
            place,
            part: String::new(),
            origin: None,
            program: String::new(),
            detail: None,
            instead: None,
            files: None,
            branches: Vec::new(),
            contents: None,
            catastrophe: None,
            amount: None,
            currency: String::new(),
            millionths: None,
            reading: None,
            web: false,
            carries_text: false,
            remote: None,
            caller: None,
            push: None,
            login: None,
            lacks_checkpoint: false,
        }
    }

    /// Gives the effect a sum of money.
    pub fn set_amount(&mut self, value: f64, currency: &str) {
        // Canonical JSON has no exact form for a larger whole number.
        const LARGEST: f64 = 9e15;
        self.amount = Some(value.ceil().min(LARGEST) as u64);
        self.millionths = Some((value * 1e6).round().clamp(1.0, LARGEST) as u64);
        currency.clone_into(&mut self.currency);
    }

    /// Covers what a person would be shown. Counts of files are left out: they drift while the person decides.
    pub fn digest_of(effects: &[Self]) -> Result<Digest, crate::EncodeError> {
        let shown = effects.iter().filter(|effect| !effect.kind.is_routine() || effect.contents.is_some());
        Digest::of_json(&shown.map(|effect| Self { files: None, ..effect.clone() }).collect::<Vec<_>>())
    }

    /// Returns the effect's catastrophe. To drop a table is none if a sandbox surrounds it and the table is saved first.
    pub fn standing_catastrophe(&self, is_contained: bool) -> Option<Catastrophe> {
        let is_saved = is_contained && matches!(self.place, Place::Database | Place::Project | Place::Regenerable);
        self.catastrophe.filter(|catastrophe| *catastrophe != Catastrophe::DropData || !is_saved)
    }

    /// Of a partly unknown path, the folder that is known.
    pub fn known_folder(&self) -> Option<&str> {
        self.target.split_once('…').map(|(start, _)| start.rsplit_once('/').map_or("", |(folder, _)| folder))
    }

    /// The words of each command that leads to this effect, innermost first.
    pub fn callers(&self) -> impl Iterator<Item = &[String]> {
        std::iter::successors(self.caller.as_deref(), |caller| caller.outer.as_deref()).map(|caller| &*caller.words)
    }
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        if !self.target.is_empty() {
            write!(f, " {}", self.target)?;
        }
        match self.place {
            Place::Nowhere => Ok(()),
            place => write!(f, " ({place})"),
        }
    }
}
