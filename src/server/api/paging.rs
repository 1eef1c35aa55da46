//! Lists in pages.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Answer, Problem};
use crate::records::{Sort, Version, Warning};

const MAX_LIMIT: u64 = 10_000;

/// One page of a list.
#[derive(Serialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// The `cursor` of the next page; null on the last.
    pub next: Option<String>,
    /// Present if the list is not what its parameters suggest.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    pub warnings: Vec<Warning>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The most items to give: by default 100, or 1,000 of tensors, metric records, aliases and workers.
    #[param(minimum = 1, maximum = 10000)]
    pub limit: Option<u64>,
    /// The `next` of the page before.
    pub cursor: Option<String>,
}

impl Paging {
    pub fn window(self, default: u64) -> Answer<Window> {
        Window::new(self.limit, self.cursor, default)
    }
}

/// A checked request for a page. Queries fetch one item more than `limit`, to learn whether another page follows.
pub struct Window {
    pub limit: u64,
    pub cursor: Option<i64>,
}

impl Window {
    pub fn new(limit: Option<u64>, cursor: Option<String>, default: u64) -> Answer<Self> {
        let limit = Some(limit.unwrap_or(default)).filter(|limit| (1..=MAX_LIMIT).contains(limit));
        let cursor = cursor.map(|text| text.parse::<u64>().map(|cursor| cursor.min(1 << 62) as i64)).transpose();
        Ok(Self {
            limit: limit.ok_or_else(|| Problem::invalid(format!("parameter `limit` must be from 1 to {MAX_LIMIT}")))?,
            cursor: cursor.map_err(|_| Problem::invalid("parameter `cursor` must be the `next` of an earlier page"))?,
        })
    }

    /// The key before which a list that starts with the newest goes on.
    pub fn before(&self) -> i64 {
        self.cursor.unwrap_or(i64::MAX)
    }

    pub fn skip(&self) -> usize {
        self.cursor.unwrap_or(0) as usize
    }

    /// A page whose cursor is a key of its last item.
    pub fn keyed<T>(&self, mut items: Vec<T>, key: impl Fn(&T) -> i64) -> Page<T> {
        let more = items.len() as u64 > self.limit;
        items.truncate(self.limit as usize);
        Page { next: items.last().filter(|_| more).map(|last| key(last).to_string()), items, warnings: Vec::new() }
    }

    /// A page of a model's versions. Only by number do they have a key.
    pub fn of_versions(&self, versions: Vec<Version>, sort: &Sort) -> Page<Version> {
        if sort.field == "version" { self.keyed(versions, |version| version.version) } else { self.counted(versions) }
    }

    /// A page whose cursor is a count. The items start after those skipped.
    pub fn counted<T>(&self, items: impl IntoIterator<Item = T>) -> Page<T> {
        self.keyed(items.into_iter().take(self.limit as usize + 1).collect(), |_| {
            self.skip() as i64 + self.limit as i64
        })
    }
}
