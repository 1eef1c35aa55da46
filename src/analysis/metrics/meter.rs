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
