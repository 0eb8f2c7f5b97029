//! The agent card. Anyone may read it, so it names none of the user's servers.

use serde_json::{Value, json};

pub(crate) fn card(origin: &str) -> Value {
    json!({
        "name": "aforge",
        "description": "Runs commands and tools, each judged, contained, undoable and recorded. What cannot be undone waits for a person.",
        "version": env!("CARGO_PKG_VERSION"),
        "supportedInterfaces": [{"url": format!("{origin}/a2a"), "protocolBinding": a2a::TRANSPORT_PROTOCOL_JSONRPC, "protocolVersion": a2a::VERSION}],
        "capabilities": {"streaming": true, "pushNotifications": false},
        "securitySchemes": {"key": {"httpAuthSecurityScheme": {"scheme": "Bearer", "description": "A key from `aforge actors add`"}}},
        "securityRequirements": [{"schemes": {"key": {"list": []}}}],
        "defaultInputModes": ["text/plain", "application/json"],
        "defaultOutputModes": ["text/plain", "application/json"],
        "skills": [
            {
                "id": "shell",
                "name": "Run a command",
                "description": "Send a bash command as a text part. It runs in the project.",
                "tags": ["shell", "sandbox"],
                "examples": ["git status --short"],
            },
            {
                "id": "tool",
                "name": "Call a tool",
                "description": "Send a data part with `tool` and `arguments`. A request in words is answered with the tools that fit it.",
                "tags": ["tools", "mcp"],
                "examples": [r#"{"tool": "read", "arguments": {"path": "README.md"}}"#],
            },
        ],
    })
}
