//! Reads training logs into records, and summarizes those.

mod csv_log;
mod csv_table;
mod doubts;
mod json_log;
mod log;
mod meter;
mod summary;
mod survey;
pub mod text;

pub use log::{Log, LogError};
pub use meter::{Meter, MeterSummary};
pub use summary::{ModelMetrics, Series, VersionMetrics};
