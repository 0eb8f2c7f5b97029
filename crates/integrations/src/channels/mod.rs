//! Tells people of tickets wherever they are, and takes their answers.
//!
//! Any aforge process may do this. A lock for each channel keeps two from sending the same notice.

mod a2a;
mod settings;
mod telegram;
mod telegram_answers;
mod webhook;

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aforge_core::{Digest, mask_secrets, start_of};
use aforge_vault::{Answer, Delivery, Durability, News, Notice, Ticket, TicketError, TicketStatus, Vault};
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use ureq::Body;
use ureq::http::Response;

pub use self::settings::webhook_secret;
use self::telegram::Bot;
use crate::{Engine, EngineError, TicketView};

const IDLE: Duration = Duration::from_millis(200);
/// While an update is left for another reader, Telegram answers each request at once.
const SHARED_BOT_INTERVAL: SignedDuration = SignedDuration::from_secs(2);
const MAX_BACKOFF: i64 = 60;
const MAX_RETRY_AFTER: i64 = 3600;
const MAX_REPLY_BYTES: u64 = 8 << 20;
const MIN_TYPED_ID_LEN: usize = 6;
/// How long a request may take, and how long the bot may wait for an answer: for a passing command, and for a server.
const BRIEF: Timeouts = Timeouts { request: Duration::from_secs(3), answers: 1 };
const RESIDENT: Timeouts = Timeouts { request: Duration::from_secs(30), answers: 25 };

/// Whether threads of this process are seeing to the channels.
static IS_NOTIFIER_RUNNING: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
struct Timeouts {
    request: Duration,
    answers: u64,
}

/// One notice, on its way to one channel.
struct Post<'a> {
    /// The same for each try.
    id: String,
    notice: &'a Notice,
    ticket: &'a Ticket,
    card: TicketView,
    /// What the channel called its earlier message about this ticket.
    earlier: Option<&'a str>,
    timeout: Duration,
}

#[derive(Default)]
struct Sent {
    message: Option<String>,
    /// With the approver's id and name.
    answer: Option<(Answer, String, String)>,
    /// What was wrong with the reply, though the notice arrived.
    problem: Option<String>,
}

#[derive(Default)]
struct Undelivered {
    cause: String,
    retry_after: Option<i64>,
    /// The receiver objects to this one message.
    is_rejected: bool,
    /// The receiver wants no more messages at all.
    is_gone: bool,
    is_slow: bool,
}

trait Channel: Send + Sync {
    /// For people. It holds no secret.
    fn name(&self) -> String;
    /// Its whole address, of which only a digest is stored.
    fn address(&self) -> String;
    fn send(&self, post: &Post<'_>) -> Result<Sent, Undelivered>;
}

pub struct Notifier {
    engine: Engine,
    channels: Vec<Box<dyn Channel>>,
    bot: Option<Bot>,
}

#[derive(Serialize)]
pub struct ChannelState {
    pub channel: String,
    pub waiting: u32,
    pub error: Option<String>,
}

/// `888 approve ID` or `888 deny ID`.
pub fn typed_answer(text: &str) -> Option<(Answer, String)> {
    match text.to_lowercase().split_whitespace().collect::<Vec<_>>()[..] {
        [_, _, id] if id.len() < MIN_TYPED_ID_LEN => None,
        ["888", "approve", id] => Some((Answer::Approve, id.to_owned())),
        ["888", "deny", id] => Some((Answer::Deny, id.to_owned())),
        _ => None,
    }
}

/// What to tell a person who has just answered.
pub fn acknowledgement(ticket: &Ticket) -> String {
    match ticket.status {
        TicketStatus::Open => format!("Ticket {} has your approval, and needs a second person's.", ticket.id),
        TicketStatus::Approved | TicketStatus::Leased => format!("Ticket {} is approved.", ticket.id),
        _ => format!("Ticket {} is denied.", ticket.id),
    }
}

/// Goes on in the background with the deliveries that were too slow for a passing command.
pub fn deliver_slowly(engine: &Engine) -> Result<(), EngineError> {
    aforge_sandbox::leave_parent().map_err(|error| EngineError::Channel(error.to_string()))?;
    let (notifier, mut vault) = (Notifier::new(engine, false)?, engine.vault()?);
    notifier.channels.iter().try_for_each(|channel| notifier.deliver(&mut vault, channel.as_ref(), RESIDENT).map(drop))
}

/// One round of deliveries, unless this process has a notifier at work. `aforge channels` shows what went wrong.
pub(crate) fn deliver_once(engine: &Engine, takes_answers: bool) {
    if !IS_NOTIFIER_RUNNING.load(Ordering::Relaxed)
        && let Ok(notifier) = Notifier::new(engine, false)
        && !notifier.channels.is_empty()
        && let Ok(mut vault) = engine.vault()
    {
        let mut is_any_slow = false;
        for channel in &notifier.channels {
            is_any_slow |= notifier.deliver(&mut vault, channel.as_ref(), BRIEF).unwrap_or(false);
        }
        if is_any_slow {
            // If this fails, the next command tries again.
            let _ = aforge_sandbox::start_own_helper(&["channels", "deliver"]);
        }
        notifier.bot.iter().filter(|_| takes_answers).for_each(|bot| _ = notifier.listen(&mut vault, bot, BRIEF));
    }
}

impl Notifier {
    pub fn names(&self) -> Vec<String> {
        self.channels.iter().map(|channel| channel.name()).collect()
    }

