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

/// The words that follow a model's name in the paths under `/hf`, where they could not be told from a name's second part.
const HUB_WORDS: [&str; 12] = [
    "auth-check",
    "branch",
    "commit",
    "commits",
    "paths-info",
    "preupload",
    "refs",
    "resolve",
    "revision",
    "tree",
    "xet-read-token",
    "xet-write-token",
];

fn check_model_name(text: &str) -> Result<(), String> {
    let Some((owner, name)) = text.split_once('/') else { return check_word(text, "a model name") };
    check_word(owner, "an owner")?;
    check_word(name, "a model name")?;
    match owner == "api" || HUB_WORDS.contains(&name) {
        true => Err(format!("`{text}` cannot be a model name, because its paths under `/hf` would be other routes")),
        false => Ok(()),
    }
}

name! {
    /// `name` or `owner/name`. Each part is 1 to 96 of `A-Za-z0-9._-`, starting with a letter or digit.
    ModelName, check_model_name
}

impl ModelName {
    /// From a Hub repository's id, where `_` stands for no owner.
    pub fn of_repository(id: &str) -> Result<Self, String> {
        id.strip_prefix("_/").filter(|name| !name.contains('/')).unwrap_or(id).parse()
    }

    /// Its version of this number.
    pub fn at(&self, number: i64) -> VersionRef {
        VersionRef::new(self, Reference::Number(number))
    }

    /// With an owner, which some of the Hub's clients need.
    pub fn repository(&self) -> String {
        if self.owner().is_some() { self.0.clone() } else { format!("_/{self}") }
    }

    pub fn owner(&self) -> Option<&str> {
        self.0.split_once('/').map(|(owner, _)| owner)
    }

    /// As one segment of a URL's path.
    pub fn segment(&self) -> String {
        self.0.replace('/', "%2F")
    }

    /// As the start of a file's name.
    pub fn file_stem(&self) -> String {
        self.0.replace('/', "--")
    }
}

name! {
    /// Like a model name without an owner.
    DraftKey, |text| check_word(text, "a draft's key")
}

impl DraftKey {
    /// Of the files that were committed through `/hf` before a model had weights.
    pub fn waiting() -> Self {
        Self("hub-waiting".into())
    }
}

name! {
    /// Like a model name without an owner, but not `latest`, a version number or 40 hex digits.
    AliasName, |text| {
        check_word(text, "an alias")?;
        match text == "latest" || digits(text).is_some() || Reference::is_commit(text) {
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

impl Reference {
    /// How many of the hex digits of a Hub commit's id are the number of its version. They are its last.
    pub const COMMIT_DIGITS: usize = 10;

    /// The Hub's default branch.
    pub fn main() -> Self {
        Self::Alias(AliasName("main".into()))
    }

    pub fn is_commit(revision: &str) -> bool {
        revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
    }

    /// From a Hub revision, which may also be a commit's id.
    pub fn of_revision(revision: &str) -> Result<Self, String> {
        if !Self::is_commit(revision) {
            return revision.parse();
        }
        let digits = &revision[revision.len() - Self::COMMIT_DIGITS..];
        i64::from_str_radix(digits, 16).map(Self::Number).map_err(|error| error.to_string())
    }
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
    pub fn newest() -> Self {
        Self { descending: true, field: "version".into() }
    }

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

/// What the names of a component's weights start with, given its checkpoint file: its folder, or nothing at the top.
pub fn component_prefix(checkpoint: &str) -> String {
    split_path(checkpoint).0.replace('/', ".")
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
