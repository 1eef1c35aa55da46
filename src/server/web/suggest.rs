//! What a reference that names no version may have been meant as.

use crate::records::{Filter, ModelName, Sort, Status, alike};
use crate::registry::Caller;
use crate::server::api::{Answer, App};

const NEWEST: u64 = 3;

/// For a model that exists, its aliases and newest versions. Otherwise the latest versions of models with like names.
pub async fn suggestions(app: &App, caller: &Caller, typed: &str) -> Answer<Vec<String>> {
    let models = &app.registry.models;
    let (name, reference) = typed.trim().split_once('@').unwrap_or((typed.trim(), "latest"));
    let mut names = models.names().await?;
    names.retain(|name| caller.reach(name).is_ok());
    let Some(model) = names.iter().find(|model| model.as_str() == name) else {
        let mut found = Vec::new();
        for name in alike(name, names.iter().map(ModelName::as_str)) {
            for text in [format!("{name}@{reference}"), format!("{name}@latest")] {
                if let Ok(at) = text.parse()
                    && models.version(&at).await.is_ok()
                {
                    found.push(text);
                    break;
                }
            }
        }
        return Ok(found);
    };
    let aliases = models.model(model).await?.aliases;
    let mut references = alike(reference, aliases.keys().map(String::as_str));
    if references.is_empty() {
        references.extend(aliases.keys().map(String::as_str).take(5));
    }
    let ready = Filter { status: Some(Status::Ready), ..Filter::default() };
    let newest = models.versions(model, &ready, &Sort::newest(), None, NEWEST).await?;
    let aliased = references.into_iter().map(|alias| format!("{model}@{alias}"));
    Ok(aliased.chain(newest.iter().map(|version| version.at().to_string())).collect())
}
