//! The one table of routes. The router, the check of each caller's right and the OpenAPI document all come from it.

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Query, RawPathParams};
use axum::http::{StatusCode, Uri};
use axum::routing::{MethodFilter, on};
use axum::{Extension, Json, Router, middleware};
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use serde_json::{Map, Value, json};
use strum::Display;

use super::guard::{self, Guard, LARGEST_BODY};
use super::{Listening, calls, oversight, status};
use crate::call::Call;
use crate::callers::Caller;
use crate::catalog::{Schema, schema_of};
use crate::mcp::Mcp;
use crate::reply::merged;
use crate::{Fault, Server};

pub(super) struct Asked {
    /// The one parameter in the path, if the route has any.
    pub id: String,
    /// The body, or for a GET the query.
    pub input: Value,
}

#[derive(Clone, Copy, PartialEq, Eq, Display)]
#[strum(serialize_all = "snake_case")]
enum Right {
    Anyone,
    /// Whatever the tool that is called takes.
    ByTool,
    Act,
    Oversee,
}

#[derive(Clone, Copy)]
enum Handler {
    Quick(fn(&Server) -> Value),
    Blocking(fn(&Call, Asked) -> Result<Value, Fault>),
    Ready,
    Tool,
    Execute,
    Evaluate,
    Refer,
}

#[derive(Clone, Copy)]
struct Route {
    method: &'static str,
    path: &'static str,
    right: Right,
    handler: Handler,
    summary: &'static str,
    input: Option<fn() -> Schema>,
}

const fn get(path: &'static str, right: Right, handler: Handler, summary: &'static str) -> Route {
    Route { method: "get", path, right, handler, summary, input: None }
}

const fn post(
    path: &'static str,
    right: Right,
    handler: Handler,
    summary: &'static str,
    body: fn() -> Schema,
) -> Route {
    Route { method: "post", input: Some(body), ..get(path, right, handler, summary) }
}

const fn listing(path: &'static str, list: fn(&Call, Asked) -> Result<Value, Fault>, summary: &'static str) -> Route {
    Route { input: Some(schema_of::<oversight::Filter>), ..get(path, Right::Oversee, Handler::Blocking(list), summary) }
}

#[rustfmt::skip]
const ROUTES: [Route; 21] = {
    use Handler::{Blocking, Evaluate, Execute, Quick, Ready, Refer, Tool};
    use Right::{Act, Anyone, ByTool, Oversee};
    [
        get("/health", Anyone, Quick(status::health), "Whether the server is up"),
        get("/ready", Anyone, Ready, "Tries the judge, the sandbox and the vault"),
        get("/tools", Anyone, Quick(status::tools), "The tools, with their schemas"),
        get("/components", Anyone, Quick(status::components), "The parts, and how they connect"),
        get("/api/constitution", Anyone, Quick(status::constitution), "The thirteen floors"),
        get("/openapi.json", Anyone, Quick(openapi), "This document"),
        post("/tools/{name}", ByTool, Tool, "Calls a tool with its arguments", schema_of::<Schema>),
        post("/execute", Act, Execute, "Calls a tool; a hold or a denial is 423", schema_of::<calls::Execution>),
        post("/governance/evaluate", ByTool, Evaluate, "Rules on what the caller will do itself", schema_of::<calls::Evaluation>),
        post("/judge/referrals", Act, Refer, "Rules for a forge in another process", schema_of::<Schema>),
        listing("/operator/approvals", oversight::tickets, "Tickets, newest first"),
        listing("/human-expert/tickets", oversight::tickets, "Tickets, newest first"),
        get("/approval/pending", Oversee, Blocking(oversight::pending), "The tickets that wait for a person"),
        get("/operator/approvals/{id}", Oversee, Blocking(oversight::ticket), "One ticket"),
        get("/human-expert/tickets/{id}", Oversee, Blocking(oversight::ticket), "One ticket"),
        post("/human-expert/decision", Oversee, Blocking(oversight::decide), "Answers a ticket", schema_of::<oversight::Choice>),
        post("/approval/{id}/resolve", Oversee, Blocking(oversight::decide), "Answers a ticket", schema_of::<oversight::Choice>),
        listing("/operator/vault", oversight::records, "Receipts, newest first"),
        get("/operator/vault/{id}", Oversee, Blocking(oversight::record), "One receipt"),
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
        config.with_max_request_body_bytes(LARGEST_BODY),
    );
    let add = |router: Router, route: Route| {
        let (server, method) =
            (server.clone(), if route.method == "get" { MethodFilter::GET } else { MethodFilter::POST });
        router.route(
            route.path,
            on(method, move |Extension(caller), path, uri, body| answer(server, route, caller, (path, uri, body))),
        )
    };
    let unknown = async || Fault::NotFound("there is no such route; /openapi.json lists them".to_owned());
    let router = ROUTES.into_iter().fold(Router::new(), add).route_service("/mcp", service).fallback(unknown);
    router
        .layer(DefaultBodyLimit::disable())
        .layer(middleware::from_fn_with_state(Guard::new(server, listening), guard::pass))
}

