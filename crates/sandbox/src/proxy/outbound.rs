//! Finds the secrets that a request carries, and puts real values in the place of stand-ins.

use std::collections::BTreeSet;
use std::io::{self, Read, Seek, Write};
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use aforge_core::{Found, STAND_IN_START, Secret, Secrets, host_matches, is_loopback, split_port};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use http_body_util::BodyExt;
use hyper::Request;
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::header::{AUTHORIZATION, HeaderValue, USER_AGENT};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tempfile::SpooledTempFile;

use crate::Jobs;
use crate::broker::Door;
use crate::scanning::each_secret;

const MAX_BODY_IN_MEMORY: usize = 4 << 20;
const MAX_BODY_LEN: u64 = 4 << 30;
const MAX_UNPACKED_LEN: u64 = 1 << 30;
const FRAME_LEN: u64 = 256 * 1024;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// What one run's proxy knows of secrets.
pub struct Outbound {
    /// A request that carries one of these is stopped, unless it goes to that secret's own service.
    pub secrets: Secrets,
    /// The command has stand-ins for these.
    pub stand_ins: Vec<Secret>,
    /// The user's own settings name these package registries, with or without a login.
    pub named_registries: Vec<String>,
    /// The settings list these hosts, so any secret that the command has may go to them.
    pub listed: Vec<String>,
    /// A person has asked for these hosts to be reached without being looked into.
    pub tunnelled: Vec<String>,
    /// These hosts are asked about, whatever the grant says.
    pub doubted: Vec<String>,
    /// Whether every program in the command is one whose effects are known.
    pub is_understood: bool,
    /// No real value goes to a port that one of these jobs has opened.
    pub jobs: Jobs,
    /// A large body waits in this folder while it is searched.
    pub spool: PathBuf,
    /// The broker rules on git's requests, and logs in for them.
    pub door: Option<Arc<Door>>,
    /// Git reaches these hosts only through the broker, so they get no tunnel.
    pub git_hosts: Vec<String>,
    /// The command may only read from these ports on this machine, so its connections to them are led to the proxy.
    pub local_reads: Vec<String>,
    /// Whether the command may start Maven or Gradle, which need the proxy's authority in a form of their own.
    pub uses_java: bool,
    /// Says whether a port on this machine is one that only a direct connection may reach.
    pub is_only_direct: fn(u16) -> bool,
}

/// A request's body, which has been read to its end so that none of it leaves before all of it is searched.
pub(super) struct SpooledBody {
    pub file: SpooledTempFile,
    remaining: u64,
}

impl Outbound {
    pub(super) fn is_listed(&self, host: &str) -> bool {
        self.listed.iter().any(|listed| host_matches(listed, host))
    }

    /// Yields the registries that the user's own settings name.
    pub(super) fn registries(&self) -> impl Iterator<Item = &String> {
        let with_login = self.stand_ins.iter().filter(|secret| secret.is_for_registry).flat_map(|secret| &secret.hosts);
        with_login.chain(&self.named_registries)
    }

    /// Reads the request's body.
    pub(super) async fn spool(&self, request: Request<Incoming>) -> io::Result<Request<SpooledBody>> {
        let (head, mut body) = request.into_parts();
        let mut file = SpooledTempFile::new_in(MAX_BODY_IN_MEMORY, &self.spool);
        let mut remaining = 0;
        while let Some(frame) = body.frame().await {
            let bytes = frame.map_err(io::Error::other)?.into_data().unwrap_or_default();
            remaining += bytes.len() as u64;
            if remaining > MAX_BODY_LEN {
                return Err(io::Error::other(
                    "the request is over the limit of 4 GiB; list the host under network.hosts",
                ));
            }
            file.write_all(&bytes)?;
        }
        file.rewind()?;
        Ok(Request::from_parts(head, SpooledBody { file, remaining }))
    }

