//! Adds a token to a request, and redacts it from the response, since some servers repeat what they are sent.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use aforge_core::{Credential, TokenSource};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use hyper::HeaderMap;
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::header::{AUTHORIZATION, HeaderName, HeaderValue};

/// Holds a secret that the proxy adds to requests, and that the command never sees.
pub(super) struct Token {
    header: HeaderName,
    value: HeaderValue,
    /// Both the form in which the token is sent and the token itself are redacted.
    pub spellings: Vec<Vec<u8>>,
}

/// Holds the spellings of the secrets that a request carried, and that its response must not.
pub(super) struct Redaction(pub Vec<Vec<u8>>);

impl Token {
    /// Reads the token from its variable or file. The error is a reason to show to the user, and holds no secret.
    pub(super) fn load(credential: &Credential) -> Result<Self, String> {
        let Some(text) = read_source(&credential.source) else {
            return Err(unusable(&credential.source));
        };
        let token = text.trim_start_matches('\u{feff}').trim();
        if token.is_empty() {
            return Err(unusable(&credential.source));
        }
        let mut header = AUTHORIZATION;
        let mut sent = token.to_owned();
        let value = if let Some(name) = &credential.header {
            header = name.parse().map_err(|_| unusable(&credential.source))?;
            sent.clone()
        } else if let Some(user) = &credential.user {
            sent = BASE64_STANDARD.encode(format!("{user}:{token}"));
            format!("Basic {sent}")
        } else {
            format!("Bearer {sent}")
        };
        let value = value.try_into().map_err(|_| unusable(&credential.source))?;
        Ok(Self { header, value, spellings: vec![sent.into_bytes(), token.into()] })
    }

    /// Puts the token into a request's headers.
    pub(super) fn add_to(&self, headers: &mut HeaderMap) {
        headers.insert(&self.header, self.value.clone());
    }
}

impl Redaction {
    /// Overwrites the token with asterisks wherever it appears in a response's headers.
    pub(super) fn redact_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            let mut bytes = value.as_bytes().to_vec();
            self.redact(&mut bytes);
            *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static(""));
        }
    }

    /// Overwrites the token with as many asterisks. Returns how many bytes at the end could be the start of a spelling.
    fn redact(&self, bytes: &mut [u8]) -> usize {
        let mut undecided = 0;
        for spelling in &self.0 {
            let found: Vec<usize> = memchr::memmem::find_iter(bytes, spelling).collect();
            for start in found {
                for byte in bytes.iter_mut().skip(start).take(spelling.len()) {
                    *byte = b'*';
                }
            }
            undecided = undecided.max(partial_match_len(bytes, spelling));
        }
        undecided
    }
}

fn read_source(source: &TokenSource) -> Option<String> {
    match source {
        TokenSource::Variable(name) => std::env::var(name).ok(),
        TokenSource::File(path) => std::fs::read_to_string(path).ok(),
    }
}

fn unusable(source: &TokenSource) -> String {
    let place = match source {
        TokenSource::Variable(name) => format!("the variable {name}"),
        TokenSource::File(path) => path.display().to_string(),
    };
    format!("its token was not added, since {place} does not hold one line of text")
}

/// Returns the length of the longest start of `spelling`, short of the whole, with which `bytes` ends.
fn partial_match_len(bytes: &[u8], spelling: &[u8]) -> usize {
    for length in (1..spelling.len()).rev() {
        if let Some(start) = spelling.get(..length)
            && bytes.ends_with(start)
        {
            return length;
        }
    }
    0
}

/// Passes a response's body on with the token redacted, even where the token is split between two frames.
pub(super) struct RedactingBody {
    /// This becomes `None` when the body has ended.
    body: Option<Incoming>,
    redaction: Redaction,
    /// These bytes could be the start of the token, so they wait for the next frame.
    held_back: Vec<u8>,
}

impl RedactingBody {
    /// Wraps the body of the response to a request that carried a secret.
    pub(super) fn new(body: Incoming, redaction: Redaction) -> Self {
        Self { body: Some(body), redaction, held_back: Vec::new() }
    }
}

impl Body for RedactingBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        let Some(body) = &mut this.body else { return Poll::Ready(None) };
        let undecided = match ready!(Pin::new(body).poll_frame(context)) {
            Some(Ok(frame)) => {
                this.held_back.extend(frame.into_data().unwrap_or_default());
                this.redaction.redact(&mut this.held_back)
            }
            Some(Err(error)) => return Poll::Ready(Some(Err(error))),
            None => {
                this.body = None;
                0
            }
        };
        let decided_len = this.held_back.len().saturating_sub(undecided);
        let decided: Vec<u8> = this.held_back.drain(..decided_len).collect();
        Poll::Ready(Some(Ok(Frame::data(decided.into()))))
    }
}
