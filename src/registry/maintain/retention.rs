//! Which versions a model's retention does not keep.

use std::collections::HashSet;

use crate::catalog::{Conn, RetentionCandidate};
use crate::records::{AliasName, Goal, ModelId, ModelSettings, Point};
use crate::registry::Result;
use crate::registry::promote::earlier_versions;

/// For each alias, the versions that rollbacks would take it to, in that order.
pub(super) async fn rollback_targets_of(conn: &mut Conn, model: ModelId) -> Result<Vec<(AliasName, Vec<i64>)>> {
    let live = conn.version_numbers(model, false).await?;
    let mut targets = Vec::new();
    for alias in conn.alias_names(model).await? {
        let mut earlier = earlier_versions(conn, model, &alias).await?;
        earlier.retain(|number| live.contains(number));
        targets.push((alias, earlier));
    }
    Ok(targets)
}

/// Newest first.
pub async fn expired_versions(
    conn: &mut Conn,
    model: ModelId,
    settings: &ModelSettings,
) -> Result<Vec<RetentionCandidate>> {
    let Some(retention) = &settings.retention else { return Ok(Vec::new()) };
    let mut points = Vec::new();
    if let Some(metric) = &retention.metric {
        points.extend(conn.model_metrics(model, Some(metric)).await?.into_iter().map(|named| named.point));
    }
    let mut expired = expired(settings, conn.retention_candidates(model).await?, points);
    if retention.keep_previous > 0 {
        let targets = rollback_targets_of(conn, model).await?;
        let kept =
            targets.into_iter().flat_map(|(_, earlier)| earlier.into_iter().take(retention.keep_previous as usize));
        let kept: HashSet<i64> = kept.collect();
        expired.retain(|version| !kept.contains(&version.number));
    }
    Ok(expired)
}

/// `versions` come newest first, and `points` are the values of the retention's metric, oldest first.
fn expired(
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
