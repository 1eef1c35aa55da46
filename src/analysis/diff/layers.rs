//! The numbered layers that tensors' names make, and each one's change as a whole.

use indexmap::IndexMap;

use super::{Difference, Size};

/// `blocks.3.attn.weight` is the part `attn.weight` of the layer `blocks.3`, which is number 3 of the stack `blocks.*`.
#[derive(Debug, PartialEq)]
pub struct Layered<'a> {
    pub layer: &'a str,
    pub stack: String,
    pub numbers: Vec<u32>,
    pub part: Vec<&'a str>,
}

impl<'a> Layered<'a> {
    /// Nothing, if the name has no number.
    pub fn of(name: &'a str) -> Option<Self> {
        let segments: Vec<&str> = name.split(['.', '/']).collect();
        let index = |segment: &&str| segment.parse::<u32>().ok();
        // TensorFlow writes `layer_3`.
        let suffix = |segment: &&str| segment.rsplit_once(['_', '-']).and_then(|(_, digits)| index(&digits));
        let (start, stack, numbers) = match segments.iter().position(|segment| index(segment).is_some()) {
            Some(start) => {
                let numbers: Vec<u32> = segments[start..].iter().map_while(index).collect();
                (start, [&segments[..start], &["*"]].concat().join("."), numbers)
            }
            None => {
                let at =
                    segments.iter().position(|segment| suffix(segment).is_some()).filter(|_| name.contains('/'))?;
                let stack = segments[..=at].join("/").trim_end_matches(|c: char| c.is_ascii_digit()).to_owned() + "*";
                (at, stack, Vec::from_iter(suffix(&segments[at])))
            }
        };
        let (own, part) = segments.split_at(start + numbers.len());
        let length = own.iter().map(|segment| segment.len() + 1).sum::<usize>() - 1;
        Some(Self { layer: &name[..length], stack, numbers, part: part.into() })
    }
}

#[derive(Debug)]
pub struct LayerDiff {
    pub name: String,
    /// Absent if none of its values could be compared.
    pub size: Option<Size>,
}

/// Sums tensors' differences by layer.
#[derive(Default)]
pub struct Layers<'a>(IndexMap<String, IndexMap<&'a str, (Vec<u32>, Difference)>>);

impl<'a> Layers<'a> {
    /// `module` stands in for the layer of a tensor that has none.
    pub fn add(&mut self, name: &'a str, module: &'a str, difference: Difference) {
        let unnumbered = || Layered { layer: module, stack: module.into(), numbers: Vec::new(), part: Vec::new() };
        let Layered { layer, stack, numbers, .. } = Layered::of(name).unwrap_or_else(unnumbered);
        let (_, sum) = self.0.entry(stack).or_default().entry(layer).or_insert((numbers, Difference::default()));
        *sum = sum.merge(difference);
    }

    /// Each stack where it first came, with its layers by number.
    pub fn finish(self) -> Vec<LayerDiff> {
        let in_order = self.0.into_values().flat_map(|stack| stack.sorted_by(|_, (a, _), _, (b, _)| a.cmp(b)));
        in_order
            .map(|(name, (_, sum))| LayerDiff { name: name.into(), size: (sum.values > 0).then(|| sum.into()) })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layer_ends_with_its_first_run_of_numbers() {
        let layer = |name| Layered::of(name).map(|found| found.layer);
        assert_eq!(layer("model.layers.12.experts.3.weight"), Some("model.layers.12"));
        assert_eq!(layer("stages.1.0.conv.weight"), Some("stages.1.0"));
        assert_eq!(layer("bert/layer_3/dense/kernel"), Some("bert/layer_3"));
        assert_eq!((layer("7"), layer("ln_1.weight")), (Some("7"), None));
    }
}
