//! Progress and notes, on standard error.

use std::io::{self, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use crate::analysis::printable;

pub fn note(line: &str) {
    writeln!(io::stderr(), "{}", printable(line)).ok();
}

/// A bar that counts bytes. It is drawn only on a terminal, and cleared when it is dropped.
pub fn bar(doing: &'static str, bytes: u64) -> ProgressBar {
    let template = "{prefix:<11} {wide_bar} {binary_bytes}/{binary_total_bytes}, {binary_bytes_per_sec}, {eta} left";
    started(ProgressBar::new(bytes), doing, template)
}

/// The same, for work of unknown length.
pub fn waiting(doing: &'static str) -> ProgressBar {
    started(ProgressBar::new_spinner(), doing, "{prefix:<11} {spinner} {elapsed}")
}

fn started(bar: ProgressBar, doing: &'static str, template: &str) -> ProgressBar {
    let bar = bar.with_style(ProgressStyle::with_template(template).expect("the template is valid")).with_prefix(doing);
    bar.tick();
    bar.enable_steady_tick(Duration::from_millis(100));
    bar
}
