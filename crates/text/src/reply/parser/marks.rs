//! The marks that a parser looks for outside a call's arguments, and where each counts.

use crate::reply::{Expected, formats::Headers, pattern::Pattern};

#[derive(Clone)]
pub(super) struct Mark {
    pub(super) pattern: Pattern,
    pub(super) scope: Scope,
    pub(super) opens: Part,
}

/// What a mark starts.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    Text,
    Reasoning,
    Call,
    /// A call whose arguments are whatever its message holds.
    LooseCall,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    Anywhere,
    /// Where only white space has come since the last mark.
    Start,
    InReasoning,
    StartOrReasoning,
    AfterReasoning,
    AfterArguments,
}

impl Expected {
    fn mark(&self, parts: &[&str], scope: Scope, opens: Part) -> Mark {
        let pattern = self.controls.pattern(parts);
        // Text never holds a control token by chance.
        let is_sure = pattern.starts_with_control() && scope != Scope::AfterArguments;
        Mark { pattern, scope: if is_sure { Scope::Anywhere } else { scope }, opens }
    }

    pub(super) fn thought_marks(&self) -> Vec<Mark> {
        let Some(thought) = self.thought else { return Vec::new() };
        let wrappers = thought.wrappers.iter().filter(|_| !self.is_held).map(|&mark| (mark, Scope::AfterReasoning));
        let headers = thought.headers.iter().flat_map(Headers::of_text);
        let texts = [(thought.close, Scope::InReasoning)].into_iter().chain(wrappers);
        let texts = texts.chain(headers.map(|header| (header, Scope::Start)));
        let texts = texts.map(|(mark, scope)| self.mark(&[mark], scope, Part::Text));
        [self.mark(&[thought.open], Scope::Start, Part::Reasoning)].into_iter().chain(texts).collect()
    }

    /// Of two marks that start alike, the longer comes first.
    pub(super) fn call_marks(&self) -> Vec<Mark> {
        let (calls, mut marks) = (self.calls, Vec::new());
        let scope = match (calls.leads, self.is_held) {
            (true, _) => Scope::Start,
            (false, true) => Scope::StartOrReasoning,
            (false, false) => Scope::Anywhere,
        };
        let halves = Vec::from_iter(calls.halves().filter(|_| self.tools.may_be_called()));
        for (_, tail) in &halves {
            let nexts =
                calls.between.iter().flat_map(|between| halves.iter().map(move |half| [tail, *between, half.0]));
            marks.extend(nexts.map(|parts| self.mark(&parts, Scope::AfterArguments, Part::Call)));
            marks.push(self.mark(&[tail, calls.close], Scope::AfterArguments, Part::Text));
        }
        marks.extend(halves.iter().map(|half| self.mark(&[calls.open, half.0], scope, Part::Call)));
        let loose = self.thought.iter().flat_map(|thought| &thought.headers).flat_map(|headers| headers.loose_calls);
        marks.extend(loose.map(|header| self.mark(&[header], Scope::Start, Part::LooseCall)));
        marks.retain(|mark| !mark.pattern.0.is_empty());
        marks
    }
}
