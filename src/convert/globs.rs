//! Globs over tensor names, for `keep`, `include` and `exclude`.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use super::ConvertError;

pub struct Globs<'a> {
    parameter: &'static str,
    patterns: &'a [String],
    set: GlobSet,
}

impl<'a> Globs<'a> {
    pub fn new(parameter: &'static str, patterns: &'a [String]) -> Result<Self, ConvertError> {
        let invalid = |error: globset::Error| ConvertError::InvalidGlob { parameter, reason: error.to_string() };
        let mut set = GlobSetBuilder::new();
        for pattern in patterns {
            set.add(GlobBuilder::new(bare(pattern)).build().map_err(invalid)?);
        }
        Ok(Self { parameter, patterns, set: set.build().map_err(invalid)? })
    }

    /// Whether each name matches. A pattern that matches none is an error, because it is almost always a typo.
    pub fn matches<'n>(&self, names: impl Iterator<Item = &'n str>) -> Result<Vec<bool>, ConvertError> {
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
            Some(index) => Err(ConvertError::NoMatch { parameter: self.parameter, glob: self.patterns[index].clone() }),
            None => Ok(matched),
        }
    }

    /// Whether each name is included and not excluded.
    pub fn filter<'n>(
        include: &[String],
        exclude: &[String],
        names: impl Iterator<Item = &'n str> + Clone,
    ) -> Result<Vec<bool>, ConvertError> {
        let included = Globs::new("include", include)?.matches(names.clone())?;
        let excluded = Globs::new("exclude", exclude)?.matches(names)?;
        Ok(included.into_iter().zip(excluded).map(|(yes, no)| (yes || include.is_empty()) && !no).collect())
    }
}

/// What every name that a glob matches starts with.
pub fn literal_start(glob: &str) -> &str {
    bare(glob).split(['*', '?', '[', '{', '\\']).next().unwrap_or_default()
}

/// TensorFlow users write a variable's name with or without its `:0`.
fn bare(name: &str) -> &str {
    name.strip_suffix(":0").unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owned(patterns: &[&str]) -> Vec<String> {
        patterns.iter().map(|pattern| pattern.to_string()).collect()
    }

    fn matches(patterns: &[&str], names: &[&str]) -> Result<Vec<bool>, ConvertError> {
        Globs::new("keep", &owned(patterns))?.matches(names.iter().copied())
    }

    #[test]
    fn a_star_crosses_dots_and_slashes_but_the_whole_name_must_match() {
        let names = ["layers.0.bias", "dense/1/bias", "layers.0.bias_scale"];
        assert_eq!(matches(&["*bias"], &names).unwrap(), [true, true, false]);
    }

    #[test]
    fn a_name_with_glob_characters_matches_itself() {
        assert_eq!(matches(&["w[0]"], &["w[0]", "w[1]"]).unwrap(), [true, false]);
    }

    #[test]
    fn tensorflows_suffix_is_optional_on_both_sides() {
        assert_eq!(matches(&["a", "b:0"], &["a:0", "b", "a:1"]).unwrap(), [true, true, false]);
    }

    #[test]
    fn a_pattern_that_matches_nothing_is_named_in_the_error() {
        let error = matches(&["head.*", "haed.*"], &["head.weight"]).unwrap_err();
        assert!(matches!(error, ConvertError::NoMatch { parameter: "keep", glob } if glob == "haed.*"));
    }

    #[test]
    fn a_malformed_pattern_is_refused() {
        assert_eq!(matches(&["w[0"], &["w"]).unwrap_err().code(), "invalid_glob");
    }

    #[test]
    fn exclude_wins_and_an_empty_include_means_everything() {
        let names = ["a.weight", "a.bias", "b.weight"];
        let filter = |include: &[&str]| Globs::filter(&owned(include), &owned(&["*.bias"]), names.into_iter()).unwrap();
        assert_eq!(filter(&["a.*"]), [true, false, false]);
        assert_eq!(filter(&[]), [true, false, true]);
    }
}
