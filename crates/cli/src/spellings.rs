//! llama.cpp's spellings of our flags. The parser would take `-ngl` for `-n gl`, so they are replaced before it runs.

use crate::{Usage, progress::note};
use anyhow::{Result, bail, ensure};
use clap::Command;
use std::ffi::OsString;

/// What a flag of llama.cpp's is here.
#[derive(Clone, Copy)]
enum Meaning {
    /// The long flag of this name.
    Flag(&'static str),
    /// Its value is the argument `MODEL`, after this prefix.
    Model(&'static str),
    /// The type of the cache's keys (0), or of its values (1).
    CacheType(usize),
    /// What happens anyway.
    AlwaysOn,
}

fn meaning(word: &str) -> Option<Meaning> {
    Some(match word {
        "-m" | "--model" => Meaning::Model(""),
        "-hf" | "-hfr" | "--hf-repo" => Meaning::Model("hf:"),
        "-ngl" | "--n-gpu-layers" => Meaning::Flag("gpu-layers"),
        "-sys" | "--system-prompt" => Meaning::Flag("system"),
        "-ts" => Meaning::Flag("tensor-split"),
        "-dev" => Meaning::Flag("device"),
        "-md" | "--model-draft" => Meaning::Flag("draft"),
        "-np" => Meaning::Flag("parallel"),
        "-no-cnv" | "--no-conversation" => Meaning::Flag("raw"),
        "--n-predict" => Meaning::Flag("predict"),
        "--chat-template-file" => Meaning::Flag("chat-template"),
        "-ctk" | "--cache-type-k" => Meaning::CacheType(0),
        "-ctv" | "--cache-type-v" => Meaning::CacheType(1),
        "-fa" | "--flash-attn" | "--jinja" => Meaning::AlwaysOn,
        _ => return None,
    })
}

/// The program's arguments in our spelling. A flag's value, such as a prompt, stays as it is.
pub(crate) fn translate(program: &Command, words: impl IntoIterator<Item = OsString>) -> Result<Vec<OsString>> {
    let mut words = words.into_iter();
    let (mut ours, mut command) = (Vec::from_iter(words.next()), program);
    let mut cache_types = [None, None];
    while let Some(word) = words.next() {
        let text = word.to_str().unwrap_or_default();
        let (flag, attached) = text.split_once('=').map_or((text, None), |(flag, value)| (flag, Some(value.into())));
        let Some(meaning) = meaning(flag) else {
            command = command.find_subcommand(text).unwrap_or(command);
            let values = if text == "--" { usize::MAX } else { usize::from(takes_next(command, text)) };
            ours.extend([word].into_iter().chain(words.by_ref().take(values)));
            continue;
        };
        let name = command.get_name();
        ensure!(!command.has_subcommands(), Usage(format!("a command comes before {flag}, as in `{name} run`")));
        let own = |long: &str| match command.get_arguments().any(|own| own.get_long() == Some(long)) {
            true => Ok(format!("--{long}")),
            false => Err(Usage(format!("llama.cpp's {flag} is our --{long}, which `{name}` does not take"))),
        };
        let mut value = |attached: Option<OsString>| {
            attached.or_else(|| words.next()).ok_or_else(|| Usage(format!("{flag} needs a value")))
        };
        match meaning {
            Meaning::Flag(long) if takes_next(command, &own(long)?) => {
                ours.push(OsString::from_iter([format!("--{long}=").into(), value(attached)?]));
            }
            Meaning::Flag(long) => ours.push(word.to_string_lossy().replacen(flag, &own(long)?, 1).into()),
            Meaning::Model(prefix) => ours.push(OsString::from_iter([prefix.into(), value(attached)?])),
            Meaning::CacheType(part) => {
                let (long, ty) = (own("cache-type")?, value(attached)?.to_ascii_lowercase());
                let is_same = cache_types.iter().flatten().all(|earlier| *earlier == ty);
                ensure!(is_same, Usage(format!("the cache's keys and values have one type: give it with {long}")));
                if cache_types == [None, None] {
                    ours.extend([long.into(), ty.clone()]);
                }
                cache_types[part] = Some(ty);
            }
            Meaning::AlwaysOn => bail!(Usage(format!("what llama.cpp's {flag} turns on is always on: leave it out"))),
        }
    }
    if let [Some(ty), None] | [None, Some(ty)] = &cache_types {
        note(format_args!("Both the cache's keys and its values are {}, as with --cache-type.", ty.display()));
    }
    Ok(ours)
}

/// Whether the word after this one is its value.
fn takes_next(command: &Command, word: &str) -> bool {
    let mut valued = command.get_arguments().filter(|own| own.get_action().takes_values());
    match (word.strip_prefix("--"), word.strip_prefix('-')) {
        (Some(long), _) => valued.any(|own| own.get_long() == Some(long)),
        // In `-vp TEXT`, the first letter that takes a value is the last.
        (_, Some(letters)) => {
            let shorts = Vec::from_iter(valued.filter_map(clap::Arg::get_short));
            letters.find(&shorts[..]).is_some_and(|at| at + 1 == letters.len())
        }
        _ => false,
    }
}
