//! `/events`: the ledger's new entries as server-sent events, each to those who may read it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use aforge_core::Receipt;
use aforge_tools::{Caller, KeyCheck};
use aforge_vault::Vault;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use tokio::sync::OwnedSemaphorePermit;

use crate::verbs::may_see;
use crate::{ApiError, Server};

/// Each stream keeps a connection and a handle on the vault.
pub(crate) const MAX_STREAMS: usize = 32;
const POLL_EVERY: Duration = Duration::from_millis(250);
const ENTRIES_AT_ONCE: i64 = 500;

struct Follower {
    server: Arc<Server>,
    caller: Caller,
    vault: Vault,
    /// This is the position of the first entry that has not been looked at.
    next: i64,
    is_behind: bool,
    _place: OwnedSemaphorePermit,
}

/// Streams what follows the entry at `last_seen`, or with none what is recorded from now on.
pub(super) async fn stream(server: Arc<Server>, caller: Caller, last_seen: Option<&str>) -> Result<Response, ApiError> {
    let unreadable =
        |_| ApiError::Invalid("Last-Event-ID is the number that an earlier event had as its id".to_owned());
    let last_seen = last_seen.map(|id| id.trim().parse::<u32>()).transpose().map_err(unreadable)?;
    let place = server.streams.clone().try_acquire_owned().map_err(|_| ApiError::TooFast)?;
    let begin = move || {
        let vault = server.tools.engine.vault()?;
        if vault.team().is_some() {
            return Err(ApiError::NotFound("the ledger is on the team's server; ask that for /events".to_owned()));
        }
        let next = last_seen.map_or_else(|| vault.size(), |position| Ok(i64::from(position) + 1))?;
        Ok(Follower { server, caller, vault, next, is_behind: true, _place: place })
    };
    let follower = tokio::task::spawn_blocking(begin).await??;
    let batches = stream::unfold(follower, async |mut follower| {
        let pause = if follower.is_behind { Duration::ZERO } else { POLL_EVERY };
        follower.server.tools.closing.clone().run_until_cancelled(tokio::time::sleep(pause)).await?;
        // The client connects again with the last id, and then hears why the stream has ended.
        tokio::task::spawn_blocking(move || Some((follower.new_events().ok()?, follower))).await.ok()?
    });
    let events = batches.flat_map(stream::iter).map(Ok::<_, Infallible>);
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}

impl Follower {
    fn new_events(&mut self) -> Result<Vec<Event>, ApiError> {
        // A stream can outlast the key that opened it.
        if self.caller.has_key {
            self.server.keys.check(&self.caller)?;
        }
        let size = self.vault.size()?;
        let end = size.min(self.next.saturating_add(ENTRIES_AT_ONCE));
        let mut events = Vec::new();
        self.vault.each_between(self.next..end, |entry| {
            if serde_json::from_slice::<Receipt>(entry).is_ok_and(|receipt| may_see(&self.caller, &receipt)) {
                events.push(Event::default().id(self.next.to_string()).data(String::from_utf8_lossy(entry)));
            }
            self.next += 1;
            Ok::<_, ApiError>(())
        })?;
        self.is_behind = end < size;
        Ok(events)
    }
}
