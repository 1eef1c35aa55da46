//! A page of a version's tensors, with their statistics.

use maud::{Markup, html};
use serde::Deserialize;

use super::parts::{count, name, number, pager, percent, table, url};
use crate::analysis::TensorInfo;
use crate::manifest::Manifest;
use crate::server::api::Answer;
use crate::server::api::paging::Window;

const TENSORS: u64 = 200;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Listing {
    search: String,
    cursor: Option<String>,
}

/// `path` is the version's page.
pub fn tensors(path: &str, manifest: &Manifest, Listing { search, cursor }: Listing) -> Answer<Markup> {
    let window = Window::new(None, cursor, TENSORS)?;
    let wanted = search.trim().to_lowercase();
    let found = manifest.weights.entries.iter().filter(|weight| weight.name.to_lowercase().contains(&wanted));
    let page = window.counted(found.skip(window.skip()).map(|weight| TensorInfo::new(manifest, weight)));
    let headings = ["Name", "Dtype", "Shape", ">Min", ">Max", ">Mean", ">Std", ">Zeros"];
    let to = |cursor: &str| url(path, &[("search", &search), ("cursor", cursor)]) + "#tensors";
    Ok(html! {
        section #tensors {
            div.heading {
                h2 { "Tensors" }
                form.row role="search" action={ (path) "#tensors" } {
                    input type="search" name="search" value=(search) placeholder="Filter by name" aria-label="Filter by name";
                    button { "Filter" }
                }
            }
            @if page.items.is_empty() {
                p.card.padded { "No tensor's name contains “" (search) "”." }
            } @else {
                (table(&headings, html! { @for tensor in &page.items { (row(tensor)) } }))
            }
            (pager(window.cursor, page.next.as_deref(), to))
        }
    })
}

fn row(tensor: &TensorInfo) -> Markup {
    html! {
        tr {
            td.wide {
                (name(&tensor.name))
                @for (found, what) in [(tensor.nan, "NaN"), (tensor.inf, "infinite")] {
                    @if found > 0 { " " span.badge.failed { (count(found)) " " (what) } }
                }
            }
            @if let Some((dtype, shape)) = tensor.dtype.zip(tensor.shape.as_ref()) {
                @let elements = shape.iter().map(|&size| size as f64).product::<f64>();
                td { (dtype) }
                td.tight {
                    @if shape.is_empty() { "scalar" }
                    (shape.iter().map(u64::to_string).collect::<Vec<_>>().join(" × "))
                }
                @for value in [tensor.min, tensor.max, tensor.mean, tensor.std] { td.num { (number(value)) } }
                td.num { (percent(tensor.zeros as f64 / elements.max(1.0))) }
            } @else {
                td.muted colspan="7" { @if let Some(kind) = tensor.kind { (kind.describe()) } }
            }
        }
    }
}
