//! A checkpoint may state which way its metrics should go. The model adopts such a goal unless it has one already.

use std::collections::BTreeMap;

use crate::catalog::Conn;
use crate::records::{Goal, Label, ModelId, Warning, quoted};
use crate::registry::models::replacing;
use crate::registry::{Publish, Result};

type Goals = BTreeMap<Label, Goal>;

pub async fn adopt_goals(tx: &mut Conn, model: ModelId, publish: &Publish, stated: &Goals) -> Result<()> {
    if stated.is_empty() {
        return Ok(());
    }
    let mut settings = tx.settings(model).await?;
    let previous = settings.clone();
    for (name, goal) in stated {
        settings.goals.entry(name.clone()).or_insert(*goal);
    }
    if settings.goals.len() > previous.goals.len() {
        tx.set_settings(model, &settings).await?;
        tx.audit(&publish.caller.name, "model.update", Some(&publish.model), replacing(&settings, &previous)).await?;
    }
    Ok(())
}

pub fn overruled_goals(stated: &Goals, own: &Goals) -> Option<Warning> {
    let overruled = stated.iter().filter(|(name, goal)| own.get(*name).is_some_and(|own| own != *goal));
    let names = quoted(overruled.map(|(name, _)| name.as_str()));
    let message = format!(
        "the checkpoint and the model have opposite goals for {names}. Gates and rankings follow the model's `goals`, which a PATCH changes"
    );
    (!names.is_empty()).then(|| Warning::new("goal_conflict", message))
}
