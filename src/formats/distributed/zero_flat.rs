//! ZeRO's flat groups: many parameters end to end, of which each rank holds a partition.

use std::ops::Range;

use super::join::Joining;
use super::mismatched;
use crate::formats::error::Result;
use crate::tensor::{Layout, Piece, Value, View, widened};

pub(super) struct Parameter<'a> {
    pub name: &'a str,
    pub shape: Vec<u64>,
    pub numel: u64,
    /// The elements that follow it in its group.
    pub padding: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Partitioning {
    /// Stages 1 and 2: the ranks' partitions follow one another.
    OfGroups,
    /// Stage 3: each rank has an equal run of every parameter.
    OfParameters,
}

/// One piece for each of the runs, in order, until there are `numel` elements.
fn pieces<'a>(runs: impl Iterator<Item = (&'a View, Range<u64>)>, numel: u64) -> Vec<Piece> {
    let mut filled = 0;
    let piece = |(flat, run): (&View, Range<u64>)| {
        let len = (run.end - run.start).min(numel - filled);
        let view = View { offset: flat.offset + run.start * flat.dtype.size(), shape: vec![len], ..flat.clone() };
        filled += len;
        (len > 0).then(|| Piece { origin: vec![filled - len], view })
    };
    runs.filter_map(piece).collect()
}

impl Partitioning {
    /// The file whose partition is of the wrong size for these parameters, if there is one.
    pub fn misfit<'a>(self, parameters: &[Parameter], partitions: &[&'a View]) -> Option<&'a View> {
        let ranks = partitions.len() as u64;
        let sum = |len: &dyn Fn(&Parameter) -> u64| parameters.iter().map(len).fold(0, u64::saturating_add);
        let is_wrong: Box<dyn Fn(u64, u64) -> bool> = match self {
            Self::OfParameters => {
                let share = sum(&|parameter| parameter.numel.div_ceil(ranks));
                Box::new(move |_, len| len != share)
            }
            Self::OfGroups => {
                // A group is padded to a multiple of twice the ranks, and a partition may be saved without its padding.
                let total = sum(&|parameter| parameter.numel.saturating_add(parameter.padding));
                let needed = total - parameters.last().map_or(0, |last| last.padding.min(total));
                let share = total.div_ceil(2 * ranks).saturating_mul(2);
                Box::new(move |rank, len| {
                    len > share || len < needed.saturating_sub(rank.saturating_mul(share)).min(share)
                })
            }
        };
        (0..)
            .zip(partitions)
            .find(|(rank, flat)| flat.strides.is_some() || is_wrong(*rank, flat.numel()))
            .map(|(_, flat)| *flat)
    }

    /// Each parameter's tensor, from the ranks' partitions of its group.
    pub fn cut(self, parameters: &[Parameter], partitions: &[&View], joining: &mut Joining) -> Result<Vec<Layout>> {
        if let Some(flat) = self.misfit(parameters, partitions) {
            let file = joining.holder(flat);
            return Err(mismatched(format!(
                "the partition in `{file}` does not fit the model's parameters, so it is of another save"
            )));
        }
        joining.spend(64 * parameters.len() as u64 * partitions.len() as u64)?;
        let mut start = 0u64;
        let mut layouts = Vec::new();
        for Parameter { name, shape, numel, padding } in parameters {
            let len = if self == Self::OfGroups { *numel } else { numel.div_ceil(partitions.len() as u64) };
            let mut before = 0;
            let runs = partitions.iter().map(|&flat| {
                let within = |position: u64| position.saturating_sub(before).min(flat.numel());
                let run = within(start)..within(start.saturating_add(len));
                before += if self == Self::OfGroups { flat.numel() } else { 0 };
                (flat, run)
            });
            let tiled = joining.tile(name, partitions[0].dtype, vec![*numel], pieces(runs, *numel))?;
            layouts.push(tiled.reshape(shape.clone()).expect("`numel` is the product of the shape").into());
            start = start.saturating_add(len).saturating_add(*padding);
        }
        Ok(layouts)
    }
}

/// Stages 1 and 2 also save the model in its training precision. Masters that do not round to it are another run's.
pub(super) fn check_against_module(masters: &[(&str, Layout)], module: &Value, joining: &Joining) -> Result<()> {
    const SAMPLE: u64 = 64;
    let found = &joining.reading.found;
    let rounded: std::collections::HashMap<&str, &View> =
        module.entries().iter().filter_map(|(name, it)| Some((&**name, it.view()?))).collect();
    let mut counts = indexmap::IndexMap::<&str, (u64, u64)>::new();
    for (name, master) in masters {
        let is_comparable =
            |view: &&&View| view.shape == master.shape() && view.dtype.is_float() && view.dtype.size() > 1;
        let Some(whole) = rounded.get(name).filter(is_comparable).filter(|_| master.dtype().is_float()) else {
            continue;
        };
        let mut start = 0;
        for piece in master.views() {
            let len = piece.numel().min(SAMPLE);
            let exact = widened(piece.dtype, &found.values(piece, 0..len)?);
            let near = widened(whole.dtype, &found.values(whole, start..start + len)?);
            let (far, all) = counts.entry(joining.holder(piece)).or_default();
            *far += exact
                .iter()
                .zip(near)
                .filter(|(exact, near)| (*exact - near).abs() > exact.abs() / 128.0 + 1e-7)
                .count() as u64;
            *all += len;
            start += piece.numel();
        }
    }
    match counts.into_iter().find(|(_, (far, all))| 8 * far > *all) {
        Some((file, _)) => Err(mismatched(format!(
            "the master weights in `{file}` disagree with the model's, so the two are of different saves"
        ))),
        None => Ok(()),
    }
}
