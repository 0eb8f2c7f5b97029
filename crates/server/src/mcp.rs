//! The Model Context Protocol, on the official SDK.

use std::sync::Arc;

use axum::http::request::Parts;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListResourcesResult,
    ListToolsResult, PaginatedRequestParams, ReadResourceRequestParams, ReadResourceResponse, ReadResourceResult,
    Resource, ResourceContents, ServerCapabilities, ServerConfig, Tool, ToolAnnotations,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::Value;

use crate::callers::Caller;
use crate::{Fault, Server, catalog, reply, verbs};

const FLOORS_ADDRESS: &str = "arifos://floors";
const INSTRUCTIONS: &str = "shell, read, write, edit, glob and search are each judged, contained and recorded in one call, \
    and undo takes a change back. A held call gives a ticket: tell the user, and make the same call once it is approved. \
    To judge and act in separate steps, call arif_init, arif_judge, arif_forge and arif_seal.";

#[derive(Clone)]
pub(crate) struct Mcp {
    pub server: Arc<Server>,
    /// Over HTTP, each request names its own.
    pub caller: Caller,
}

pub(crate) async fn serve_stdio(server: Arc<Server>, caller: Caller) -> Result<(), Fault> {
    let ended =
        |cause: &dyn std::fmt::Display| Fault::Invalid(format!("the MCP client did not open a session: {cause}"));
    let running = Mcp { server, caller }.serve(rmcp::transport::stdio()).await.map_err(|error| ended(&error))?;
    running.waiting().await.map(drop).map_err(|error| Fault::Internal(error.to_string()))
}

#[expect(deprecated, reason = "logging is part of the protocol before 2026")]
impl ServerHandler for Mcp {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(
            ServerCapabilities::builder()
                .enable_tools()
                .enable_resources()
                .enable_prompts()
                .enable_completions()
                .enable_logging()
                .build(),
        )
        .with_server_info(Implementation::new("aforge", env!("CARGO_PKG_VERSION")))
        .with_instructions(INSTRUCTIONS)
    }

    /// Older clients set a level unasked. No messages are sent at any level.
    async fn set_level(
        &self,
        _: rmcp::model::SetLevelRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<(), ErrorData> {
        Ok(())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let described = |(name, tool): (&'static str, catalog::Tool)| {
            Tool::new(name, tool.description, tool.schema())
                .with_annotations(ToolAnnotations::new().read_only(tool.is_read_only))
        };
        Ok(ListToolsResult::with_all_items(self.server.listed_tools().into_iter().map(described).collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let caller = context
            .extensions
            .get::<Parts>()
            .and_then(|parts| parts.extensions.get::<Caller>())
            .unwrap_or(&self.caller);
        let arguments = Value::Object(request.arguments.unwrap_or_default());
        Ok(match self.server.call(caller.clone(), &request.name, arguments).await {
            // Clients of the verbs read a hold from the verdict. Others must not take it for success.
            Ok(answer) if reply::is_refusal(&answer) && answer.get("tool").is_none() => {
                CallToolResult::structured_error(answer)
            }
            Ok(answer) => CallToolResult::structured(answer),
            Err(fault) => CallToolResult::error(vec![ContentBlock::text(fault.to_string())]),
        }
        .into())
    }

    async fn list_resources(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListResourcesResult, ErrorData> {
        let floors =
            Resource::new(FLOORS_ADDRESS, "floors").with_description("The thirteen floors, and when each passes");
        Ok(ListResourcesResult::with_all_items(vec![floors]))
    }

    async fn read_resource(
        &self,
        request: ReadResourceRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<ReadResourceResponse, ErrorData> {
        if request.uri != FLOORS_ADDRESS {
            return Err(ErrorData::resource_not_found(format!("the only resource is {FLOORS_ADDRESS}"), None));
        }
        Ok(ReadResourceResult::new(vec![ResourceContents::text(verbs::floors().to_string(), request.uri)]).into())
    }
}
