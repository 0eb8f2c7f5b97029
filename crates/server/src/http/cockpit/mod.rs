//! The cockpit's page, and signing in to it.
//!
//! A session is a bearer token that the page keeps for its own origin. There is no cookie: a browser would send one to
//! every port of this machine, an agent's dev server included, and would let another site's form use it.

pub(super) mod runs;
pub(super) mod sessions;
pub(crate) mod sign_in;
pub(super) mod views;

use std::sync::Arc;

use axum::body::Bytes;
use axum::http::HeaderName;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::json;

use crate::{ApiError, Server};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";
const SESSION_PATH: &str = "/cockpit/session";
const HTML: &str = "text/html; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 20] = [
    ("/cockpit", HTML, include_str!("page/page.html")),
    ("/cockpit/page.css", "text/css; charset=utf-8", include_str!("page/page.css")),
    ("/cockpit/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
    ("/cockpit/page.js", SCRIPT, include_str!("page/page.js")),
    ("/cockpit/api.js", SCRIPT, include_str!("page/api.js")),
    ("/cockpit/dom.js", SCRIPT, include_str!("page/dom.js")),
    ("/cockpit/address.js", SCRIPT, include_str!("page/address.js")),
    ("/cockpit/tickets.js", SCRIPT, include_str!("page/tickets.js")),
    ("/cockpit/alerts.js", SCRIPT, include_str!("page/alerts.js")),
    ("/cockpit/rows.js", SCRIPT, include_str!("page/rows.js")),
    ("/cockpit/timeline.js", SCRIPT, include_str!("page/timeline.js")),
    ("/cockpit/charts.js", SCRIPT, include_str!("page/charts.js")),
    ("/cockpit/federation.js", SCRIPT, include_str!("page/federation.js")),
    ("/cockpit/changes.js", SCRIPT, include_str!("page/changes.js")),
    ("/cockpit/undo.js", SCRIPT, include_str!("page/undo.js")),
    ("/cockpit/sessions.js", SCRIPT, include_str!("page/sessions.js")),
    ("/cockpit/session.js", SCRIPT, include_str!("page/session.js")),
    ("/cockpit/permissions.js", SCRIPT, include_str!("page/permissions.js")),
    ("/cockpit/sign-in.js", SCRIPT, include_str!("page/sign-in.js")),
    ("/cockpit/tools.js", SCRIPT, include_str!("page/tools.js")),
];

/// Whether a path is one of those that come before signing in. They show nothing of the vault.
pub(super) fn is_front_door(path: &str) -> bool {
    ["/", SESSION_PATH].contains(&path) || FILES.iter().any(|(own, ..)| *own == path)
}

pub(super) fn router(server: &Arc<Server>) -> Router {
    let server = server.clone();
    let sign_in = async move |code: Bytes| {
        let is_good = std::str::from_utf8(&code)
            .is_ok_and(|code| crate::http::cockpit::sign_in::take_sign_in(&server.tools.engine, code));
        let refusal = ApiError::Unauthorized(
            "that link has been used, or is over two minutes old; run `aforge open` again".to_owned(),
        );
        let token = is_good.then(|| server.keys.admit_person()).ok_or(refusal)??;
        Ok::<_, ApiError>(([(CACHE_CONTROL, "no-store")], Json(json!({"token": token}))))
    };
    let router = Router::new().route(SESSION_PATH, post(sign_in)).route("/", get(Redirect::temporary("/cockpit")));
    FILES.into_iter().fold(router, |router, (path, kind, text)| router.route(path, get((headers_for(kind), text))))
}

/// Returns the page that browses the tools.
pub(super) fn tools_page() -> Response {
    (headers_for(HTML), include_str!("page/tools.html")).into_response()
}

fn headers_for(kind: &'static str) -> [(HeaderName, &'static str); 5] {
    [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        (CACHE_CONTROL, "no-store"),
    ]
}
