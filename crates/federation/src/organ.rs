//! One server or agent, and the task that connects to it, watches it and tries again when it has gone.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use aforge_judge::ServerSettings;
use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::link::{Link, Listing};
use crate::{Offers, Shared};

/// The first start may have to download the server.
const START_TIMEOUT: Duration = Duration::from_secs(120);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const LISTING_TTL: Duration = Duration::from_secs(1);
const HEARTBEAT: Duration = Duration::from_secs(30);
/// However often a server says that its lists have changed, it is asked no more often than this.
const MIN_PAUSE: Duration = Duration::from_millis(100);
const BACK_OFF: ExponentialBuilder =
    ExponentialBuilder::new().with_max_delay(MAX_DELAY).without_max_times().with_jitter();
const MAX_DELAY: Duration = Duration::from_secs(15);
/// A connection that lasts this long starts the back-off afresh.
const STEADY: Duration = Duration::from_secs(10);
const MAX_CALLS_AT_ONCE: usize = 64;

pub(crate) struct FederatedServer {
    pub name: String,
    pub calls: Semaphore,
    state: watch::Sender<Arc<State>>,
    pub refresh: RefreshSignal,
}

/// Counts the reasons to list an organ's offers again.
#[derive(Clone, Default)]
pub(crate) struct RefreshSignal {
    count: watch::Sender<u64>,
    /// The count when it last said that its tools had changed.
    for_tools: Arc<AtomicU64>,
}

impl RefreshSignal {
    pub(crate) fn add(&self) {
        self.count.send_modify(|count| *count += 1);
    }

    pub(crate) fn add_for_tools(&self) {
        self.add();
        self.for_tools.store(*self.count.borrow(), Ordering::Relaxed);
    }
}

#[derive(Clone)]
pub(crate) struct State {
    pub settings: Arc<ServerSettings>,
    /// `None` until the first attempt has ended, and then the link or why there is none.
    pub link: Option<Result<Arc<Link>, String>>,
    pub offers: Arc<Offers>,
    pub latency: Option<Duration>,
    pub looked: Instant,
    refreshes_done: u64,
}

impl State {
    pub(crate) fn is_starting(&self) -> bool {
        self.link.is_none()
    }
}

impl FederatedServer {
    pub(crate) fn new(name: String, settings: ServerSettings) -> Self {
        let state = State {
            settings: settings.into(),
            link: None,
            offers: Arc::default(),
            latency: None,
            looked: Instant::now(),
            refreshes_done: 0,
        };
        Self {
            name,
            calls: Semaphore::new(MAX_CALLS_AT_ONCE),
            state: watch::Sender::new(state.into()),
            refresh: RefreshSignal::default(),
        }
    }

    pub(crate) fn state(&self) -> Arc<State> {
        self.state.borrow().clone()
    }

    /// Waits until its tools are known, with every change that it has told of, or until it is down.
    pub(crate) async fn settled(&self) {
        self.has_met(self.refresh.for_tools.load(Ordering::Relaxed)).await;
    }

    async fn has_met(&self, requested: u64) {
        let is_settled = |state: &Arc<State>| {
            state.link.as_ref().is_some_and(|link| link.is_err() || state.refreshes_done >= requested)
        };
        // The sender is this organ's own, so the wait cannot fail.
        let _ = self.state.subscribe().wait_for(is_settled).await;
    }

    pub(crate) async fn look_again(&self) {
        self.refresh.add();
        let requested = *self.refresh.count.borrow();
        self.has_met(requested).await;
    }

    /// Not every server says when its tools change, so they are listed again before a call that follows a pause.
    pub(crate) async fn look_if_stale(&self) {
        if self.state().looked.elapsed() > LISTING_TTL && self.calls.available_permits() + 1 >= MAX_CALLS_AT_ONCE {
            // A slow server is called as it was last listed.
            let _ = timeout(LISTING_TTL, self.look_again()).await;
        }
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        self.state.send_modify(|state| change(Arc::make_mut(state)));
    }

