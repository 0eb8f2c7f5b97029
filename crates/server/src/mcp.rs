//! The Model Context Protocol, on the official SDK.

use std::sync::Arc;

use aforge_federation::{CallControl, Called, FederatedRequest, Progress};
use aforge_tools::{Call, Caller, ToolError, tool_result};
use axum::http::request::Parts;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, GetPromptRequestParams, GetPromptResponse,
    GetPromptResult, Implementation, ListPromptsResult, ListResourceTemplatesResult, ListResourcesResult,
    ListToolsResult, PaginatedRequestParams, ProgressNotificationParam, PromptMessage, ProtocolVersion,
    ReadResourceRequestParams, ReadResourceResponse, ReadResourceResult, Resource, ResourceContents, Role,
    ServerCapabilities, ServerConfig, ServerResult, SubscriptionFilter, Tool, ToolAnnotations,
};
use rmcp::service::{NotificationContext, RequestContext, SubscriptionContext};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::Value;
use tokio::sync::mpsc;

use crate::{ApiError, Server, catalog, reply, verbs};

const FLOORS_ADDRESS: &str = "arifos://floors";
const POLICY_ADDRESS: &str = "arifos://policy";
const INSTRUCTIONS: &str = "shell, read, write, edit, glob and search are each judged, contained and recorded in one call, \
    and undo takes a change back. A held call gives a ticket: tell the user, and make the same call once it is approved. \
    A tool named SERVER__TOOL is another server's, behind the same gate, and arif_route finds one for a request. \
    To judge and act in separate steps, call arif_init, arif_judge, arif_forge and arif_seal.";
const PROGRESS_KEPT: usize = 64;

type Context = RequestContext<RoleServer>;
type Page = Option<PaginatedRequestParams>;

#[derive(Clone)]
pub(crate) struct Mcp {
    pub server: Arc<Server>,
    /// Over HTTP, each request names its own.
    pub caller: Caller,
}

pub(crate) async fn serve_stdio(server: Arc<Server>, caller: Caller) -> Result<(), ApiError> {
    let ended =
        |cause: &dyn std::fmt::Display| ApiError::Invalid(format!("the MCP client did not open a session: {cause}"));
    let running =
        Mcp { server, caller }.serve(rmcp::transport::io::stdio_pipes()).await.map_err(|error| ended(&error))?;
    running.waiting().await.map(drop).map_err(|error| ApiError::Internal(error.to_string()))
}

impl Mcp {
    /// Does `work` for the request's caller, and meanwhile passes on its progress.
    async fn for_caller<T, Work: Future<Output = T>>(&self, context: &Context, work: impl FnOnce(Caller) -> Work) -> T {
        let caller = context.extensions.get::<Parts>().and_then(|parts| parts.extensions.get::<Caller>());
        let mut caller = caller.unwrap_or(&self.caller).clone();
        caller.control = CallControl { cancellation: context.ct.child_token(), ..CallControl::default() };
        let _in_flight = self.server.in_flight.note(&caller, context.id.clone());
        let Some(token) = context.meta.get_progress_token() else { return work(caller).await };
        let (sender, mut news) = mpsc::channel(PROGRESS_KEPT);
        caller.control.progress = Some(sender);
        let mut work = std::pin::pin!(work(caller));
        loop {
            let Progress { done, total, message } = tokio::select! {
                biased;
                Some(progress) = news.recv() => progress,
                result = &mut work => return result,
            };
            let mut progress = ProgressNotificationParam::new(token.clone(), done);
            (progress.total, progress.message) = (total, message);
            // A client that has gone has also cancelled the call.
            let _ = context.peer.notify_progress(progress).await;
        }
    }

    /// A prompt or a resource, with what aforge has to say of it. These have no way to be refused but an error.
    async fn fetched(
        &self,
        context: &Context,
        request: FederatedRequest,
    ) -> Result<(ServerResult, Vec<String>), ErrorData> {
        match self.for_caller(context, async |caller| self.server.tools.call_federated(&caller, request).await).await {
            Ok(Called::Answered(answered)) => {
                Ok((answered.reply.map_err(|cause| ErrorData::internal_error(cause, None))?, answered.notices))
            }
            Ok(Called::Refused(refusal)) => {
                let refusal = reply::refused(&refusal);
                Err(ErrorData::invalid_request(reply::in_words(&refusal), Some(refusal)))
            }
            Err(ToolError::NotFound(why)) => Err(ErrorData::resource_not_found(why, None)),
            Err(fault) => Err(ErrorData::internal_error(fault.to_string(), None)),
        }
    }