    /// Returns the names of the secrets for which a person must be asked, before `request` goes to `host`. With
    /// `is_named`, the request is one that the command's own words call for.
    pub(super) fn needing_approval(
        &self,
        request: &mut Request<SpooledBody>,
        host: &str,
        sends: bool,
        is_named: bool,
    ) -> io::Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        let head = self.head_of(request, is_named);
        for secret in self.stand_ins_in(&head) {
            let is_expected = self.is_understood || is_named || (secret.is_for_registry && !sends);
            if !is_expected || !secret.belongs_to(host) {
                names.insert(secret.name.clone());
            }
        }
        if self.is_listed(host) {
            return Ok(names);
        }
        let mut note = |found: &Found<'_>, _| {
            if !found.may_go_to(host) {
                names.insert(found.name());
            }
        };
        each_secret(&self.secrets, head.as_bytes(), &mut note)?;
        let file = &mut request.body_mut().file;
        each_secret(&self.secrets, &mut *file, &mut note)?;
        file.rewind()?;
        let mut magic = [0; 2];
        if file.read_exact(&mut magic).is_ok() && magic == GZIP_MAGIC {
            file.rewind()?;
            // What cannot be unpacked has been searched as it is.
            let _ =
                each_secret(&self.secrets, flate2::read::MultiGzDecoder::new(&mut *file).take(MAX_UNPACKED_LEN), note);
        }
        file.rewind()?;
        Ok(names)
    }

    /// Returns the address and the headers, as they are and decoded.
    fn head_of<B>(&self, request: &Request<B>, is_named: bool) -> String {
        let address = request.uri().to_string();
        let mut head =
            format!("{} {address}\n{}\n", request.method(), percent_decode_str(&address).decode_utf8_lossy());
        // Git's own credential helper may know a token that belongs to a host of the user's company.
        let is_git = is_from_git(request);
        for (name, value) in request.headers() {
            let text = format!(
                "{name}: {} {}\n",
                String::from_utf8_lossy(value.as_bytes()),
                login_in(value).unwrap_or_default()
            );
            if !((self.is_understood || is_named) && is_git && name == AUTHORIZATION) || text.contains(STAND_IN_START) {
                head.push_str(&text);
            }
        }
        head
    }

    fn stand_ins_in<'a>(&'a self, text: &str) -> Vec<&'a Secret> {
        if !text.contains(STAND_IN_START) {
            return Vec::new();
        }
        self.stand_ins.iter().filter(|secret| text.contains(&secret.stand_in())).collect()
    }

    /// Says whether the request has a stand-in in its address or its headers.
    pub(super) fn has_stand_in<B>(&self, request: &Request<B>) -> bool {
        !self.stand_ins_in(&self.head_of(request, false)).is_empty()
    }

    /// Says whether `host` is a port that a governed command listens on, and so could be anything.
    pub(super) fn is_served_by_job(&self, host: &str) -> bool {
        is_loopback(host) && self.jobs.list().iter().any(|job| job.ports().any(|port| Some(port) == split_port(host).1))
    }

    /// Puts the real values into the address and the headers. Returns each spelling in which one is sent.
    pub(super) fn swap<B>(&self, request: &mut Request<B>) -> io::Result<Vec<Vec<u8>>> {
        let mut sent = Vec::new();
        for secret in self.stand_ins_in(&self.head_of(request, false)) {
            let stand_in = secret.stand_in();
            let in_url = utf8_percent_encode(&secret.value, NON_ALPHANUMERIC).to_string();
            *request.uri_mut() =
                request.uri().to_string().replace(&stand_in, &in_url).parse().map_err(io::Error::other)?;
            for value in request.headers_mut().values_mut() {
                let text = String::from_utf8_lossy(value.as_bytes());
                let swapped = match login_in(value).filter(|login| login.contains(&stand_in)) {
                    Some(login) => {
                        let encoded = BASE64_STANDARD.encode(login.replace(&stand_in, &secret.value));
                        sent.push(encoded.clone().into_bytes());
                        format!("Basic {encoded}")
                    }
                    None if text.contains(&stand_in) => text.replace(&stand_in, &secret.value),
                    None => continue,
                };
                *value = swapped.try_into().map_err(io::Error::other)?;
            }
            // Blotting out a short value would spoil whatever else has the same letters.
            if aforge_core::may_be_secret(&secret.value) {
                sent.extend([secret.value.clone().into_bytes(), in_url.into_bytes()]);
            }
        }
        Ok(sent)
    }
}

/// Says whether a request names git as its sender, which any program can do.
pub(super) fn is_from_git<B>(request: &Request<B>) -> bool {
    request.headers().get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"git/"))
}

/// Returns the user and the password in a header of basic authentication.
fn login_in(value: &HeaderValue) -> Option<String> {
    let (scheme, encoded) = value.to_str().ok()?.split_once(' ')?;
    let decoded = BASE64_STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    String::from_utf8(decoded).ok()
}

impl SpooledBody {
    /// Returns the body of a request that has none.
    pub(super) fn empty() -> Self {
        Self { file: SpooledTempFile::new(0), remaining: 0 }
    }

    /// Says whether no byte is left to send.
    pub(super) fn is_empty(&self) -> bool {
        self.remaining == 0
    }
}

impl Body for SpooledBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let body = self.get_mut();
        let mut bytes = Vec::new();
        Poll::Ready(match Read::take(&mut body.file, FRAME_LEN).read_to_end(&mut bytes) {
            Ok(0) => None,
            Ok(length) => {
                body.remaining = body.remaining.saturating_sub(length as u64);
                Some(Ok(Frame::data(bytes.into())))
            }
            Err(error) => Some(Err(error)),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.remaining == 0
    }
}
