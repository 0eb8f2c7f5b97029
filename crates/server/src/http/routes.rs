//! The one table of routes. The router, the check of each caller's right and the OpenAPI document all come from it.

use std::collections::HashMap;
use std::sync::Arc;

use aforge_core::is_loopback;
use aforge_tools::{Call, Caller, Schema, schema_of};
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Query, RawPathParams};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on};
use axum::{Extension, Json, Router, middleware};
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use serde_json::{Value, json};
use strum::Display;

use super::cockpit::{self, runs, sessions, views};
use super::describing::{contract, guide, openapi};
use super::guard::{self, Guard, MAX_BODY_BYTES};
use super::{Listening, calls, events, oversight, status};
use crate::mcp::Mcp;
use crate::reply::merged;
use crate::{ApiError, Server, a2a, jobs};

pub(super) const CARD_PATH: &str = "/.well-known/agent-card.json";

pub(super) const METRICS_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) struct Asked {
    /// The one parameter in the path, if the route has any.
    pub id: String,
    /// The body, or for a GET the query.
    pub input: Value,
}

#[derive(Clone, Copy, PartialEq, Eq, Display)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Right {
    Anyone,
    /// Whatever the tool that is called takes.
    ByTool,
    Key,
    Act,
    Oversee,
}

#[derive(Clone, Copy)]
pub(super) enum Handler {
    Quick(fn(&Server) -> Value),
    Blocking(fn(&Call, Asked) -> Result<Value, ApiError>),
    Ready,
    Tool,
    Execute,
    Evaluate,
    Refer,
    Member,
    Metrics,
    Guide,
    Tools,
    Components,
    Events,
    Probe,
    Route,
    AgentCard,
    A2a,
    Task,
    CancelTask,
}

#[derive(Clone, Copy)]
pub(super) struct Route {
    pub method: &'static str,
    pub path: &'static str,
    pub right: Right,
    pub handler: Handler,
    pub summary: &'static str,
    pub input: Option<fn() -> Schema>,
}

const fn get(path: &'static str, right: Right, handler: Handler, summary: &'static str) -> Route {
    Route { method: "get", path, right, handler, summary, input: None }
}

pub(super) const fn post(
    path: &'static str,
    right: Right,
    handler: Handler,
    summary: &'static str,
    body: fn() -> Schema,
) -> Route {
    Route { method: "post", input: Some(body), ..get(path, right, handler, summary) }
}

const fn listing(
    path: &'static str,
    list: fn(&Call, Asked) -> Result<Value, ApiError>,
    summary: &'static str,
) -> Route {
    Route { input: Some(schema_of::<oversight::Filter>), ..get(path, Right::Oversee, Handler::Blocking(list), summary) }
}

