//! Globs over tensor names, for `keep`, `include` and `exclude`.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use super::CastError;

pub struct Globs<'a> {
    parameter: &'static str,
    patterns: &'a [String],
    set: GlobSet,
}

impl<'a> Globs<'a> {
    pub fn new(parameter: &'static str, patterns: &'a [String]) -> Result<Self, CastError> {
        let invalid = |error: globset::Error| CastError::InvalidGlob { parameter, reason: error.to_string() };
        let mut set = GlobSetBuilder::new();
        for pattern in patterns {
            set.add(GlobBuilder::new(bare(pattern)).build().map_err(invalid)?);
        }
        Ok(Self { parameter, patterns, set: set.build().map_err(invalid)? })
    }

    /// Whether each name matches. A pattern that matches none is an error, because it is almost always a typo.
    pub fn matches<'n>(&self, names: impl Iterator<Item = &'n str>) -> Result<Vec<bool>, CastError> {
        let mut used = vec![false; self.patterns.len()];
        let matched = names.map(|name| {
            let mut hits = self.set.matches(bare(name));
            // A name may itself contain glob characters.
            hits.extend(self.patterns.iter().position(|pattern| pattern == name));
            hits.iter().for_each(|&index| used[index] = true);
            !hits.is_empty()
        });
        let matched = matched.collect();
        match used.iter().position(|used| !used) {
            Some(index) => Err(CastError::NoMatch { parameter: self.parameter, glob: self.patterns[index].clone() }),
            None => Ok(matched),
        }
    }

    /// Whether each name is included and not excluded.
    pub fn filter<'n>(
        include: &[String],
        exclude: &[String],
        names: impl Iterator<Item = &'n str> + Clone,
    ) -> Result<Vec<bool>, CastError> {
        let included = Globs::new("include", include)?.matches(names.clone())?;
        let excluded = Globs::new("exclude", exclude)?.matches(names)?;
        Ok(included.into_iter().zip(excluded).map(|(yes, no)| (yes || include.is_empty()) && !no).collect())
    }
}

/// TensorFlow users write a variable's name with or without its `:0`.
fn bare(name: &str) -> &str {
    name.strip_suffix(":0").unwrap_or(name)
}
