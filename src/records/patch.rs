//! Reading a request that changes only the fields which it names.

use serde::{Deserialize, Deserializer};

/// Tells a null from an absent field.
pub fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}
