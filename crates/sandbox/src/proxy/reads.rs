//! Tells the requests that only read from a host from those that could send it data.

use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue, UPGRADE};
use hyper::{Method, Request};

/// Each pair is the end of a path and the content type with which git fetches from it.
const GIT_READS: [(&str, &str); 2] = [
    ("/git-upload-pack", "application/x-git-upload-pack-request"),
    ("/info/lfs/objects/batch", "application/vnd.git-lfs+json"),
];
/// npm, pnpm, Yarn and Composer ask at these paths what is known against their packages.
const AUDITS: [&str; 4] = [
    "/-/npm/v1/security/advisories/bulk",
    "/-/npm/v1/security/audits/quick",
    "/-/npm/v1/security/audits",
    "/api/security-advisories/",
];

/// Returns whether the right to read from the host is enough for `request`. The user's own registry may lie under any
/// path of its host.
pub(super) fn only_reads(request: &Request<Incoming>, is_own_registry: bool) -> bool {
    match *request.method() {
        Method::GET | Method::HEAD | Method::OPTIONS => {
            // Cargo offers HTTP/2 this way, and does without it.
            request.body().is_end_stream()
                && request.headers().get_all(UPGRADE).iter().all(|protocol| protocol == "h2c")
        }
        Method::POST => is_reading_post(request, is_own_registry),
        _ => false,
    }
}

/// Git fetches, and package managers audit, with a POST.
fn is_reading_post(request: &Request<Incoming>, is_own_registry: bool) -> bool {
    if request.uri().query().is_some() {
        return false;
    }
    let path = request.uri().path();
    if AUDITS.iter().any(|audit| path == *audit || (is_own_registry && path.ends_with(audit))) {
        return true;
    }
    let content_type = request.headers().get(CONTENT_TYPE).map(HeaderValue::as_bytes).unwrap_or_default();
    GIT_READS.iter().any(|(ending, wanted)| path.ends_with(ending) && content_type.starts_with(wanted.as_bytes()))
}
