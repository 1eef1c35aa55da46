//! ZeRO's flat groups: many parameters end to end, of which each rank holds a partition.

use std::ops::{Range, RangeInclusive};

use super::Joined;
use crate::formats::distributed::join::Joining;
use crate::formats::distributed::mismatched;
use crate::formats::error::Result;
use crate::formats::limits;
use crate::tensor::{Piece, Value, View};

pub(super) struct Parameter<'a> {
    pub name: &'a str,
    shape: Vec<u64>,
    numel: u64,
    /// The elements that follow it in its group.
    padding: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Partitioning {
    /// Stages 1 and 2: the ranks' partitions follow one another.
    OfGroups,
    /// Stage 3: each rank has an equal run of every parameter.
    OfParameters,
}

impl<'a> Parameter<'a> {
    pub fn new(name: &'a str, shape: &Value, padding: u64) -> Option<Self> {
        let sizes = &shape.group().filter(|list| list.entries.len() <= limits::RANK)?.entries;
        let shape: Vec<u64> = sizes.iter().map(|(_, size)| size.int()?.try_into().ok()).collect::<Option<_>>()?;
        let numel = shape.iter().try_fold(1u64, |product, &size| product.checked_mul(size))?;
        Some(Self { name, shape, numel, padding })
    }
}

/// One piece for each of the runs, in order, until there are `numel` elements.
fn pieces<'a>(runs: impl Iterator<Item = (&'a View, Range<u64>)>, numel: u64) -> Vec<Piece> {
    let mut pieces = Vec::new();
    let mut filled = 0;
    for (flat, run) in runs {
        let len = (run.end - run.start).min(numel - filled);
        let view = View { offset: flat.offset + run.start * flat.dtype.size(), shape: vec![len], ..flat.clone() };
        pieces.extend((len > 0).then(|| Piece { origin: vec![filled], view }));
        filled += len;
    }
    pieces
}

impl Partitioning {
    /// Stage 1 does not always record its stage, but the keys differ.
    pub fn of(optimizer: &Value) -> Self {
        if optimizer.get(Self::OfParameters.masters_key()).is_some() { Self::OfParameters } else { Self::OfGroups }
    }

    pub fn masters_key(self) -> &'static str {
        match self {
            Self::OfGroups => "single_partition_of_fp32_groups",
            Self::OfParameters => "fp32_flat_groups",
        }
    }

    /// Where the state dict of the optimizer that ZeRO wraps is.
    pub fn optimizer_key(self) -> &'static str {
        match self {
            Self::OfGroups => "base_optimizer_state",
            Self::OfParameters => "optimizer_state_dict",
        }
    }

    /// The elements that a parameter takes: of its whole group, or of each partition.
    fn len(self, parameter: &Parameter, ranks: u64) -> u64 {
        match self {
            Self::OfGroups => parameter.numel,
            Self::OfParameters => parameter.numel.div_ceil(ranks),
        }
    }

    /// The partition that is of the wrong size for these parameters, if there is one.
    pub fn misfit<'a>(self, parameters: &[Parameter], partitions: &[&'a View]) -> Option<&'a View> {
        let ranks = partitions.len() as u64;
        let padded = parameters.iter().map(|parameter| self.len(parameter, ranks).saturating_add(parameter.padding));
        let total = padded.fold(0, u64::saturating_add);
        let sizes = |rank: u64| -> RangeInclusive<u64> {
            if self == Self::OfParameters {
                return total..=total;
            }
            // A group is padded to a multiple of twice the ranks, and a partition may be saved without its padding.
            let share = total.div_ceil(2 * ranks).saturating_mul(2);
            let unpadded = total - parameters.last().map_or(0, |last| last.padding);
            unpadded.saturating_sub(rank.saturating_mul(share)).min(share)..=share
        };
        let fits = |rank: u64, flat: &View| flat.strides.is_none() && sizes(rank).contains(&flat.numel());
        (0..).zip(partitions).find(|(rank, flat)| !fits(*rank, flat)).map(|(_, flat)| *flat)
    }

    /// Each parameter's tensor, from the ranks' partitions of its group.
    pub fn cut<'a>(
        self,
        parameters: &[Parameter<'a>],
        partitions: &[&View],
        joining: &mut Joining,
    ) -> Result<Joined<'a>> {
        if let Some(flat) = self.misfit(parameters, partitions) {
            let file = joining.holder(flat);
            return Err(mismatched(format!("`{file}` does not fit the model's parameters, so it is of another save")));
        }
        let ranks = partitions.len() as u64;
        joining.spend(64 * ranks * parameters.len() as u64)?;
        let mut start = 0u64;
        let mut joined = Vec::new();
        for parameter in parameters {
            let end = start.saturating_add(self.len(parameter, ranks));
            // Where the next partition starts.
            let mut origin = 0;
            let runs = partitions.iter().map(|&flat| {
                let within = |position: u64| position.saturating_sub(origin).min(flat.numel());
                let run = within(start)..within(end);
                origin += if self == Self::OfGroups { flat.numel() } else { 0 };
                (flat, run)
            });
            let Parameter { name, shape, numel, padding } = parameter;
            let tiled = joining.tile(name, partitions[0].dtype, vec![*numel], pieces(runs, *numel))?;
            joined.push((*name, tiled.reshape(shape.clone()).expect("`numel` is the product of the shape").into()));
            start = end.saturating_add(*padding);
        }
        Ok(joined)
    }
}
