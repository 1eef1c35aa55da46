//! How values go into statements and come out of rows. A column is an integer, a double, text or bytes.

use sqlx::error::BoxDynError;
use sqlx::{Database, Decode, Type};

use super::ObjectKey;
use crate::records::*;
use crate::tensor::Real;

#[derive(Clone)]
pub(super) enum Arg {
    Int(Option<i64>),
    Real(Option<f64>),
    Text(Option<String>),
    Bytes(Option<Vec<u8>>),
}

macro_rules! arguments {
    ($($($from:ty),+ => $variant:ident($convert:expr);)*) => {$($(
        impl From<$from> for Arg {
            fn from(value: $from) -> Self {
                Some(value).into()
            }
        }

        impl From<Option<$from>> for Arg {
            fn from(value: Option<$from>) -> Self {
                Self::$variant(value.and_then($convert))
            }
        }
    )+)*};
}

arguments! {
    i64 => Int(Some);
    bool => Int(|value| Some(value.into()));
    u64 => Int(|value| Some(value as i64));
    DraftId, HolderId, JobId, ModelId, TokenId, VersionId, WebhookId, Time => Int(|value| Some(value.0));
    // SQLite has no NaN, so NULL stands for it in both databases.
    Real => Real(|value| (!value.0.is_nan()).then_some(value.0));
    String => Text(Some);
    &str => Text(|value| Some(value.into()));
    &AliasName, &DraftKey, &Label, &ModelName, &ObjectKey => Text(|value| Some(value.as_str().into()));
    &Topic => Text(|value| Some(value.to_string()));
    Vec<u8> => Bytes(Some);
    Digest => Bytes(|value| Some(value.0.into()));
}

macro_rules! columns {
    ($($($to:ty),+ => $stored:ty, $convert:expr;)*) => {$($(
        impl<DB: Database> Type<DB> for $to where $stored: Type<DB> {
            fn type_info() -> DB::TypeInfo {
                <$stored>::type_info()
            }

            fn compatible(found: &DB::TypeInfo) -> bool {
                <$stored>::compatible(found)
            }
        }

        impl<'r, DB: Database> Decode<'r, DB> for $to where $stored: Decode<'r, DB> {
            fn decode(value: DB::ValueRef<'r>) -> Result<Self, BoxDynError> {
                let convert: fn($stored) -> Result<Self, BoxDynError> = $convert;
                convert(<$stored>::decode(value)?)
            }
        }
    )+)*};
}

columns! {
    DraftId, HolderId, JobId, ModelId, TokenId, VersionId, WebhookId, Time => i64, |value| Ok(Self(value));
    Real => Option<f64>, |value| Ok(Self(value.unwrap_or(f64::NAN)));
    AliasName, DraftKey, ModelName, ObjectKey => String, |text| Ok(Self(text));
    Topic => String, |text| Ok(text.parse()?);
    JobStatus, Status => String, |word| Ok(serde_json::from_value(word.into())?);
    Report, Cause, DeliveryResult, EventType, Gate, ModelSettings, Purpose, Recipe, Scope, Subscription, Summary, Worker
        => String, |text| Ok(serde_json::from_str(&text)?);
    Digest => Vec<u8>, |bytes| Ok(bytes.try_into()?);
}

/// Reads a record from the columns that are named as its fields, as `derive(FromRow)` does for the catalog's own types.
/// A field after a semicolon is itself such a record.
macro_rules! from_row {
    ($record:ty { $($field:ident),* $(; $inner:ident)? }) => {
        from_row!($record, sqlx::postgres::PgRow, $($field),*; $($inner)?);
        from_row!($record, sqlx::sqlite::SqliteRow, $($field),*; $($inner)?);
    };
    ($record:ty, $row:ty, $($field:ident),*; $($inner:ident)?) => {
        impl sqlx::FromRow<'_, $row> for $record {
            fn from_row(row: &$row) -> sqlx::Result<Self> {
                Ok(Self { $($field: sqlx::Row::try_get(row, stringify!($field))?,)* $($inner: sqlx::FromRow::from_row(row)?)? })
            }
        }
    };
}
pub(super) use from_row;

pub(super) fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("plain data serializes")
}

pub(super) fn parsed<T: serde::de::DeserializeOwned>(text: &str) -> super::Result<T> {
    serde_json::from_str(text).map_err(super::CatalogError::other)
}
