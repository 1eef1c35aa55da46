//! A diff as a heat map. Each stack of numbered layers is a grid, with a column for each layer and a row for each of
//! its parts; the other tensors share one more.

use std::collections::{BTreeSet, HashMap};

use indexmap::IndexMap;
use maud::{Markup, html};

use super::parts::{count, name, percent, rounded};
use crate::analysis::diff::text::note;
use crate::analysis::diff::{Diff, Layered, Status, TensorDiff};
use crate::analysis::printable;
use crate::manifest::Manifest;

/// The style sheet has a class for each.
const SHADES: usize = 7;
/// With more columns than this, cells are too narrow for their numbers.
const LABELLED_COLUMNS: usize = 16;
/// With more tensors than this, the numbered parts of a layer, such as its experts, share a row.
const MANY_TENSORS: usize = 2000;
const MAX_CELLS: usize = 12_000;
const SIGNS: [(&str, &str, &str); 5] = [
    ("moved", "+", "added"),
    ("moved", "−", "removed"),
    ("moved", "→", "renamed"),
    ("moved", "≠", "reshaped or not comparable"),
    ("broken", "!", "NaN or infinite"),
];

#[derive(Default)]
struct Grid<'a> {
    columns: BTreeSet<Column<'a>>,
    /// A cell holds `None` for a tensor that is unchanged.
    rows: IndexMap<String, HashMap<Column<'a>, Option<&'a TensorDiff>>>,
}

/// A layer's numbers, or else the last segment of a name.
type Column<'a> = (Vec<u32>, &'a str);

/// A tensor's grid, row and column: `blocks.3.attn.weight` is in `blocks`, at `attn.weight` and 3.
fn place(name: &str, is_crowded: bool) -> (String, String, Column<'_>) {
    if let Some(Layered { stack, numbers, part, .. }) = Layered::of(name) {
        let shared = part.into_iter().map(|part| if is_crowded && part.parse::<u32>().is_ok() { "*" } else { part });
        (stack, Vec::from_iter(shared).join("."), (numbers, ""))
    } else {
        match name.rsplit_once(['.', '/']) {
            Some((module, last @ ("weight" | "bias" | "kernel" | "running_mean" | "running_var"))) => {
                (String::new(), module.into(), (Vec::new(), last))
            }
            _ => (String::new(), name.into(), (Vec::new(), "value")),
        }
    }
}

/// The shades are spread over the logarithm of the relative changes that occur.
struct Scale {
    low: f64,
    high: f64,
}

impl Scale {
    fn of(diff: &Diff) -> Option<Self> {
        let changes =
            diff.tensors.iter().filter_map(|tensor| Some(tensor.size?.relative_l2.0)).filter(|x| x.is_normal());
        let high = changes.clone().reduce(f64::max)?;
        // One tensor that barely moved must not leave all the others a single shade.
        Some(Self { low: changes.fold(high, f64::min).max(high / 1e4), high })
    }

    fn shade(&self, change: f64) -> usize {
        let share = if change >= self.high { 1.0 } else { (change / self.low).ln() / (self.high / self.low).ln() };
        ((share * SHADES as f64) as usize).min(SHADES - 1)
    }
}

