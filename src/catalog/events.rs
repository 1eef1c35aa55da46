//! The feed of events.
//!
//! An event is a row of the transaction that makes its change. Transactions commit in another order than they take row
//! numbers, so a reader that went by those would pass over one that commits late. The feed goes by positions instead,
//! which are given to committed rows, one batch at a time. So no event ever appears behind one that has been read.

use serde_json::Value;
use sqlx::FromRow;

use super::columns::{json, parsed};
use super::sql::sql;
use super::{Conn, Result};
use crate::records::{Event, EventType, ModelId, ModelName, Time};

#[derive(FromRow)]
pub struct FeedEnd {
    pub position: i64,
    /// Whether committed events wait for their positions.
    pub has_more: bool,
}

#[derive(FromRow)]
struct EventRow {
    position: i64,
    kind: EventType,
    model: ModelName,
    happened_at: Time,
    actor: Option<String>,
    data: String,
}

const INSERT: &str = "INSERT INTO events (type, model, happened_at, actor, data)";

impl Conn {
    pub async fn add_event(
        &mut self,
        kind: EventType,
        model: &ModelName,
        actor: Option<&str>,
        data: &Value,
    ) -> Result<()> {
        let values = sql!("VALUES (?, ?, ?, ?, ?)", json(&kind), model, Time::now(), actor, json(data));
        self.run(sql!(INSERT).then(values)).await.map(drop)
    }

    /// One for each version of a model that is about to be deleted.
    pub(super) async fn add_deletion_events(&mut self, model: ModelId, actor: &str) -> Result<()> {
        let select = r#"SELECT ?, m.name, ?, ?, '{"version":' || v.number || ',"cause":"model"}'
            FROM live_versions v JOIN models m ON m.id = v.model_id WHERE m.id = ? ORDER BY v.number"#;
        let select = sql!(select, json(&EventType::VersionDeleted), Time::now(), actor, model);
        self.run(sql!(INSERT).then(select)).await.map(drop)
    }

    pub async fn feed_end(&mut self) -> Result<FeedEnd> {
        let select = "SELECT last_event AS position, EXISTS (SELECT 1 FROM events WHERE position IS NULL) AS has_more
            FROM instance";
        self.one(sql!(select)).await
    }

    /// Gives the committed events their positions, in a transaction, and returns the last.
    ///
    /// Positions keep up with the clock, so that a database which is restored or rebuilt goes on above every cursor.
    pub async fn extend_feed(&mut self) -> Result<i64> {
        let last: i64 = self.value(sql!("UPDATE instance SET last_event = last_event RETURNING last_event")).await?;
        let start = last.max(1000 * Time::now().0);
        let update = "UPDATE events SET position = ? + waiting.place
            FROM (SELECT id, ROW_NUMBER() OVER (ORDER BY id) AS place FROM events WHERE position IS NULL) waiting
            WHERE events.id = waiting.id";
        let end = match self.run(sql!(update, start)).await? {
            0 => last,
            count => start + count as i64,
        };
        self.run(sql!("UPDATE instance SET last_event = ?", end)).await.map(|_| end)
    }

    /// In order, those after one position and up to another.
    pub async fn events(&mut self, model: Option<&ModelName>, after: i64, end: i64, limit: u64) -> Result<Vec<Event>> {
        let select = "SELECT position, type AS kind, model, happened_at, actor, data FROM events
            WHERE position > ? AND position <= ?";
        let select = sql!(select, after, end).then(model.map_or(sql!(""), |model| sql!("AND model = ?", model)));
        let event = |EventRow { position, kind, model, happened_at, actor, data }| {
            Ok(Event { id: position, kind, model, timestamp: happened_at, actor, data: parsed(&data)? })
        };
        self.all(select.then(sql!("ORDER BY position LIMIT ?", limit))).await?.into_iter().map(event).collect()
    }
}
