//! Names that users give, validated once.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

macro_rules! parsed_from_text {
    ($($name:ident),*) => {$(
        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> Self {
                value.to_string()
            }
        }
    )*};
}

macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema)]
        #[serde(try_from = "String")]
        pub struct $name(pub(crate) String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let check: fn(&str) -> Result<(), String> = $check;
                check(text).map(|()| Self(text.into()))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        parsed_from_text!($name);
    };
}

fn check_word(text: &str, what: &str) -> Result<(), String> {
    let allowed = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    match allowed && text.len() <= 96 && text.starts_with(|first: char| first.is_ascii_alphanumeric()) {
        true => Ok(()),
        false => {
            Err(format!("`{text}` is not {what}: use 1 to 96 of A-Z a-z 0-9 . _ -, starting with a letter or digit"))
        }
    }
}

fn digits(text: &str) -> Option<&str> {
    Some(text.strip_prefix('v').unwrap_or(text))
        .filter(|rest| !rest.is_empty() && rest.bytes().all(|byte| byte.is_ascii_digit()))
}

name! {
    /// 1 to 96 of `A-Za-z0-9._-`, starting with a letter or digit.
    ModelName, |text| check_word(text, "a model name")
}

name! {
    /// Like a model name.
    DraftKey, |text| check_word(text, "a draft's key")
}

name! {
    /// Like a model name, but not `latest`, a version number or 40 hex digits.
    AliasName, |text| {
        check_word(text, "an alias")?;
        match text == "latest" || digits(text).is_some() || (text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())) {
            true => Err(format!("`{text}` cannot be an alias: `latest`, version numbers and 40 hex digits are reserved")),
            false => Ok(()),
        }
    }
}

name! {
    /// The name of a tag or a metric: 1 to 256 bytes without control characters.
    Label, |text| match (1..=256).contains(&text.len()) && !text.contains(char::is_control) {
        true => Ok(()),
        false => Err(format!("{text:?} is not a tag or metric name: use 1 to 256 bytes without control characters")),
    }
}

/// A version of some model: its number, an alias, or the highest that is ready.
#[derive(Debug, Clone, PartialEq)]
pub enum Reference {
    Number(i64),
    Alias(AliasName),
    Latest,
}

impl FromStr for Reference {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match digits(text) {
            Some(digits) => Ok(Self::Number(digits.parse().unwrap_or(i64::MAX))),
            None if text == "latest" => Ok(Self::Latest),
            None => text.parse().map(Self::Alias),
        }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Alias(alias) => alias.fmt(f),
            Self::Latest => f.pad("latest"),
        }
    }
}

/// `model@ref`. A model alone means its latest version.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct VersionRef {
    pub model: ModelName,
    pub reference: Reference,
}

impl VersionRef {
    pub fn new(model: &ModelName, reference: Reference) -> Self {
        Self { model: model.clone(), reference }
    }
}

impl FromStr for VersionRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (model, reference) = text.split_once('@').unwrap_or((text, "latest"));
        Ok(Self { model: model.parse()?, reference: reference.parse()? })
    }
}

impl fmt::Display for VersionRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.model, self.reference)
    }
}

/// `field` or `metric.NAME`, descending behind a `-`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Sort {
    pub descending: bool,
    pub field: String,
}

impl Sort {
    pub fn metric(&self) -> Option<&str> {
        self.field.strip_prefix("metric.")
    }
}

impl FromStr for Sort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let field = text.strip_prefix('-');
        Ok(Self { descending: field.is_some(), field: field.unwrap_or(text).into() })
    }
}

impl fmt::Display for Sort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.descending { "-" } else { "" }, self.field)
    }
}

parsed_from_text!(VersionRef, Sort);

/// A file's path as its folder, with any slash, and its own name.
pub fn split_path(path: &str) -> (&str, &str) {
    path.split_at(path.rfind('/').map_or(0, |slash| slash + 1))
}

/// A relative path that is safe to write on any client.
pub fn check_file_name(name: &str) -> Result<(), String> {
    let is_plain =
        |segment: &str| !matches!(segment, "" | "." | "..") && !segment.contains(|c: char| c.is_control() || c == '\\');
    match name.len() <= 1024 && name.split('/').all(is_plain) {
        true => Ok(()),
        false => Err(format!(
            "{name:?} is not a file name: use a relative path of up to 1024 bytes, without `..`, `\\` or control characters"
        )),
    }
}
