//! Times the stages of a request or a job.

use std::time::Instant;

pub struct Stopwatch {
    last: Instant,
    /// Each stage's name and milliseconds.
    pub laps: Vec<(&'static str, f64)>,
}

impl Default for Stopwatch {
    fn default() -> Self {
        Self { last: Instant::now(), laps: Vec::new() }
    }
}

impl Stopwatch {
    /// Ends a stage, and starts the next.
    pub fn lap(&mut self, stage: &'static str) {
        let started = std::mem::replace(&mut self.last, Instant::now());
        self.laps.push((stage, (self.last - started).as_micros() as f64 / 1000.0));
    }
}
