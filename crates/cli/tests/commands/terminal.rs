//! What a model says cannot drive a terminal.

#![cfg(target_os = "linux")]

use crate::{
    fixture::{Weights, chat, write_gguf},
    *,
};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use std::{io::Read, os::fd::OwnedFd, process::Stdio};

/// It sets the title and clears the screen, with a control character of each range.
const ESCAPES: &str = "\x1b]0;title\x07\u{9b}2J\r";

/// The end that a user has, and the one that a program has.
pub(crate) fn open_terminal() -> (fs::File, OwnedFd) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let terminal = openpt(flags).unwrap();
    let screen = unlockpt(&terminal).and_then(|()| ioctl_tiocgptpeer(&terminal, flags)).unwrap();
    (terminal.into(), screen)
}

/// What a terminal gets as the standard output of a command.
fn on_terminal(sandbox: &Sandbox, line: &str) -> String {
    let (mut terminal, screen) = open_terminal();
    let mut child = sandbox.command(line).stdin(Stdio::null()).stdout(screen).stderr(Stdio::null()).spawn().unwrap();
    let mut shown = Vec::new();
    // A terminal whose other end is closed gives an error, and not an end.
    terminal.read_to_end(&mut shown).unwrap_err();
    assert!(child.wait().unwrap().success(), "{line}");
    String::from_utf8(shown).unwrap().replace("\r\n", "\n")
}

#[test]
fn escapes_are_text_on_a_terminal_and_exact_in_a_pipe() {
    let (sandbox, mut metadata) = (Sandbox::new(), chat());
    // The last token of the scripted reply is no longer a byte.
    let tokens: &tensorite::gguf::Strings = metadata.require("tokenizer.ggml.tokens").unwrap();
    let mut tokens = Vec::from_iter(tokens.iter().map(String::from));
    let mut types = metadata.require::<&[i32]>("tokenizer.ggml.token_type").unwrap().to_vec();
    (tokens[usize::from(b'!')], types[usize::from(b'!')]) = (format!("{ESCAPES}!"), 1);
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", types);
    metadata.insert(format!("key{ESCAPES}"), ESCAPES);
    write_gguf(&sandbox.path("model"), &metadata, Weights::Scripted);

    assert_eq!(sandbox.succeeds("run model -p hi").stdout, format!("Hé€{ESCAPES}!\n"));
    assert_eq!(on_terminal(&sandbox, "run model -p hi"), "Hé€\\u{1b}]0;title\\u{7}\\u{9b}2J\\r!\n");
    for line in ["inspect model", "inspect model --json"] {
        let shown = on_terminal(&sandbox, line);
        assert!(shown.contains("title") && !shown.contains(|c: char| c.is_control() && c != '\n'), "{line}");
    }
}
