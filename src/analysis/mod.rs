//! The arithmetic of diffs and metrics, and the reading of training logs. Pure: nothing here does I/O.

mod csv_log;
mod csv_table;
mod difference;
mod doubts;
mod json_log;
mod log;
mod meter;
mod survey;

pub use difference::Difference;
pub use json_log::python_json;
pub use log::{Log, LogError, Record};
pub use meter::{Meter, MeterSummary, goal_of};
