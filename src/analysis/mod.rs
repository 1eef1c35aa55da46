//! The arithmetic of diffs and metrics, and the reading of training logs. Pure: nothing here does I/O.

mod csv_log;
mod difference;
mod json_log;
mod log;
mod meter;

pub use difference::Difference;
pub use log::{Log, LogError, Record};
pub use meter::{Meter, MeterSummary, goal_of};
