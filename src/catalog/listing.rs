//! Finding versions by what they have.

use std::collections::HashMap;

use super::columns::json;
use super::sql::{BATCH, Sql, sql};
use super::{Conn, Reach, Result};
use crate::records::{Filter, ModelId, Sort, Version, VersionId};

impl Filter {
    /// Conditions on `versions v`, each behind an `AND`.
    pub(super) fn sql(&self) -> Sql {
        let tags = self.tags.iter().map(|(name, value)| {
            sql!(
                "AND EXISTS (SELECT 1 FROM tags t WHERE t.version_id = v.id AND t.name = ? AND t.value = ?)",
                name,
                value.as_str()
            )
        });
        let bounds =
            self.at_least.iter().map(|bound| (bound, ">= ?)")).chain(self.at_most.iter().map(|bound| (bound, "<= ?)")));
        let bounds = bounds.map(|((name, value), comparison)| {
            sql!("AND EXISTS (SELECT 1 FROM metrics f WHERE f.version_id = v.id AND f.name = ? AND f.value", name)
                .then(sql!(comparison, *value))
        });
        let made_from = "AND v.id IN (SELECT version_id FROM sources WHERE source = ?)";
        let others = [
            self.status.map(|status| sql!("AND v.status = ?", status.name())),
            self.digest.map(|digest| sql!("AND v.digest = ?", digest.to_string())),
            self.parent.as_ref().map(|parent| sql!("AND v.parent = ?", parent.to_string())),
            self.source.as_ref().map(|source| sql!(made_from, source.to_string())),
        ];
        let state = sql!(if self.deleted { "AND v.deleted_at IS NOT NULL" } else { "AND v.deleted_at IS NULL" });
        tags.chain(bounds).chain(others.into_iter().flatten()).fold(state, Sql::then)
    }
}

impl Conn {
    /// A condition on `versions v`, behind an `AND`.
    pub(super) fn within(&self, reach: &Reach) -> Sql {
        match reach {
            Reach::All => sql!(""),
            Reach::Only(models) => sql!("AND v.model_id IN").then(self.integers(json(models))),
        }
    }

    /// A page of a model's versions. Sorted by number, it starts after the version `cursor`; otherwise `cursor` is
    /// how many to skip. Versions without the value come last.
    pub async fn list_versions(
        &mut self,
        model: ModelId,
        filter: &Filter,
        sort: &Sort,
        cursor: Option<i64>,
        limit: u64,
    ) -> Result<Vec<Version>> {
        let direction = sql!(if sort.descending { "DESC" } else { "ASC" });
        let from = match sort.metric() {
            Some(name) => {
                sql!("SELECT v.id FROM versions v LEFT JOIN metrics x ON x.version_id = v.id AND x.name = ?", name)
            }
            None => sql!("SELECT v.id FROM versions v"),
        };
        let select = from.then(sql!("WHERE v.model_id = ?", model)).then(filter.sql());
        let select = match (sort.field.as_str(), cursor) {
            ("version", None) => select.then(sql!("ORDER BY v.number")).then(direction).then(sql!("LIMIT ?", limit)),
            ("version", Some(last)) => {
                let after = sql!(if sort.descending { "AND v.number < ?" } else { "AND v.number > ?" }, last);
                select.then(after).then(sql!("ORDER BY v.number")).then(direction).then(sql!("LIMIT ?", limit))
            }
            (field, _) => {
                let order = sql!(if field == "step" { "ORDER BY v.step" } else { "ORDER BY x.value" }).then(direction);
                select.then(order).then(sql!("NULLS LAST, v.number LIMIT ? OFFSET ?", limit, cursor.unwrap_or(0)))
            }
        };
        self.selected_versions(select).await
    }

    /// A page of the versions of all models within reach, from the one that was added last. It starts before a row's id.
    pub async fn find_versions(
        &mut self,
        reach: &Reach,
        filter: &Filter,
        before: i64,
        limit: u64,
    ) -> Result<Vec<Version>> {
        let select = sql!("SELECT v.id FROM versions v WHERE v.id < ?", before).then(self.within(reach));
        self.selected_versions(select.then(filter.sql()).then(sql!("ORDER BY v.id DESC LIMIT ?", limit))).await
    }

    /// The versions whose ids a statement gives, in its order.
    async fn selected_versions(&mut self, select: Sql) -> Result<Vec<Version>> {
        let ids: Vec<VersionId> = self.column(select).await?;
        let mut found = HashMap::new();
        for batch in ids.chunks(BATCH) {
            let versions = self.versions_where(sql!("v.id IN").list(batch.iter().copied())).await?;
            found.extend(versions.into_iter().map(|version| (version.ids.version, version)));
        }
        Ok(ids.iter().filter_map(|id| found.remove(id)).collect())
    }
}
