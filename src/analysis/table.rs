//! One table, in each style.

use crate::tensor::Real;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Style {
    Text,
    Markdown,
    Csv,
}

pub enum Cell {
    /// Text that a user wrote.
    Name(String),
    /// Text of our own.
    Word(String),
    Number(Option<Real>),
}

impl Cell {
    pub fn name(text: impl ToString) -> Self {
        Self::Name(text.to_string())
    }

    pub fn word(text: impl ToString) -> Self {
        Self::Word(text.to_string())
    }

    pub fn count(count: impl Into<Option<i64>>) -> Self {
        Self::Number(count.into().map(|count| Real(count as f64)))
    }
}

/// Escapes what could move a terminal's cursor, start a line, or reverse the text.
pub fn printable(text: &str) -> String {
    let is_risky = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_risky(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

impl Style {
    pub fn name(self, text: &str) -> String {
        match self {
            Self::Text => printable(text),
            Self::Markdown if text.is_empty() => String::new(),
            // A code span, which also keeps mentions and links from coming alive.
            Self::Markdown => {
                let fence = "`".repeat(1 + text.split(|c| c != '`').map(str::len).max().unwrap_or(0));
                let pad = if fence.len() > 1 { " " } else { "" };
                format!("{fence}{pad}{}{pad}{fence}", printable(text).replace("\\|", "\\\\|").replace('|', "\\|"))
            }
            // A spreadsheet would run these as formulas.
            Self::Csv if text.trim_start().starts_with(['=', '+', '-', '@']) => format!("'{text}"),
            Self::Csv => text.into(),
        }
    }

    fn cell(self, cell: &Cell) -> String {
        match cell {
            Cell::Name(text) => self.name(text),
            Cell::Word(text) => text.clone(),
            Cell::Number(Some(Real(number))) if self == Self::Csv && number.is_finite() => number.to_string(),
            Cell::Number(number) => number.map(|number| number.to_string()).unwrap_or_default(),
        }
    }
}

pub struct Table {
    header: &'static [&'static str],
    rows: Vec<Vec<Cell>>,
}

impl Table {
    pub fn new(header: &'static [&'static str], rows: impl IntoIterator<Item = Vec<Cell>>) -> Self {
        Self { header, rows: rows.into_iter().collect() }
    }

    /// Nothing for a table without rows, except in CSV. Text and Markdown leave out empty columns.
    pub fn render(&self, style: Style) -> String {
        let header = self.header.iter().map(|name| name.to_string()).collect();
        let lines: Vec<Vec<String>> = [header]
            .into_iter()
            .chain(self.rows.iter().map(|row| row.iter().map(|cell| style.cell(cell)).collect()))
            .collect();
        if style == Style::Csv {
            let mut writer = csv::Writer::from_writer(Vec::new());
            lines.iter().try_for_each(|line| writer.write_record(line)).expect("a vector takes any write");
            return String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into();
        } else if self.rows.is_empty() {
            return String::new();
        }
        let used = (0..self.header.len()).filter(|&column| lines[1..].iter().any(|line| !line[column].is_empty()));
        let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0).min(80);
        let columns: Vec<(usize, usize, bool)> =
            used.map(|column| (column, width(column), matches!(self.rows[0][column], Cell::Number(_)))).collect();
        let mut text: Vec<String> = lines
            .iter()
            .map(|line| {
                let cells = columns.iter().map(|&(column, width, is_number)| match (style, is_number) {
                    (Style::Markdown, _) => line[column].clone(),
                    (_, true) => format!("{:>width$}", line[column]),
                    (_, false) => format!("{:width$}", line[column]),
                });
                let cells: Vec<String> = cells.collect();
                if style == Style::Markdown {
                    format!("| {} |\n", cells.join(" | "))
                } else {
                    format!("{}\n", cells.join("  ").trim_end())
                }
            })
            .collect();
        if style == Style::Markdown {
            text.insert(
                1,
                format!(
                    "|{}\n",
                    columns.iter().map(|&(.., is_number)| if is_number { "--:|" } else { "---|" }).collect::<String>()
                ),
            );
        }
        text.concat()
    }
}

/// Joins the parts that are not empty, with a blank line between them.
pub(super) fn sections(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(style: Style) -> String {
        let rows = [
            vec![Cell::name("a,b"), Cell::Number(None), Cell::Number(Some(Real(-0.123456789)))],
            vec![Cell::name("=c"), Cell::Number(None), Cell::count(7)],
        ];
        Table::new(&["name", "empty", "value"], rows).render(style)
    }

    #[test]
    fn a_name_cannot_control_a_terminal() {
        assert_eq!(Style::Text.name("é\u{1b}[2J\n\u{202e}"), r"é\u{1b}[2J\n\u{202e}");
    }

    #[test]
    fn a_name_cannot_leave_its_markdown_span_or_cell() {
        assert_eq!(Style::Markdown.name("@team"), "`@team`");
        assert_eq!(Style::Markdown.name("a``b"), "``` a``b ```");
        assert_eq!(Style::Markdown.name("a|b"), r"`a\|b`");
        assert_eq!(Style::Markdown.name(r"a\|b"), r"`a\\\|b`");
    }

    #[test]
    fn a_name_cannot_be_a_spreadsheet_formula() {
        for formula in ["=1+1", "+1", "-1", "@SUM(A1)", " =1"] {
            assert_eq!(Style::Csv.name(formula), format!("'{formula}"));
        }
        assert_eq!(Style::Csv.name("top-1"), "top-1");
    }

    #[test]
    fn csv_keeps_every_column_and_every_digit() {
        assert_eq!(render(Style::Csv), "name,empty,value\n\"a,b\",,-0.123456789\n'=c,,7\n");
    }

    #[test]
    fn text_and_markdown_drop_empty_columns_and_align_numbers_right() {
        assert_eq!(render(Style::Text), "name      value\na,b   -0.123457\n=c            7\n");
        assert_eq!(render(Style::Markdown), "| name | value |\n|---|--:|\n| `a,b` | -0.123457 |\n| `=c` | 7 |\n");
    }
}