async fn answer(
    server: Arc<Server>,
    route: Route,
    caller: Caller,
    (path, uri, body): (RawPathParams, Uri, Bytes),
) -> Result<(StatusCode, Json<Value>), Fault> {
    match route.right {
        Right::Anyone | Right::ByTool => {}
        Right::Act => caller.needs_to_act()?,
        Right::Oversee => caller.needs(caller.oversees(), "this takes OPERATOR_API_TOKEN or the SOVEREIGN band")?,
    }
    let input = match body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body).trim_ascii() {
        b"" => json!(
            Query::<HashMap<String, String>>::try_from_uri(&uri).map_err(|error| Fault::Invalid(error.to_string()))?.0
        ),
        body => {
            serde_json::from_slice(body).map_err(|error| Fault::Invalid(format!("the body is not JSON: {error}")))?
        }
    };
    let asked = Asked { id: path.iter().map(|(_, value)| value).collect(), input };
    let (status, reply) = match route.handler {
        Handler::Quick(reply) => (StatusCode::OK, reply(&server)),
        Handler::Blocking(reply) => (StatusCode::OK, server.blocking(caller, move |call| reply(call, asked)).await?),
        Handler::Ready => server.blocking(caller, |call| Ok(status::ready(call))).await?,
        Handler::Tool => (StatusCode::OK, calls::tool(&server, caller, asked).await?),
        Handler::Execute => calls::execute(&server, caller, asked).await?,
        Handler::Evaluate => (StatusCode::OK, calls::evaluate(&server, caller, asked).await?),
        Handler::Refer => (StatusCode::OK, calls::refer(&server, &caller, asked).await?),
    };
    let is_document = route.path == "/openapi.json";
    Ok((status, Json(if is_document { reply } else { merged(reply, json!({"ok": status.is_success()})) })))
}

fn openapi(server: &Server) -> Value {
    let mut paths: Map<String, Value> = ROUTES
        .iter()
        .map(|route| (route.path.to_owned(), operation(route, route.input.map(|schema| schema()))))
        .collect();
    for (name, tool) in server.listed_tools() {
        let route = post("", Right::ByTool, Handler::Tool, tool.description, Schema::new);
        paths.insert(format!("/tools/{name}"), operation(&route, Some(tool.schema())));
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "aforge", "version": env!("CARGO_PKG_VERSION")},
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "paths": paths,
    })
}

fn operation(route: &Route, input: Option<Schema>) -> Value {
    let as_json = |schema: Value| json!({"application/json": {"schema": schema}});
    let name = route.path.split(['{', '}']).nth(1);
    let mut parameters: Vec<Value> = name
        .iter()
        .map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}))
        .collect();
    let mut body = Value::Null;
    match input {
        Some(schema) if route.method == "post" => {
            body = json!({"requestBody": {"required": true, "content": as_json(schema.into())}})
        }
        schema => {
            let names = schema.iter().filter_map(|schema| schema.get("properties")?.as_object()).flat_map(Map::keys);
            parameters.extend(names.map(|name| json!({"name": name, "in": "query", "schema": {"type": "string"}})));
        }
    }
    let operation = json!({
        "summary": route.summary,
        "x-right": route.right.to_string(),
        "security": if matches!(route.right, Right::Act | Right::Oversee) { json!([{"key": []}]) } else { json!([{}, {"key": []}]) },
        "parameters": parameters,
        "responses": {
            "200": {"description": "The answer", "content": as_json(json!({"type": "object"}))},
            "default": {"description": "`ok` is false, and `error` has a `type` and a `message`"},
        },
    });
    json!({route.method: merged(operation, body)})
}