    /// Goes on in threads of its own until the process ends. Each channel has one, so a slow one holds up no other.
    pub fn start(self) -> std::io::Result<()> {
        IS_NOTIFIER_RUNNING.store(true, Ordering::Relaxed);
        let notifier = Arc::new(self);
        // Past the channels come the bot's answers, and then the clock.
        (0..notifier.channels.len() + 2).try_for_each(|number| {
            let (notifier, mut vault) = (notifier.clone(), None);
            let mut work = move || {
                let opened = vault.take().map_or_else(|| notifier.engine.vault(), Ok)?;
                let vault = vault.insert(opened);
                match (notifier.channels.get(number), &notifier.bot) {
                    (Some(channel), _) => notifier.deliver(vault, channel.as_ref(), RESIDENT).map(drop),
                    _ if number > notifier.channels.len() => Ok(vault.deny_expired(Timestamp::now())?),
                    (None, bot) => bot.iter().try_for_each(|bot| notifier.listen(vault, bot, RESIDENT)),
                }
            };
            let thread = std::thread::Builder::new().spawn(move || {
                loop {
                    // A vault that cannot be used now may be usable later, and then nothing has been lost.
                    std::thread::sleep(if work().is_ok() { IDLE } else { IDLE * 10 });
                }
            });
            thread.map(drop)
        })
    }

    /// Tries each channel that is due, and says how all of them stand.
    pub fn states(&self) -> Result<Vec<ChannelState>, EngineError> {
        let (mut vault, mut states) = (self.engine.vault()?, Vec::new());
        for channel in &self.channels {
            self.deliver(&mut vault, channel.as_ref(), RESIDENT)?;
            let (delivery, _) = vault.delivery(&key_of(&channel.address()))?;
            states.push(ChannelState {
                channel: channel.name(),
                waiting: vault.notices_after(delivery.done)?,
                error: delivery.error,
            });
        }
        if let Some(bot) = &self.bot {
            self.listen(&mut vault, bot, Timeouts { answers: 0, ..RESIDENT })?;
            let error = vault.delivery(&key_of(&bot.address()))?.0.error;
            states.push(ChannelState { channel: "answers from Telegram".to_owned(), waiting: 0, error });
        }
        Ok(states)
    }

    /// The channel's state, if it is due and no other process is at work on it.
    fn claim(&self, vault: &mut Vault, key: &str) -> Result<Option<(Delivery, File)>, EngineError> {
        let path = self.engine.folders.state.join(format!("channel-{key}.lock"));
        let lock = File::create(&path).map_err(EngineError::state(&path))?;
        if lock.try_lock().is_err() {
            return Ok(None);
        }
        let (delivery, is_new) = vault.delivery(key)?;
        if is_new {
            store(vault, key, &delivery)?;
        }
        Ok((delivery.retry_at <= Timestamp::now()).then_some((delivery, lock)))
    }

