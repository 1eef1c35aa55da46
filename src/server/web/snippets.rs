//! Code to copy. Only validated names go into it, so it needs no quoting.

use maud::{Markup, html};

use super::parts::{snippet, version_url};
use crate::records::{Version, VersionRef};

fn curl(auth: bool) -> &'static str {
    if auth { "curl --fail-with-body -H \"Authorization: Bearer $STATEHOUSE_TOKEN\"" } else { "curl --fail-with-body" }
}

pub fn publish(origin: &str, auth: bool) -> String {
    format!("{} -T checkpoint.pt '{origin}/v1/models/my-model/versions'", curl(auth))
}

/// Ways to load a version, by the reference that its page was asked for: an alias stays an alias.
pub fn loading(origin: &str, auth: bool, at: &VersionRef, version: &Version) -> Markup {
    let VersionRef { model, reference } = at;
    let route = format!("{origin}/v1{}", version_url(at));
    let file = format!("{}.safetensors", model.file_stem());
    let torch = format!(
        "import {}requests, torch\n\n\
         link = requests.post(\n    \"{route}/links?format=pt\",\n{})\n\
         link.raise_for_status()\n\
         state_dict = torch.hub.load_state_dict_from_url(link.json()[\"url\"], weights_only=True)",
        if auth { "os, " } else { "" },
        if auth { "    headers={\"Authorization\": \"Bearer \" + os.environ[\"STATEHOUSE_TOKEN\"]},\n" } else { "" },
    );
    let hub = |code: String| {
        let token = if auth { "os.environ[\"HF_TOKEN\"] = os.environ[\"STATEHOUSE_TOKEN\"]\n" } else { "" };
        format!("import os\nos.environ[\"HF_ENDPOINT\"] = \"{origin}/hf\"  # before the import below\n{token}\n{code}")
    };
    let mut ways = vec![
        ("curl", format!("{} -o {file} '{route}/download'", curl(auth))),
        ("Command line", format!("statehouse pull {at} -o {file} --url '{origin}'")),
        ("PyTorch", torch),
        (
            "huggingface_hub",
            hub(format!(
                "from huggingface_hub import snapshot_download\nfolder = snapshot_download(\"{model}\", revision=\"{reference}\")"
            )),
        ),
    ];
    if version.summary.files.iter().any(|file| file.name == "config.json") {
        let transformers = format!(
            "from transformers import AutoModel\nmodel = AutoModel.from_pretrained(\"{model}\", revision=\"{reference}\")"
        );
        let timm = format!("import timm\nmodel = timm.create_model(\"hf-hub:{at}\", pretrained=True)");
        ways.extend([("transformers", hub(transformers)), ("timm", hub(timm))]);
    }
    html! {
        div.card.tabs {
            @for (index, (label, code)) in ways.iter().enumerate() {
                label { input type="radio" name="way" checked[index == 0]; (label) }
                (snippet(code))
            }
        }
    }
}
