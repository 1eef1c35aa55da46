//! What users are told beside a result, and how names are quoted to them.

use std::fmt::Display;

use super::Label;

/// Something that a user should know about a result that is still correct.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
pub struct Warning {
    pub code: String,
    pub message: String,
}

impl Warning {
    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into() }
    }
}

/// Names quoted for a message; a long list ends in a count.
pub fn quoted<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<String> = names.by_ref().take(20).map(|name| format!("`{}`", name.as_ref())).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Up to five of the names that a mistyped one may stand for, the likeliest first.
pub fn alike<'a>(typed: &str, names: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let typed = typed.to_lowercase();
    let likeness = |name: &str| match name.to_lowercase() {
        name if name.contains(&typed) => strsim::jaro_winkler(&typed, &name).max(0.9),
        name => strsim::jaro_winkler(&typed, &name),
    };
    let mut found: Vec<(f64, &str)> = names.into_iter().map(|name| (likeness(name), name)).collect();
    found.retain(|(likeness, _)| *likeness > 0.8);
    found.sort_by(|a, b| b.0.total_cmp(&a.0));
    found.into_iter().take(5).map(|(_, name)| name).collect()
}

impl Warning {
    /// That `owner` lacks a metric which was asked for, if it does.
    pub fn unknown_metric<'a>(
        owner: impl Display,
        name: &Label,
        known: impl IntoIterator<Item = &'a String>,
    ) -> Option<Self> {
        let name = name.as_str();
        let known = Vec::from_iter(known.into_iter().map(String::as_str));
        let others = match alike(name, known.iter().copied()) {
            _ if known.contains(&name) => return None,
            _ if known.is_empty() => ", nor any other".into(),
            alike if alike.is_empty() => format!("; it has {}", quoted(known)),
            alike => format!("; the closest is {}", quoted(&alike[..1])),
        };
        Some(Self::new("unknown_metric", format!("`{owner}` has no metric `{name}`{others}")))
    }
}
