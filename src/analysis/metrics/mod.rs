//! Reads training logs into records, and summarizes those.

mod csv_log;
mod csv_table;
mod json_log;
mod layout;
mod log;
mod meter;
mod mixed_runs;
mod summary;
pub mod text;

pub use log::{Log, LogError};
pub use meter::{Meter, MeterSummary};
pub use summary::{ModelMetrics, Series, VersionMetrics};
