//! A version's job, with its progress or its report.

use maud::{Markup, html};

use super::parts::{count, name, number, sentence, table, tiles};
use crate::records::{Job, Kept, Purpose, Report, Summary, quoted};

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
                (None, Some(error)) => p.warning { (sentence(error)) },
                (None, None) => p.card.padded { (format!("{:.0}% done.", 100.0 * job.progress)) },
            }
        }
    }
}

fn report(report: &Report, verb: &str) -> Markup {
    let measured = report.tensors.iter().filter(|_| report.total.is_some());
    let mut worst: Vec<_> = measured.filter_map(|tensor| Some((tensor, tensor.loss.as_ref()?))).collect();
    worst.sort_by(|(_, a), (_, b)| b.relative_l2.0.total_cmp(&a.relative_l2.0));
    let rows = html! {
        @for (tensor, loss) in worst.iter().take(ROWS) {
            tr {
                td.wide { (name(&tensor.name)) }
                td.tight { (tensor.from) " → " (tensor.to) }
                td.num { (number(loss.relative_l2)) }
                td.num { (number(loss.max_abs_error)) }
                td.num.alarm[loss.overflowed > 0] { (count(loss.overflowed)) }
                td.num { (count(loss.flushed_to_zero)) }
            }
        }
    };
    html! {
        @if let Some(total) = &report.total {
            (tiles(&[
                ("Relative L2 error", number(total.relative_l2)),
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
        @for (reason, why) in REASONS {
            @let names: Vec<_> = report.kept.iter().filter(|kept| kept.reason == reason).map(|kept| &kept.name).collect();
            @if !names.is_empty() {
                details { summary { (names.len()) " left as they were, " (why) } p { (sentence(&quoted(names))) } }
            }
        }
    }
}
