//! A folder's chat templates. Files of their own come first, as in Transformers.

use super::settings::Settings;
use crate::json::{self, Object};
use serde::Deserialize;
use std::{collections::BTreeMap, fs, path::Path};
use tensorite_base::{Result, ensure};
use tensorite_gguf::Metadata;
use tensorite_text::describe::TEMPLATE_TOKENS;

const KEY: &str = "tokenizer.chat_template";
const DEFAULT: &str = "default";
const OTHERS: &str = "additional_chat_templates";

#[derive(Deserialize)]
#[serde(untagged, expecting = "this should be a template, or a list of objects with a name and a template")]
enum Templates {
    One(String),
    List(Vec<Named>),
    ByName(BTreeMap<String, String>),
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

pub(super) fn write(folder: &Path, settings: &Settings, metadata: &mut Metadata) -> Result<()> {
    let mut templates = BTreeMap::new();
    if let Some(template) = read(folder, "chat_template.jinja")? {
        templates.insert(DEFAULT.into(), template);
    } else {
        let listed = match settings.file.optional("chat_template")? {
            None => Object::read(folder, "chat_template.json")?.optional("chat_template")?,
            listed => listed,
        };
        match listed {
            Some(Templates::One(template)) => templates.extend([(DEFAULT.into(), template)]),
            Some(Templates::List(list)) => templates.extend(list.into_iter().map(|it| (it.name, it.template))),
            Some(Templates::ByName(named)) => templates = named,
            None => {}
        }
    }
    for name in other_names(folder).map_err(|error| error.context(OTHERS))? {
        templates.extend(read(folder, &format!("{OTHERS}/{name}.jinja"))?.map(|template| (name, template)));
    }

    let tokens = settings.template_tokens()?;
    if !templates.is_empty() && !tokens.is_empty() {
        metadata.insert(TEMPLATE_TOKENS, serde_json::json!(tokens).to_string());
    }
    if let Some(template) = templates.remove(DEFAULT) {
        metadata.insert(KEY, template);
    }
    if !templates.is_empty() {
        metadata.insert("tokenizer.chat_templates", Vec::from_iter(templates.keys().cloned()));
    }
    for (name, template) in templates {
        metadata.insert(format!("{KEY}.{name}"), template);
    }
    Ok(())
}

/// Other readers of GGUF take a template as it stands, so it gets the line ends that Python would have read.
fn read(folder: &Path, name: &str) -> Result<Option<String>> {
    let Some(text) = json::read_text(folder, name)? else { return Ok(None) };
    ensure!(!text.trim().is_empty(), "{name} is empty; fetch it again, or remove it");
    Ok(Some(text.replace("\r\n", "\n").replace('\r', "\n")))
}

fn other_names(folder: &Path) -> Result<Vec<String>> {
    let (folder, mut names) = (folder.join(OTHERS), Vec::new());
    for entry in folder.is_dir().then(|| fs::read_dir(folder)).transpose()?.into_iter().flatten() {
        let file = entry?.file_name();
        // macOS leaves a hidden `._NAME` beside each file that it copies.
        let name = file.to_str().and_then(|file| file.strip_suffix(".jinja")).filter(|name| !name.starts_with('.'));
        names.extend(name.map(String::from));
    }
    Ok(names)
}
