//! A witness's routes: C2SP's `add-checkpoint`, and the last checkpoint that it cosigned for a ledger.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};

use aforge_vault::{Unwitnessed, Witness};
use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::Path;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use jiff::Timestamp;

use super::{Listener, TIMEOUT};
use crate::ApiError;

const MAX_REQUEST_BYTES: usize = 16 << 10;

/// `on_alarm` hears of each signed checkpoint that contradicts an earlier one, with that checkpoint as the evidence.
pub fn serve_witness(
    witness: Witness,
    address: SocketAddr,
    on_ready: impl FnOnce(&str),
    on_alarm: fn(&str, &str),
) -> Result<(), ApiError> {
    let witness = Arc::new(Mutex::new(witness));
    let adding = witness.clone();
    let add = async move |body: Body| {
        let body = tokio::time::timeout(TIMEOUT, to_bytes(body, MAX_REQUEST_BYTES)).await.ok().and_then(Result::ok);
        let added = adding
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .add_checkpoint(&body.unwrap_or_default(), Timestamp::now());
        added.map_err(|refusal| refused(&refusal, on_alarm))
    };
    let latest = async move |Path(origin): Path<String>| {
        let latest = witness.lock().unwrap_or_else(PoisonError::into_inner).latest(&origin)?;
        latest
            .map(|head| head.to_string())
            .ok_or(ApiError::NotFound("no checkpoint of that ledger has been cosigned".to_owned()))
    };
    let router = Router::new().route("/add-checkpoint", post(add)).route("/latest/{*origin}", get(latest));
    crate::run(async {
        let listener = Listener::bind(address, None).await?;
        on_ready(&listener.url()?);
        listener.serve(router, &Default::default(), async {}).await
    })
}

fn refused(refusal: &Unwitnessed, on_alarm: fn(&str, &str)) -> Response {
    let size = |latest: &u64| {
        (StatusCode::CONFLICT, [(CONTENT_TYPE, "text/x.tlog.size")], format!("{latest}\n")).into_response()
    };
    let status = match refusal {
        Unwitnessed::Malformed => StatusCode::BAD_REQUEST,
        Unwitnessed::UnknownLedger => StatusCode::NOT_FOUND,
        Unwitnessed::UnknownSigner => StatusCode::FORBIDDEN,
        Unwitnessed::Vault(_) => StatusCode::INTERNAL_SERVER_ERROR,
        Unwitnessed::OtherSize { latest, offered } => {
            if offered.size < *latest {
                let what = format!(
                    "{} with {} entries, after {latest}: a rollback, or an old request",
                    offered.origin, offered.size
                );
                on_alarm(&what, &offered.to_string());
            }
            return size(latest);
        }
        Unwitnessed::Fork { latest, offered } => {
            on_alarm(&refusal.to_string(), &offered.to_string());
            if offered.size == *latest {
                return size(latest);
            }
            StatusCode::UNPROCESSABLE_ENTITY
        }
    };
    (status, format!("{refusal}\n")).into_response()
}
