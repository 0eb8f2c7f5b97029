//! Tells an A2A agent of tickets. It answers by sending `888 approve ID` to aforge's own A2A address, with its own key.

use aforge_engine::host_of;
use serde_json::json;

use super::{Channel, Post, Sent, Undelivered, post_json};

pub(super) struct Agent {
    /// Of its JSON-RPC interface.
    pub url: String,
    pub token: Option<String>,
}

impl Channel for Agent {
    fn name(&self) -> String {
        format!("the A2A agent at {}", host_of(&self.url).unwrap_or_default())
    }

    fn address(&self) -> String {
        format!("a2a {}", self.url)
    }

    fn send(&self, post: &Post<'_>) -> Result<Sent, Undelivered> {
        let mut fields = post.fields();
        let summary = fields.as_object_mut().and_then(|fields| fields.remove("summary"));
        let parts = json!([{"text": summary, "mediaType": "text/plain"}, {"data": fields}]);
        let message = json!({"messageId": post.id, "role": "ROLE_USER", "parts": parts});
        let params = json!({"message": message, "configuration": {"returnImmediately": true}});
        let body = json!({"jsonrpc": "2.0", "id": post.id, "method": "SendMessage", "params": params}).to_string();
        let login = self.token.as_ref().map(|token| format!("Bearer {token}"));
        let headers: Vec<_> =
            [("a2a-version", "1.0")].into_iter().chain(login.as_deref().map(|it| ("authorization", it))).collect();
        let reply = post_json(&self.url, &headers, &body, post.timeout).map_err(|(failure, _)| failure)?;
        match (reply.get("result"), reply.get("error")) {
            (Some(_), _) => Ok(Sent::default()),
            (_, Some(error)) => Err(Undelivered { is_rejected: true, ..format!("it answered {error}").into() }),
            _ => Err("its answer is not JSON-RPC; name the address that its card gives".to_owned().into()),
        }
    }
}
