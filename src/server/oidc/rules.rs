//! The file of `--oidc`: which claims give which scope, on which models.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, ensure};
use globset::{Glob, GlobMatcher};
use serde::Deserialize;

use super::Claims;
use crate::records::Scope;
use crate::registry::ModelGlobs;

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Pattern(GlobMatcher);

impl TryFrom<String> for Pattern {
    type Error = globset::Error;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Ok(Self(Glob::new(&text)?.compile_matcher()))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub issuer: String,
    pub audience: String,
    claims: BTreeMap<String, Pattern>,
    pub scope: Scope,
    /// All of them, if absent.
    pub models: Option<Vec<String>>,
}

impl Rule {
    pub fn admits(&self, claims: &Claims) -> bool {
        let matches = |name: &str, Pattern(glob): &Pattern| claims.values(name).iter().any(|text| glob.is_match(text));
        claims.values("aud").contains(&self.audience) && self.claims.iter().all(|(name, glob)| matches(name, glob))
    }

    fn check(&self) -> anyhow::Result<()> {
        // A platform signs tokens of any audience for anybody's jobs.
        let is_narrow = self.claims.iter().any(|(name, Pattern(matcher))| {
            !matches!(name.as_str(), "iss" | "aud") && matcher.glob().glob().contains(char::is_alphanumeric)
        });
        ensure!(is_narrow, "it would admit every job of its issuer; name the repository in `claims`");
        ensure!(self.models != Some(Vec::new()), "`models` is empty; leave it out to give every model");
        ModelGlobs::new(self.models.as_deref().unwrap_or_default())?;
        Ok(())
    }
}

pub fn read(file: &Path) -> anyhow::Result<Vec<Rule>> {
    let rules: Vec<Rule> = serde_json::from_slice(&std::fs::read(file)?)?;
    for (rule, number) in rules.iter().zip(1..) {
        rule.check().with_context(|| format!("rule {number}"))?;
    }
    Ok(rules)
}
