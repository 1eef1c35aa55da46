//! The one row that says which registry this database is.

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
}

impl Conn {
    /// Made at the first call.
    pub async fn instance(&mut self) -> Result<Instance> {
        let secret = random_id() + &random_id();
        let insert = "INSERT INTO instance (singleton, id, link_secret) VALUES (1, ?, ?) ON CONFLICT DO NOTHING";
        self.run(sql!(insert, random_id(), secret)).await?;
        self.one(sql!("SELECT id, paired = 1 AS paired, link_secret FROM instance")).await
    }

    pub async fn mark_paired(&mut self) -> Result<()> {
        self.run(sql!("UPDATE instance SET paired = 1")).await.map(drop)
    }

    pub async fn ping(&mut self) -> Result<()> {
        self.value::<i64>(sql!("SELECT paired FROM instance")).await.map(drop)
    }
}