#[rustfmt::skip]
pub(super) const ROUTES: [Route; 50] = {
    use Handler::{A2a, Blocking, CancelTask, AgentCard, Evaluate, Execute, Probe, Quick, Ready, Refer, Task, Tool, Tools};
    use Right::{Act, Anyone, ByTool, Key, Oversee};
    [
        get("/health", Anyone, Quick(status::health), "Whether the server is up"),
        get("/ready", Anyone, Ready, "Tries the judge, the sandbox and the vault"),
        get("/metrics", Anyone, Handler::Metrics, "Metrics for Prometheus"),
        get("/tools", Anyone, Tools, "aforge's own tools and the federated ones, with their schemas; a browser gets a page"),
        post("/dry-run", ByTool, Blocking(calls::dry_run), "The ruling that a call of a tool would get", schema_of::<calls::Execution>),
        get("/events", Key, Handler::Events, "Streams the ledger's new entries that the caller may read"),
        get("/api/federation-probe", Anyone, Probe, "Asks each federated server how it is"),
        post("/route", Anyone, Handler::Route, "Ranks the federated tools for a request", schema_of::<calls::Routing>),
        get(CARD_PATH, Anyone, AgentCard, "The A2A agent card"),
        post("/a2a", Key, A2a, "A2A 1.0, as JSON-RPC", schema_of::<Schema>),
        get("/a2a/tasks/{id}", Key, Task, "One A2A task"),
        post("/a2a/tasks/{id}/cancel", Key, CancelTask, "Cancels an A2A task", schema_of::<Schema>),
        get("/jobs", Key, Blocking(|call, _| jobs::list(call, None)), "Background commands, and the newest plans"),
        get("/jobs/queue", Key, Blocking(|call, _| jobs::list(call, Some("PENDING"))), "The plans that are held"),
        get("/jobs/running", Key, Blocking(|call, _| jobs::list(call, Some("RUNNING"))), "The jobs that are running"),
        get("/jobs/metrics", Key, Blocking(|call, _| jobs::metrics(call)), "How many jobs have each status"),
        get("/jobs/{id}", Key, Blocking(|call, asked| jobs::one(call, &asked.id)), "One job, with a plan's steps"),
        post("/jobs/{id}/cancel", Key, Blocking(|call, asked| jobs::cancel(call, &asked.id)), "Stops a job", schema_of::<Schema>),
        get("/components", Anyone, Handler::Components, "The parts, and how they connect"),
        get("/api/constitution", Anyone, Quick(status::constitution), "The thirteen floors"),
        get("/contract", Anyone, Quick(contract), "The version of this API, its tools and its routes"),
        get("/llms.txt", Anyone, Handler::Guide, "The tools, described for a language model"),
        get("/openapi.json", Anyone, Quick(openapi), "This document"),
        post("/tools/{name}", ByTool, Tool, "Calls a tool with its arguments", schema_of::<Schema>),
        post("/execute", Act, Execute, "Calls a tool; a hold or a denial is 423", schema_of::<calls::Execution>),
        post("/governance/evaluate", ByTool, Evaluate, "Rules on what the caller will do itself", schema_of::<calls::EvaluationRequest>),
        post("/judge/referrals", Act, Refer, "Rules for a forge in another process", schema_of::<Schema>),
        post("/team/{call}", Act, Handler::Member, "Serves a laptop or a worker that has joined", schema_of::<Schema>),
        listing("/operator/approvals", oversight::tickets, "Tickets, newest first"),
        listing("/human-expert/tickets", oversight::tickets, "Tickets, newest first"),
        get("/approval/pending", Oversee, Blocking(oversight::pending), "The tickets that wait for a person"),
        get("/operator/approvals/{id}", Oversee, Blocking(oversight::ticket), "One ticket"),
        get("/human-expert/tickets/{id}", Oversee, Blocking(oversight::ticket), "One ticket"),
        post("/human-expert/decision", Oversee, Blocking(oversight::decide), "Answers a ticket", schema_of::<oversight::Choice>),
        post("/approval/{id}/resolve", Oversee, Blocking(oversight::decide), "Answers a ticket", schema_of::<oversight::Choice>),
        listing("/operator/vault", oversight::records, "Receipts, newest first"),
        get("/operator/vault/{id}", Oversee, Blocking(oversight::record), "One receipt"),
        Route { input: Some(schema_of::<views::Known>), ..get("/operator/overview", Oversee, Blocking(views::overview), "The open tickets with their previews, and the halt") },
        Route { input: Some(schema_of::<views::Wanted>), ..get("/operator/timeline", Oversee, Blocking(views::timeline), "A page of receipts in words, newest first") },
        get("/operator/drift", Oversee, Quick(status::drift), "The digests of the program and the policy, against the disk and the other servers"),
        Route { input: Some(schema_of::<views::Wanted>), ..get("/operator/charts", Oversee, Blocking(views::charts), "Counts and times, over the newest 500 rows of the timeline") },
        get("/operator/leases", Oversee, Blocking(views::leases), "The approvals that last"),
        Route { input: Some(schema_of::<sessions::Page>), ..get("/operator/sessions", Oversee, Blocking(sessions::list), "A page of sessions, newest first") },
        get("/operator/sessions/{id}", Oversee, Blocking(sessions::review), "What happened in a session"),
        Route { input: Some(schema_of::<runs::Part>), ..get("/operator/runs/{id}", Oversee, Blocking(runs::diff), "A page of what a run, a turn or a session changed") },
        post("/operator/runs/{id}/undo", Oversee, Blocking(runs::undo), "Puts back what a run, a turn or a session changed", schema_of::<runs::Undoing>),
        post("/operator/halt", Oversee, Blocking(runs::halt), "Stops every command, and starts no more", schema_of::<Schema>),
        post("/operator/resume", Oversee, Blocking(runs::resume), "Ends a halt", schema_of::<Schema>),
        get("/vault/merkle/verify", Oversee, Blocking(oversight::verify), "Verifies the whole ledger"),
        post("/vault/merkle/seal", Oversee, Blocking(oversight::checkpoint), "Verifies the ledger, and signs a checkpoint", schema_of::<Schema>),
    ]
};