    /// Returns whether the channel needs more time than a passing command can give it.
    fn deliver(&self, vault: &mut Vault, channel: &dyn Channel, timeout: Timeouts) -> Result<bool, EngineError> {
        let (key, started) = (key_of(&channel.address()), std::time::Instant::now());
        let Some((mut delivery, _lock)) = self.claim(vault, &key)? else { return Ok(false) };
        while let Some((position, notice)) =
            vault.notice_after(delivery.done)?.filter(|_| started.elapsed() < timeout.request)
        {
            let ticket = vault.ticket_starting_with(&notice.ticket)?;
            let sent = channel.send(&Post {
                id: format!("{}-{}", ticket.id, notice.news),
                card: TicketView::of(&ticket, &self.engine.folders.home, self.engine.well().ok().flatten().as_ref()),
                earlier: delivery.messages.get(&ticket.id).map(String::as_str),
                notice: &notice,
                ticket: &ticket,
                timeout: timeout.request,
            });
            let sent = match sent {
                Err(failure) if failure.is_slow && timeout.request < RESIDENT.request => return Ok(true),
                // A ticket that still waits is never given up.
                Err(failure)
                    if !failure.is_rejected || (notice.news == News::Held && ticket.status == TicketStatus::Open) =>
                {
                    return store(vault, &key, &after_failure(delivery, failure)).map(|()| false);
                }
                sent => sent.unwrap_or_default(),
            };
            if let Some((answer, id, name)) = sent.answer {
                // It may have been answered elsewhere meanwhile, and that answer stands.
                let _ = self.engine.answer_in(vault, &ticket.id, answer, (&id, name));
            }
            delivery.messages.extend(sent.message.map(|message| (ticket.id.clone(), message)));
            if !matches!(notice.news, News::Held | News::HalfApproved) {
                delivery.messages.remove(&ticket.id);
            }
            delivery =
                Delivery { done: position, messages: delivery.messages, error: sent.problem, ..Delivery::default() };
            store(vault, &key, &delivery)?;
        }
        Ok(false)
    }

