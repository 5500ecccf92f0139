//! Carries a plug-in's log to the host. A library has its own copy of `tracing`, out of the host's sight.

use crate::abi::{Host, c_string, string};
use std::ffi::c_char;
use std::fmt::{Debug, Write};
use tensorite_base::catch_panic;
use tracing::{Event, Level, Metadata, Subscriber, field::Field, span, subscriber::Interest};

/// The levels from 1 on.
pub(crate) const LEVELS: [Level; 5] = [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG, Level::TRACE];

pub(crate) static HOST: Host = Host { size: size_of::<Host>(), log_enabled, log };

/// Calls a macro of `tracing`, which needs its level as a constant.
macro_rules! at_level {
    ($level:expr, $macro:ident!($($rest:tt)*)) => {
        match $level {
            1 => tracing::$macro!(Level::ERROR $($rest)*),
            2 => tracing::$macro!(Level::WARN $($rest)*),
            3 => tracing::$macro!(Level::INFO $($rest)*),
            4 => tracing::$macro!(Level::DEBUG $($rest)*),
            _ => tracing::$macro!(Level::TRACE $($rest)*),
        }
    };
}

extern "C" fn log_enabled(level: u32) -> bool {
    catch_panic(|| Ok(at_level!(level, enabled!()))).unwrap_or(false)
}

unsafe extern "C" fn log(level: u32, from: *const c_char, message: *const c_char) {
    // SAFETY: the ABI makes both strings.
    let (from, message) = unsafe { (string(from), string(message)) };
    // A subscriber that panics leaves nowhere to report that.
    _ = catch_panic(|| {
        at_level!(level, event!(, "{from}: {message}"));
        Ok(())
    });
}

/// The plug-in's subscriber, which gives each event to the host as a line of text. Spans do not cross.
pub(crate) struct Forward(pub Host);

fn level_of(metadata: &Metadata) -> u32 {
    LEVELS.iter().filter(|&level| level <= metadata.level()).count() as u32
}

impl Subscriber for Forward {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        // The host's filter may change at any time.
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata) -> bool {
        // SAFETY: the host's functions are valid for ever.
        metadata.is_event() && unsafe { (self.0.log_enabled)(level_of(metadata)) }
    }

    fn event(&self, event: &Event) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            _ = if field.name() == "message" { write!(line, " {value:?}") } else { write!(line, " {field}={value:?}") };
        });
        let (from, line) = (c_string(event.metadata().target()), c_string(line.trim_start()));
        // SAFETY: as above, and both strings outlive the call.
        unsafe { (self.0.log)(level_of(event.metadata()), from.as_ptr(), line.as_ptr()) }
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
