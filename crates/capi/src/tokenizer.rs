//! `tensorite_tokenizer` with its chat template, and `tensorite_decoder`.

use crate::arguments::{Items, Out, Text, choice, required, utf8};
use crate::gguf::GgufHandle;
use crate::memory::owned;
use crate::status::{Status, create, free, give, give_array};
use std::{mem, ptr::NonNull, sync::Arc};
use tensorite::{Error, Result};
use tensorite_text::{ChatTemplate, Decoder, Message, Tokenizer};

struct TokenizerHandle {
    tokenizer: Arc<Tokenizer>,
    /// A broken template fails only the calls that need it.
    template: Result<ChatTemplate>,
}

/// `tensorite_message`.
#[repr(C)]
pub(crate) struct Turn<'a> {
    role: Option<Text<'a>>,
    content: Option<Text<'a>>,
}

pub(crate) fn messages(turns: Items<Turn>, count: usize) -> Result<Vec<Message>> {
    let message =
        |turn: &Turn| Ok(Message::new(required(turn.role, "role")?.str()?, required(turn.content, "content")?.str()?));
    turns.take(count, "messages")?.iter().map(message).collect()
}

self_cell::self_cell! {
    struct OwningDecoder {
        owner: Arc<Tokenizer>,
        #[covariant]
        dependent: Decoder,
    }
}

struct DecoderHandle {
    decoder: OwningDecoder,
    /// What was last lent to the caller, and a zero.
    text: String,
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_tokenizer_new(gguf: Option<&GgufHandle>, out: Out<Box<TokenizerHandle>>) -> Status {
    create(out, "tokenizer", || {
        let metadata = required(gguf, "gguf")?.file.metadata();
        let template = ChatTemplate::from_gguf(metadata).transpose().unwrap_or_else(no_template);
        Ok(TokenizerHandle { tokenizer: Arc::new(Tokenizer::from_gguf(metadata)?), template })
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_tokenizer_from_json(json: Items<u8>, length: usize, out: Out<Box<TokenizerHandle>>) -> Status {
    create(out, "tokenizer", || {
        let tokenizer = Arc::new(Tokenizer::from_json(json.take(length, "json")?)?);
        Ok(TokenizerHandle { tokenizer, template: no_template() })
    })
}

fn no_template() -> Result<ChatTemplate> {
    Err(Error::unsupported("the model has no chat template"))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_tokenizer_free(handle: Option<Box<TokenizerHandle>>) {
    free(handle);
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_tokenizer_size(handle: Option<&TokenizerHandle>, size: Out<usize>) -> Status {
    give(size, "size", || Ok(required(handle, "tokenizer")?.tokenizer.vocabulary_size()))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_tokenizer_ends_turn(handle: Option<&TokenizerHandle>, token: u32, ends: Out<bool>) -> Status {
    give(ends, "ends", || Ok(required(handle, "tokenizer")?.tokenizer.ends_turn(token)))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_tokenizer_encode(
    handle: Option<&TokenizerHandle>,
    kind: i32,
    text: Items<u8>,
    length: usize,
    tokens: Out<NonNull<u32>>,
    count: Out<usize>,
) -> Status {
    give_array((tokens, "tokens"), (count, "count"), || {
        let methods = [Tokenizer::encode, Tokenizer::encode_prompt];
        let encode = choice(&methods, kind, "kind of text")?;
        owned(&encode(&required(handle, "tokenizer")?.tokenizer, utf8(text.take(length, "text")?)?)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_tokenizer_encode_chat(
    handle: Option<&TokenizerHandle>,
    source: Option<Text>,
    turns: Items<Turn>,
    turn_count: usize,
    tokens: Out<NonNull<u32>>,
    count: Out<usize>,
) -> Status {
    give_array((tokens, "tokens"), (count, "count"), || {
        let handle = required(handle, "tokenizer")?;
        let messages = messages(turns, turn_count)?;
        let template = match source {
            Some(source) => &ChatTemplate::new(source.str()?)?,
            None => handle.template.as_ref().map_err(Error::clone)?,
        };
        owned(&template.encode(&handle.tokenizer, &messages)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_tokenizer_decode(
    handle: Option<&TokenizerHandle>,
    tokens: Items<u32>,
    count: usize,
    text: Out<NonNull<u8>>,
    length: Out<usize>,
) -> Status {
    give_array((text, "text"), (length, "length"), || {
        owned(required(handle, "tokenizer")?.tokenizer.decode(tokens.take(count, "tokens")?).as_bytes())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_decoder_new(handle: Option<&TokenizerHandle>, out: Out<Box<DecoderHandle>>) -> Status {
    create(out, "decoder", || {
        let tokenizer = Arc::clone(&required(handle, "tokenizer")?.tokenizer);
        Ok(DecoderHandle { decoder: OwningDecoder::new(tokenizer, |it| it.decoder()), text: String::new() })
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_decoder_free(handle: Option<Box<DecoderHandle>>) {
    free(handle);
}

/// The body of a function that lends a decoder's next text.
fn spell(
    handle: Option<&mut DecoderHandle>,
    text: Out<*const u8>,
    length: Out<usize>,
    step: impl for<'a> FnOnce(&'a Arc<Tokenizer>, &mut Decoder<'a>) -> String,
) -> Status {
    give_array((text, "text"), (length, "length"), || {
        let handle = required(handle, "decoder")?;
        handle.text = handle.decoder.with_dependent_mut(step) + "\0";
        Ok((handle.text.as_ptr(), handle.text.len() - 1))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_decoder_push(
    handle: Option<&mut DecoderHandle>,
    token: u32,
    text: Out<*const u8>,
    length: Out<usize>,
) -> Status {
    spell(handle, text, length, |_, decoder| decoder.push(token))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_decoder_finish(
    handle: Option<&mut DecoderHandle>,
    text: Out<*const u8>,
    length: Out<usize>,
) -> Status {
    spell(handle, text, length, |tokenizer, decoder| mem::replace(decoder, tokenizer.decoder()).finish())
}
