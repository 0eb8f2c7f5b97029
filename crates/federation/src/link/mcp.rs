//! An MCP session with a server, in either generation of the protocol. aforge offers it no roots, sampling or elicitation.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rmcp::model::{
    CallToolRequestParams, CallToolResult, ClientConfig, ClientRequest, GetPromptRequestParams, Implementation,
    PaginatedRequestParams, ProgressNotificationParam, ProgressToken, ProtocolVersion, ReadResourceRequestParams,
    Request, ServerNotification, ServerResult, SubscriptionFilter,
};
use rmcp::service::{
    ClientCacheConfig, ClientInitializeError, ClientLifecycleMode, ClientServiceExt, NotificationContext,
    PeerRequestOptions, RunningService,
};
use rmcp::transport::Transport;
use rmcp::{ClientHandler, Peer, RoleClient, ServiceError};
use serde::Serialize;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::bounds::MAX_MESSAGE_BYTES;
use super::{Failure, Fate, Listing, Method, Outgoing, fit_to_show};
use crate::Progress;
use crate::organ::RefreshSignal;

const MAX_ITEMS: usize = 5000;
const ROUND_INTERVAL: Duration = Duration::from_millis(250);
const CANCELLING_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) enum Opening {
    Initialize,
    Discover,
}

pub(super) struct Session(RunningService<RoleClient, Listener>);

struct Listener {
    news: Arc<News>,
    followers: Mutex<HashMap<ProgressToken, mpsc::Sender<Progress>>>,
}

struct News {
    refresh: RefreshSignal,
    /// Whether prompts and resources must be listed again.
    is_of_more: AtomicBool,
}

impl Listener {
    fn followers(&self) -> MutexGuard<'_, HashMap<ProgressToken, mpsc::Sender<Progress>>> {
        self.followers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl News {
    fn of_more(&self) {
        self.is_of_more.store(true, Ordering::Relaxed);
        self.refresh.add();
    }
}

/// A server of the 2026 protocol tells of changes only when asked to. If it will not, each heartbeat finds its tools' changes.
async fn listen(peer: Peer<RoleClient>, news: Arc<News>) -> Result<(), ServiceError> {
    let mut wanted = SubscriptionFilter::default();
    (wanted.tools_list_changed, wanted.prompts_list_changed, wanted.resources_list_changed) =
        (Some(true), Some(true), Some(true));
    let mut subscription = peer.listen(wanted).await?;
    while let Some(change) = subscription.next().await? {
        if matches!(change, ServerNotification::ToolListChangedNotification(_)) {
            news.refresh.add_for_tools()
        } else {
            news.of_more()
        }
    }
    Ok(())
}

impl ClientHandler for Listener {
    fn get_info(&self) -> ClientConfig {
        let config = ClientConfig::new(Default::default(), Implementation::new("aforge", env!("CARGO_PKG_VERSION")));
        config.with_protocol_version(ProtocolVersion::V_2025_11_25)
    }

    async fn on_progress(&self, news: ProgressNotificationParam, _: NotificationContext<RoleClient>) {
        if let Some(follower) = self.followers().get(&news.progress_token) {
            // A caller that cannot keep up misses some.
            let _ = follower.try_send(Progress {
                done: news.progress,
                total: news.total,
                message: news.message.as_deref().map(fit_to_show),
            });
        }
    }

    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.news.refresh.add_for_tools();
    }

    async fn on_prompt_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.news.of_more();
    }

    async fn on_resource_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.news.of_more();
    }
}

