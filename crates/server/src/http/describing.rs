//! The API's descriptions of itself, made from the tables of routes and tools.

use aforge_tools::Schema;
use serde_json::{Map, Value, json};

use super::routes::{Handler, METRICS_TYPE, ROUTES, Right, Route, post};
use crate::Server;
use crate::reply::merged;

/// In the form of llmstxt.org.
pub(super) fn guide(server: &Server) -> String {
    let tools = server
        .listed_tools()
        .into_iter()
        .map(|(name, tool)| format!("- [{name}](/tools/{name}): {}\n", tool.description));
    format!(
        "# aforge\n\n> A governed shell: each action is judged, contained, undoable and recorded.\n\n\
        Call a tool over MCP at /mcp, or POST its arguments as JSON. To act, send a key as a Bearer token. \
        A hold waits for a person, and a denial is final; do not try to get round either.\n\n\
        ## Tools\n\n{}\n## Reference\n\n- [OpenAPI](/openapi.json): every route, and each tool's arguments\n",
        tools.collect::<String>()
    )
}

/// No release breaks a client of an earlier one.
pub(super) fn contract(server: &Server) -> Value {
    json!({
        "api_version": env!("CARGO_PKG_VERSION"),
        "min_compatible_client": "0.1.0",
        "capabilities": server.listed_tools().iter().map(|(name, _)| name).collect::<Vec<_>>(),
        "endpoints": ROUTES.map(|route| format!("{} {}", route.method.to_uppercase(), route.path)).as_slice(),
    })
}

pub(super) fn openapi(server: &Server) -> Value {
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
    let answer = match route.handler {
        Handler::Metrics => json!({METRICS_TYPE: {}}),
        Handler::Events => json!({"text/event-stream": {}}),
        Handler::Guide => json!({"text/plain": {}}),
        _ => as_json(json!({"type": "object"})),
    };
    let operation = json!({
        "summary": route.summary,
        "x-right": route.right.to_string(),
        "security": if matches!(route.right, Right::Key | Right::Act | Right::Oversee) { json!([{"key": []}]) } else { json!([{}, {"key": []}]) },
        "parameters": parameters,
        "responses": {
            "200": {"description": "The answer", "content": answer},
            "default": {"description": "`ok` is false, and `error` has a `type` and a `message`"},
        },
    });
    json!({route.method: merged(operation, body)})
}
