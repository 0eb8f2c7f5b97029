//! Tells the person at this machine of a hold: by the terminal's bell, and by a notification that takes their answer.
//!
//! The process that was held may end at once, so each notification has a process of its own. That ends with the ticket.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use aforge_core::start_of;
use aforge_engine::{local_approver, person, variable};
use aforge_vault::{Answer, Ticket, TicketStatus};
use futures_util::StreamExt;
use jiff::Timestamp;
use zbus::{Connection, Message, MessageStream, Variant};

use crate::{Engine, EngineError, TicketView};

const SERVICE: &str = "org.freedesktop.Notifications";
const OBJECT: &str = "/org/freedesktop/Notifications";
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const BUS_TIMEOUT: Duration = Duration::from_secs(10);
/// A desktop cuts a longer command short, and nobody should approve what they have not seen whole.
const MAX_COMMAND_LEN: usize = 240;
const MAX_COMMAND_LINES: usize = 3;
/// An agent that is held again and again fills neither the screen nor the process table.
const MAX_SHOWN: usize = 5;
/// A notification of this urgency stays until it is answered.
const CRITICAL: u8 = 2;

/// Rings the terminal, and has the ticket shown if there is a session bus.
pub(crate) fn alert(engine: &Engine, ticket: &Ticket) {
    let settings = engine.oversight().map(|oversight| oversight.channels).unwrap_or_default();
    let is_on = |name: &str, setting: Option<bool>| match variable(name) {
        Some(value) => !value.eq_ignore_ascii_case("off"),
        None => setting != Some(false),
    };
    if is_on("AFORGE_BELL", settings.bell) {
        aforge_sandbox::ring_terminal();
    }
    let has_bus = variable("DBUS_SESSION_BUS_ADDRESS").is_some()
        || variable("XDG_RUNTIME_DIR").is_some_and(|folder| Path::new(&folder).join("bus").exists());
    if has_bus
        && is_on("AFORGE_DESKTOP", settings.desktop)
        && let Err(error) = aforge_sandbox::start_own_helper(&["notify", &ticket.id])
    {
        tracing::warn!(%error, "the ticket could not be shown on the desktop");
    }
}

/// Leaves the caller, shows the ticket, and returns when that has been answered or the notification dismissed.
pub fn ask_on_desktop(engine: &Engine, id: &str) -> Result<(), EngineError> {
    let state = &engine.folders.state;
    aforge_sandbox::leave_parent().map_err(EngineError::state(state))?;
    let Some(ticket) = engine.vault()?.ticket(id)? else { return Ok(()) };
    let Some(_place) = take_place(state, &ticket.id).map_err(EngineError::state(state))? else { return Ok(()) };
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(EngineError::state(state))?;
    let failed = |error: zbus::Error| EngineError::Channel(format!("the desktop cannot be reached: {error}"));
    let mut shown = runtime.block_on(Notification::show(engine, &ticket)).map_err(failed)?;
    let vault = engine.vault()?;
    let is_open = |ticket: &Ticket| ticket.status == TicketStatus::Open && ticket.expires > Timestamp::now();
    while vault.ticket(id)?.as_ref().is_some_and(is_open) {
        match runtime.block_on(shown.next_event()) {
            Event::Nothing => continue,
            Event::Dismissed => return Ok(()),
            Event::Pressed(answer) => {
                engine.answer_as(id, answer, (&local_approver(), format!("{} on the desktop", person())))?;
                break;
            }
        }
    }
    runtime.block_on(call(&shown.bus, "CloseNotification", &shown.id)).map(drop).map_err(failed)
}

/// Takes one of the places on the screen, for as long as the file is open. There is none if the ticket has one already.
fn take_place(state: &Path, ticket: &str) -> std::io::Result<Option<File>> {
    let open = |name: String| File::options().create(true).truncate(false).write(true).open(state.join(name));
    let choosing = open("desktop.lock".to_owned())?;
    choosing.lock()?;
    let mut free = None;
    for name in (0..MAX_SHOWN).map(|number| format!("desktop-{number}.lock")) {
        let place = open(name.clone())?;
        if place.try_lock().is_ok() {
            free.get_or_insert((place, name));
        } else if std::fs::read_to_string(state.join(name))? == ticket {
            return Ok(None);
        }
    }
    let Some((place, name)) = free else { return Ok(None) };
    std::fs::write(state.join(name), ticket)?;
    Ok(Some(place))
}

