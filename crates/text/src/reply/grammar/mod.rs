//! The grammar of a whole reply: free reasoning, then an answer or calls that satisfy their tools' schemas.

mod arguments;
mod lark;

use super::{
    Expected,
    pattern::Piece,
    tools::{Choice, in_tool},
};
use crate::Grammar;
use arguments::Values;
use lark::{ANY, Exit, Lark, Trigger};
use tensorite_base::Result;

/// One form of a reply's first call: the marks before its name, and the rule for all that follows them.
struct Opening {
    marks: Vec<Piece>,
    then: Option<String>,
}

impl Expected {
    /// None if the reply is free. With `is_reasoning`, the prompt has opened the reasoning.
    pub(crate) fn grammar(&self, answer: Option<&Grammar>, is_reasoning: bool) -> Result<Option<Grammar>> {
        if self.tools.choice == Choice::Absent && (answer.is_none() || self.thought.is_none()) {
            return Ok(answer.cloned());
        }
        let lark = &mut Lark::new(&self.controls);
        let openings = self.openings(lark)?;
        let start = match self.thought {
            None => self.body(lark, &openings, None),
            Some(thought) => {
                let [open, close] = [thought.open, thought.close].map(|mark| self.controls.pattern(&[mark]).0);
                let after = match &thought.headers {
                    Some(headers) => lark.marks(headers.next),
                    None if self.is_held => "/\\n{1,4}/?".into(),
                    None => String::new(),
                };
                let after = format!("{after} {}", self.body(lark, &openings, None));
                // Models forget to close their reasoning before a call. They also talk of calls in it.
                let calls = openings.iter().filter(|opening| !self.calls.leads && opening.then.is_some());
                let mut exits = Vec::from_iter(calls.map(|opening| opening.exit(Trigger::All)));
                exits.push(Exit { marks: &close, then: Some(&after), trigger: Trigger::All });
                let reasoning = lark.text_until(ANY, &exits, false);
                let opener = Exit { marks: &open, then: Some(&reasoning), trigger: Trigger::Leading };
                if is_reasoning { reasoning.clone() } else { self.body(lark, &openings, Some(opener)) }
            }
        };
        lark.define("start", &start);
        Ok(Some(Grammar::generated(lark.source.clone(), answer)))
    }

    /// The answer or the calls, or else what `other` starts.
    fn body(&self, lark: &mut Lark<'_>, openings: &[Opening], other: Option<Exit<'_>>) -> String {
        let headers = self.thought.and_then(|thought| Some((thought.headers.as_ref()?, thought.close)));
        let may_answer = self.tools.choice != Choice::Required;
        if may_answer && !self.is_held && headers.is_none() {
            let trigger = if self.calls.leads { Trigger::Leading } else { Trigger::First };
            let exits = Vec::from_iter(openings.iter().map(|opening| opening.exit(trigger)).chain(other));
            return lark.text_until(ANY, &exits, true);
        }
        let at_once = |exit: Exit<'_>| Some(format!("GAP? {} {}", lark.pieces(exit.marks, ""), exit.then?));
        let calls = Vec::from_iter(openings.iter().filter_map(|opening| at_once(opening.exit(Trigger::All))));
        let mut options = Vec::from_iter(calls.iter().cloned().chain(other.and_then(at_once)));
        let header = headers.map_or(String::new(), |(headers, _)| lark.marks(headers.answer));
        let answer = if self.is_held { "@answer".into() } else { lark.text_until(ANY, &[], true) };
        options.extend(may_answer.then(|| format!("{header} {answer}")));
        if let Some((headers, close)) = headers.filter(|_| self.tools.choice == Choice::Auto && !self.is_held) {
            let then = format!("{} ({})", lark.marks(headers.next), calls.join(" | "));
            let end = Exit { marks: &self.controls.pattern(&[close]).0, then: Some(&then), trigger: Trigger::All };
            options.push(format!("{} {}", lark.marks(headers.aside), lark.text_until(ANY, &[end], false)));
        }
        lark.rule(&options.join(" | "))
    }

    fn openings(&self, lark: &mut Lark<'_>) -> Result<Vec<Opening>> {
        let (calls, tools) = (self.calls, &self.tools);
        // For each form, what comes before the name, and the rule for the rest.
        let mut forms = Vec::new();
        for (head, tail) in calls.halves().filter(|_| tools.choice != Choice::Absent) {
            let (before, after) = head.split_at(head.find("$name").expect("each form has a name"));
            let (after, tail, mut options) = (self.controls.pattern(&[after]).0, lark.marks(tail), Vec::new());
            for tool in tools.list.iter().filter(|_| tools.may_be_called()) {
                let arguments = Values::of(lark, tool, calls.arguments, &tail);
                let arguments = arguments.map_err(|error| in_tool(&tool.name, error))?;
                options.push(format!("{} {arguments}", lark.pieces(&after, &lark::quoted(&tool.name))));
            }
            forms.push((before, tools.may_be_called().then(|| lark.rule(&options.join(" | ")))));
        }
        let next = forms.iter().filter_map(|(before, rest)| Some(format!("{} {}", lark.marks(before), rest.as_ref()?)));
        let next = Vec::from_iter(next).join(" | ");
        let more =
            calls.between.filter(|_| tools.are_parallel).map(|between| format!("({} ({next}))*", lark.marks(between)));
        // Some templates end the last line. A model that wants to say more would fill a whole gap.
        let end = format!("{} {} \"\\n\"?", more.unwrap_or_default(), lark.marks(calls.close));
        let opening = |(before, rest): (&str, Option<String>)| Opening {
            marks: self.controls.pattern(&[calls.open, before]).0,
            then: rest.map(|rest| format!("{rest} {end}")),
        };
        Ok(forms.into_iter().map(opening).collect())
    }
}

impl Opening {
    fn exit(&self, trigger: Trigger) -> Exit<'_> {
        Exit { marks: &self.marks, then: self.then.as_deref(), trigger }
    }
}