    pub(crate) async fn tend(self: Arc<Self>, shared: Arc<Shared>) {
        let forever = async {
            let mut delays = BACK_OFF.build();
            loop {
                let started = Instant::now();
                let Err(cause) = self.connect_and_watch(&shared).await else {
                    self.update(|state| state.link = None);
                    continue;
                };
                if self.state().link.as_ref().is_some_and(Result::is_ok) && started.elapsed() > STEADY {
                    delays = BACK_OFF.build();
                }
                self.go_down(&cause);
                sleep(delays.next().unwrap_or(MAX_DELAY)).await;
            }
        };
        shared.closing.run_until_cancelled(forever).await;
        self.go_down("aforge is stopping");
    }

    fn go_down(&self, cause: &str) {
        if let Some(Ok(link)) = &self.state().link {
            link.end(cause);
        }
        self.update(|state| (state.link, state.latency) = (Some(Err(cause.to_owned())), None));
    }

    /// The outer error is a mistake in them, during which every call is held.
    async fn current_settings(&self, shared: &Shared) -> Result<Result<Arc<ServerSettings>, String>, String> {
        let name = self.name.clone();
        let reading = shared.pool.work(move |handle| {
            Ok(handle.context.config_error.clone().map_or_else(|| Ok(handle.context.server(&name)), Err))
        });
        Ok(reading
            .await
            .map_err(|error| error.to_string())??
            .map(Arc::new)
            .ok_or("the settings no longer name it, or are no longer trusted".to_owned()))
    }

    /// Ends well only if its settings have changed.
    async fn connect_and_watch(&self, shared: &Arc<Shared>) -> Result<(), String> {
        if shared.pool.engine.is_halted() {
            return Err("aforge is halted; `aforge resume` ends that".to_owned());
        }
        let settings = self.current_settings(shared).await??;
        self.update(|state| state.settings = settings.clone());

        let (mut refresh, mut listing) = (self.refresh.count.subscribe(), None);
        let opening = timeout(START_TIMEOUT, Link::open(&self.name, &settings, shared, self.refresh.clone()));
        let link = Arc::new(opening.await.map_err(|_| unanswered(START_TIMEOUT))??);
        loop {
            let (requested, asked) = (*refresh.borrow_and_update(), Instant::now());
            match timeout(ANSWER_TIMEOUT, link.list(listing.as_ref())).await {
                Ok(Ok(fresh)) => {
                    let (latency, State { offers: known, settings: before, .. }) =
                        (asked.elapsed(), (*self.state()).clone());
                    let settings = self.current_settings(shared).await.unwrap_or(Ok(before.clone()))?;
                    if !settings.connects_like(&before) {
                        link.end("its settings have changed");
                        return Ok(());
                    }
                    let is_same = listing.as_ref() == Some(&fresh)
                        && settings == before
                        && known.tools.iter().all(|tool| tool.doubt.is_none());
                    let offers =
                        if is_same { known.clone() } else { self.offers_of(&fresh, &settings, shared).await? };
                    listing = Some(fresh);
                    let has_changed = *offers != *known;
                    self.update(|state| {
                        (state.link, state.offers, state.settings) = (Some(Ok(link.clone())), offers, settings);
                        (state.latency, state.looked, state.refreshes_done) =
                            (Some(latency), Instant::now(), requested);
                    });
                    shared.changes.send_if_modified(|()| has_changed);
                }
                // A busy server may be silent, or refuse more, and each call has a time limit of its own.
                _ if self.calls.available_permits() < MAX_CALLS_AT_ONCE => {}
                Ok(Err(cause)) => return Err(link.end(&cause)),
                Err(_) => return Err(unanswered(ANSWER_TIMEOUT)),
            }
            tokio::select! {
                cause = link.ended() => return Err(cause),
                _ = async { tokio::join!(sleep(MIN_PAUSE), timeout(HEARTBEAT, refresh.changed())) } => {}
            }
        }
    }

    async fn offers_of(
        &self,
        listing: &Listing,
        settings: &Arc<ServerSettings>,
        shared: &Shared,
    ) -> Result<Arc<Offers>, String> {
        let (name, listing, settings) = (self.name.clone(), listing.clone(), settings.clone());
        let offers = shared.pool.work(move |handle| Offers::vetted(&name, &settings, listing, &mut handle.vault));
        offers.await.map(Arc::new).map_err(|error| error.to_string())
    }
}

fn unanswered(timeout: Duration) -> String {
    format!("it gave no answer in {} seconds", timeout.as_secs())
}
