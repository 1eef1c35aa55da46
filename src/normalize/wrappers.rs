//! Decides whether a leading `module` is a wrapper's, where only some names start with it.
//!
//! A wrapper has one child, so a `module` with other submodules beside it is the model's own. Every such decision
//! earns a warning.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;

use super::Path;
use crate::records::{Warning, quoted};

/// `AveragedModel`'s own buffer, beside the model that it wraps.
pub(super) const AVERAGED_COUNT: &str = "n_averaged";

#[derive(Default)]
pub(super) struct Wrappers {
    /// Each scope that has a child called `module`, with the number of wrappers around that.
    pub around_own_module: HashMap<Path, usize>,
    /// The scopes that are `AveragedModel`s.
    pub averaged: HashSet<Path>,
    pub warnings: Vec<Warning>,
}

/// How the names of one scope start.
struct Starts<'a> {
    /// The fewest and the most leading `module` segments of any name.
    fewest: usize,
    most: usize,
    /// The names that have the fewest, without them.
    beside: Vec<Vec<&'a str>>,
}

impl Wrappers {
    /// Takes each name's scope and segments. With `strip_all`, no `module` is the model's own.
    pub fn find<'a>(names: impl Iterator<Item = (Path, Vec<&'a str>)>, strip_all: bool) -> Self {
        let mut scopes = IndexMap::<Path, Starts>::new();
        for (scope, mut segments) in names {
            let depth = segments[..segments.len() - 1].iter().take_while(|segment| **segment == "module").count();
            let starts = scopes.entry(scope).or_insert(Starts { fewest: depth, most: depth, beside: Vec::new() });
            if depth < starts.fewest {
                starts.fewest = depth;
                starts.beside.clear();
            }
            starts.most = starts.most.max(depth);
            if depth == starts.fewest {
                starts.beside.push(segments.split_off(depth));
            }
        }
        let mut wrappers = Self::default();
        for (scope, starts) in scopes.into_iter().filter(|(_, starts)| starts.fewest < starts.most) {
            wrappers.decide(scope, &starts, strip_all);
        }
        wrappers
    }

    fn decide(&mut self, scope: Path, starts: &Starts, strip_all: bool) {
        let others = quoted(starts.beside.iter().map(|segments| segments.join(".")));
        let is_only_child = starts.fewest == 0 && starts.beside.iter().all(|segments| segments.len() == 1);
        let warning = if starts.beside == [[AVERAGED_COUNT]] {
            self.averaged.insert(scope);
            let message = "this is an `AveragedModel`: the names are those of the model inside it, without `n_averaged`; `keep_names=true` keeps both as they are";
            Warning::new("averaged_model", message)
        } else if strip_all {
            return;
        } else if is_only_child {
            let message =
                format!("`module` was stripped, although it does not hold {others}; `keep_names=true` keeps it");
            Warning::new("partial_module", message)
        } else {
            self.around_own_module.insert(scope, starts.fewest);
            let message = format!("`module` stays, as a child of the model beside {others}; `strip=module` removes it");
            Warning::new("partial_module", message)
        };
        self.warnings.extend((self.warnings.len() < 20).then_some(warning));
    }
}
