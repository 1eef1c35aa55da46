//! Cuts CSV logs into rows, as loggers write them and as spreadsheets save them.

use std::collections::HashSet;

use super::log::{Cell, LogError, Row};

/// Whether `1,234` or `1.234` could as well be a thousand and more.
fn may_be_grouped(cell: &str, mark: char) -> bool {
    let digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    let parts = cell.trim_start_matches('-').split_once(mark);
    parts.is_some_and(|(head, tail)| {
        (1..=3).contains(&head.len()) && !head.starts_with('0') && tail.len() == 3 && digits(head) && digits(tail)
    })
}

fn with_decimal_comma(cell: &str) -> Option<f64> {
    cell.contains(',').then(|| cell.replacen(',', ".", 1).parse().ok()).flatten()
}

pub(super) fn rows(text: &str, mut visit: impl FnMut(Row) -> Result<(), String>) -> Result<(), LogError> {
    let first = text.lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
    let unquoted: String = first.split('"').step_by(2).collect();
    let delimiter =
        [b'\t', b';', b','].into_iter().max_by_key(|&mark| unquoted.matches(char::from(mark)).count()).unwrap_or(b',');
    let records = || {
        let reader = csv::ReaderBuilder::new()
            .delimiter(delimiter)
            .has_headers(false)
            .flexible(true)
            .trim(csv::Trim::All)
            .from_reader(text.as_bytes());
        // Excel's hint line is no row.
        reader
            .into_records()
            .flatten()
            .filter(|record| record.iter().any(|cell| !cell.is_empty()) && !record[0].starts_with("sep="))
    };
    let decimal_comma = records()
        .skip(1)
        .any(|record| record.iter().any(|cell| with_decimal_comma(cell).is_some() && !may_be_grouped(cell, ',')));
    let mut records = records();
    let Some(header) = records.next() else { return Ok(()) };
    let fail = |record: &csv::StringRecord, reason: String| {
        let start = record.position().map_or(0, |position| position.byte() as usize);
        let start = text.len() - text[start..].trim_start_matches(['\r', '\n']).len();
        LogError { line: 1 + text[..start].matches('\n').count() as u64, reason }
    };
    let mut seen = HashSet::new();
    if let Some(name) = header.iter().find(|name| name.parse::<f64>().is_ok() || with_decimal_comma(name).is_some()) {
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
        _ => Ok(Cell::Text(cell.into())),
    };
    for record in records.filter(|record| *record != header) {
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
                    "the row has {} cells, which do not match the {named} columns that the first row names",
                    record.len()
                ),
            ));
        }
        let fields = header.iter().zip(&record).filter(|(name, text)| !name.is_empty() && !text.is_empty());
        let row = fields.map(|(name, text)| Ok((name.to_owned(), cell(name, text)?))).collect::<Result<Row, String>>();
        row.and_then(&mut visit).map_err(|reason| fail(&record, reason))?;
    }
    Ok(())
}
