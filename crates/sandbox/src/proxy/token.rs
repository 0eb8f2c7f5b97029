//! Adds a lent token to a request, and blots it out of the answer, since some servers repeat what they are sent.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use aforge_core::{Credential, TokenSource};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use hyper::HeaderMap;
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderName, HeaderValue};

pub(super) struct Token {
    header: HeaderName,
    value: HeaderValue,
    /// The token itself, and the form in which it is sent.
    spellings: Vec<Vec<u8>>,
}

impl Token {
    pub(super) fn load(credential: &Credential) -> Result<Self, String> {
        let (text, place) = match &credential.source {
            TokenSource::Variable(name) => (std::env::var(name).ok(), format!("the variable {name}")),
            TokenSource::File(path) => (std::fs::read_to_string(path).ok(), path.display().to_string()),
        };
        let unusable = || format!("its token was not added, since {place} does not hold one line of text");
        let token = text.as_deref().map(|text| text.trim_start_matches('\u{feff}').trim());
        let token = token.filter(|token| !token.is_empty()).ok_or_else(unusable)?;
        let (scheme, sent) = match (&credential.header, &credential.user) {
            (Some(_), _) => ("", token.to_owned()),
            (_, Some(user)) => ("Basic ", BASE64_STANDARD.encode(format!("{user}:{token}"))),
            _ => ("Bearer ", token.to_owned()),
        };
        let header =
            credential.header.as_ref().map_or(Ok(AUTHORIZATION), |name| name.parse()).map_err(|_| unusable())?;
        let value = format!("{scheme}{sent}").try_into().map_err(|_| unusable())?;
        Ok(Self { header, value, spellings: vec![sent.into_bytes(), token.into()] })
    }

    pub(super) fn add_to(&self, headers: &mut HeaderMap) {
        headers.insert(&self.header, self.value.clone());
        // A compressed answer could not be searched.
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }

    pub(super) fn redact_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            let mut bytes = value.as_bytes().to_vec();
            self.redact(&mut bytes);
            *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static(""));
        }
    }

    /// Keeps the length. Returns how many bytes at the end could be the start of a spelling.
    fn redact(&self, bytes: &mut [u8]) -> usize {
        let mut undecided = 0;
        for spelling in &self.spellings {
            let found: Vec<usize> = memchr::memmem::find_iter(bytes, spelling).collect();
            found
                .into_iter()
                .for_each(|at| bytes.iter_mut().skip(at).take(spelling.len()).for_each(|byte| *byte = b'*'));
            let starts = (1..spelling.len()).rev().filter_map(|length| spelling.get(..length));
            undecided = starts.into_iter().find(|start| bytes.ends_with(start)).map_or(0, <[u8]>::len).max(undecided);
        }
        undecided
    }
}

pub(super) struct RedactingBody {
    pub body: Option<Incoming>,
    pub token: Token,
    pub held_back: Vec<u8>,
}

impl Body for RedactingBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        let Some(body) = &mut this.body else { return Poll::Ready(None) };
        let undecided = match ready!(Pin::new(body).poll_frame(context)).transpose()? {
            Some(frame) => {
                this.held_back.extend(frame.into_data().unwrap_or_default());
                this.token.redact(&mut this.held_back)
            }
            None => this.body.take().map_or(0, |_| 0),
        };
        let decided: Vec<u8> = this.held_back.drain(..this.held_back.len() - undecided).collect();
        Poll::Ready(Some(Ok(Frame::data(decided.into()))))
    }
}
