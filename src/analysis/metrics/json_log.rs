//! Cuts JSON logs into rows: an array of objects, JSON Lines, a Trainer's state with its `log_history`, or a page
//! of our own records.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::log::{Cell, LogError, Row, is_missing};
use crate::formats::quote_non_finite;

pub(super) fn rows(text: &str, mut visit: impl FnMut(Row) -> Result<(), String>) -> Result<(), LogError> {
    let text = quote_non_finite(text);
    let mut json = serde_json::Deserializer::from_str(&text);
    while json.end().is_err() {
        Rows { visit: &mut visit, top: true }.deserialize(&mut json).map_err(|error| {
            let reason = error.to_string();
            let reason = reason.rsplit_once(" at line ").map_or(reason.as_str(), |(reason, _)| reason);
            LogError {
                line: error.line() as u64,
                reason: if error.is_data() { reason.into() } else { format!("invalid JSON: {reason}") },
            }
        })?;
    }
    Ok(())
}

/// Visits rows while they are parsed, so that the parser can say on which line one is wrong.
struct Rows<'a> {
    visit: &'a mut dyn FnMut(Row) -> Result<(), String>,
    top: bool,
}

impl<'de> DeserializeSeed<'de> for Rows<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        if self.top { deserializer.deserialize_any(self) } else { deserializer.deserialize_map(self) }
    }
}

impl<'de> Visitor<'de> for Rows<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object of metrics")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Rows { visit: self.visit, top: false })?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        let mut row = Row::new();
        let mut is_state = false;
        let mut items = None;
        while let Some(name) = fields.next_key::<String>()? {
            if self.top && name == "log_history" {
                is_state = true;
                fields.next_value_seed(Rows { visit: self.visit, top: true })?;
                continue;
            }
            match fields.next_value()? {
                records @ Value::Array(_) if self.top && name == "items" => items = Some(records),
                value => flatten(name.trim().into(), value, &mut row),
            }
        }
        match items {
            _ if is_state => Ok(()),
            Some(records) if row.iter().all(|(name, _)| name == "next") => {
                Rows { visit: self.visit, top: true }.deserialize(records).map_err(de::Error::custom)
            }
            list => {
                list.into_iter().for_each(|list| flatten("items".into(), list, &mut row));
                (self.visit)(row).map_err(de::Error::custom)
            }
        }
    }
}

fn flatten(name: String, value: Value, row: &mut Row) {
    let cell = match value {
        Value::Null => return,
        Value::Object(fields) => {
            return fields.into_iter().for_each(|(inner, value)| flatten(format!("{name}.{inner}"), value, row));
        }
        Value::Number(number) => Cell::Number(number.as_f64().unwrap_or(f64::NAN)),
        Value::String(text) if name.eq_ignore_ascii_case("name") => Cell::Text(text),
        Value::String(text) if is_missing(text.trim()) => Cell::Missing,
        Value::String(text) => text.trim().parse().map_or(Cell::Text(text), Cell::Number),
        Value::Bool(value) => Cell::Text(value.to_string()),
        Value::Array(_) => Cell::Text("a list".into()),
    };
    row.push((name, cell));
}
