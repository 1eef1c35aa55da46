//! Where a rollback takes an alias.

use indexmap::IndexSet;

use crate::catalog::Conn;
use crate::records::{AliasMove, AliasName, Cause, ModelId, ModelName, Version, Warning, quoted};
use crate::registry::{Promote, PromoteError, Result, find_model};

pub struct Previous {
    pub version: Version,
    /// That nearer ones have been deleted, if they have.
    pub warning: Option<Warning>,
}

/// The versions that a rollback may return to, the first choice first. Each rollback undoes one move, so repeating it
/// walks back through the history, which comes newest first.
fn rollback_targets(history: &[AliasMove]) -> Vec<i64> {
    let mut earlier = Vec::new();
    for entry in history.iter().rev() {
        match entry.cause {
            Cause::Rollback => earlier.truncate(earlier.iter().rposition(|from| *from == entry.to).unwrap_or(0)),
            _ => earlier.push(entry.from),
        }
    }
    earlier.into_iter().rev().flatten().collect()
}

/// Each of those once, without the alias's own. Some may have been deleted.
pub async fn earlier_versions(conn: &mut Conn, model: ModelId, alias: &AliasName) -> Result<Vec<i64>> {
    let current = conn.alias_target(model, alias).await?;
    let targets =
        IndexSet::<i64>::from_iter(rollback_targets(&conn.alias_history(model, alias, i64::MAX, 100_000).await?));
    Ok(targets.into_iter().filter(|number| Some(*number) != current).collect())
}

pub async fn previous(conn: &mut Conn, id: ModelId, model: &ModelName, alias: &AliasName) -> Result<Previous> {
    let mut deleted = Vec::new();
    for number in earlier_versions(conn, id, alias).await? {
        let at = model.at(number);
        let Some(version) = conn.version(&at).await? else {
            deleted.push(at.to_string());
            continue;
        };
        let message = format!(
            "`{alias}` goes back to `{at}`, past what it had since and has been deleted: {}. {RESTORE}",
            quoted(&deleted)
        );
        return Ok(Previous {
            version,
            warning: (!deleted.is_empty()).then(|| Warning::new("skipped_deleted", message)),
        });
    }
    Err(PromoteError::NothingToRollBack { alias: alias.clone(), deleted }.into())
}

pub(super) const RESTORE: &str = "Within the grace period, `statehouse restore` brings a version back";

impl Promote {
    pub async fn previous(&self, model: &ModelName, alias: &AliasName) -> Result<Previous> {
        let mut conn = self.catalog.read().await?;
        let id = find_model(&mut conn, model).await?;
        previous(&mut conn, id, model, alias).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::Time;

    #[test]
    fn each_rollback_undoes_one_move() {
        let mut history = Vec::new();
        let mut step = |from, to, cause| {
            let entry = AliasMove {
                id: 0,
                from,
                to: Some(to),
                cause,
                actor: String::new(),
                override_reason: None,
                at: Time(0),
            };
            history.insert(0, entry);
            rollback_targets(&history)
        };
        assert_eq!(step(None, 1, Cause::Publish), [0; 0]);
        assert_eq!(step(Some(1), 2, Cause::Move), [1]);
        assert_eq!(step(Some(2), 3, Cause::Move), [2, 1]);
        assert_eq!(step(Some(3), 2, Cause::Rollback), [1]);
        assert_eq!(step(Some(2), 4, Cause::Move), [2, 1]);
    }
}
