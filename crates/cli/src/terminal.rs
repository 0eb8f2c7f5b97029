//! Writing for people. Commands and file names come from others, so they never reach a terminal as they are.

use std::cell::OnceCell;
use std::io::{BufWriter, Write};
use std::time::{Duration, Instant};

use aforge_core::Decision;
pub(crate) use aforge_core::{plain, some_of};
use aforge_snapshot::Progress;
use anstream::AutoStream;
use anstyle::{AnsiColor, Style};
use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressStyle};
use rustix::event::{PollFd, PollFlags, Timespec};

pub(crate) const GOOD: Style = AnsiColor::Green.on_default().bold();
pub(crate) const CAUTION: Style = AnsiColor::Yellow.on_default().bold();
pub(crate) const BAD: Style = AnsiColor::Red.on_default().bold();
pub(crate) const STRONG: Style = Style::new().bold();
pub(crate) const FAINT: Style = Style::new().dimmed();

/// A snapshot that is over sooner than this shows no progress.
const LONG_SNAPSHOT: Duration = Duration::from_millis(500);

/// Standard output, with colour only on a terminal and only if `NO_COLOR` is unset.
pub(crate) fn out() -> impl Write {
    BufWriter::new(AutoStream::auto(std::io::stdout().lock()))
}

/// The last line of a command that succeeded.
pub(crate) fn say(line: &str) -> crate::error::Status {
    let mut out = out();
    writeln!(out, "{line}")?;
    Ok(out.flush().map(|()| 0)?)
}

/// One line of aforge's own, on the error stream.
pub(crate) fn tell(style: Style, word: &str, text: &str) {
    tell_styled(&format!("aforge: {style}{word}:{style:#} {}\n", plain(text)));
}

pub(crate) fn tell_styled(text: &str) {
    // With no error stream there is nobody to tell.
    let _ = anstream::stderr().write_all(text.as_bytes());
}

/// Keys pressed before a question was shown are no answer to it.
pub(crate) fn discard_typed_ahead() {
    // With no terminal there are none.
    let _ = rustix::termios::tcflush(std::io::stdin(), rustix::termios::QueueSelector::IFlush);
}

/// Waits until there is something to read, or for `timeout`.
pub(crate) fn has_input(timeout: Duration) -> bool {
    let (stdin, timeout) = (std::io::stdin(), Timespec::try_from(timeout).ok());
    rustix::event::poll(&mut [PollFd::new(&stdin, PollFlags::IN)], timeout.as_ref()) == Ok(1)
}

pub(crate) fn style_of(decision: Decision) -> Style {
    match decision {
        Decision::Allow => GOOD,
        Decision::Hold => CAUTION,
        Decision::Deny => BAD,
    }
}

pub(crate) fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

/// Shows a long snapshot's progress, on a terminal only. Nobody knows beforehand how much there is.
pub(crate) fn progress_bar() -> impl Fn(Option<Progress>) {
    let showing = std::cell::RefCell::new((None::<Instant>, OnceCell::<ProgressBar>::new()));
    move |progress| {
        let Some(Progress { files, bytes, is_of_database }) = progress else {
            return showing.take().1.into_inner().into_iter().for_each(|bar| bar.finish_and_clear());
        };
        let (started, bar) = &mut *showing.borrow_mut();
        if started.get_or_insert_with(Instant::now).elapsed() > LONG_SNAPSHOT {
            let what = if is_of_database { "a database".to_owned() } else { counted(files, "file") };
            bar.get_or_init(sweeping_bar).set_message(format!("{what}, {}", HumanBytes(bytes)));
            bar.get().inspect(|bar| bar.inc(1));
        }
    }
}

fn sweeping_bar() -> ProgressBar {
    let frames: Vec<String> =
        (0..18).chain((0..18).rev()).map(|at| format!("{:<20}", " ".repeat(at) + "===")).collect();
    let style = ProgressStyle::with_template("aforge: taking a snapshot [{spinner}] {msg}")
        .unwrap_or_else(|_| ProgressStyle::default_spinner());
    ProgressBar::new_spinner().with_style(style.tick_strings(&frames.iter().map(String::as_str).collect::<Vec<_>>()))
}
