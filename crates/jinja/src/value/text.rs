//! Strings, whose every byte remembers whether it stems from the input.

use crate::budget::{Budget, Lease};
use crate::{Rendered, Result};
use std::ops::{Deref, Range};
use std::rc::Rc;

/// White space as Python sees it.
pub(crate) fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1C'..='\x1F').contains(&c)
}

/// A string's value. Its parts share its bytes.
#[derive(Clone)]
pub(crate) struct Str<'a> {
    source: Source<'a>,
    range: Range<usize>,
    /// Whether `safe` or `escape` made it. Jinja escapes what is added to such a string.
    pub(crate) is_markup: bool,
}

#[derive(Clone)]
enum Source<'a> {
    Own(&'a str),
    Input(&'a str),
    Built(Rc<Text<'a>>),
}

impl<'a> Str<'a> {
    pub(crate) fn own(text: &'a str) -> Self {
        Self { source: Source::Own(text), range: 0..text.len(), is_markup: false }
    }

    pub(crate) fn input(text: &'a str) -> Self {
        Self { source: Source::Input(text), ..Self::own(text) }
    }

    /// A slice that a method of `str` took from this string.
    pub(crate) fn part(&self, part: &str) -> Self {
        let start = self.range.start + (part.as_ptr().addr() - self.as_ptr().addr());
        Self { range: start..start + part.len(), ..self.clone() }
    }

    pub(crate) fn characters(&self) -> impl DoubleEndedIterator<Item = Self> {
        self.split_inclusive(|_| true).map(|c| self.part(c).markup(false))
    }

    pub(crate) fn markup(self, is_markup: bool) -> Self {
        Self { is_markup, ..self }
    }

    /// See [`Text::add_mapped`].
    pub(crate) fn mapped(&self, budget: &'a Budget, map: impl FnMut(usize, char, &mut String)) -> Result<Self> {
        Ok(Text::build(budget, |text| text.add_mapped(self, map))?.markup(self.is_markup))
    }

    fn is_from_input(&self, at: usize) -> bool {
        match &self.source {
            Source::Built(text) => text.from_input[self.range.start + at],
            source => matches!(source, Source::Input(_)),
        }
    }
}

impl Deref for Str<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        match &self.source {
            Source::Own(text) | Source::Input(text) => &text[self.range.clone()],
            Source::Built(text) => &text.string[self.range.clone()],
        }
    }
}

/// A string that is being written. Nothing else makes text, so nothing escapes the limits.
pub(crate) struct Text<'a> {
    string: String,
    from_input: Vec<bool>,
    lease: Lease<'a>,
}

impl<'a> Text<'a> {
    pub(crate) fn new(budget: &'a Budget) -> Result<Self> {
        Ok(Self { string: String::new(), from_input: Vec::new(), lease: Lease::new(budget)? })
    }

    pub(crate) fn build(budget: &'a Budget, write: impl FnOnce(&mut Self) -> Result<()>) -> Result<Str<'a>> {
        let mut text = Self::new(budget)?;
        write(&mut text).map(|()| text.finish())
    }

    pub(crate) fn budget(&self) -> &'a Budget {
        self.lease.budget
    }

    fn append(&mut self, text: &str) -> Result<()> {
        let limit = self.budget().limits.text;
        if text.len() > limit - self.string.len() {
            fail!("a string or the output grows beyond the limit of {limit} bytes");
        }
        self.budget().copy(text.len())?;
        self.lease.extend_by::<(u8, bool)>(text.len())?;
        self.string += text;
        Ok(())
    }

    /// Adds words of our own, such as a number or a bracket.
    pub(crate) fn put(&mut self, text: &str) -> Result<()> {
        self.add(&Str::own(text))
    }

    pub(crate) fn add(&mut self, text: &Str) -> Result<()> {
        self.append(text)?;
        match &text.source {
            Source::Built(built) => self.from_input.extend_from_slice(&built.from_input[text.range.clone()]),
            source => self.from_input.resize(self.string.len(), matches!(source, Source::Input(_))),
        }
        Ok(())
    }

    pub(crate) fn repeat(&mut self, text: &Str, count: usize) -> Result<()> {
        (0..if text.is_empty() { 0 } else { count }).try_for_each(|_| self.add(text))
    }

    /// Adds the few bytes that `map` writes for each character, given its offset. They stem from where it does.
    pub(crate) fn add_mapped(&mut self, text: &Str, mut map: impl FnMut(usize, char, &mut String)) -> Result<()> {
        let mut mapped = String::new();
        for (at, c) in text.char_indices() {
            mapped.clear();
            map(at, c, &mut mapped);
            self.append(&mapped)?;
            self.from_input.resize(self.string.len(), text.is_from_input(at));
        }
        Ok(())
    }

    pub(crate) fn finish(self) -> Str<'a> {
        Str { range: 0..self.string.len(), source: Source::Built(self.into()), is_markup: false }
    }

    pub(crate) fn into_output(self) -> Rendered {
        Rendered { steps: self.budget().spent(), text: self.string, from_input: self.from_input }
    }
}
