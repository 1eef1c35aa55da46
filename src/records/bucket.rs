//! What the bucket keeps of the catalog, so that the catalog can be rebuilt from it.
//! These are stored as JSON: a field may be added with a default, and never renamed or removed.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{AliasName, Cause, Digest, Gate, ModelName, ModelSettings, Mover, Purpose, Record, Status, Summary, Time};
use crate::tensor::Real;

/// The part of a model that one record describes. Each kind refers only to those before it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Model,
    Version(i64),
    Log { version: i64, page: i64 },
    Gate(AliasName),
    Alias(AliasName),
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Model => f.write_str("model"),
            Self::Version(number) => write!(f, "version-{number}"),
            Self::Log { version, page } => write!(f, "log-{version}-{page}"),
            Self::Gate(alias) => write!(f, "gate-{alias}"),
            Self::Alias(alias) => write!(f, "alias-{alias}"),
        }
    }
}

impl FromStr for Topic {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || format!("`{text}` is not the topic of a record");
        let number = |digits: &str| digits.parse().map_err(|_| invalid());
        match text.split_once('-').unwrap_or((text, "")) {
            ("model", "") => Ok(Self::Model),
            ("version", digits) => Ok(Self::Version(number(digits)?)),
            ("log", place) => {
                let (version, page) = place.split_once('-').ok_or_else(invalid)?;
                Ok(Self::Log { version: number(version)?, page: number(page)? })
            }
            ("gate", alias) => Ok(Self::Gate(alias.parse()?)),
            ("alias", alias) => Ok(Self::Alias(alias.parse()?)),
            _ => Err(invalid()),
        }
    }
}

/// What follows an owner in a record's name. No model's name has it, and no object store escapes it.
const SLASH: &str = "!";

/// The name of a record. Of those on one topic, a tombstone counts, or else the one with the highest revision.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordKey {
    pub model: ModelName,
    pub topic: Topic,
    /// An empty object, which says that a version has been purged.
    pub is_tombstone: bool,
    pub revision: i64,
}

impl fmt::Display for RecordKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model, topic, revision, is_tombstone } = self;
        let model = model.as_str().replace('/', SLASH);
        write!(f, "{model}@{topic}@{revision}{}", if *is_tombstone { ".deleted" } else { "" })
    }
}

impl FromStr for RecordKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || format!("`{text}` is not the name of a record");
        let unmarked = text.strip_suffix(".deleted");
        let [model, topic, revision] = unmarked.unwrap_or(text).split('@').collect::<Vec<_>>()[..] else {
            return Err(invalid());
        };
        let revision = revision.parse().map_err(|_| invalid())?;
        let model = model.replace(SLASH, "/").parse()?;
        Ok(Self { model, topic: topic.parse()?, is_tombstone: unmarked.is_some(), revision })
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BucketRecord {
    Model(ModelRecord),
    Version(Box<VersionRecord>),
    Log(Vec<Record>),
    Gate(Option<Gate>),
    /// Its last moves, oldest first. It is where the newest one took it.
    Alias(Vec<MoveRecord>),
}

impl BucketRecord {
    pub fn alias_target(&self) -> Option<i64> {
        if let Self::Alias(moves) = self { moves.last()?.to_version } else { None }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ModelRecord {
    pub created_at: Time,
    pub deleted: bool,
    /// The highest number that it had given out.
    pub last_version: i64,
    pub settings: ModelSettings,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct VersionRecord {
    pub status: Status,
    pub created_at: Time,
    pub fingerprint: Digest,
    /// The digests of its manifests. One is absent if it was lost before digests were kept.
    pub source: Option<Digest>,
    pub weights: Option<Digest>,
    pub casts: Vec<CastRecord>,
    pub summary: Summary,
    pub step: Option<i64>,
    pub description: Option<String>,
    pub parent: Option<String>,
    pub stored_bytes: u64,
    pub tags: BTreeMap<String, String>,
    pub metrics: Vec<MetricRecord>,
    /// While it is converting: what its cast is for, and the aliases that wait for it.
    pub purpose: Option<Purpose>,
    pub deferred: Vec<DeferredMove>,
    #[serde(default)]
    pub locked: bool,
    /// Set until it is restored, or is purged and gets its tombstone.
    #[serde(default)]
    pub deleted_at: Option<Time>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CastRecord {
    pub recipe: Digest,
    pub manifest: Digest,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MetricRecord {
    pub name: String,
    pub value: Real,
    /// False if it is the last value in the log.
    pub was_set: bool,
}

/// A move that waits for its version's cast.
#[derive(Debug, Serialize, Deserialize)]
pub struct DeferredMove {
    pub alias: AliasName,
    pub mover: Mover,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MoveRecord {
    pub from_version: Option<i64>,
    pub to_version: Option<i64>,
    pub cause: Cause,
    pub moved_at: Time,
    pub mover: Mover,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_its_key_back() {
        for name in
            ["m.deleted@model@1", "a-1@version-12@7.deleted", "team!m@log-3-0@9", "m@gate-a-b@2", "m@alias-x.deleted@3"]
        {
            assert_eq!(name.parse::<RecordKey>().unwrap().to_string(), name);
        }
        for name in ["", "m@model", "m@model-1@1", "m@version-x@1", "m@log-1@1", "m@alias-latest@1", "m@model@1#1"] {
            assert!(name.parse::<RecordKey>().is_err(), "{name}");
        }
    }

    #[test]
    fn the_record_that_counts_sorts_last() {
        let key = |name: &str| name.parse::<RecordKey>().unwrap();
        assert!(key("m@version-2@10") > key("m@version-2@9"));
        assert!(key("m@version-2@3.deleted") > key("m@version-2@10"));
    }
}
