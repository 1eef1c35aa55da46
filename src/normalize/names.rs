//! Removes the segments that wrappers such as DDP, FSDP and `torch.compile` add to names.
//!
//! A stored manifest names its other groups through these rules, so a change to them is a new [`Rules`].

use std::collections::BTreeMap;
use std::sync::Arc;

use indexmap::IndexMap;
use indexmap::map::Entry;
use serde::{Deserialize, Serialize};

use super::wrappers::{AVERAGED_COUNT, Wrappers};
use super::{NormalizeError, Path};
use crate::records::{Warning, quoted};

const ALWAYS_WRAPPERS: [&str; 3] = ["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];
const FAIRSCALE: &str = "_fpw_module";

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rules {
    /// Every leading `module` goes, and nothing is known of FairScale or `AveragedModel`.
    First,
    #[default]
    Second,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Naming {
    /// More leading segments to strip.
    pub strip: Vec<String>,
    pub strip_inner: bool,
    pub keep_names: bool,
    #[serde(default = "first_rules")]
    pub rules: Rules,
}

fn first_rules() -> Rules {
    Rules::First
}

pub struct Renamed<T> {
    pub named: IndexMap<String, T>,
    /// How many names lost each segment.
    pub stripped: BTreeMap<String, u64>,
    pub warnings: Vec<Warning>,
    wrappers: Wrappers,
}

impl Naming {
    /// Names each item. Items that get one name must be equal.
    pub fn apply<T: PartialEq>(&self, mut items: Vec<(Path, T)>) -> Result<Renamed<T>, NormalizeError> {
        let mut wrappers = self.wrappers(items.iter().map(|(path, _)| path));
        let is_count = |(own, group): (&Arc<str>, &[Arc<str>])| {
            own.ends_with(AVERAGED_COUNT)
                && self.partition_name(own, usize::MAX).0 == [AVERAGED_COUNT]
                && wrappers.averaged.contains(&self.scope(group, own))
        };
        items.retain(|(path, _)| !path.split_last().is_some_and(is_count));
        let mut warnings = std::mem::take(&mut wrappers.warnings);
        let mut stripped = BTreeMap::<String, u64>::new();
        let mut named: IndexMap<String, (Path, T)> = IndexMap::new();
        for (path, item) in items {
            let (name, mut removed) = self.rename(&path, &wrappers);
            removed.sort_unstable();
            removed.dedup();
            removed.into_iter().for_each(|segment| *stripped.entry(segment.into()).or_default() += 1);
            match named.entry(name) {
                Entry::Vacant(slot) => drop(slot.insert((path, item))),
                Entry::Occupied(slot) if slot.get().1 == item => {}
                Entry::Occupied(slot) => {
                    let first = slot.get().0.join(".");
                    let second = path.join(".");
                    return Err(NormalizeError::Collision { name: slot.key().clone(), first, second });
                }
            }
        }
        let inner: Vec<&String> = named.keys().filter(|name| name.contains(".module.")).collect();
        if !inner.is_empty() && !self.keep_names {
            let message =
                format!("an inner `module` segment stays in {}; `strip_inner=true` removes it", quoted(inner));
            warnings.push(Warning::new("inner_module", message));
        }
        let named = named.into_iter().map(|(name, (_, item))| (name, item)).collect();
        Ok(Renamed { named, stripped, warnings, wrappers })
    }

    fn wrappers<'a>(&self, paths: impl Iterator<Item = &'a Path>) -> Wrappers {
        if self.rules == Rules::First || self.keep_names {
            return Wrappers::default();
        }
        let names = paths.filter_map(|path| path.split_last());
        Wrappers::find(
            names.map(|(own, group)| (self.scope(group, own), self.partition_name(own, 0).0)),
            self.strip_inner,
        )
    }

    /// The module that a name belongs to once `strip` has been applied: its group, and the prefix that it lost.
    fn scope(&self, group: &[Arc<str>], own: &str) -> Path {
        let lost = if self.strip.is_empty() { Vec::new() } else { self.partition_name(own, 0).1 };
        let asked = lost.into_iter().filter(|segment| !self.is_always_a_wrapper(segment) && *segment != "module");
        group.iter().cloned().chain(asked.map(Arc::from)).collect()
    }

    fn is_always_a_wrapper(&self, segment: &str) -> bool {
        ALWAYS_WRAPPERS.contains(&segment) || (segment == FAIRSCALE && self.rules != Rules::First)
    }

    /// The new prefix of the submodule that the last key of `path` names in a `_metadata` record.
    pub fn module_prefix<T>(&self, path: &[Arc<str>], renamed: &Renamed<T>) -> String {
        let mut path = path.to_vec();
        if let Some(last) = path.last_mut() {
            *last = if last.is_empty() { "_".into() } else { format!("{last}._").into() };
        }
        self.rename(&path, &renamed.wrappers).0.rsplit_once('.').map_or(String::new(), |(prefix, _)| prefix.into())
    }

    /// The name, and the segments that it lost. The last segment always stays.
    fn rename<'a>(&self, path: &'a [Arc<str>], wrappers: &Wrappers) -> (String, Vec<&'a str>) {
        let Some((own, group)) = path.split_last().filter(|_| !self.keep_names) else {
            return (path.join("."), Vec::new());
        };
        let outer: Vec<&str> = group.iter().flat_map(|key| key.split('.')).collect();
        let (mut kept, mut removed) = self.partition(&outer, usize::MAX);
        let limits = &wrappers.around_own_module;
        let modules = if limits.is_empty() { None } else { limits.get(&self.scope(group, own)) };
        let (inner, lost) = self.partition_name(own, modules.copied().unwrap_or(usize::MAX));
        kept.extend(inner);
        removed.extend(lost);
        (kept.join("."), removed)
    }

    fn partition_name<'a>(&self, name: &'a str, modules: usize) -> (Vec<&'a str>, Vec<&'a str>) {
        let mut segments: Vec<&str> = name.split('.').collect();
        let last = segments.pop();
        let (mut kept, removed) = self.partition(&segments, modules);
        kept.extend(last);
        (kept, removed)
    }

    /// Splits segments into those that stay and those that go, among which are up to `modules` leading `module`s.
    fn partition<'a>(&self, mut rest: &[&'a str], mut modules: usize) -> (Vec<&'a str>, Vec<&'a str>) {
        let mut kept = Vec::new();
        let mut removed = Vec::new();
        while let Some(&segment) = rest.first() {
            let leading = kept.is_empty();
            let is_module = segment == "module" && modules > 0 && (leading || self.strip_inner);
            modules -= usize::from(is_module);
            let is_wrapper = is_module || self.is_always_a_wrapper(segment);
            let asked = self.strip.iter().map(|prefix| prefix.trim_end_matches('.').split('.').collect::<Vec<_>>());
            let asked = asked.filter(|prefix| leading && rest.starts_with(prefix)).map(|prefix| prefix.len()).max();
            let count = asked.unwrap_or(1);
            if is_wrapper || asked.is_some() { &mut removed } else { &mut kept }.extend(&rest[..count]);
            rest = &rest[count..];
        }
        (kept, removed)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn named(naming: &Naming, keys: &[&str]) -> (Vec<String>, Vec<String>) {
        let renamed = naming.apply(keys.iter().map(|key| (vec![(*key).into()], key)).collect()).unwrap();
        (renamed.named.into_keys().collect(), renamed.warnings.into_iter().map(|warning| warning.code).collect())
    }

    #[test]
    fn a_module_is_a_wrapper_only_if_it_has_no_sibling() {
        let cases: [(&[&str], &[&str], &[&str]); 6] = [
            (&["module.module.a.w", "module.module.b.w"], &["a.w", "b.w"], &[]),
            (&["module.w", "head.w"], &["module.w", "head.w"], &["partial_module"]),
            (&["module._orig_mod.module.w", "module._orig_mod.head.w"], &["module.w", "head.w"], &["partial_module"]),
            (&["module.module.w", "module.scale"], &["module.w", "scale"], &["partial_module"]),
            (&["module.a.w", "count"], &["a.w", "count"], &["partial_module"]),
            (&["module.n_averaged", "module.module.module.w"], &["w"], &["averaged_model"]),
        ];
        for (keys, names, warnings) in cases {
            let found = named(&Naming::default(), keys);
            assert_eq!(found.0, names);
            assert_eq!(found.1, warnings, "{keys:?}");
        }
        let lightning = Naming { strip: vec!["model".into()], ..Naming::default() };
        assert_eq!(named(&lightning, &["model.module.a.w", "criterion.w"]).0, ["a.w", "criterion.w"]);
        let asked = Naming { strip: vec!["module".into()], ..Naming::default() };
        assert_eq!(named(&asked, &["module.a.w", "head.w"]), (vec!["a.w".into(), "head.w".into()], vec![]));
    }

    #[test]
    fn a_stored_manifest_keeps_the_rules_that_it_was_published_under() {
        let stored = serde_json::from_str(r#"{"strip": [], "strip_inner": false, "keep_names": false}"#).unwrap();
        let keys = ["module.w", "head._fpw_module.w", "n_averaged"];
        assert_eq!(named(&stored, &keys).0, ["w", "head._fpw_module.w", "n_averaged"]);
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_second_pass_changes_nothing(
            keys in prop::collection::vec("((module|_orig_mod|model|submodule)\\.){0,3}", 1..4),
            strip_inner: bool,
        ) {
            let naming = Naming { strip: vec!["model".into()], strip_inner, ..Naming::default() };
            let keys: Vec<String> = keys.iter().enumerate().map(|(layer, key)| format!("{key}{layer}.w")).collect();
            let once = named(&naming, &Vec::from_iter(keys.iter().map(String::as_str))).0;
            prop_assert_eq!(&named(&naming, &Vec::from_iter(once.iter().map(String::as_str))).0, &once);
        }
    }
}
