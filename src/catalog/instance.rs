//! The one row that says which registry this database is, and how it stands to its bucket.

use sqlx::FromRow;

use super::sql::sql;
use super::{Conn, Result};
use crate::records::random_id;

#[derive(FromRow)]
pub struct Instance {
    pub id: String,
    /// Whether a bucket has been given the id.
    pub paired: bool,
    pub link_secret: String,
    /// The highest that it has given out.
    pub revision: i64,
    /// Whether the bucket has had a higher one, and no recovery has ended since.
    pub behind: bool,
    /// Whether the next collection must be a full scan.
    pub scan_due: bool,
}

impl Conn {
    /// Makes the row, unless it is there.
    pub async fn ensure_instance(&mut self) -> Result<Instance> {
        let secret = random_id() + &random_id();
        let insert = "INSERT INTO instance (singleton, id, link_secret) VALUES (1, ?, ?) ON CONFLICT DO NOTHING";
        self.run(sql!(insert, random_id(), secret)).await?;
        self.instance().await
    }

    pub async fn instance(&mut self) -> Result<Instance> {
        let select = "SELECT id, paired = 1 AS paired, link_secret, revision, behind = 1 AS behind,
            scan_due = 1 AS scan_due FROM instance";
        self.one(sql!(select)).await
    }

    pub async fn pair(&mut self, id: &str) -> Result<()> {
        self.run(sql!("UPDATE instance SET id = ?, paired = 1", id)).await.map(drop)
    }

    pub async fn next_revision(&mut self) -> Result<i64> {
        self.value(sql!("UPDATE instance SET revision = revision + 1 RETURNING revision")).await
    }

    /// Goes on from a revision that the bucket has reached without this database.
    pub async fn fall_behind(&mut self, head: i64) -> Result<()> {
        let update = "UPDATE instance SET behind = 1, revision = CASE WHEN revision < ? THEN ? ELSE revision END";
        self.run(sql!(update, head, head)).await.map(drop)
    }

    pub async fn mark_recovered(&mut self) -> Result<()> {
        self.run(sql!("UPDATE instance SET behind = 0, scan_due = 1")).await.map(drop)
    }
}
