//! Reports as text for a terminal, Markdown for a pull request, and CSV. Users' text stays text in each.

mod diff;
mod metrics;
mod table;

pub use diff::{diff, note};
pub use metrics::{model_metrics, version_metrics};
pub use table::{Cell, Style, Table, printable};