    async fn tool(&self, caller: Caller, name: &str, arguments: Value) -> Result<CallToolResult, ApiError> {
        if self.server.is_federated(name) {
            return Ok(
                match self
                    .server
                    .tools
                    .call_federated(&caller, FederatedRequest::Tool { name: name.to_owned(), arguments })
                    .await?
                {
                    Called::Answered(answered) => tool_result(*answered),
                    // Some clients check even an error against the tool's own schema, so the ruling goes as text.
                    Called::Refused(refusal) => {
                        let refusal = reply::refused(&refusal);
                        CallToolResult::error(
                            [refusal.to_string(), reply::in_words(&refusal)].map(ContentBlock::text).into(),
                        )
                    }
                },
            );
        }
        Ok(match self.server.call(caller, name, arguments).await? {
            // Clients of the verbs read a hold from the verdict. Others must not take it for success.
            answer if reply::is_refusal(&answer) && answer.get("tool").is_none() => {
                CallToolResult::structured_error(answer)
            }
            answer => CallToolResult::structured(answer),
        })
    }

    /// Calls `tell` each time that what is offered changes, until it fails or the server stops.
    async fn tell_of_changes<Told: Future<Output = bool>>(&self, tell: impl Fn() -> Told) {
        let mut changes = self.server.tools.federation.changes();
        self.server
            .tools
            .closing
            .run_until_cancelled(async { while changes.changed().await.is_ok() && tell().await {} })
            .await;
    }
}

