//! The ids of rows, each of its own type so that none can stand in for another.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $name(pub i64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = ParseIntError;

            fn from_str(text: &str) -> Result<Self, ParseIntError> {
                text.parse().map(Self)
            }
        }
    };
}

id! {
    /// A holder keeps a set of chunks alive: a version's content, a stored cast, or a file that is being uploaded.
    HolderId
}
id!(DraftId);
id!(JobId);
id!(ModelId);
id!(TokenId);
id!(WebhookId);
id! {
    /// Not a version's number, which counts within its model.
    VersionId
}

/// 128 random bits, in hex.
pub fn random_id() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}