/// `weights` are the later version's, which name the tensors that a diff leaves out.
pub fn heat_map(diff: &Diff, weights: &Manifest) -> Markup {
    // A diff lists the gravest first, so the lower rank keeps a shared cell.
    let ranks: HashMap<&str, usize> =
        diff.tensors.iter().zip(0..).map(|(tensor, rank)| (&*tensor.name, rank)).collect();
    let rank = |cell: Option<&TensorDiff>| cell.map_or(usize::MAX, |tensor| ranks[&*tensor.name]);
    let removed = diff.tensors.iter().filter(|tensor| tensor.to.is_none()).map(|tensor| tensor.name.as_str());
    let names: Vec<&str> = weights.weights.entries.iter().map(|weight| weight.name.as_str()).chain(removed).collect();
    let mut grids = IndexMap::<String, Grid>::new();
    let mut cells = 0;
    let mut left_out = 0;
    for tensor in &names {
        let (stack, row, column) = place(tensor, names.len() > MANY_TENSORS);
        let grid = grids.entry(stack).or_default();
        let change = ranks.get(tensor).map(|&rank| &diff.tensors[rank]);
        let rows = grid.rows.len() + usize::from(!grid.rows.contains_key(&row));
        let columns = grid.columns.len() + usize::from(!grid.columns.contains(&column));
        let growth = rows * columns - grid.rows.len() * grid.columns.len();
        if cells + growth > MAX_CELLS {
            left_out += 1;
            continue;
        }
        cells += growth;
        grid.columns.insert(column.clone());
        let cell = grid.rows.entry(row).or_default().entry(column).or_default();
        *cell = std::cmp::min_by_key(*cell, change, |cell| rank(*cell));
    }
    grids.retain(|_, grid| !grid.rows.is_empty());
    grids.sort_by_cached_key(|stack, _| stack.is_empty());
    let scale = Scale::of(diff);
    html! {
        div.heading {
            h2 { "Change by tensor" }
            p.legend {
                span.muted { "Relative L2, %" }
                @if let Some(scale) = &scale {
                    span { (rounded(100.0 * scale.low, 2)) }
                    span.ramp { @for shade in 0..SHADES { i class={ "h" (shade) } {} } }
                    span { (rounded(100.0 * scale.high, 2)) }
                }
                span.ramp.muted { i.same {} "unchanged" }
            }
        }
        p.muted.brief {
            "A cell is one tensor, with a column for each layer. Its figure is the relative L2 change, ‖to − from‖ ÷ ‖from‖, "
            "in percent. Its shade goes from the smallest change in this diff to the largest, on a logarithmic scale. "
            @for (class, sign, meaning) in SIGNS { span.tight { span.sign.(class) { (sign) } " " (meaning) } " " }
        }
        div.card.heat { @for (stack, grid) in &grids { (draw(stack, grid, scale.as_ref())) } }
        @if left_out > 0 { p.muted { "The map has no room for " (count(left_out)) " more tensors. The table lists every change." } }
    }
}

fn draw(stack: &str, grid: &Grid, scale: Option<&Scale>) -> Markup {
    let is_dense = grid.columns.len() > LABELLED_COLUMNS;
    html! {
        div.scroll tabindex="0" {
            table.dense[is_dense] {
                thead { tr {
                    th { @if stack.is_empty() { "Outside numbered layers" } @else { (name(stack)) } }
                    @for (position, (numbers, last)) in grid.columns.iter().enumerate() {
                        th scope="col" { @if !is_dense || position % 4 == 0 {
                            (numbers.iter().map(u32::to_string).collect::<Vec<_>>().join(".")) (last.trim_start_matches("running_"))
                        } }
                    }
                } }
                tbody { @for (row, cells) in &grid.rows { tr {
                    th scope="row" { (name(row)) }
                    @for column in &grid.columns {
                        @match cells.get(column) {
                            None => { td {} }
                            Some(None) => { td.same title="unchanged" {} }
                            Some(Some(tensor)) => (cell(tensor, scale, is_dense)),
                        }
                    }
                } } }
            }
        }
    }
}

fn cell(tensor: &TensorDiff, scale: Option<&Scale>, is_dense: bool) -> Markup {
    let (class, text) = match (tensor.size, tensor.status) {
        (Some(size), _) if size.non_finite > 0 => ("broken".into(), "!".into()),
        (Some(size), _) => {
            let change = size.relative_l2.0;
            let shade = scale.map_or(if change > 0.0 { SHADES - 1 } else { 0 }, |scale| scale.shade(change));
            let text = match 100.0 * change {
                _ if is_dense => String::new(),
                f64::INFINITY => "∞".into(),
                share if share != 0.0 && !(0.001..1e4).contains(&share) => format!("{share:.0e}"),
                share => rounded(share, 2),
            };
            (format!("h{shade}"), text)
        }
        (None, Status::Added) => ("moved".into(), "+".into()),
        (None, Status::Removed) => ("moved".into(), "−".into()),
        (None, Status::Renamed) => ("moved".into(), "→".into()),
        (None, _) => ("moved".into(), "≠".into()),
    };
    let what = tensor.size.map_or_else(|| tensor.status.name(), |size| percent(size.relative_l2.0));
    let title = printable(format!("{}: {what} {}", tensor.name, note(tensor)).trim_end());
    html! { td class=(class) title=(title) { (text) } }
}
