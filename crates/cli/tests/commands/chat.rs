//! The chat on a pseudo-terminal.

#![cfg(target_os = "linux")]

use crate::{
    fixture::{REPLY, Weights, chat, write_gguf},
    terminal::open_terminal,
    *,
};
use rustix::process::{ioctl_tiocsctty, setsid};
use rustix::termios::{Winsize, tcsetwinsize};
use std::io::{Read, Write};
use std::{os::unix::process::CommandExt, process::Child, thread};

const UP: &str = "\x1b[A";
const LEFT: &str = "\x1b[D";
const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";
/// The editor turns bracketed paste on when it starts to read a line.
const READY: &str = "\x1b[?2004h";

struct User {
    terminal: fs::File,
    /// What has been shown, and not yet waited for.
    shown: Vec<u8>,
    child: Child,
    sandbox: Sandbox,
}

impl User {
    /// Its model has a token for each byte of the messages, and one for the line end that it replies to.
    fn new(options: &str) -> Self {
        Self::with(options, |_, _| {})
    }

    fn with(options: &str, change: impl FnOnce(&Sandbox, &mut Command)) -> Self {
        let (sandbox, mut metadata, (terminal, screen)) = (Sandbox::new(), chat(), open_terminal());
        let template = "{% for m in messages %}{{ m.content }}{% endfor %}\
                        {{ '' if messages[-1].content.endswith('x') else '\n' }}";
        metadata.insert("tokenizer.chat_template", template);
        metadata.insert("tokenizer.ggml.add_bos_token", false);
        write_gguf(&sandbox.path("model"), &metadata, Weights::Scripted);
        tcsetwinsize(&terminal, Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        let mut command = sandbox.command(&format!("run model -t 1 {options}"));
        command.env("TERM", "xterm").env("TENSORITE_LOG", "tensorite::commands::run=debug");
        command.stdin(screen.try_clone().unwrap()).stdout(screen.try_clone().unwrap());
        command.stderr(screen.try_clone().unwrap());
        // SAFETY: these are two system calls, which allocate nothing.
        unsafe { command.pre_exec(move || Ok(setsid().and_then(|_| ioctl_tiocsctty(&screen))?)) };
        change(&sandbox, &mut command);
        let mut user = Self { terminal, shown: Vec::new(), child: command.spawn().unwrap(), sandbox };
        drop(command);
        user.until(READY);
        user
    }

    /// What is shown up to this text.
    #[track_caller]
    fn until(&mut self, text: &str) -> String {
        loop {
            if let Some(at) = self.shown.windows(text.len()).position(|own| own == text.as_bytes()) {
                return String::from_utf8_lossy(&Vec::from_iter(self.shown.drain(..at + text.len()))).into();
            }
            let mut buffer = [0; 1 << 16];
            let count = self.terminal.read(&mut buffer).unwrap_or(0);
            assert!(count > 0, "it ended before {text:?}: {}", String::from_utf8_lossy(&self.shown));
            self.shown.extend(&buffer[..count]);
        }
    }

    /// Presses keys, and gives what is shown up to `end`.
    #[track_caller]
    fn press(&mut self, keys: impl AsRef<[u8]>, end: &str) -> String {
        let (mut terminal, keys) = (self.terminal.try_clone().unwrap(), keys.as_ref());
        // The echo of a long paste must be read while it is written.
        thread::scope(|scope| {
            scope.spawn(move || terminal.write_all(keys).unwrap());
            self.until(end)
        })
    }

    /// Sends a message, and gives the prompt that the model got for it.
    #[track_caller]
    fn send(&mut self, keys: &str) -> String {
        prompt_in(&self.press(format!("{keys}\r"), READY))
    }

    fn end(&mut self, keys: &str) {
        self.terminal.write_all(keys.as_bytes()).unwrap();
        self.terminal.read_to_end(&mut self.shown).unwrap_err();
        assert!(self.child.wait().unwrap().success());
    }
}

/// The prompt that the log shows for a whole reply.
#[track_caller]
fn prompt_in(shown: &str) -> String {
    assert!(shown.contains("| reply: 7 tokens"), "{shown}");
    let tokens = shown.rsplit("the prompt is ").next().unwrap().lines().next().unwrap();
    String::from_utf8(serde_json::from_str(tokens).unwrap()).unwrap().trim_end().into()
}

impl Drop for User {
    fn drop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[test]
fn a_line_is_edited_and_comes_back_from_the_history() {
    let mut user = User::new("--system S");
    assert_eq!(user.send(&format!("añ€\x7fd{LEFT}c\x01>")), "S>añcd");
    assert_eq!(user.send(&format!("{UP}e")), format!("S>añcd{REPLY}>añcde"));
    assert!(user.press("/clear\r", READY).contains("forgotten"));
    user.press(format!("dropped{CTRL_C}"), READY);
    user.press("one\\\r", READY);
    assert_eq!(user.send("two"), "Sone\ntwo");
    user.end(CTRL_D);
}

#[test]
fn commands_reach_no_model_but_a_path_does() {
    let mut user = User::new("-n 9");
    assert!(user.press("/help\r", READY).contains("Stop the reply"));
    assert!(user.press("/quit\r", READY).contains("no command /quit"));
    assert!(user.press(b"\xC3(", READY).contains("not UTF-8"));
    assert_eq!(user.send("/usr/bin"), "/usr/bin");
    user.end("/exit\r");
}

#[test]
fn a_paste_is_one_turn_and_one_that_is_too_long_costs_nothing() {
    let (mut user, paste) = (User::new("-c 8000"), |text: &str| format!("\x1b[200~{text}\x1b[201~"));
    let text = format!("/exit\n\n\tindented\\\n{}", "a".repeat(5000));
    assert_eq!(user.send(&paste(&text.replace('\n', "\r"))), text);
    let shown = user.press(paste(&"b".repeat(9000)) + "\r", READY);
    assert!(shown.contains("has 9001 tokens, but the context holds 8000"), "{shown}");
    assert!(user.press(paste(&"b".repeat(4095)) + "\r", READY).contains("may have cut that line"));
    assert_eq!(user.send("c"), format!("{text}{REPLY}c"));
    user.end(CTRL_D);
}

#[test]
fn lines_that_come_together_are_all_answered() {
    let mut user = User::new("-n 9");
    user.press("a\rb\r", READY);
    assert_eq!(prompt_in(&user.until(READY)), format!("a{REPLY}b"));
    user.end(CTRL_D);
}

#[test]
fn ctrl_c_stops_a_reply_and_keeps_the_chat() {
    // The reply to `x` ends only with the context.
    let mut user = User::new("-c 1000000 --speculate off");
    user.press("ax\r", "xxxx");
    assert!(user.press(CTRL_C, READY).contains("[stopped]"));
    let prompt = user.send("b");
    assert!(prompt.starts_with("axxxxx") && prompt.ends_with("xb"), "{prompt}");
    user.end(CTRL_D);
}

#[test]
fn a_file_for_standard_output_gets_only_the_answers() {
    let mut user = User::with("-n 9", |sandbox, command| {
        command.stdout(fs::File::create(sandbox.path("answers")).unwrap());
    });
    user.send("hi");
    user.end(CTRL_D);
    assert_eq!(user.sandbox.read("answers"), format!("{REPLY}\n").as_bytes());
}