impl Session {
    /// An error also says whether the server answered, and refused this way of opening.
    pub(super) async fn open(
        transport: impl Transport<RoleClient> + 'static,
        opening: Opening,
        fate: &Fate,
        refresh: RefreshSignal,
    ) -> Result<Self, (String, bool)> {
        let lifecycle = match opening {
            Opening::Initialize => ClientLifecycleMode::Initialize,
            Opening::Discover => {
                ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::V_2026_07_28] }
            }
        };
        let (listener, mut was_refused) =
            (Listener { news: News { refresh, is_of_more: false.into() }.into(), followers: Mutex::default() }, false);
        let handshake = async {
            listener.serve_with_lifecycle(transport, lifecycle).await.map_err(|error| match error {
                ClientInitializeError::JsonRpcError(error) => {
                    was_refused = true;
                    format!("it opened no session: {}", error.message)
                }
                _ => "it did not open a session as an MCP server does".to_owned(),
            })
        };
        let running = fate
            .or(handshake)
            .await
            .map_err(|cause| (cause, was_refused || fate.http_status.load(Ordering::Relaxed) > 0))?;
        running.set_response_cache_config(ClientCacheConfig::disabled()).await;
        if matches!(opening, Opening::Discover) {
            let (peer, news, fate) = (running.peer().clone(), running.service().news.clone(), fate.clone());
            tokio::spawn(async move {
                tokio::select! { _ = listen(peer, news) => {}, _ = fate.ended() => {} }
            });
        }
        Ok(Self(running))
    }

    pub(super) fn identity(&self) -> Option<(String, String)> {
        self.0.peer_info()?.server_info.clone().map(|own| (own.name, own.version))
    }

    pub(super) async fn list(&self, known: Option<&Listing>) -> Result<Listing, String> {
        let (peer, info) = (self.0.peer(), self.0.peer_info().ok_or("it said nothing of itself")?);
        let (has, is_stale) = (&info.capabilities, self.0.service().news.is_of_more.swap(false, Ordering::Relaxed));
        let tools = pages(has.tools.is_some(), "tools", async |page| {
            peer.list_tools(page).await.map(|list| (list.tools, list.next_cursor))
        });
        if let Some(known) = known.filter(|_| !is_stale && has.tools.is_some()) {
            return Ok(Listing { tools: tools.await?, ..known.clone() });
        }
        let has_resources = has.resources.is_some();
        let (tools, prompts, resources, templates) = tokio::join!(
            tools,
            pages(has.prompts.is_some(), "prompts", async |page| peer
                .list_prompts(page)
                .await
                .map(|list| (list.prompts, list.next_cursor))),
            pages(has_resources, "resources", async |page| peer
                .list_resources(page)
                .await
                .map(|list| (list.resources, list.next_cursor))),
            pages(has_resources, "templates", async |page| {
                peer.list_resource_templates(page).await.map(|list| (list.resource_templates, list.next_cursor))
            }),
        );
        // Its tools are of use even if it cannot list the rest.
        Ok(Listing {
            tools: tools?,
            prompts: prompts.unwrap_or_default(),
            resources: resources.unwrap_or_default(),
            templates: templates.unwrap_or_default(),
        })
    }

    /// A server may answer with only a state, which asks for the same request again with that state in it.
    pub(super) async fn send(
        &self,
        outgoing: Outgoing,
        progress: Option<&mpsc::Sender<Progress>>,
        stopped: impl Future<Output = Failure>,
    ) -> Result<ServerResult, Failure> {
        let (mut stopped, mut state) = (std::pin::pin!(stopped), None);
        loop {
            let result = self.exchange(request_of(&outgoing, state.take()), progress, &mut stopped).await?;
            match (outgoing.method, result) {
                (Method::Tool, result @ ServerResult::CallToolResult(_))
                | (Method::Prompt, result @ ServerResult::GetPromptResult(_))
                | (Method::Resource, result @ ServerResult::ReadResourceResult(_)) => return Ok(result),
                (Method::Tool, ServerResult::EmptyResult(_)) => {
                    return Ok(ServerResult::CallToolResult(CallToolResult::success(Vec::new())));
                }
                (_, ServerResult::InputRequiredResult(asked)) => {
                    let wants_input = asked.input_requests.is_some_and(|requests| !requests.is_empty());
                    let unpassed =
                        || Failure::Broken("it asked for more input, which aforge does not pass on".to_owned());
                    state = Some(asked.request_state.filter(|_| !wants_input).ok_or_else(unpassed)?);
                    tokio::time::sleep(ROUND_INTERVAL).await;
                }
                _ => return Err(Failure::Broken("its result does not have the form that MCP gives it".to_owned())),
            }
        }
    }

    async fn exchange(
        &self,
        request: ClientRequest,
        progress: Option<&mpsc::Sender<Progress>>,
        mut stopped: impl Future<Output = Failure> + Unpin,
    ) -> Result<ServerResult, Failure> {
        let mut sent = tokio::select! {
            biased;
            sent = self.0.send_request_with_option(request, PeerRequestOptions::no_options()) => sent.map_err(failure)?,
            failure = &mut stopped => return Err(failure),
        };
        let (listener, token) = (self.0.service(), sent.progress_token.clone());
        listener.followers().extend(progress.map(|follower| (token.clone(), follower.clone())));
        let reply = tokio::select! {
            biased;
            reply = &mut sent.rx => reply.unwrap_or(Err(ServiceError::TransportClosed)).map_err(failure),
            failure = stopped => {
                // A server that cannot be told has gone.
                let _ = timeout(CANCELLING_TIMEOUT, sent.cancel(None)).await;
                Err(failure)
            }
        };
        if progress.is_some() {
            // The last news came before the result, but is handled by a task of its own.
            tokio::task::yield_now().await;
            listener.followers().remove(&token);
        }
        reply
    }
}

