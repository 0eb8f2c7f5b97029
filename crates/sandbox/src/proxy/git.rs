//! Tells git's requests from others, and has the broker rule on them and log in for them.

use std::io::Seek;
use std::sync::Arc;

use hyper::header::CONTENT_ENCODING;
use hyper::{Method, Request};

use super::outbound::SpooledBody;
use super::upstream::UpstreamError;
use crate::broker::{Door, read_updates};

const PUSH_ENDING: &str = "/git-receive-pack";
const LFS_PART: &str = "/info/lfs/";

/// A request of git's, in a run whose broker may log in for it.
pub(super) struct GitRequest {
    door: Arc<Door>,
    /// This is the repository's address.
    address: String,
    pushes: bool,
    /// Whether this is Git LFS, whose first request has a body and so cannot be sent twice.
    pub is_lfs: bool,
}

impl GitRequest {
    /// `origin` is the scheme and the host, with no default port.
    pub(super) fn of<B>(request: &Request<B>, origin: &str, door: Option<&Arc<Door>>) -> Option<Self> {
        let (door, path) = (door?, request.uri().path());
        // A server might take such a path for another repository's.
        if path.contains("..") || path.contains("//") || path.replace("%20", "").contains('%') {
            return None;
        }
        let (method, query) = (request.method(), request.uri().query());
        let (repository, pushes) = match (path.split_once(LFS_PART), query) {
            (Some((repository, rest)), _) => (repository, method != Method::GET && rest != "objects/batch"),
            (None, Some("service=git-upload-pack")) if method == Method::GET => {
                (path.strip_suffix("/info/refs")?, false)
            }
            (None, Some("service=git-receive-pack")) if method == Method::GET => {
                (path.strip_suffix("/info/refs")?, true)
            }
            (None, None) if method == Method::POST && path.ends_with(PUSH_ENDING) => {
                (path.strip_suffix(PUSH_ENDING)?, true)
            }
            (None, None) if method == Method::POST => (path.strip_suffix("/git-upload-pack")?, false),
            _ => return None,
        };
        let is_lfs = path.contains(LFS_PART);
        let is_plain = !(is_lfs && path.ends_with(PUSH_ENDING));
        (is_plain && (door.is_open(pushes) || door.may_ask)).then(|| Self {
            door: Arc::clone(door),
            address: format!("{origin}{repository}"),
            pushes,
            is_lfs,
        })
    }

    /// Checks a push's remote and its updates. Returns whether the broker answers for the host, so that the request needs no
    /// other right to it. `may_read_host` says whether the run has the right to read there.
    pub(super) async fn permit(
        &self,
        request: &mut Request<SpooledBody>,
        may_read_host: bool,
    ) -> Result<bool, UpstreamError> {
        let is_named = self.door.is_open(self.pushes);
        if !is_named && may_read_host && self.known_login().is_none() {
            return Ok(false);
        }
        let mut updates = Vec::new();
        if request.uri().path().ends_with(PUSH_ENDING) {
            if request.headers().contains_key(CONTENT_ENCODING) {
                return Err(UpstreamError::Refused("a compressed push cannot be read".to_owned()));
            }
            let body = &mut request.body_mut().file;
            updates = read_updates(body, &mut Vec::new()).map_err(|error| UpstreamError::Refused(error.to_string()))?;
            body.rewind()?;
        }
        let pushes = self.pushes;
        self.ask(move |door, address| {
            if is_named && !pushes {
                return Ok(door.is_on_pinned_host(address));
            }
            door.check_remote(address, pushes)?;
            door.check_updates(address, &updates).map(|()| true)
        })
        .await
    }

    /// Says whether the command names this use of git, and the request is for one of the project's remotes.
    pub(super) async fn is_for_own_remote(&self) -> Result<bool, UpstreamError> {
        let pushes = self.pushes;
        self.ask(move |door, address| Ok(door.is_open(pushes) && door.is_pinned(address))).await
    }

    /// Returns the login that an earlier request in this run has needed.
    pub(super) fn known_login(&self) -> Option<String> {
        self.door.known_login(&self.address)
    }

    /// Asks the user's credential helpers for the login.
    pub(super) async fn find_login(&self) -> Result<Option<String>, UpstreamError> {
        let pushes = self.pushes;
        self.ask(move |door, address| door.find_login(address, pushes)).await
    }

    /// The broker may wait for a program or a person, so it is asked on a thread of its own.
    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&Door, &str) -> Result<T, String> + Send + 'static,
    ) -> Result<T, UpstreamError> {
        let (door, address) = (Arc::clone(&self.door), self.address.clone());
        let answer = tokio::task::spawn_blocking(move || question(&door, &address)).await;
        answer.map_err(|error| UpstreamError::Failed(error.to_string()))?.map_err(UpstreamError::Refused)
    }
}
