//! Where a version comes from, what was made of it, and what it can be compared with.

use maud::{Markup, html};

use super::links::Links;
use super::parts::url;
use crate::records::{Filter, Model, Version, VersionRef};
use crate::registry::Caller;
use crate::server::api::{Answer, App};

const DESCENDANTS: u64 = 12;
const COMPARED_ALIASES: usize = 3;

pub struct Lineage<'a> {
    version: &'a Version,
    /// Those whose parent it is, and those that were derived from it.
    children: Vec<Version>,
    derived: Vec<Version>,
    /// A few of its model's other aliases, `prod` first.
    aliases: Vec<(&'a str, VersionRef)>,
    links: Links,
}

impl<'a> Lineage<'a> {
    pub async fn of(app: &App, caller: &Caller, model: &'a Model, version: &'a Version) -> Answer<Self> {
        let find = async |filter| app.registry.models.find_versions(caller, &filter, i64::MAX, DESCENDANTS).await;
        let children = find(Filter { parent: Some(version.at()), ..Filter::default() }).await?;
        let derived = find(Filter { source: Some(version.at()), ..Filter::default() }).await?;
        let mut aliases = Vec::new();
        for (alias, &number) in model.aliases.iter().filter(|(_, number)| **number != version.version) {
            aliases.push((alias.as_str(), model.name.at(number)));
        }
        aliases.sort_by_key(|(alias, _)| *alias != "prod");
        aliases.truncate(COMPARED_ALIASES);
        let summary = &version.summary;
        let sources = summary.sources().iter().chain(&summary.base).cloned().chain(version.parent());
        let others = sources.chain(aliases.iter().map(|(_, at)| at.clone())).collect();
        let at_hand = [std::slice::from_ref(version), &children, &derived].concat();
        let links = Links::new(app, caller, &at_hand, others).await?;
        Ok(Self { version, children, derived, aliases, links })
    }

    pub fn comparisons(&self) -> Markup {
        let origin = self.version.parent().or(self.version.summary.sources().first().cloned());
        let aliases = self.aliases.iter().map(|(alias, at)| (alias.to_string(), at));
        html! {
            @for (name, other) in aliases.chain(origin.iter().map(|at| (at.to_string(), at))) {
                @if let Some(diff) = self.links.diff(other, &self.version.at()) { a.button href=(diff) { "Compare with " (name) } }
            }
        }
    }

    /// Terms of a description list.
    pub fn facts(&self) -> Markup {
        let summary = &self.version.summary;
        let link = |at: &VersionRef| html! { div { (self.links.version(at, at.to_string())) } };
        let descendants = [("Parent of", "parent", &self.children), ("Made into", "source", &self.derived)];
        html! {
            @if let Some(parent) = self.version.parent() { dt { "Parent" } dd { (link(&parent)) } }
            @if let Some(base) = &summary.base { dt { "Loads on" } dd { (link(base)) } }
            @if !summary.sources().is_empty() { dt { "Made from" } dd { @for source in summary.sources() { (link(source)) } } }
            @for (term, parameter, versions) in descendants {
                @if !versions.is_empty() {
                    dt { (term) }
                    dd {
                        @for version in versions { (link(&version.at())) }
                        @if versions.len() as u64 == DESCENDANTS {
                            a href=(url("/v1/versions", &[(parameter, &self.version.at().to_string())])) { "All, as JSON" }
                        }
                    }
                }
            }
        }
    }
}
