//! Which versions a model's retention does not keep.

use std::collections::HashSet;

use crate::catalog::RetentionCandidate;
use crate::records::{Goal, ModelSettings, Point};

/// `versions` come newest first, and `points` are the values of the retention's metric, oldest first.
pub fn expired(
    settings: &ModelSettings,
    mut versions: Vec<RetentionCandidate>,
    mut points: Vec<Point>,
) -> Vec<RetentionCandidate> {
    let Some(retention) = &settings.retention else { return Vec::new() };
    // Only ready versions count towards the last N, so that failures cannot push out the good ones.
    let last = versions.iter().filter(|version| version.ready).take(retention.keep_last.max(1) as usize).last();
    let oldest_kept = last.map_or(0, |version| version.number);
    let mut best = HashSet::new();
    if let Some(metric) = &retention.metric {
        points.retain(|point| point.value.0.is_finite());
        if points.is_empty() {
            // No version has it, so its name is probably mistyped, and nothing should go by it.
            return Vec::new();
        }
        let sign = if settings.goal(metric.as_str()) == Goal::Min { 1.0 } else { -1.0 };
        points.sort_by(|a, b| (sign * a.value.0).total_cmp(&(sign * b.value.0)));
        best.extend(points.iter().take(retention.keep_best as usize).map(|point| point.version));
    }
    versions.retain(|version| !version.pinned && version.number < oldest_kept && !best.contains(&version.number));
    versions
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::records::VersionId;
    use crate::tensor::Real;

    /// Versions 1 to 6, of which the first is aliased and the last has failed.
    fn expired_numbers(retention: serde_json::Value, losses: &[f64]) -> Vec<i64> {
        let settings = serde_json::from_value(json!({"retention": retention})).unwrap();
        let version =
            |number| RetentionCandidate { id: VersionId(number), number, ready: number < 6, pinned: number == 1 };
        let points = (1..).zip(losses).map(|(version, &loss)| Point { version, step: None, value: Real(loss) });
        let expired = expired(&settings, (1..=6).rev().map(version).collect(), points.collect());
        expired.iter().map(|version| version.number).collect()
    }

    #[test]
    fn a_failed_version_does_not_count_among_the_last() {
        assert_eq!(expired_numbers(json!({"keep_last": 2}), &[]), [3, 2]);
    }

    #[test]
    fn the_best_is_the_first_to_reach_the_lowest_finite_loss() {
        let losses = [0.9, f64::NEG_INFINITY, 0.1, 0.1, 0.5];
        assert_eq!(expired_numbers(json!({"keep_best": 1, "metric": "loss"}), &losses), [4, 2]);
    }

    #[test]
    fn nothing_goes_by_a_metric_that_no_version_has() {
        assert_eq!(expired_numbers(json!({"keep_last": 1, "keep_best": 1, "metric": "los"}), &[]), [0; 0]);
    }
}
