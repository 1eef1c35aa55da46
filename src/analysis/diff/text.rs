//! A diff for people.

use std::collections::BTreeMap;

use crate::analysis::diff::{Change, Diff, Size, Status, TensorDiff};
use crate::analysis::table::sections;
use crate::analysis::{Cell, Style, Table};
use crate::tensor::Real;

const MODULES: usize = 10;

pub fn diff(diff: &Diff, style: Style) -> String {
    let counts = &diff.summary;
    let counts = [
        (counts.changed, "changed"),
        (counts.added, "added"),
        (counts.removed, "removed"),
        (counts.reshaped, "reshaped"),
        (counts.renamed, "renamed"),
        (counts.unchanged, "unchanged"),
    ];
    let counts: Vec<String> =
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}")).collect();
    let from = style.name(&diff.from);
    let to = style.name(&diff.to);
    let heading = if style == Style::Markdown { "### " } else { "" };
    let mut head = format!(
        "{heading}{from} → {to}: {}{}\n",
        match (diff.identical, diff.same_weights) {
            (true, _) => "identical weights, ",
            (false, true) => "side files differ, ",
            (false, false) => "",
        },
        counts.join(", ")
    );
    let Size { relative_l2, max_abs, changed_fraction, non_finite, .. } = diff.total;
    if let Some(reason) = diff.nothing_compared() {
        head += &format!("{reason}\n");
    } else if changed_fraction > 0.0 {
        head += &format!(
            "{:.1}% of values differ; relative L2 {relative_l2}, largest change {max_abs}\n",
            100.0 * changed_fraction
        );
    }
    let alarm = if non_finite > 0 {
        format!("{non_finite} changed values are NaN or infinite on one side\n")
    } else {
        String::new()
    };
    let numbers = |size: Option<Size>| {
        let percent = size.map(|size| Real((size.changed_fraction * 1000.0).round() / 10.0));
        [size.map(|size| size.relative_l2), size.map(|size| size.max_abs), size.and_then(|size| size.cosine), percent]
            .map(Cell::Number)
    };
    let tensors = diff.tensors.iter().map(|tensor| {
        [Cell::name(&tensor.name), Cell::word(tensor.status.name())]
            .into_iter()
            .chain(numbers(tensor.size))
            .chain([Cell::Name(note(tensor))])
            .collect()
    });
    let modules = diff
        .modules
        .iter()
        .filter(|_| diff.tensors.len() > MODULES && diff.modules.iter().any(|module| module.tensors > 1))
        .take(MODULES)
        .map(|module| {
            [Cell::name(&module.name), Cell::word(format!("{} of {}", module.changed, module.tensors))]
                .into_iter()
                .chain(numbers(Some(module.size)))
                .collect()
        });
    let metrics = diff.metrics.iter().map(|(name, change)| {
        vec![Cell::name(name), Cell::Number(change.from), Cell::Number(change.to), Cell::Number(change.delta)]
    });
    let changes = |header, changes: &BTreeMap<String, Change>| {
        let shown = |value: &serde_json::Value| {
            Cell::Name(if value.is_null() {
                String::new()
            } else {
                format!("{:.80}", value.as_str().map_or(value.to_string(), String::from))
            })
        };
        Table::new(
            header,
            changes
                .iter()
                .take(50)
                .map(|(name, change)| vec![Cell::name(name), shown(&change.from), shown(&change.to)]),
        )
        .render(style)
    };
    let files = diff.notable_files().take(50).map(|file| {
        let note = if file.other_weights { "holds weights" } else { "" };
        vec![Cell::name(&file.name), Cell::word(file.status.name()), Cell::word(note)]
    });
    let fields = diff.files.iter().flat_map(|file| {
        file.fields.iter().flatten().map(|(key, change)| (format!("{}: {key}", file.name), change.clone()))
    });
    sections([
        head,
        alarm,
        Table::new(&["metric", "from", "to", "delta"], metrics).render(style),
        Table::new(&["module", "tensors", "relative L2", "max abs", "cosine", "% changed"], modules).render(style),
        Table::new(&["tensor", "status", "relative L2", "max abs", "cosine", "% changed", "note"], tensors)
            .render(style),
        diff.next
            .as_ref()
            .map(|next| format!("More tensors follow: raise the limit, or continue from cursor {next}.\n"))
            .unwrap_or_default(),
        changes(&["tag", "from", "to"], &diff.tags),
        changes(&["value", "from", "to"], &diff.hyperparameters),
        Table::new(&["file", "status", "note"], files).render(style),
        changes(&["field", "from", "to"], &fields.collect()),
    ])
}

/// What the numbers do not say.
pub fn note(tensor: &TensorDiff) -> String {
    let describe = |side: &crate::analysis::diff::Side| {
        let codes = if side.codes { " codes" } else { "" };
        let layout = side.dtype.zip(side.shape.as_ref());
        layout.map_or("not decoded".into(), |(dtype, shape)| format!("{dtype} {shape:?}{codes}"))
    };
    match (&tensor.from, &tensor.to) {
        (Some(from), _) if tensor.status == Status::Renamed => format!("was {}", from.name),
        (Some(from), Some(to)) if tensor.size.is_none() => format!("{} → {}", describe(from), describe(to)),
        (Some(from), Some(to)) => {
            let dtypes = from
                .stored_as()
                .zip(to.stored_as())
                .filter(|(from, to)| from != to)
                .map(|(from, to)| format!("{from} → {to}"));
            let counts = [("NaN", from.nan, to.nan), ("inf", from.inf, to.inf)]
                .into_iter()
                .filter(|(_, from, to)| from + to > 0);
            dtypes
                .into_iter()
                .chain(counts.map(|(what, from, to)| format!("{what} {from} → {to}")))
                .collect::<Vec<_>>()
                .join(", ")
        }
        (from, to) => from.as_ref().or(to.as_ref()).map(describe).unwrap_or_default(),
    }
}