#[expect(deprecated, reason = "logging is part of the protocol before 2026")]
impl ServerHandler for Mcp {
    fn get_info(&self) -> ServerConfig {
        let lists = ServerCapabilities::builder().enable_tools().enable_resources().enable_prompts();
        let lists = lists.enable_tool_list_changed().enable_resources_list_changed().enable_prompts_list_changed();
        ServerConfig::new(lists.enable_completions().enable_logging().build())
            .with_server_info(Implementation::new("aforge", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    /// Older clients set a level unasked. No messages are sent at any level.
    async fn set_level(&self, _: rmcp::model::SetLevelRequestParams, _: Context) -> Result<(), ErrorData> {
        Ok(())
    }

    /// Before 2026 a client hears of changes without asking, but only on stdio, where its connection lasts.
    async fn on_initialized(&self, context: NotificationContext<RoleServer>) {
        let (mcp, peer) = (self.clone(), context.peer);
        if self.caller.identity.is_some()
            && peer.peer_info().is_some_and(|client| client.protocol_version < ProtocolVersion::V_2026_07_28)
        {
            tokio::spawn(async move {
                let tell = || async {
                    tokio::try_join!(
                        peer.notify_tool_list_changed(),
                        peer.notify_prompt_list_changed(),
                        peer.notify_resource_list_changed()
                    )
                    .is_ok()
                };
                mcp.tell_of_changes(tell).await;
            });
        }
    }

    fn accepted_subscription_filter(&self, requested: &SubscriptionFilter) -> Option<SubscriptionFilter> {
        Some(requested.clone())
    }

    async fn listen(&self, context: SubscriptionContext) -> Result<(), ErrorData> {
        let sink = context.sink();
        let tell = || async {
            // Those that the client did not ask for are refused here.
            let _ = tokio::join!(
                sink.notify_tool_list_changed(),
                sink.notify_prompt_list_changed(),
                sink.notify_resource_list_changed()
            );
            true
        };
        context.request_context().ct.run_until_cancelled(self.tell_of_changes(tell)).await;
        Ok(())
    }

    async fn list_tools(&self, _: Page, _: Context) -> Result<ListToolsResult, ErrorData> {
        let described = |(name, tool): (&'static str, catalog::Entry)| {
            Tool::new(name, tool.description, tool.schema())
                .with_annotations(ToolAnnotations::new().read_only(tool.is_read_only))
        };
        let offers = self.server.tools.federation.fresh_offers().await;
        let federated = offers.iter().flat_map(|offers| offers.listed_tools()).map(|tool| tool.listed.clone());
        Ok(ListToolsResult::with_all_items(
            self.server.listed_tools().into_iter().map(described).chain(federated).collect(),
        ))
    }

    async fn call_tool(&self, request: CallToolRequestParams, context: Context) -> Result<CallToolResponse, ErrorData> {
        let arguments = Value::Object(request.arguments.unwrap_or_default());
        let result = self.for_caller(&context, |caller| self.tool(caller, &request.name, arguments)).await;
        Ok(result.unwrap_or_else(|fault| CallToolResult::error(vec![ContentBlock::text(fault.to_string())])).into())
    }

    async fn list_prompts(&self, _: Page, _: Context) -> Result<ListPromptsResult, ErrorData> {
        let offers = self.server.tools.federation.known_offers().await;
        Ok(ListPromptsResult::with_all_items(
            offers.iter().flat_map(|offers| &offers.prompts).map(|(_, prompt)| prompt.clone()).collect(),
        ))
    }

    async fn get_prompt(
        &self,
        request: GetPromptRequestParams,
        context: Context,
    ) -> Result<GetPromptResponse, ErrorData> {
        let request =
            FederatedRequest::Prompt { name: request.name, arguments: request.arguments.unwrap_or_default().into() };
        let (ServerResult::GetPromptResult(prompt), notices) = self.fetched(&context, request).await? else {
            return Err(ErrorData::internal_error("the server gave no prompt", None));
        };
        let notices = notices.into_iter().map(|notice| PromptMessage::new_text(Role::User, notice));
        let mut result = GetPromptResult::new(prompt.messages.into_iter().chain(notices).collect());
        result.description = prompt.description;
        Ok(result.into())
    }

    async fn list_resources(&self, _: Page, context: Context) -> Result<ListResourcesResult, ErrorData> {
        let mut all =
            vec![Resource::new(FLOORS_ADDRESS, "floors").with_description("The thirteen floors, and when each passes")];
        // Their names can be the user's own data.
        if self.for_caller(&context, async |caller| caller.needs_to_look()).await.is_ok() {
            all.push(
                Resource::new(POLICY_ADDRESS, "policy")
                    .with_description("The settings and the default rules that decide a verdict"),
            );
            all.extend(self.server.tools.federation.resources().await);
        }
        Ok(ListResourcesResult::with_all_items(all))
    }

    async fn list_resource_templates(&self, _: Page, _: Context) -> Result<ListResourceTemplatesResult, ErrorData> {
        Ok(ListResourceTemplatesResult::with_all_items(self.server.tools.federation.resource_templates().await))
    }

    async fn read_resource(
        &self,
        request: ReadResourceRequestParams,
        context: Context,
    ) -> Result<ReadResourceResponse, ErrorData> {
        if request.uri == FLOORS_ADDRESS {
            return Ok(
                ReadResourceResult::new(vec![ResourceContents::text(verbs::floors().to_string(), request.uri)]).into()
            );
        }
        if request.uri == POLICY_ADDRESS {
            let summary = |call: &mut Call| Ok(call.caller.needs_to_look().map(|()| call.context.policy_summary())?);
            let summary = self.for_caller(&context, |caller| self.server.blocking(caller, summary)).await;
            let summary = summary.map_err(|fault| ErrorData::invalid_request(fault.to_string(), None))?;
            return Ok(ReadResourceResult::new(vec![ResourceContents::text(summary.to_string(), request.uri)]).into());
        }
        let (ServerResult::ReadResourceResult(read), notices) =
            self.fetched(&context, FederatedRequest::Resource { uri: request.uri }).await?
        else {
            return Err(ErrorData::internal_error("the server gave no resource", None));
        };
        let notices = notices.into_iter().map(|notice| ResourceContents::text(notice, "aforge://notice"));
        Ok(ReadResourceResult::new(read.contents.into_iter().chain(notices).collect()).into())
    }
}
