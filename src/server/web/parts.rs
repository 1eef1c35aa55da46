//! Small pieces of pages, and numbers for people.

use std::collections::BTreeMap;
use std::fmt::Display;

use bytesize::ByteSize;
use maud::{Markup, html};
use serde_json::Value;

use crate::analysis::printable;
use crate::records::{ModelName, Status, Time, Version, VersionRef};
use crate::tensor::Real;

pub fn model_url(model: &ModelName) -> String {
    format!("/models/{}", model.segment())
}

pub fn version_url(at: &VersionRef) -> String {
    format!("{}/versions/{}", model_url(&at.model), at.reference)
}

pub fn alias_url(model: &ModelName, alias: impl Display) -> String {
    format!("{}/aliases/{alias}", model_url(model))
}

pub fn diff_url(from: &str, to: &str) -> String {
    url("/diff", &[("from", from), ("to", to)])
}

/// A URL with those of the parameters that have a value.
pub fn url(path: &str, parameters: &[(&str, &str)]) -> String {
    let given = parameters.iter().filter(|(_, value)| !value.is_empty());
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
    if query.is_empty() { path.into() } else { format!("{path}?{query}") }
}

pub fn bytes(count: u64) -> String {
    ByteSize(count).display().si().to_string()
}

/// With thousands separators.
pub fn count(number: u64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// Four significant digits.
pub fn number(value: impl Into<Option<Real>>) -> String {
    value.into().map(|Real(value)| rounded(value, 4)).unwrap_or_default()
}

/// Whole numbers keep all their digits.
pub fn rounded(value: f64, digits: usize) -> String {
    let is_whole = value.fract() == 0.0 && value.abs() < 1e15;
    Real(if is_whole { value } else { format!("{value:.*e}", digits - 1).parse().unwrap_or(value) }).to_string()
}

pub fn percent(fraction: f64) -> String {
    if fraction.is_finite() { format!("{}%", rounded(100.0 * fraction, 3)) } else { "∞".into() }
}

pub fn time(at: Time) -> Markup {
    let text = at.to_string();
    html! { time datetime=(text) title="UTC" { (format!("{text:.16}").replace('T', " ")) } }
}

/// The share of uploaded bytes that did not need storing. There is none where a job has made more than was uploaded.
pub fn saved(uploaded: u64, stored: u64) -> Option<f64> {
    (stored < uploaded).then(|| 1.0 - stored as f64 / uploaded as f64)
}

pub fn saving(uploaded: u64, stored: u64) -> Markup {
    let share = saved(uploaded, stored);
    html! { @if let Some(share) = share {
        span.saving { progress value=(format!("{share:.3}")) {} span { (format!("{:.0}%", 100.0 * share)) } }
    } }
}

/// A name that a user chose, with nothing in it that could hide or reorder the text around it. A line may
/// break between its segments.
pub fn name(text: &str) -> Markup {
    html! { code.name { @for segment in printable(text).split_inclusive(['.', '/']) { (segment) wbr; } } }
}

pub fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => printable(text),
        other => printable(&other.to_string()),
    }
}

/// One of our messages, with its `quoted` parts as code.
pub fn sentence(message: &str) -> Markup {
    let mut message = printable(message);
    if let Some(first) = message.get_mut(..1) {
        first.make_ascii_uppercase();
    }
    html! {
        @for (index, part) in message.split('`').enumerate() {
            @if index % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

/// What is unusual about a version.
pub fn state(version: &Version) -> Markup {
    let status = version.status.name();
    html! {
        @if version.status != Status::Ready { span.badge.(status) { (status) } }
        @if version.locked { span.badge { "locked" } }
    }
}

pub fn aliases(model: &ModelName, names: &[String]) -> Markup {
    html! { @for alias in names { a.badge.alias href=(alias_url(model, alias)) { (alias) } } }
}

pub fn tags(tags: &BTreeMap<String, String>) -> Markup {
    html! { @for (key, value) in tags { span.badge { (printable(&format!("{key}={value}"))) } } }
}

pub fn tiles(tiles: &[(&str, String)]) -> Markup {
    html! { dl.tiles { @for (label, value) in tiles { div { dt { (label) } dd { (value) } } } } }
}

/// A heading that starts with `>` is over numbers.
pub fn table(headings: &[&str], rows: Markup) -> Markup {
    let headings = html! {
        @for heading in headings {
            @match heading.strip_prefix('>') { Some(heading) => { th.num { (heading) } } None => { th { (heading) } } }
        }
    };
    table_under(headings, rows)
}

/// A table that scrolls by itself on a narrow screen.
pub fn table_under(headings: Markup, rows: Markup) -> Markup {
    html! { div.card.scroll tabindex="0" { table { thead { tr { (headings) } } tbody { (rows) } } } }
}

/// Links to the first and the next page, if there are others. `to` makes a URL of a cursor.
pub fn pager(cursor: Option<i64>, next: Option<&str>, to: impl Fn(&str) -> String) -> Markup {
    html! {
        @if cursor.is_some() || next.is_some() {
            p.row {
                @if cursor.is_some() { a.button href=(to("")) { "First page" } }
                @if let Some(next) = next { a.button rel="next" href=(to(next)) { "Next page" } }
            }
        }
    }
}

pub fn snippet(text: &str) -> Markup {
    html! { div.snippet { button.copy type="button" hidden { "Copy" } pre tabindex="0" { (text) } } }
}
