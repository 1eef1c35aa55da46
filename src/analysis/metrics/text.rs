//! Metric summaries for people and for spreadsheets.

use crate::analysis::metrics::{ModelMetrics, VersionMetrics};
use crate::analysis::table::sections;
use crate::analysis::{Cell, Style, Table, printable};
use crate::records::{Goal, Warning, quoted};
use crate::tensor::Real;

pub fn version_metrics(summary: &VersionMetrics, style: Style) -> String {
    let rows = summary.metrics.iter().map(|(name, meter)| {
        let numbers = [
            Some(meter.last),
            meter.mean,
            Some(meter.sum),
            Some(Real(meter.count)),
            meter.min,
            meter.max,
            meter.std,
            Some(Real(meter.non_finite as f64)),
        ];
        [Cell::name(name)].into_iter().chain(numbers.map(Cell::Number)).collect()
    });
    let table =
        Table::new(&["metric", "last", "mean", "sum", "count", "min", "max", "std", "non_finite"], rows).render(style);
    if style == Style::Csv {
        return table;
    }
    let health = &summary.health;
    let lists = [
        ("not finite", &health.non_finite_tensors),
        ("all zeros", &health.all_zero_tensors),
        ("would overflow fp16", &health.fp16_overflow_tensors),
    ];
    let findings: String = lists
        .iter()
        .filter(|(_, names)| !names.is_empty())
        .map(|(what, names)| format!("{what}: {}\n", printable(&quoted(*names))))
        .collect();
    let fit = if health.fp16_overflow { "do not fit" } else { "fit" };
    let step = summary.step.map(|step| format!(", step {step}")).unwrap_or_default();
    sections([
        format!("{}@{}{step}\n", summary.model, summary.version),
        warnings(&summary.warnings),
        table,
        format!("weights: {} NaN, {} infinite; they {fit} fp16\n{findings}", health.nan, health.inf),
    ])
}

pub fn model_metrics(summary: &ModelMetrics, style: Style) -> String {
    let goal = |goal| Cell::word(if goal == Goal::Min { "min" } else { "max" });
    if style == Style::Csv {
        let rows = summary.metrics.iter().flat_map(|(name, series)| {
            series.series.iter().map(move |point| {
                let is_best = series.best.is_some_and(|best| best.version == point.version);
                vec![
                    Cell::name(name),
                    Cell::count(point.version),
                    Cell::count(point.step),
                    Cell::Number(Some(point.value)),
                    goal(series.goal),
                    Cell::word(is_best),
                ]
            })
        });
        return Table::new(&["metric", "version", "step", "value", "goal", "best"], rows).render(style);
    }
    let rows = summary.metrics.iter().map(|(name, series)| {
        let [best, latest] = [series.best, Some(series.latest)]
            .map(|point| [Cell::Number(point.map(|point| point.value)), Cell::count(point.map(|point| point.version))]);
        [Cell::name(name), goal(series.goal)]
            .into_iter()
            .chain(best)
            .chain(latest)
            .chain([Cell::count(series.series.len() as i64)])
            .collect()
    });
    let table =
        Table::new(&["metric", "goal", "best", "at version", "latest", "at version", "versions"], rows).render(style);
    match summary.warnings[..] {
        [] if table.is_empty() => format!("{} has no metrics\n", summary.model),
        _ => warnings(&summary.warnings) + &table,
    }
}

fn warnings(warnings: &[Warning]) -> String {
    warnings.iter().map(|warning| printable(&warning.message) + "\n").collect()
}
