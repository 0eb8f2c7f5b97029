//! Sends a call, by its name, to a tool, a federated server or one of arifOS's verbs, and makes the reply's JSON.

use std::sync::Arc;

use aforge_tools::{Call, Caller, parse};
use serde::Deserialize;
use serde_json::Value;

use crate::catalog::{self, Work};
use crate::keys::SessionArguments;
use crate::{ApiError, Server, reply, verbs};

impl Server {
    pub(crate) async fn call(
        self: &Arc<Self>,
        caller: Caller,
        name: &str,
        mut arguments: Value,
    ) -> Result<Value, ApiError> {
        if !arguments.is_object() {
            return Err(ApiError::Invalid("the arguments must be a JSON object".to_owned()));
        }
        if self.is_federated(name) {
            return Ok(self.tools.call_federated_tool(&caller, name, arguments).await?.to_json());
        }
        let call_hash = catalog::is_verb_or_alias(name).then(|| reply::call_hash(name, &arguments));
        let entry = catalog::find(name, &mut arguments)?;
        if !entry.is_served_by(self.role) {
            return Err(ApiError::NotFound(format!("this server is only a {}; call {name} on a forge", self.role)));
        }
        let session =
            SessionArguments::deserialize(&arguments).map_err(|error| ApiError::Invalid(error.to_string()))?;
        let mut caller = self.keys.in_session(caller, session)?;
        let answer = match entry.work {
            Work::Judge => verbs::judge(self, &caller, parse(&arguments)?).await?,
            Work::Route => verbs::route(self, &caller, parse(&arguments)?).await?,
            Work::Tool(tool) => self.tools.call(caller.clone(), tool.name, arguments).await?.to_json(),
            Work::Verb(verb) => self.blocking(caller.clone(), move |call| verb(call, &arguments)).await?,
            Work::Init => {
                // This verb gives the caller a new session and band, which the envelope must show.
                let server = self.clone();
                let init =
                    move |call: &mut Call| Ok((verbs::init(&server, call, parse(&arguments)?)?, call.caller.clone()));
                let (answer, in_session) = self.blocking(caller, init).await?;
                caller = in_session;
                answer
            }
        };
        match call_hash {
            Some(call_hash) => reply::enveloped(answer, entry.name, &caller, call_hash),
            None => Ok(answer),
        }
    }

    /// No server can take over the name of one of aforge's own tools, verbs or aliases.
    pub(crate) fn is_federated(&self, name: &str) -> bool {
        !catalog::has(name) && self.tools.is_federated(name)
    }

    /// Does `work` for the caller on a thread that may block.
    pub(crate) async fn blocking<T: Send + 'static>(
        &self,
        caller: Caller,
        work: impl FnOnce(&mut Call) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        self.tools.blocking(caller, work).await
    }
}