fn request_of(Outgoing { method, name, arguments, .. }: &Outgoing, state: Option<String>) -> ClientRequest {
    match method {
        Method::Tool => {
            let mut params = CallToolRequestParams::new(name.clone()).with_arguments(arguments.clone());
            params.request_state = state;
            ClientRequest::CallToolRequest(Request::new(params))
        }
        Method::Prompt => {
            let mut params = GetPromptRequestParams::new(name).with_arguments(arguments.clone());
            params.request_state = state;
            ClientRequest::GetPromptRequest(Request::new(params))
        }
        Method::Resource => {
            let mut params =
                ReadResourceRequestParams::new(arguments.get("uri").and_then(|uri| uri.as_str()).unwrap_or_default());
            params.request_state = state;
            ClientRequest::ReadResourceRequest(Request::new(params))
        }
    }
}

fn failure(error: ServiceError) -> Failure {
    match error {
        ServiceError::McpError(error) => Failure::Refused(format!("{:.4000} ({})", error.message, error.code.0)),
        ServiceError::TransportClosed | ServiceError::TransportSend(_) => {
            Failure::Broken("its connection closed".to_owned())
        }
        other => Failure::Broken(other.to_string()),
    }
}

async fn pages<T: Serialize, Page: Future<Output = Result<(Vec<T>, Option<String>), ServiceError>>>(
    is_offered: bool,
    what: &str,
    page: impl Fn(Option<PaginatedRequestParams>) -> Page,
) -> Result<Vec<T>, String> {
    let (mut items, mut cursors, mut bytes, mut next) = (Vec::new(), HashSet::new(), 0, is_offered.then_some(None));
    while let Some(cursor) = next {
        let (more, after) =
            page(Some(PaginatedRequestParams::default().with_cursor(cursor))).await.map_err(|error| {
                match failure(error) {
                    Failure::Refused(cause) | Failure::Broken(cause) => {
                        format!("it could not list its {what}: {cause}")
                    }
                    other => other.to_string(),
                }
            })?;
        let after = after.filter(|cursor| !cursor.is_empty());
        bytes += serde_json::to_vec(&(&more, &after)).map_or(0, |json| json.len());
        items.extend(more);
        if after.as_ref().is_some_and(|cursor| !cursors.insert(cursor.clone()))
            || items.len().max(cursors.len()) > MAX_ITEMS
            || bytes > MAX_MESSAGE_BYTES / 4
        {
            return Err(format!("its list of {what} has no end, or is over the limit of 5,000 items or 2 MiB"));
        }
        next = after.map(Some);
    }
    Ok(items)
}
