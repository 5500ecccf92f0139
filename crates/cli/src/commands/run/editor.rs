//! Reads a chat's messages from a terminal, with editing and a history.

use super::prompt::goes_on;
use crate::progress::note;
use anyhow::{Context, Result};
use rustyline::{Behavior, Config, DefaultEditor, error::ReadlineError};
use std::io::ErrorKind;

/// Linux silently drops the bytes of a line beyond these, if it comes during a reply, or if `TERM` is `dumb`.
const TERMINAL_LINE: usize = 4095;

/// The history stays in memory, so that no message is left on the disk.
pub(super) struct Editor(DefaultEditor);

impl Editor {
    pub(super) fn new() -> Result<Self> {
        // Standard output gets only the answers, also when it is a file.
        let config = Config::builder().behavior(Behavior::PreferTerm).max_history_size(1000)?.build();
        Ok(Self(DefaultEditor::with_config(config)?))
    }

    /// The next message that is not blank, or none after Ctrl-D.
    pub(super) fn read_message(&mut self) -> Result<Option<String>> {
        let mut message = String::new();
        note("");
        loop {
            match self.0.readline(if message.is_empty() { "> " } else { "  " }) {
                Ok(line) if line.len() == TERMINAL_LINE => {
                    self.0.add_history_entry(line)?;
                    note(format_args!(
                        "The terminal may have cut that line at {TERMINAL_LINE} bytes, so it is not sent."
                    ));
                }
                Ok(line) if goes_on(&mut message, &line) => {}
                Ok(_) => {
                    self.0.add_history_entry(&message)?;
                    return Ok(Some(message));
                }
                Err(ReadlineError::Interrupted) => {
                    message.clear();
                    note("Ctrl-D or /exit ends the chat.");
                }
                Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => {
                    note("That line is not UTF-8; type it again.");
                }
                Err(ReadlineError::Eof) => return Ok(None),
                Err(error) => return Err(error).context("cannot read the terminal"),
            }
        }
    }
}
