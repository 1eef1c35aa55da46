//! Results go to standard output; progress and notes go to standard error. Nothing written here can steer a
//! terminal, and a reader that has gone is no error.

use std::io::{self, Write};

use serde_json::Value;

use crate::analysis::printable;
use crate::client::progress::note;
use crate::records::Warning;

pub fn raw(bytes: &[u8]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

pub fn text(text: &str) -> io::Result<()> {
    raw(text.lines().map(|line| printable(line) + "\n").collect::<String>().as_bytes())
}

/// One line. JSON allows some control characters as they are, so those are escaped too.
pub fn json(value: &Value) -> io::Result<()> {
    let mut line = String::new();
    for c in value.to_string().chars() {
        match c {
            ' '..='~' => line.push(c),
            _ => c.encode_utf16(&mut [0; 2]).iter().for_each(|unit| line += &format!("\\u{unit:04x}")),
        }
    }
    raw((line + "\n").as_bytes())
}

/// A result in the form that was asked for.
pub fn either(as_json: bool, value: &Value, words: &str) -> io::Result<()> {
    if as_json { json(value) } else { text(words) }
}

pub fn warn<'a>(warnings: impl IntoIterator<Item = &'a Warning>) {
    warnings.into_iter().for_each(|warning| note(&format!("warning: {}", warning.message)));
}
