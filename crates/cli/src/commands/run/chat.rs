//! A conversation of many turns, from a terminal or from the lines of a pipe.

use super::{Requests, editor::Editor, interrupt::Interrupt, printer, prompt, refuse_too_long};
use crate::{progress::note, terminal::one_line};
use anyhow::Result;
use std::io::{self, IsTerminal};
use tensorite_engine::{Engine, Event, Message, Reply};

const HELP: &str = "\
/clear    Forget the conversation, but for the system message
/exit     End the chat, as Ctrl-D does
/help     Show this
Enter     Send the message. A line that ends in \\ goes on, and a paste is one message
Ctrl-C    Stop the reply, or drop what you have typed
Up, Down  Bring back earlier messages, which Ctrl-R searches";

pub(super) fn run(requests: &Requests<'_>, engine: &Engine) -> Result<()> {
    let mut chat = Conversation { requests, engine, messages: Vec::new() };
    if io::stdin().is_terminal() {
        return chat.on_terminal();
    }
    let mut input = prompt::chat_input()?;
    while let Some(text) = prompt::read_message(&mut input)? {
        chat.answer(text, |reply| reply)?;
    }
    Ok(())
}

struct Conversation<'a> {
    requests: &'a Requests<'a>,
    engine: &'a Engine,
    /// Whole exchanges, without the system message.
    messages: Vec<Message>,
}

impl Conversation<'_> {
    fn on_terminal(&mut self) -> Result<()> {
        let (mut editor, interrupt) = (Editor::new()?, Interrupt::catch()?);
        note("Type a message, or /help. Ctrl-D ends the chat.");
        while let Some(text) = editor.read_message()? {
            // A path, or a sentence that starts with one, is a message.
            match text.trim_end().strip_prefix('/').filter(|word| word.chars().all(char::is_alphabetic)) {
                Some("exit") => break,
                Some("help") => note(HELP),
                Some("clear") => {
                    self.messages.clear();
                    note("The conversation is forgotten.");
                }
                Some(other) => note(format_args!("There is no command /{other}. There are /clear, /exit and /help.")),
                None => match self.answer(text, |reply| interrupt.watch(reply)) {
                    Err(error) if self.engine.health().is_ok() && !error.is::<io::Error>() => {
                        note(one_line(&format!("error: {error:#}")));
                    }
                    result => result?,
                },
            }
        }
        Ok(())
    }

    /// Prints the reply to a message. If that fails, or is stopped before it says anything, the chat is as it was.
    fn answer<Events>(&mut self, text: String, events: impl FnOnce(Reply) -> Events) -> Result<()>
    where
        Events: Iterator<Item = tensorite::Result<Event>>,
    {
        let (processor, longest) = (self.engine.processor().expect("it was given one"), self.engine.longest());
        let room = longest - self.requests.room_for_reply().min(longest / 4);
        let mut kept = [&self.messages[..], &[Message::user(text)]].concat();
        let (request, tokens) = loop {
            let (request, tokens) = self.requests.make(processor, self.requests.turn(&kept))?;
            if tokens <= room || kept.len() == 1 {
                break (request, tokens);
            }
            // What follows a gap must be read again, so half of the exchanges go at once.
            kept.drain(..2 * (kept.len() / 2).div_ceil(2));
        };
        refuse_too_long(tokens, longest)?;
        if let dropped @ 1.. = self.messages.len() + 1 - kept.len() {
            note(format_args!(
                "The context of {longest} tokens is nearly full: forgetting the {dropped} oldest messages."
            ));
        }
        if let Some(answer) = printer::print(events(self.engine.submit(request)?), longest)? {
            kept.push(Message::assistant(answer));
            self.messages = kept;
        }
        Ok(())
    }
}
