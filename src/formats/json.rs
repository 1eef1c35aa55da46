//! JSON as Python writes it.

use serde_json::Value;

/// A JSON document as Python writes it.
pub fn python_json(bytes: &[u8]) -> Option<Value> {
    serde_json::from_str(&quote_non_finite(str::from_utf8(bytes).ok()?.trim_start_matches('\u{feff}'))).ok()
}

/// Python writes bare `NaN`, `Infinity` and `-Infinity`, which JSON lacks.
pub fn quote_non_finite(text: &str) -> String {
    let (mut out, mut rest, mut in_string) = (String::with_capacity(text.len()), text, false);
    while let Some(next) = rest.chars().next() {
        let word = ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| !in_string && rest.starts_with(word));
        let escaped = rest[next.len_utf8()..].chars().next().filter(|_| in_string && next == '\\');
        let (taken, after) = rest.split_at(word.map_or(next.len_utf8() + escaped.map_or(0, char::len_utf8), str::len));
        out.extend(if word.is_some() { ["\"", taken, "\""] } else { ["", taken, ""] });
        (rest, in_string) = (after, in_string != (next == '"'));
    }
    out
}
