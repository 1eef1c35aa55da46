//! Removes the segments that wrappers such as DDP, FSDP and `torch.compile` add to names.
//!
//! A stored manifest names its other groups through these rules, so changing them takes a new manifest version.

use std::collections::BTreeMap;
use std::sync::Arc;

use indexmap::IndexMap;
use indexmap::map::Entry;
use serde::{Deserialize, Serialize};

use super::{NormalizeError, Path};
use crate::tensor::{Warning, quoted};

const NEVER_A_USERS: [&str; 3] = ["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Naming {
    /// More leading segments to strip.
    pub strip: Vec<String>,
    pub strip_inner: bool,
    pub keep_names: bool,
}

pub struct Renamed<T> {
    pub named: IndexMap<String, T>,
    /// How many names lost each segment.
    pub stripped: BTreeMap<String, u64>,
    pub warnings: Vec<Warning>,
}

impl Naming {
    /// Names each item. Items that get one name must be equal.
    pub fn apply<T: PartialEq>(
        &self,
        items: impl IntoIterator<Item = (Path, T)>,
    ) -> Result<Renamed<T>, NormalizeError> {
        let mut named: IndexMap<String, (Path, T)> = IndexMap::new();
        let mut stripped: BTreeMap<String, u64> = BTreeMap::new();
        for (path, item) in items {
            let (name, mut removed) = self.rename(&path);
            removed.sort_unstable();
            removed.dedup();
            removed.into_iter().for_each(|segment| *stripped.entry(segment.into()).or_default() += 1);
            match named.entry(name) {
                Entry::Vacant(slot) => drop(slot.insert((path, item))),
                Entry::Occupied(slot) if slot.get().1 == item => {}
                Entry::Occupied(slot) => {
                    let (first, second) = (slot.get().0.join("."), path.join("."));
                    return Err(NormalizeError::Collision { name: slot.key().clone(), first, second });
                }
            }
        }
        let inner: Vec<&String> = named.keys().filter(|name| name.contains(".module.")).collect();
        let mut warnings = Vec::new();
        if !inner.is_empty() && !self.keep_names {
            let message =
                format!("an inner `module` segment stays in {}; `strip_inner=true` removes it", quoted(inner));
            warnings.push(Warning::new("inner_module", message));
        }
        Ok(Renamed { named: named.into_iter().map(|(name, (_, item))| (name, item)).collect(), stripped, warnings })
    }

    /// The new prefix of the submodule that the last key of `path` names in a `_metadata` record.
    pub fn module_prefix(&self, path: &[Arc<str>]) -> String {
        let mut path = path.to_vec();
        if let Some(last) = path.last_mut() {
            *last = if last.is_empty() { "_".into() } else { format!("{last}._").into() };
        }
        self.rename(&path).0.rsplit_once('.').map_or(String::new(), |(prefix, _)| prefix.into())
    }

    /// The name, and the segments that it lost. The last segment always stays.
    fn rename<'a>(&self, path: &'a [Arc<str>]) -> (String, Vec<&'a str>) {
        let Some((own, groups)) = path.split_last().filter(|_| !self.keep_names) else {
            return (path.join("."), Vec::new());
        };
        let (mut kept, mut removed) = (Vec::new(), Vec::new());
        let mut sift = |segments: Vec<&'a str>, kept: &mut Vec<&'a str>| {
            let (start, mut rest) = (kept.len(), segments.as_slice());
            while let Some(&segment) = rest.first() {
                let leading = kept.len() == start;
                let wrapper =
                    NEVER_A_USERS.contains(&segment) || (segment == "module" && (leading || self.strip_inner));
                let asked = self.strip.iter().map(|prefix| prefix.trim_end_matches('.').split('.').collect::<Vec<_>>());
                let asked = asked.filter(|prefix| leading && rest.starts_with(prefix)).map(|prefix| prefix.len()).max();
                let count = asked.unwrap_or(1);
                if wrapper || asked.is_some() { &mut removed } else { &mut *kept }.extend(&rest[..count]);
                rest = &rest[count..];
            }
        };
        sift(groups.iter().flat_map(|key| key.split('.')).collect(), &mut kept);
        let mut segments: Vec<&str> = own.split('.').collect();
        let last = segments.pop();
        sift(segments, &mut kept);
        kept.extend(last);
        (kept.join("."), removed)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_second_pass_changes_nothing(
            path in prop::collection::vec("((module|_orig_mod|model|submodule|x)\\.){0,3}(module|w)", 1..4),
            strip_inner: bool,
        ) {
            let naming = Naming { strip: vec!["model".into()], strip_inner, keep_names: false };
            let path: Path = path.into_iter().map(Into::into).collect();
            let once = naming.rename(&path).0;
            prop_assert_eq!(naming.rename(&[once.as_str().into()]).0, once);
        }
    }
}
