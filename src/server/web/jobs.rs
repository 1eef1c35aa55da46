//! A version's job, with its progress or its report.

use maud::{Markup, html};

use super::parts::{count, name, number, percent, sentence, table, tiles};
use crate::records::{Job, JobStatus, Kept, LossInfo, Purpose, Report, Summary, quoted};

const ROWS: usize = 10;
const REASONS: [(Kept, &str); 9] = [
    (Kept::Keep, "by request"),
    (Kept::Normalization, "as normalization layers"),
    (Kept::Overflow, "because they would overflow"),
    (Kept::MasterParameters, "as master parameters"),
    (Kept::Quantized, "as codes and scales"),
    (Kept::NotIncluded, "because they were not included"),
    (Kept::NotLinear, "because they belong to no Linear layer"),
    (Kept::Head, "as heads"),
    (Kept::Tied, "because they are tied"),
];

pub fn conversion(job: &Job, summary: &Summary) -> Markup {
    let derived = summary.derived.as_ref().filter(|_| job.purpose == Purpose::Derivation);
    html! {
        section.cast {
            div.heading {
                @match derived {
                    Some(derived) => h2 { "Its " (derived.operation.describe()) },
                    None => h2 { "Cast to " (job.cast.dtype) },
                }
                a href={ "/v1/jobs/" (job.id) } { "Job " (job.id) ": " (job.status.name()) }
            }
            @match (&job.report, &job.error) {
                (Some(found), _) => (report(found, if derived.is_some() { "converted" } else { "cast" })),
                // The version's own job has its progress at the top of the page.
                _ if job.finished_at.is_none() => @if summary.job() != Some(job.id) { div.card.padded { (progress(job)) } },
                (None, Some(error)) => p.warning { (sentence(error)) },
                (None, None) => {}
            }
        }
    }
}

pub fn progress(job: &Job) -> Markup {
    let state = if job.status == JobStatus::Queued { "Waiting for a worker" } else { "Converting" };
    html! {
        p.row { progress.long value=(job.progress) aria-label="Progress" {} (format!("{state}: {:.0}% done.", 100.0 * job.progress)) }
        @if let Some(error) = &job.error { p.muted { "It is being tried again. " (sentence(error)) "." } }
    }
}

fn report(report: &Report, verb: &str) -> Markup {
    let measured = report.tensors.iter().filter(|_| report.total.is_some());
    let mut worst: Vec<_> = measured.filter_map(|tensor| Some((tensor, tensor.loss.as_ref()?))).collect();
    worst.sort_by(|(_, a), (_, b)| b.relative_l2.0.total_cmp(&a.relative_l2.0));
    let named = |count: fn(&LossInfo) -> u64| {
        quoted(worst.iter().filter(|(_, loss)| count(loss) > 0).map(|(tensor, _)| &tensor.name))
    };
    let rows = html! {
        @for (tensor, loss) in worst.iter().take(ROWS) {
            tr {
                td.wide { (name(&tensor.name)) }
                td.tight { (tensor.from) " → " (tensor.to) }
                td.num { (percent(loss.relative_l2.0)) }
                td.num { (number(loss.max_abs_error)) }
                td.num.alarm[loss.overflowed > 0] { (count(loss.overflowed)) }
                td.num { (count(loss.flushed_to_zero)) }
            }
        }
    };
    html! {
        @if let Some(total) = &report.total {
            (tiles(&[
                ("Relative L2 error", percent(total.relative_l2.0)),
                ("Largest error", number(total.max_abs_error)),
                ("Overflowed", count(total.overflowed)),
                ("Flushed to zero", count(total.flushed_to_zero)),
            ]))
        }
        p.muted {
            (count(report.tensors.len() as u64)) " tensors were " (verb) " on " (report.device) " (" (report.backend) ")."
            @if worst.len() > ROWS { " These lost the most." }
        }
        @if !worst.is_empty() {
            (table(&["Tensor", "Type", ">Relative L2", ">Largest error", ">Overflowed", ">Flushed"], rows))
        }
        @for (what, found) in [("overflowed", named(|loss| loss.overflowed)), ("were flushed to zero", named(|loss| loss.flushed_to_zero))] {
            @if !found.is_empty() { p { "Values " (what) " in " (sentence(&found)) "." } }
        }
        @for (reason, why) in REASONS {
            @let names: Vec<_> = report.kept.iter().filter(|kept| kept.reason == reason).map(|kept| &kept.name).collect();
            @if !names.is_empty() {
                details { summary { (names.len()) " left as they were, " (why) ", such as " (name(names[0])) } p { (sentence(&quoted(names))) } }
            }
        }
    }
}
