//! One metric over a model's versions, as SVG.

use maud::{Markup, html};

use super::parts::{self, number, rounded};
use crate::analysis::metrics::Series;
use crate::records::Goal;

/// The edges of the drawing area, in a view of 340 by 150.
const LEFT: f64 = 54.0;
const RIGHT: f64 = 328.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = 124.0;
/// Beyond this many points, only the best has a marker.
const MARKERS: usize = 60;

/// Where a value lies between two others, from 0 to 1. Halving first keeps the span finite.
fn share(value: f64, (low, high): (f64, f64)) -> f64 {
    Some((value / 2.0 - low / 2.0) / (high / 2.0 - low / 2.0)).filter(|share| share.is_finite()).unwrap_or(0.5)
}

fn bounds(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::INFINITY, f64::NEG_INFINITY), |(low, high), value| (low.min(value), high.max(value)))
}

/// `path` is the model's page. Values that are not finite break the line, and are marked along the top.
pub fn plot(path: &str, name: &str, series: &Series) -> Markup {
    let points = &series.series;
    let versions = bounds(points.iter().map(|point| point.version as f64));
    let values = bounds(points.iter().map(|point| point.value.0).filter(|value| value.is_finite()));
    let x = |version: f64| format!("{:.1}", LEFT + (RIGHT - LEFT) * share(version, versions));
    let y = |value: f64| {
        format!("{:.1}", if value.is_finite() { BOTTOM - (BOTTOM - TOP) * share(value, values) } else { TOP })
    };
    let runs = points.split(|point| !point.value.0.is_finite()).filter(|run| run.len() > 1).map(|run| {
        run.iter().map(|point| format!("{},{} ", x(point.version as f64), y(point.value.0))).collect::<String>()
    });
    let mut levels = vec![values.0, values.0 / 2.0 + values.1 / 2.0, values.1];
    levels.retain(|level| level.is_finite());
    levels.dedup();
    let label =
        |level: f64| Some(rounded(level, 4)).filter(|text| text.len() <= 8).unwrap_or_else(|| format!("{level:.1e}"));
    html! {
        figure.card.plot {
            figcaption {
                (parts::name(name))
                @if let Some(best) = series.best {
                    span.muted {
                        (if series.goal == Goal::Min { "lowest " } else { "highest " })
                        span.best { (number(best.value)) } " at v" (best.version)
                    }
                }
            }
            svg viewBox="0 0 340 150" role="group" aria-label={ (name) " by version" } {
                @for level in levels {
                    line x1=(LEFT) x2=(RIGHT) y1=(y(level)) y2=(y(level)) {}
                    text x=(LEFT - 8.0) y=(y(level)) dy="4" text-anchor="end" { (label(level)) }
                }
                text x=(x(versions.0)) y="144" text-anchor="middle" { "v" (versions.0) }
                @if points.len() > 1 { text x=(RIGHT + 8.0) y="144" text-anchor="end" { "v" (versions.1) } }
                @for run in runs { polyline points=(run) {} }
                @for point in points {
                    @let is_best = series.best.is_some_and(|best| best.version == point.version);
                    @let is_broken = !point.value.0.is_finite();
                    @if is_best || is_broken || points.len() <= MARKERS {
                        a href={ (path) "/versions/" (point.version) } {
                            circle.best[is_best].broken[is_broken] cx=(x(point.version as f64)) cy=(y(point.value.0))
                                r=(if is_best { 5 } else { 3 }) {
                                title { "v" (point.version) ": " (point.value) }
                            }
                        }
                    }
                }
            }
        }
    }
}