    fn listen(&self, vault: &mut Vault, bot: &Bot, timeout: Timeouts) -> Result<(), EngineError> {
        let key = key_of(&bot.address());
        let Some((mut delivery, _lock)) = self.claim(vault, &key)? else { return Ok(()) };
        let was_plain = delivery.error.is_none() && delivery.messages.is_empty();
        let heard = bot.take_answers(timeout, &mut delivery.messages, |said| {
            match self.engine.answer_in(vault, &said.ticket, said.answer, (&said.approver, said.name.clone())) {
                Ok(ticket) => Ok(Some(acknowledgement(&ticket))),
                Err(EngineError::Ticket(TicketError::Missing(_))) => Ok(None),
                Err(EngineError::Ticket(TicketError::Vault(error))) => Err(error.to_string()),
                Err(refused) => Ok(Some(format!("Not taken: {refused}."))),
            }
        });
        match heard {
            Err(failure) => store(vault, &key, &after_failure(delivery, failure)),
            Ok(()) if !delivery.messages.is_empty() => {
                let retry_at = Timestamp::now().saturating_add(SHARED_BOT_INTERVAL).unwrap_or_default();
                store(vault, &key, &Delivery { retry_at, messages: delivery.messages, ..Delivery::default() })
            }
            Ok(()) if was_plain => Ok(()),
            Ok(()) => store(vault, &key, &Delivery::default()),
        }
    }
}

fn key_of(address: &str) -> String {
    format!("{:.16}", Digest::of_bytes(address.as_bytes()).as_str())
}

fn store(vault: &mut Vault, key: &str, delivery: &Delivery) -> Result<(), EngineError> {
    Ok(vault.write(Durability::WithNextWrite, |writer| writer.store_delivery(key, delivery))?)
}

fn after_failure(delivery: Delivery, failure: Undelivered) -> Delivery {
    let backoff = (1_i64 << delivery.failures.min(6)).min(MAX_BACKOFF);
    let wait = SignedDuration::from_secs(failure.retry_after.map_or(backoff, |wait| wait.clamp(1, MAX_RETRY_AFTER)));
    let retry_at =
        if failure.is_gone { Timestamp::MAX } else { Timestamp::now().saturating_add(wait).unwrap_or_default() };
    Delivery { failures: delivery.failures.saturating_add(1), retry_at, error: Some(failure.cause), ..delivery }
}

impl From<String> for Undelivered {
    fn from(cause: String) -> Self {
        Self { cause: start_of(&mask_secrets(&cause), 300), ..Self::default() }
    }
}

/// Any status but a success is a failure, and comes with the reply's JSON. No error names the address.
fn post_json(
    url: &str,
    headers: &[(&str, &str)],
    body: &str,
    timeout: Duration,
) -> Result<serde_json::Value, (Undelivered, serde_json::Value)> {
    let request = aforge_engine::client_for(url, timeout).post(url).content_type("application/json");
    let sent = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value)).send(body);
    let mut response: Response<Body> = sent.map_err(|error| {
        let is_slow = matches!(error, ureq::Error::Timeout(_));
        (Undelivered { is_slow, ..error.to_string().replace(url, "…").into() }, ().into())
    })?;
    let reply = response.body_mut().with_config().limit(MAX_REPLY_BYTES).read_json().unwrap_or_default();
    if response.status().is_success() {
        return Ok(reply);
    }
    let status = response.status();
    let retry_after = aforge_engine::retry_after(response.headers()).map(|wait| wait.as_secs().cast_signed());
    let (is_rejected, is_gone) = ([400, 413, 422].contains(&status.as_u16()), status.as_u16() == 410);
    let next = if is_gone { ", so it is sent nothing more; give another address" } else { "" };
    Err((
        Undelivered { cause: format!("it answered {status}{next}"), retry_after, is_rejected, is_gone, is_slow: false },
        reply,
    ))
}

impl Post<'_> {
    fn headline(&self) -> String {
        let by = self.notice.by.as_deref().map(|by| format!(" by {}", aforge_core::plain(by))).unwrap_or_default();
        let word = match self.notice.news {
            News::Held => "888_HOLD: a person must decide".to_owned(),
            News::HalfApproved => format!("888_HOLD: approved{by}, and a second person must decide"),
            News::Expired => "Expired, and so denied".to_owned(),
            News::Approved => format!("Approved{by}"),
            News::Denied => format!("Denied{by}"),
            News::Withdrawn => format!("Withdrawn{by}"),
            News::Revoked => format!("Revoked{by}"),
        };
        format!("{word}\nticket  {}", self.ticket.id)
    }

    /// Upstream's fields for a notice and for an escalation, and then ours.
    fn fields(&self) -> serde_json::Value {
        let (card, request) = (&self.card, &self.ticket.request);
        let (command, session) = (card.command.join("\n"), request.session.as_deref().map(aforge_core::plain));
        let floors = request.ruling.floors.iter().filter(|floor| floor.status == aforge_core::FloorStatus::Fail);
        let (summary, details) = card.text();
        serde_json::json!({
            "event": if self.notice.news == News::Held { "888_HOLD" } else { "888_UPDATE" },
            "type": format!("ticket.{}", self.notice.news),
            "timestamp": self.notice.time,
            "holdId": card.id,
            "jobId": card.id,
            "sessionId": session,
            "task": command,
            "prompt": command,
            "planSummary": card.why.first(),
            "floorsTriggered": floors.map(|floor| &floor.floor).collect::<Vec<_>>(),
            "by": self.notice.by.as_deref().map(aforge_core::plain),
            "ticket": card,
            "summary": format!("{}\n{summary}{details}", self.headline()),
        })
    }
}
