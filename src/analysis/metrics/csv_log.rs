//! Cuts CSV logs into rows, as loggers write them and as spreadsheets save them.

use std::collections::HashSet;

use super::csv_table::{FIRST_ROWS, delimiter, is_number, locate};
use super::log::{Cell, LogError, Row, is_missing};
use crate::records::Warning;

/// Whether `1,234` or `1.234` could as well be a thousand and more.
fn may_be_grouped(cell: &str, mark: char) -> bool {
    let digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    let parts = cell.trim_start_matches('-').split_once(mark);
    parts.is_some_and(|(head, tail)| {
        (1..=3).contains(&head.len()) && !head.starts_with('0') && tail.len() == 3 && digits(head) && digits(tail)
    })
}

pub(super) fn with_decimal_comma(cell: &str) -> Option<f64> {
    cell.contains(',').then(|| cell.replacen(',', ".", 1).parse().ok()).flatten()
}

/// Returns a warning that names the lines above the data which are not the header.
pub(super) fn rows(text: &str, mut visit: impl FnMut(Row) -> Result<(), String>) -> Result<Option<Warning>, LogError> {
    let delimiter = delimiter(text);
    let records = || {
        let reader = csv::ReaderBuilder::new()
            .delimiter(delimiter)
            .has_headers(false)
            .flexible(true)
            .trim(csv::Trim::All)
            .from_reader(text.as_bytes());
        // Excel's hint line is no row, and nor is a code fence.
        reader
            .into_records()
            .flatten()
            .filter(|record| record.iter().any(|cell| !cell.is_empty()))
            .filter(|record| !record[0].starts_with("sep=") && !record[0].starts_with("```"))
    };
    let line = |record: &csv::StringRecord| {
        let start = record.position().map_or(0, |position| position.byte() as usize);
        let start = text.len() - text[start..].trim_start_matches(['\r', '\n']).len();
        1 + text[..start].matches('\n').count() as u64
    };
    let fail = |record: &csv::StringRecord, reason: String| LogError { line: line(record), reason };
    let mut above: Vec<csv::StringRecord> = records().take(FIRST_ROWS).collect();
    if above.is_empty() {
        return Ok(None);
    }
    let (header, first_data) = locate(&above);
    above.truncate(first_data);
    let header = above.remove(header);
    // numpy writes its header as a comment.
    let names: Vec<&str> = header.iter().map(|name| name.trim_start_matches("# ")).collect();
    let records = || records().skip(first_data);
    let decimal_comma = records()
        .any(|record| record.iter().any(|cell| with_decimal_comma(cell).is_some() && !may_be_grouped(cell, ',')));
    let mut seen = HashSet::new();
    if let Some(name) = header.iter().find(|name| is_number(name)) {
        return Err(fail(&header, format!("the first row must name the columns, and has the number {name}")));
    } else if let Some(name) = header.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
        return Err(fail(&header, format!("two columns are named `{name}`")));
    }
    let cell = |name: &str, cell: &str| match (cell.parse(), with_decimal_comma(cell)) {
        _ if name.eq_ignore_ascii_case("name") => Ok(Cell::Text(cell.into())),
        (Ok(_), _) if decimal_comma && may_be_grouped(cell, '.') => {
            Err(format!("`{name}` is {cell} in a file with decimal commas; remove the thousands separator"))
        }
        (Ok(number), _) => Ok(Cell::Number(number)),
        (_, Some(number)) if decimal_comma => Ok(Cell::Number(number)),
        (_, Some(_)) => Err(format!(
            "`{name}` is {cell}, whose comma may mark decimals or thousands; write it with a decimal point"
        )),
        _ if is_missing(cell) => Ok(Cell::Missing),
        _ => Ok(Cell::Text(cell.into())),
    };
    // Logs that were joined repeat whatever stands above their data.
    let repeats = |record: &csv::StringRecord| *record == header || above.contains(record);
    let is_comment = |record: &csv::StringRecord| record[0].starts_with("# ");
    for record in records().filter(|record| !repeats(record) && !is_comment(record)) {
        // A first column without a name is a data frame's index.
        let unnamed = record
            .iter()
            .enumerate()
            .skip(1)
            .any(|(index, cell)| !cell.is_empty() && header.get(index).is_none_or(str::is_empty));
        let named =
            header.iter().enumerate().filter(|(_, name)| !name.is_empty()).last().map_or(0, |(index, _)| index + 1);
        if unnamed || record.len() < named {
            return Err(fail(
                &record,
                format!(
                    "the row has {} cells, which do not match the {named} columns that the header names",
                    record.len()
                ),
            ));
        }
        let fields = names.iter().copied().zip(&record).filter(|(name, text)| !name.is_empty() && !text.is_empty());
        let row = fields.map(|(name, text)| Ok((name.to_owned(), cell(name, text)?))).collect::<Result<Row, String>>();
        row.and_then(&mut visit).map_err(|reason| fail(&record, reason))?;
    }
    let skipped: Vec<String> = above.iter().map(|record| line(record).to_string()).collect();
    let message = format!("line {} names the columns; these lines are no data: {}", line(&header), skipped.join(", "));
    Ok((!skipped.is_empty()).then(|| Warning::new("lines_skipped", message)))
}
