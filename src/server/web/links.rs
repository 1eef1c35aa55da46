//! Links to versions that a page only knows by name. One is made only if it would open.

use std::collections::HashMap;

use maud::{Markup, html};

use super::parts::{diff_url, version_url};
use crate::records::{Status, Version, VersionRef};
use crate::registry::{Caller, Error};
use crate::server::api::{Answer, App};

#[derive(Clone, Copy, PartialEq)]
enum Target {
    Found(Status),
    Deleted,
}

/// It lacks the versions that the viewer's token does not reach.
pub struct Links(HashMap<String, Target>);

impl Links {
    /// To the versions that are at hand, and to others, which are looked up.
    pub async fn new(app: &App, caller: &Caller, at_hand: &[Version], others: Vec<VersionRef>) -> Answer<Self> {
        let found = at_hand.iter().map(|version| (version.at().to_string(), Target::Found(version.status)));
        let mut targets: HashMap<String, Target> = found.collect();
        for at in others {
            if targets.contains_key(&at.to_string()) || caller.reach(&at.model).is_err() {
                continue;
            }
            let target = match app.registry.models.version(&at).await {
                Err(Error::Lookup(_)) => Target::Deleted,
                found => Target::Found(found?.status),
            };
            targets.insert(at.to_string(), target);
        }
        Ok(Self(targets))
    }

    fn target(&self, at: &VersionRef) -> Option<Target> {
        self.0.get(&at.to_string()).copied()
    }

    pub fn version(&self, at: &VersionRef, text: impl maud::Render) -> Markup {
        html! {
            @match self.target(at) {
                Some(Target::Found(_)) => a href=(version_url(at)) { (text) },
                Some(Target::Deleted) => { (text) " " span.badge { "deleted" } }
                None => (text),
            }
        }
    }

    /// The address of a diff, if these are two versions that have weights.
    pub fn diff(&self, from: &VersionRef, to: &VersionRef) -> Option<String> {
        let are_ready = [from, to].iter().all(|at| self.target(at) == Some(Target::Found(Status::Ready)));
        (are_ready && from != to).then(|| diff_url(&from.to_string(), &to.to_string()))
    }
}