pub(super) fn router(server: &Arc<Server>, listening: &Listening) -> Router {
    let mcp = Mcp { server: server.clone(), caller: Caller::anonymous() };
    // The guard has checked Host and Origin.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_legacy_session_mode(false)
        .with_json_response(true);
    let service = StreamableHttpService::new(
        move || Ok(mcp.clone()),
        Arc::new(NeverSessionManager::default()),
        config.with_max_request_body_bytes(MAX_BODY_BYTES),
    );
    let has_tls = listening.tls.is_some();
    let add = |router: Router, route: Route| {
        let (server, method) =
            (server.clone(), if route.method == "get" { MethodFilter::GET } else { MethodFilter::POST });
        router.route(
            route.path,
            on(method, move |Extension(caller), path, uri, headers, body| {
                answer(server, route, caller, (path, uri, headers, body), has_tls)
            }),
        )
    };
    let unknown = async || ApiError::NotFound("there is no such route; /openapi.json lists them".to_owned());
    let router = ROUTES.into_iter().fold(cockpit::router(server), add).route_service("/mcp", service).fallback(unknown);
    router
        .layer(DefaultBodyLimit::disable())
        .layer(middleware::from_fn_with_state(Guard::new(server, listening), guard::pass))
}

async fn answer(
    server: Arc<Server>,
    route: Route,
    caller: Caller,
    (path, uri, headers, body): (RawPathParams, Uri, HeaderMap, Bytes),
    has_tls: bool,
) -> Result<Response, ApiError> {
    match route.right {
        Right::Anyone | Right::ByTool => {}
        Right::Key => caller.needs(!caller.is_anonymous(), "this takes a key")?,
        Right::Act => caller.needs_to_act()?,
        Right::Oversee => caller.needs(caller.oversees(), "this takes OPERATOR_API_TOKEN or the SOVEREIGN band")?,
    }
    let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let query =
        || Query::<HashMap<String, String>>::try_from_uri(&uri).map_err(|error| ApiError::Invalid(error.to_string()));
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body).trim_ascii();
    let input = match (route.handler, body) {
        (Handler::A2a, _) | (_, b"") => json!(query()?.0),
        _ => {
            serde_json::from_slice(body).map_err(|error| ApiError::Invalid(format!("the body is not JSON: {error}")))?
        }
    };
    let asked = Asked { id: path.iter().map(|(_, value)| value).collect(), input };
    let (status, reply) = match route.handler {
        Handler::Quick(reply) => (StatusCode::OK, reply(&server)),
        Handler::Blocking(reply) => (StatusCode::OK, server.blocking(caller, move |call| reply(call, asked)).await?),
        Handler::Ready => {
            let readiness = server.clone();
            server.blocking(caller, move |call| Ok(status::ready(&readiness.readiness, call))).await?
        }
        Handler::Tool => (StatusCode::OK, calls::tool(&server, caller, asked).await?),
        Handler::Execute => calls::execute(&server, caller, asked).await?,
        Handler::Evaluate => (StatusCode::OK, calls::evaluate(&server, caller, asked).await?),
        Handler::Refer => (StatusCode::OK, calls::refer(&server, &caller, asked).await?),
        Handler::Member => (StatusCode::OK, calls::member(server, caller, asked).await?),
        Handler::Metrics => {
            let text = tokio::task::spawn_blocking(move || server.telemetry.scrape()).await?;
            return Ok(([(CONTENT_TYPE, METRICS_TYPE)], text).into_response());
        }
        Handler::Guide => return Ok(guide(&server).into_response()),
        Handler::Tools if header("accept").is_some_and(|kinds| kinds.contains("text/html")) => {
            return Ok(cockpit::tools_page());
        }
        Handler::Components => (StatusCode::OK, status::components(&server).await),
        Handler::Events => return events::stream(server, caller, header("last-event-id")).await,
        Handler::Tools => (StatusCode::OK, status::tools(&server).await),
        Handler::Probe => (StatusCode::OK, server.probe(&caller).await),
        Handler::Route => (StatusCode::OK, calls::route(&server, asked).await?),
        Handler::Task => (StatusCode::OK, calls::task(server.task(&caller, &asked.id).await)?),
        Handler::CancelTask => (StatusCode::OK, calls::task(server.cancel_task(&caller, &asked.id).await)?),
        Handler::AgentCard => {
            // The guard has checked the host. Under any name but loopback's, there is TLS here or in front.
            let host = header("host").unwrap_or_default();
            (
                StatusCode::OK,
                a2a::card(&format!("http{}://{host}", if has_tls || !is_loopback(host) { "s" } else { "" })),
            )
        }
        Handler::A2a => {
            let version = header("a2a-version").or(asked.input.get("A2A-Version").and_then(Value::as_str));
            return Ok(a2a::answer(server, caller, version.unwrap_or_default(), body).await);
        }
    };
    let is_document = ["/openapi.json", CARD_PATH].contains(&route.path);
    let reply = if is_document { reply } else { merged(reply, json!({"ok": status.is_success()})) };
    Ok((status, [(CACHE_CONTROL, "no-store")], Json(reply)).into_response())
}