struct Notification {
    bus: Connection,
    signals: MessageStream,
    id: u32,
    /// Any program on the bus can send a signal, so only those from this connection count.
    server: Option<String>,
    offers_approval: bool,
}

enum Event {
    Nothing,
    Dismissed,
    Pressed(Answer),
}

async fn call<B>(bus: &Connection, method: &str, body: &B) -> zbus::Result<Message>
where
    B: serde::Serialize + zbus::DynamicType,
{
    bus.call_method(Some(SERVICE), OBJECT, Some(SERVICE), method, body).await
}

impl Notification {
    async fn show(engine: &Engine, ticket: &Ticket) -> zbus::Result<Self> {
        let bus = zbus::connection::Builder::session().method_timeout(BUS_TIMEOUT).build().await?;
        let rule = format!("type='signal',interface='{SERVICE}',path='{OBJECT}'");
        let signals = MessageStream::for_match_rule(rule.as_str(), &bus, None).await?;
        let abilities: Vec<String> = call(&bus, "GetCapabilities", &()).await?.body().deserialize()?;

        let card = TicketView::of(ticket, &engine.folders.home, None);
        let command = card.command.join("\n");
        let offers_approval = command.chars().count() <= MAX_COMMAND_LEN && card.command.len() <= MAX_COMMAND_LINES;
        let why = card.why.first().map(|why| start_of(why, MAX_COMMAND_LEN)).unwrap_or_default();
        let preview = if ticket.preview.is_none() { String::new() } else { format!("Preview: {}\n", card.preview) };
        let next = if offers_approval {
            "`aforge holds` shows more."
        } else {
            "It is too long to approve here; see `aforge holds`."
        };
        let mut body = format!("{}\n\n{why}\n{preview}Ticket {}. {next}", start_of(&command, MAX_COMMAND_LEN), card.id);
        if abilities.iter().any(|ability| ability == "body-markup") {
            body = body.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        }
        let folder = ticket.request.project.as_ref().unwrap_or(&ticket.request.cwd).file_name().unwrap_or_default();
        let title =
            aforge_core::plain(&format!("aforge: {} is held in {}", ticket.request.actor.name, folder.display()));
        let actions = if offers_approval { vec!["deny", "Deny", "approve", "Approve"] } else { vec!["deny", "Deny"] };
        let hints = HashMap::from([("urgency", Variant::from(CRITICAL))]);
        let reply =
            call(&bus, "Notify", &("aforge", 0_u32, "dialog-warning", title, body, actions, hints, 0_i32)).await?;
        let server = reply.header().sender().map(ToString::to_string);
        Ok(Self { id: reply.body().deserialize()?, bus, signals, server, offers_approval })
    }

    async fn next_event(&mut self) -> Event {
        let signal = match tokio::time::timeout(POLL_INTERVAL, self.signals.next()).await {
            Err(_) => return Event::Nothing,
            Ok(Some(Ok(signal))) => signal,
            Ok(_) => return Event::Dismissed,
        };
        let (header, body) = (signal.header(), signal.body());
        if header.sender().map(ToString::to_string) != self.server {
            return Event::Nothing;
        }
        match header.member().map(|name| name.as_str()) {
            Some("ActionInvoked") => match body.deserialize::<(u32, &str)>() {
                Ok((id, "approve")) if id == self.id && self.offers_approval => Event::Pressed(Answer::Approve),
                Ok((id, "deny")) if id == self.id => Event::Pressed(Answer::Deny),
                _ => Event::Nothing,
            },
            Some("NotificationClosed") if body.deserialize().is_ok_and(|(id, _): (u32, u32)| id == self.id) => {
                Event::Dismissed
            }
            _ => Event::Nothing,
        }
    }
}
