//! Shows a reply as it streams: the answer on standard output, and all else on standard error, each under its name.

use crate::{progress::note, terminal};
use anyhow::Result;
use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};
use tensorite_engine::{Event, Finish, FinishReason, Usage};

/// Prints a reply and then its speed. `longest` is the context's length.
///
/// It returns the answer, unless the reply was stopped before any of that.
pub(super) fn print(reply: impl Iterator<Item = tensorite::Result<Event>>, longest: usize) -> Result<Option<String>> {
    let (mut answer, mut aside) = (String::new(), Aside::default());
    for event in reply {
        match event? {
            Event::Text(text) => {
                aside.close();
                show(&text)?;
                answer += &text;
            }
            Event::Reasoning(text) => {
                aside.open("[reasoning] ".into());
                tell(&text);
            }
            Event::ToolCall { name, .. } => {
                aside.close();
                aside.open(format!("[to {name}] "));
            }
            Event::ToolArguments { text, .. } => tell(&text),
            Event::Finish(finish) => {
                aside.close();
                show("\n")?;
                report(&finish, longest);
                return Ok(Some(answer));
            }
            _ => {}
        }
    }
    aside.close();
    show("\n")?;
    note("[stopped]");
    Ok(Some(answer).filter(|answer| !answer.is_empty()))
}

/// The label of the line that is open on standard error.
#[derive(Default)]
struct Aside(Option<String>);

impl Aside {
    fn open(&mut self, label: String) {
        if self.0.as_ref() != Some(&label) {
            self.close();
            tell(self.0.insert(label));
        }
    }

    fn close(&mut self) {
        self.0.take().inspect(|_| note(""));
    }
}

/// As with notes, nobody need listen.
fn tell(text: &str) {
    let _ = io::stderr().write_all(terminal::printable(text).as_bytes());
}

fn report(Finish { reason, usage, .. }: &Finish, longest: usize) {
    let &Usage { prompt_tokens, cached_tokens: cached, reply_tokens, drafted_tokens, accepted_tokens, .. } = usage;
    if *reason == FinishReason::ContextFull {
        note(format_args!("The reply stops here: the context of {longest} tokens is full (-c sets it)."));
    }
    // The first token comes with the prompt, and one that ends the turn takes its time too.
    let timed = reply_tokens + usize::from(matches!(reason, FinishReason::EndOfTurn | FinishReason::ToolCalls));
    let reused = if cached > 0 { format!(" after {cached} cached") } else { String::new() };
    let guessed = format!(", {accepted_tokens} of {drafted_tokens} guesses right");
    note(format_args!(
        "[prompt: {} tokens{reused}{} | reply: {reply_tokens} tokens{}{}]",
        prompt_tokens - cached,
        speed(prompt_tokens - cached, usage.prompt_time),
        speed(timed.saturating_sub(1), usage.reply_time),
        if drafted_tokens > 0 { &guessed } else { "" },
    ));
}

/// A terminal gets control characters as text, and a pipe gets exactly what the model said.
fn show(text: &str) -> io::Result<()> {
    let mut out = io::stdout();
    let shown = out.is_terminal().then(|| terminal::printable(text));
    out.write_all(shown.as_deref().unwrap_or(text).as_bytes())?;
    out.flush()
}

fn speed(tokens: usize, time: Duration) -> String {
    if tokens == 0 { String::new() } else { format!(", {:.1} tokens/s", tokens as f64 / time.as_secs_f64()) }
}
