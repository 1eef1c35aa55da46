//! Finds the table in a CSV file: its delimiter, and its header among titles, export details and units.

use std::collections::HashMap;

use csv::StringRecord;

use super::csv_log::with_decimal_comma;
use super::log::{STEP_FIELDS, is_missing};

/// The header is looked for in this many rows.
pub(super) const FIRST_ROWS: usize = 100;
const UNITS: &str =
    "% s ms us µs sec min h b kb mb gb mib gib bits bytes nats db px 1/s it/s steps epochs tokens samples";

/// The one that parts the most lines alike. A comma loses a tie, since it may also mark decimals.
pub(super) fn delimiter(text: &str) -> u8 {
    let lines: Vec<String> = text.lines().take(FIRST_ROWS).map(|line| line.split('"').step_by(2).collect()).collect();
    let lines_alike = |mark: &u8| {
        let mut lines_by_count = HashMap::<usize, usize>::new();
        for count in lines.iter().map(|line| line.matches(char::from(*mark)).count()).filter(|&count| count > 0) {
            *lines_by_count.entry(count).or_default() += 1;
        }
        lines_by_count.into_values().max()
    };
    [b',', b';', b'\t'].into_iter().filter(|mark| lines_alike(mark).is_some()).max_by_key(lines_alike).unwrap_or(b',')
}

pub(super) fn is_number(cell: &str) -> bool {
    cell.parse::<f64>().is_ok() || with_decimal_comma(cell).is_some()
}

fn is_text(row: &StringRecord) -> bool {
    !row.iter().any(is_number)
}

fn is_units(row: &StringRecord) -> bool {
    let is_unit = |cell: &str| {
        is_missing(cell) || cell.starts_with(['(', '[']) || UNITS.split(' ').any(|unit| cell.eq_ignore_ascii_case(unit))
    };
    row.iter().all(|cell| cell.is_empty() || is_unit(cell))
}

fn names_a_key(row: &StringRecord) -> bool {
    row.iter().any(|cell| STEP_FIELDS.iter().chain(&["epoch", "name"]).any(|key| cell.eq_ignore_ascii_case(key)))
}

/// The positions of the header and of the first row of data, among a file's first rows.
pub(super) fn locate(rows: &[StringRecord]) -> (usize, usize) {
    // A detail of the export, such as `Seed,42`, has one number at most, after its name.
    let is_data = |row: &StringRecord| is_number(&row[0]) || row.iter().filter(|cell| is_number(cell)).count() > 1;
    let data = rows.iter().position(is_data).unwrap_or(rows.len());
    let width = rows.get(data).or(rows.last()).map_or(0, StringRecord::len);
    let header_score = |row: &StringRecord| {
        let names = row.iter().filter(|cell| !cell.is_empty()).count();
        (is_text(row) && !is_units(row), names <= width, names, names_a_key(row))
    };
    let best = rows[..data].iter().map(header_score).max().filter(|(is_header, ..)| *is_header);
    let Some(first) = rows.iter().position(|row| Some(header_score(row)) == best) else { return (0, 1) };
    // Of neighbours that are as good, the lowest names the columns and the others name groups of them.
    let header = first + rows[first + 1..].iter().take_while(|row| Some(header_score(row)) == best).count();
    // Under a column of steps, text can only be a unit. Under one of metrics' names, it is a record.
    let has_steps = names_a_key(&rows[header]) && !rows[header].iter().any(|cell| cell.eq_ignore_ascii_case("name"));
    let has_units = rows.get(header + 1).is_some_and(|row| is_units(row) || (has_steps && is_text(row)));
    (header, header + 1 + usize::from(has_units))
}
