//! What the user says to a model: a prompt from the arguments, a file or a pipe, or a chat in a pipe.

use crate::{
    files::{STANDARD_INPUT, read_prose},
    progress::note,
};
use anyhow::{Context, Result, ensure};
use std::{
    io::{self, BufRead, IsTerminal, Read},
    path::Path,
    sync::{Mutex, mpsc},
    thread,
    time::Duration,
};
use tensorite_files::{decode_text, is_same_file};

/// The most bytes in a prompt or in a line of a chat. Ten million tokens of prose have fewer.
const LONGEST: u64 = 64 << 20;

/// How long standard input may be silent before the user is told what the command waits for.
const PATIENCE: Duration = Duration::from_secs(2);

/// Once a job has gone on without standard input, this tells whether text has come after all.
static LATE: Mutex<Option<mpsc::Receiver<bool>>> = Mutex::new(None);

fn read(path: &Path) -> Result<String> {
    read_prose(path, Some(LONGEST))
}

/// A file's text, and whatever else is piped in.
pub(super) fn from_file(path: &Path, is_job: bool) -> Result<String> {
    let is_standard_input = path == Path::new(STANDARD_INPUT) || is_same_file(path, "/dev/stdin".as_ref());
    if is_standard_input { read(path) } else { with_piped(&read(path)?, is_job) }
}

/// A prompt, and after a blank line whatever is piped in.
///
/// A slow writer looks just like a pipe that nobody will write to, so this waits, as `cat` does: to give up would lose a
/// document. But `mpirun` passes even a terminal on as a pipe, and so a job of ranks does not wait.
pub(super) fn with_piped(prompt: &str, is_job: bool) -> Result<String> {
    if io::stdin().is_terminal() {
        return Ok(prompt.into());
    }
    let (sender, has_come) = mpsc::channel();
    thread::spawn(move || sender.send(io::stdin().lock().fill_buf().is_ok_and(|text| !text.trim_ascii().is_empty())));
    if has_come.recv_timeout(PATIENCE).is_err() {
        if is_job {
            note("Nothing came on standard input, so the prompt has nothing from there; -f - waits for it.");
            *LATE.lock().expect("no holder panics") = Some(has_come);
            return Ok(prompt.into());
        }
        note("Waiting for standard input, which follows the prompt. If there is none, close it or add </dev/null.");
    }
    let piped = read(STANDARD_INPUT.as_ref())?;
    Ok(Vec::from_iter([prompt, &piped].into_iter().filter(|part| !part.is_empty())).join("\n\n"))
}

/// Fails if a reply was given without text that was piped in.
pub(super) fn refuse_late_input() -> Result<()> {
    let is_late = LATE.lock().expect("no holder panics").take().is_some_and(|has_come| has_come.try_recv() == Ok(true));
    ensure!(!is_late, "standard input came too late for the prompt, so the reply ignores it; -f - waits for it");
    Ok(())
}

/// Standard input, for [`read_message`]. Its lines are read as they come, but UTF-16 has no lines until it is decoded.
pub(super) fn chat_input() -> Result<Box<dyn BufRead>> {
    if matches!(io::stdin().lock().fill_buf(), Ok([0xFE | 0xFF, ..])) {
        return Ok(Box::new(io::Cursor::new(read(STANDARD_INPUT.as_ref())?)));
    }
    Ok(Box::new(io::stdin().lock()))
}

/// The next message that is not blank, or none at the end of the input.
pub(super) fn read_message(mut input: impl BufRead) -> Result<Option<String>> {
    let mut message = String::new();
    loop {
        let mut bytes = Vec::new();
        input.by_ref().take(LONGEST + 1).read_until(b'\n', &mut bytes).context("cannot read standard input")?;
        ensure!((message.len() + bytes.len()) as u64 <= LONGEST, "a message is longer than {} MiB", LONGEST >> 20);
        if bytes.is_empty() {
            return Ok(Some(message).filter(|message| !message.trim().is_empty()));
        }
        let line = decode_text(&bytes).ok().context("a line of standard input is not valid UTF-8")?;
        if !goes_on(&mut message, line.lines().next().unwrap_or_default()) {
            return Ok(Some(message));
        }
    }
}

/// Adds a line to a message, and says whether it needs another: after a backslash, or while it has nothing.
pub(super) fn goes_on(message: &mut String, line: &str) -> bool {
    match line.strip_suffix('\\') {
        Some(start) => message.extend([start, "\n"]),
        None if message.is_empty() && line.trim().is_empty() => {}
        None => {
            *message += line;
            return false;
        }
    }
    true
}
