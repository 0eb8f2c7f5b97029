//! What a shim and the broker say to each other. Each connection carries one request.

use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::RefUpdate;

/// What a shim asks of the broker.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// The objects of a push follow, as `git cat-file --batch` gives them.
    Objects,
    /// Git is about to ask a remote for these updates. `repository` is the git folder that has the commits.
    Updates {
        remote: String,
        repository: PathBuf,
        updates: Vec<RefUpdate>,
    },
    /// Git wants to talk to a remote over ssh. If the broker allows that, git's bytes follow.
    Ssh(SshSession),
    /// Git wants to push to a remote on this disk. If the broker allows that, git's bytes follow.
    Receive {
        remote: PathBuf,
        repository: PathBuf,
    },
    Sign(Signing),
    Verify(Verifying),
}

/// One use of ssh by git.
#[derive(Serialize, Deserialize)]
pub(super) struct SshSession {
    /// This is `user@host`, or the host alone.
    pub destination: String,
    pub port: Option<u16>,
    /// This is the program at the other end, such as `git-upload-pack`.
    pub service: String,
    pub path: String,
    /// This is whether Git LFS wants to upload.
    pub uploads: bool,
    pub wants_version_2: bool,
    pub repository: PathBuf,
    /// Git would have run this command without the shim.
    pub own_command: String,
}

/// One signature that git wants.
#[derive(Serialize, Deserialize)]
pub(super) struct Signing {
    /// This is git's `gpg.format`.
    pub format: String,
    /// This is a key's name, or for ssh its file.
    pub key: String,
    pub is_key_in_agent: bool,
    pub payload: Vec<u8>,
    /// This is the `GNUPGHOME` of the git that asks.
    pub keyring: Option<OsString>,
}

/// One GPG or X.509 signature that git wants checked.
#[derive(Serialize, Deserialize)]
pub(super) struct Verifying {
    pub format: String,
    pub signature: Vec<u8>,
    pub payload: Vec<u8>,
    pub keyring: Option<OsString>,
}

/// What the broker says to a shim.
#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Allowed,
    Refused(String),
    /// The broker will not do this, for this reason, and the shim may try for itself inside the sandbox.
    Declined(String),
    Output(Vec<u8>),
    Errors(Vec<u8>),
    Exited(i32),
}
