//! JSON as Python writes it.

use serde_json::Value;

const NON_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// A JSON document as Python writes it.
pub fn python_json(bytes: &[u8]) -> Option<Value> {
    serde_json::from_str(&quote_non_finite(str::from_utf8(bytes).ok()?.trim_start_matches('\u{feff}'))).ok()
}

/// A changed document as Python would write it. `old` is the text that it was read from.
pub fn rewrite_python_json(document: &Value, old: &[u8]) -> Vec<u8> {
    let mut text = format!("{document:#}\n");
    // Python's bare words were read as text, and must not come back as text.
    let old = String::from_utf8_lossy(old);
    for word in NON_FINITE {
        let quoted = format!("\"{word}\"");
        if !old.contains(&quoted) {
            text = text.replace(&quoted, word);
        }
    }
    text.into()
}

/// Python writes bare `NaN`, `Infinity` and `-Infinity`, which JSON lacks.
pub fn quote_non_finite(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    let mut rest = text;
    let mut in_string = false;
    while let Some(next) = rest.chars().next() {
        let word = NON_FINITE.into_iter().find(|word| !in_string && rest.starts_with(word));
        let escaped = rest[next.len_utf8()..].chars().next().filter(|_| in_string && next == '\\');
        let char_len = next.len_utf8() + escaped.map_or(0, char::len_utf8);
        let (taken, after) = rest.split_at(word.map_or(char_len, str::len));
        let quote = if word.is_some() { "\"" } else { "" };
        out.extend([quote, taken, quote]);
        rest = after;
        if next == '"' {
            in_string = !in_string;
        }
    }
    out
}
