//! A float that survives JSON: non-finite values are the strings `"NaN"`, `"Infinity"` and `"-Infinity"`.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use utoipa::openapi::RefOr;
use utoipa::openapi::schema::{ObjectBuilder, OneOfBuilder, Schema, Type};

#[derive(Debug, Clone, Copy, Default, PartialEq, PartialOrd)]
pub struct Real(pub f64);

impl Real {
    fn word(self) -> Option<&'static str> {
        match self.0 {
            f64::INFINITY => Some("Infinity"),
            f64::NEG_INFINITY => Some("-Infinity"),
            x => x.is_nan().then_some("NaN"),
        }
    }
}

/// Six significant digits, for people.
impl fmt::Display for Real {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(word) = self.word() {
            return f.pad(word);
        }
        let rounded: f64 = format!("{:.5e}", self.0).parse().unwrap_or(self.0);
        if self.0.fract() == 0.0 && self.0.abs() < 1e15 {
            f.pad(&self.0.to_string())
        } else if (1e-4..1e15).contains(&rounded.abs()) {
            f.pad(&rounded.to_string())
        } else {
            f.pad(&format!("{rounded:e}"))
        }
    }
}

impl Serialize for Real {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.word() {
            Some(word) => serializer.serialize_str(word),
            None => serializer.serialize_f64(self.0),
        }
    }
}

impl<'de> Deserialize<'de> for Real {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "a number")]
        enum Written {
            Number(f64),
            Text(String),
        }
        match Written::deserialize(deserializer)? {
            Written::Number(x) => Ok(Self(x)),
            Written::Text(text) => {
                text.parse().map(Self).map_err(|_| de::Error::custom(format!("`{text}` is not a number")))
            }
        }
    }
}

impl utoipa::PartialSchema for Real {
    fn schema() -> RefOr<Schema> {
        let words = ObjectBuilder::new().schema_type(Type::String).enum_values(Some(["NaN", "Infinity", "-Infinity"]));
        OneOfBuilder::new().item(ObjectBuilder::new().schema_type(Type::Number)).item(words).into()
    }
}

impl utoipa::ToSchema for Real {
    fn name() -> Cow<'static, str> {
        "Real".into()
    }
}
