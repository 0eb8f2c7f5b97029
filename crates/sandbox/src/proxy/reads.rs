//! Tells the requests that only read from a host from those that could send it data.

use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue, UPGRADE};
use hyper::{Method, Request};

/// Each pair is the end of a path and the content type with which git fetches from it.
const GIT_READS: [(&str, &str); 2] = [
    ("/git-upload-pack", "application/x-git-upload-pack-request"),
    ("/info/lfs/objects/batch", "application/vnd.git-lfs+json"),
];
const NPM_AUDITS: [&str; 2] = ["/-/npm/v1/security/advisories/bulk", "/-/npm/v1/security/audits/quick"];

/// Returns whether the right to read from the host is enough for `request`.
pub(super) fn only_reads(request: &Request<Incoming>) -> bool {
    match *request.method() {
        Method::GET | Method::HEAD | Method::OPTIONS => {
            request.body().is_end_stream() && !request.headers().contains_key(UPGRADE)
        }
        Method::POST => is_reading_post(request),
        _ => false,
    }
}

/// Git fetches, and npm audits, with a POST.
fn is_reading_post(request: &Request<Incoming>) -> bool {
    if request.uri().query().is_some() {
        return false;
    }
    let path = request.uri().path();
    if NPM_AUDITS.contains(&path) {
        return true;
    }
    let content_type = request.headers().get(CONTENT_TYPE).map(HeaderValue::as_bytes).unwrap_or_default();
    GIT_READS.iter().any(|(ending, wanted)| path.ends_with(ending) && content_type.starts_with(wanted.as_bytes()))
}
