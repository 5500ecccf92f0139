//! `tensorite_model` and `tensorite_context`.

use crate::arguments::{Items, Out, Versioned, choice, required};
use crate::device::{DeviceHandle, devices};
use crate::gguf::GgufHandle;
use crate::registry::RegistryHandle;
use crate::status::{Status, create, free, give, give_array, lent, status};
use crate::types::dtype;
use std::num::NonZeroUsize;
use tensorite::Result;
use tensorite_models::{Adapter, Config, Context, Logits, Model, Placement, PlacementOptions};

/// `tensorite_context_options`.
#[repr(C)]
pub(crate) struct ContextOptions {
    size: usize,
    length: usize,
    batch: usize,
    threads: usize,
    cache: i32,
    logits: i32,
}

/// `tensorite_model_options`.
#[repr(C)]
struct ModelOptions<'a> {
    size: usize,
    devices: Items<'a, Option<&'a DeviceHandle>>,
    device_count: usize,
    shares: Items<'a, f64>,
    share_count: usize,
    gpu_layers: usize,
}

fn logits(number: i32) -> Result<Logits> {
    choice(&[Logits::None, Logits::Last, Logits::All], number, "choice of logits")
}

pub(crate) fn for_context(given: Option<Versioned<ContextOptions>>, name: &str) -> Result<PlacementOptions> {
    let mut options = PlacementOptions::default();
    if let Some(given) = given {
        let (given, context) = (given.get(name)?, &mut options.context);
        (context.length, context.batch, context.cache) = (given.length, given.batch, dtype(given.cache)?);
        (context.stream.threads, options.logits) = (NonZeroUsize::new(given.threads), logits(given.logits)?);
    }
    Ok(options)
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_model_load(
    registry: Option<&RegistryHandle>,
    gguf: Option<&GgufHandle>,
    given: Option<Versioned<ModelOptions>>,
    context: Option<Versioned<ContextOptions>>,
    out: Out<Box<Model>>,
) -> Status {
    create(out, "model", || {
        let mut options = for_context(context, "context")?;
        if let Some(given) = given {
            let given = given.get("options")?;
            options.devices = devices(given.devices, given.device_count)?;
            options.shares = Some(given.shares.take(given.share_count, "shares")?.to_vec()).filter(|it| !it.is_empty());
            options.gpu_layers = Some(given.gpu_layers).filter(|&layers| layers != usize::MAX);
        }
        Placement::new(&required(gguf, "gguf")?.file, &required(registry, "registry")?.registry, &options)?.load()
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_model_with_adapter(
    model: Option<&Model>,
    adapter: Option<&GgufHandle>,
    out: Out<Box<Model>>,
) -> Status {
    create(out, "adapted", || {
        required(model, "model")?.with_adapter(&Adapter::from_gguf(&required(adapter, "adapter")?.file)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_model_free(model: Option<Box<Model>>) {
    free(model);
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_model_size(model: Option<&Model>, which: i32, size: Out<usize>) -> Status {
    give(size, "size", || {
        let &Config { vocabulary, trained_context, layers, width, .. } = required(model, "model")?.config();
        choice(&[vocabulary, trained_context, layers, width], which, "size")
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_context_new(
    model: Option<&Model>,
    options: Option<Versioned<ContextOptions>>,
    out: Out<Box<Context>>,
) -> Status {
    create(out, "context", || Context::new(required(model, "model")?, &for_context(options, "options")?.context))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_context_free(context: Option<Box<Context>>) {
    free(context);
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_context_feed(
    context: Option<&mut Context>,
    tokens: Items<u32>,
    count: usize,
    wanted: i32,
    out: Out<*const f32>,
    out_count: Out<usize>,
) -> Status {
    let feed = || {
        let context = required(context, "context")?;
        // The tokens may be those that `tensorite_context_tokens` lent, which this call moves.
        let tokens = tokens.take(count, "tokens")?.to_vec();
        context.feed(&tokens, logits(wanted)?).map(lent)
    };
    if out.is_none() && out_count.is_none() && logits(wanted) == Ok(Logits::None) {
        return status(|| feed().map(drop));
    }
    give_array((out, "logits"), (out_count, "logit_count"), feed)
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_context_tokens(
    context: Option<&Context>,
    tokens: Out<*const u32>,
    count: Out<usize>,
) -> Status {
    give_array((tokens, "tokens"), (count, "count"), || Ok(lent(required(context, "context")?.tokens())))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_context_truncate(context: Option<&mut Context>, length: usize) -> Status {
    status(|| required(context, "context").map(|context| context.truncate(length)))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_context_grow(context: Option<&mut Context>, length: usize) -> Status {
    status(|| required(context, "context")?.grow(length))
}
