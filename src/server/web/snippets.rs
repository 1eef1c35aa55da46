//! Downloads, and code to copy. Only what works for a version is offered, and only validated names go into code, so it
//! needs no quoting.

use maud::{Markup, html};
use serde_json::Value;

use super::parts::{snippet, version_url};
use crate::formats::python_json;
use crate::formats::write::Format;
use crate::manifest::{CONFIG, Download, LARGEST_CONFIG};
use crate::normalize::{MODULE_INDEX, PIPELINE_INDEX};
use crate::records::{Version, VersionRef};
use crate::server::api::{Answer, App, Problem};

fn curl(auth: bool) -> &'static str {
    if auth { "curl --fail-with-body -H \"Authorization: Bearer $STATEHOUSE_TOKEN\"" } else { "curl --fail-with-body" }
}

/// `model` is as a path has it.
pub fn publish(origin: &str, auth: bool, model: &str) -> Markup {
    snippet(&format!("{} -T checkpoint.pt '{origin}/v1/models/{model}/versions'", curl(auth)))
}

/// The formats in which a download would be given, each with its extension. Its planner is asked, since it has the rules.
async fn formats(app: &App, version: &Version) -> Answer<Vec<(Format, String)>> {
    let mut formats = Vec::new();
    for format in [Format::Safetensors, Format::Pt, Format::Npz, Format::Original] {
        let download = Download { format: Some(format), ..Download::default() };
        match app.registry.export.prepare(version, &download).await.map_err(Problem::from) {
            Ok(prepared) => formats.push((format, prepared.extension)),
            Err(refusal) if matches!(refusal.status, 410 | 422) => {}
            Err(problem) => return Err(problem),
        }
    }
    Ok(formats)
}

async fn config(app: &App, version: &Version) -> Answer<Value> {
    if version.summary.file(CONFIG).is_none_or(|file| file.size > LARGEST_CONFIG) {
        return Ok(Value::Null);
    }
    Ok(python_json(&app.registry.export.read_small_file(version, CONFIG).await?).unwrap_or_default())
}

/// The library that a version's files are for, and the code that loads it there.
fn library(at: &VersionRef, version: &Version, config: &Value) -> Option<(&'static str, String)> {
    let VersionRef { model, reference } = at;
    let arguments = format!("(\"{model}\", revision=\"{reference}\")");
    let has = |file: &str| version.summary.file(file).is_some();
    // `AutoModel` would leave out the head.
    let is_a_name = |class: &&str| !class.is_empty() && class.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let class = config["architectures"][0].as_str().filter(is_a_name).unwrap_or("AutoModel");
    if has(PIPELINE_INDEX) {
        Some((
            "diffusers",
            format!("from diffusers import DiffusionPipeline\npipeline = DiffusionPipeline.from_pretrained{arguments}"),
        ))
    } else if version.summary.is_adapter() || config.get("auto_map").is_some() {
        // What an adapter is loaded onto, and whether to run a model's own code, are the user's to say.
        None
    } else if has(MODULE_INDEX) {
        Some((
            "sentence-transformers",
            format!("from sentence_transformers import SentenceTransformer\nmodel = SentenceTransformer{arguments}"),
        ))
    } else if config["model_type"].is_string() {
        Some(("transformers", format!("from transformers import {class}\nmodel = {class}.from_pretrained{arguments}")))
    } else if config["architecture"].is_string() {
        Some(("timm", format!("import timm\nmodel = timm.create_model(\"hf-hub:{at}\", pretrained=True)")))
    } else {
        None
    }
}

fn torch_hub(route: &str, auth: bool) -> String {
    format!(
        "import {}requests, torch\n\n\
         link = requests.post(\n    \"{route}/links?format=pt\",\n{})\n\
         link.raise_for_status()\n\
         state_dict = torch.hub.load_state_dict_from_url(link.json()[\"url\"], weights_only=True)",
        if auth { "os, " } else { "" },
        if auth { "    headers={\"Authorization\": \"Bearer \" + os.environ[\"STATEHOUSE_TOKEN\"]},\n" } else { "" },
    )
}

/// Ways to load a ready version, by the reference that its page was asked for: an alias stays an alias.
pub async fn loading(app: &App, origin: &str, at: &VersionRef, version: &Version) -> Answer<Markup> {
    let VersionRef { model, reference } = at;
    let auth = app.admission.auth;
    let route = format!("{origin}/v1{}", version_url(at));
    let formats = formats(app, version).await?;
    let gives = |wanted: Format| formats.iter().any(|(format, _)| *format == wanted);
    let stem = model.file_stem();
    let mut ways = Vec::new();
    if let Some((format, extension)) = formats.first() {
        let format = format.extension();
        ways.push(("curl", format!("{} -o {stem}.{extension} '{route}/download?format={format}'", curl(auth))));
        ways.push((
            "Command line",
            format!("statehouse pull {at} --format {format} -o {stem}.{extension} --url '{origin}'"),
        ));
    } else {
        ways.push(("Command line", format!("statehouse pull {at} --format original -o {stem}/ --url '{origin}'")));
    }
    if gives(Format::Pt) {
        ways.push(("PyTorch", torch_hub(&route, auth)));
    }
    if gives(Format::Safetensors) {
        let token = if auth { "os.environ[\"HF_TOKEN\"] = os.environ[\"STATEHOUSE_TOKEN\"]\n" } else { "" };
        let start =
            format!("import os\nos.environ[\"HF_ENDPOINT\"] = \"{origin}/hf\"  # before the import below\n{token}");
        let snapshot = format!(
            "from huggingface_hub import snapshot_download\nfolder = snapshot_download(\"{model}\", revision=\"{reference}\")"
        );
        let through_hf =
            [("huggingface_hub", snapshot)].into_iter().chain(library(at, version, &config(app, version).await?));
        ways.extend(through_hf.map(|(name, code)| (name, format!("{start}\n{code}"))));
    }
    let download = format!("/v1{}/download", version_url(&version.at()));
    Ok(html! {
        div.heading {
            h2 { "Load" }
            @if !formats.is_empty() {
                p #downloads .row {
                    span.muted { "Download" }
                    @for (format, _) in &formats { a.button href={ (download) "?format=" (format.extension()) } { (format.extension()) } }
                }
            }
        }
        div.card.tabs {
            @for (index, (label, code)) in ways.iter().enumerate() {
                label { input type="radio" name="way" checked[index == 0]; (label) }
                (snippet(code))
            }
        }
    })
}
