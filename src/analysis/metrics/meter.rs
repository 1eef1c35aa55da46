//! Weighted meters over a metric's records, reduced across ranks.

use serde::Serialize;

use crate::records::Record;
use crate::tensor::Real;

/// `mean`, `sum`, `count`, `min`, `max` and `std` cover the finite values, weighted by their counts.
#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct MeterSummary {
    /// The weighted mean over ranks at the highest step, or the last record if none has a step.
    pub last: Real,
    pub mean: Option<Real>,
    pub sum: Real,
    pub count: f64,
    pub min: Option<Real>,
    pub max: Option<Real>,
    /// The population standard deviation.
    pub std: Option<Real>,
    pub non_finite: u64,
}

/// West's update, about the first value, so that a small spread survives a large mean.
#[derive(Debug, Default, Clone, Copy)]
struct Moments {
    origin: f64,
    weight: f64,
    mean: f64,
    squares: f64,
}

impl Moments {
    fn add(&mut self, value: f64, weight: f64) {
        if self.weight == 0.0 {
            self.origin = value;
        }
        let gap = value - self.origin - self.mean;
        let before = self.weight;
        self.weight += weight;
        self.mean += gap * (weight / self.weight);
        self.squares += gap * gap * before * (weight / self.weight);
    }

    fn mean(&self) -> Option<Real> {
        (self.weight > 0.0).then_some(Real(self.origin + self.mean))
    }
}

#[derive(Debug, Default)]
pub struct Meter {
    all: Moments,
    range: Option<(f64, f64)>,
    /// Σ value·count.
    sum: f64,
    /// What rounding has lost from `sum`, by Neumaier's summation.
    sum_error: f64,
    non_finite: u64,
    last_step: Option<i64>,
    at_last_step: Moments,
    last_value: Real,
}

impl Meter {
    pub fn add(&mut self, record: &Record) {
        let Record { value: Real(value), count, step, .. } = *record;
        if step >= self.last_step {
            if step > self.last_step || step.is_none() {
                self.at_last_step = Moments::default();
            }
            self.last_step = step;
            self.last_value = record.value;
            if value.is_finite() {
                self.at_last_step.add(value, count);
            }
        }
        if !value.is_finite() {
            self.non_finite += 1;
            return;
        }
        self.all.add(value, count);
        self.range = Some(self.range.map_or((value, value), |(low, high)| (low.min(value), high.max(value))));
        let old = self.sum;
        let term = value * count;
        self.sum += term;
        self.sum_error += if old.abs() >= term.abs() { old - self.sum + term } else { term - self.sum + old };
    }

    /// A run whose last step has no finite value ends on that value: an earlier one must not stand in for it.
    pub fn last(&self) -> Real {
        self.at_last_step.mean().unwrap_or(self.last_value)
    }

    pub fn summary(&self) -> MeterSummary {
        MeterSummary {
            last: self.last(),
            mean: self.all.mean(),
            sum: Real(if self.sum.is_finite() { self.sum + self.sum_error } else { self.sum }),
            count: self.all.weight,
            min: self.range.map(|(low, _)| Real(low)),
            max: self.range.map(|(_, high)| Real(high)),
            std: self.range.map(|_| Real((self.all.squares / self.all.weight).sqrt())),
            non_finite: self.non_finite,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(step: i64, value: f64) -> Record {
        Record { name: "loss".into(), value: Real(value), count: 1.0, step: Some(step), rank: 0 }
    }

    fn summary(records: &[Record]) -> MeterSummary {
        let mut meter = Meter::default();
        records.iter().for_each(|record| meter.add(record));
        meter.summary()
    }

    #[test]
    fn values_are_weighted_by_their_counts() {
        let summary = summary(&[Record { count: 3.0, ..record(1, 1.0) }, record(2, 5.0)]);
        assert_eq!(summary.count, 4.0);
        assert_eq!(summary.sum, Real(8.0));
        assert_eq!(summary.mean, Some(Real(2.0)));
        assert_eq!(summary.std, Some(Real(3f64.sqrt())));
        assert_eq!(summary.min, Some(Real(1.0)));
        assert_eq!(summary.max, Some(Real(5.0)));
    }

    #[test]
    fn last_is_the_weighted_mean_over_ranks_at_the_highest_step() {
        let records =
            [record(1, 9.0), record(3, 1.0), record(2, 7.0), Record { rank: 1, count: 3.0, ..record(3, 5.0) }];
        assert_eq!(summary(&records).last, Real(4.0));
    }

    #[test]
    fn without_steps_last_is_the_last_record() {
        let records = [1.0, 5.0, 2.0].map(|value| Record { step: None, ..record(0, value) });
        assert_eq!(summary(&records).last, Real(2.0));
    }

    #[test]
    fn a_run_that_ends_on_nan_says_so_and_keeps_its_mean() {
        let summary = summary(&[record(1, 2.0), record(2, f64::NAN)]);
        assert!(summary.last.0.is_nan());
        assert_eq!(summary.non_finite, 1);
        assert_eq!(summary.mean, Some(Real(2.0)));
    }

    #[test]
    fn a_small_spread_survives_a_large_mean() {
        assert_eq!(summary(&[record(1, 1e15 - 1.0), record(2, 1e15 + 1.0)]).std, Some(Real(1.0)));
    }

    #[test]
    fn a_small_term_survives_large_ones_that_cancel() {
        assert_eq!(summary(&[record(1, 1e20), record(2, 1.0), record(3, -1e20)]).sum, Real(1.0));
    }
}
