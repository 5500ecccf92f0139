//! Ctrl-C, which in a chat stops the reply and not the program.

use anyhow::{Context as _, Result};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use tensorite_engine::{Event, Reply};

/// Why the reader of a reply wakes.
#[derive(PartialEq)]
enum Cause {
    Event,
    CtrlC,
}

struct OnEvent(mpsc::Sender<Cause>);

impl Wake for OnEvent {
    fn wake(self: Arc<Self>) {
        _ = self.0.send(Cause::Event);
    }
}

pub(super) struct Interrupt {
    causes: mpsc::Receiver<Cause>,
    waker: Waker,
}

impl Interrupt {
    pub(super) fn catch() -> Result<Self> {
        let (sender, causes) = mpsc::channel();
        let waker = Arc::new(OnEvent(sender.clone())).into();
        ctrlc::set_handler(move || _ = sender.send(Cause::CtrlC)).context("cannot catch Ctrl-C")?;
        Ok(Self { causes, waker })
    }

    /// A reply's events, which end early at Ctrl-C, even while the prompt is being read.
    pub(super) fn watch(&self, mut reply: Reply) -> impl Iterator<Item = tensorite::Result<Event>> {
        // A key that came late for the last reply is not meant for this one.
        self.causes.try_iter().for_each(drop);
        std::iter::from_fn(move || {
            while !self.causes.try_iter().any(|cause| cause == Cause::CtrlC) {
                match reply.poll_next(&mut Context::from_waker(&self.waker)) {
                    Poll::Ready(event) => return event,
                    Poll::Pending if self.causes.recv() == Ok(Cause::Event) => {}
                    Poll::Pending => break,
                }
            }
            None
        })
    }
}
