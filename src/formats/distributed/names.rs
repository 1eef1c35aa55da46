//! Gathers the ranks' files into sets, by the names that their frameworks give them.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use indexmap::IndexMap;

use super::{Writer, incomplete, mismatched};
use crate::formats::detect::Container;
use crate::formats::error::{Result, within};
use crate::formats::parts::number_after;
use crate::formats::{UploadedFile, limits, sibling, torch};
use crate::records::{quoted, split_path};

pub(super) const ZERO_RANK: &str = "zero_pp_rank_";
/// Without its optimizer's ranks, this is a checkpoint by itself.
pub(super) const ZERO_MODEL: &str = "mp_rank_00_model_states.pt";
pub(super) const MEGATRON_COMMON: &str = "common.pt";

/// The files of one save.
pub(in crate::formats) struct Set {
    pub writer: Writer,
    pub files: Vec<usize>,
    /// Whether DeepSpeed's `latest` names another folder.
    pub is_superseded: bool,
}

/// A path, around the number of the rank that wrote it.
pub(super) struct Ranked<'a> {
    before: &'a str,
    digits: &'a str,
    after: &'a str,
    pub rank: u64,
    /// The number that rank 0 has in such names.
    first: u64,
}

impl<'a> Ranked<'a> {
    /// The number is the one that its framework puts there, or follows the word `rank`, or else is the name's last
    /// before any `-of-`.
    pub fn of(path: &'a str) -> Option<Self> {
        let (folder, name) = split_path(path);
        let after_word = |text: &str, word: &str| {
            let ends = text.rmatch_indices(word).map(|(start, _)| start + word.len());
            let mut starts = ends.map(|end| end + usize::from(text[end..].starts_with(['_', '-'])));
            starts.find(|&start| text[start..].starts_with(|c: char| c.is_ascii_digit()))
        };
        let last_number = || {
            let name = &name[..name.rfind("-of-").or(name.rfind("_of_")).unwrap_or(name.len())];
            let end = name.rfind(|c: char| c.is_ascii_digit())?;
            Some(folder.len() + name[..end].trim_end_matches(|c: char| c.is_ascii_digit()).len())
        };
        let writer = writer_of(name);
        let first = u64::from(writer == Some(Writer::DcpSafetensors));
        let own = match writer {
            Some(Writer::Zero) => after_word(name, ZERO_RANK),
            Some(Writer::Dcp) => name.starts_with("__").then_some("__".len()),
            Some(Writer::DcpSafetensors) => Some("shard-".len()),
            _ => None,
        };
        let start = own.map(|start| folder.len() + start).or_else(|| after_word(path, "rank")).or_else(last_number)?;
        let (before, rest) = path.split_at(start);
        let (digits, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
        Some(Self { before, digits, after, rank: digits.parse::<u64>().ok()?.checked_sub(first)?, first })
    }

    /// The same file of another rank.
    pub fn of_rank(&self, rank: u64) -> String {
        let width = if self.digits.starts_with('0') { self.digits.len() } else { 0 };
        format!("{}{:0width$}{}", self.before, rank.saturating_add(self.first), self.after)
    }
}

/// The writer that a file's own name shows. Each has one save in a folder.
fn writer_of(name: &str) -> Option<Writer> {
    if name.ends_with(".distcp") || is_dcp_metadata(name) {
        Some(Writer::Dcp)
    } else if name.starts_with("shard-") && name.contains("-model-") && name.ends_with(".safetensors") {
        Some(Writer::DcpSafetensors)
    } else {
        let is_deepspeed = name.contains("_rank_") || name.starts_with("layer_") || name.starts_with("expert_");
        (is_deepspeed && name.ends_with("_states.pt")).then_some(Writer::Zero)
    }
}

pub(super) fn is_dcp_metadata(name: &str) -> bool {
    let is_rank = |stem: &str| stem.strip_prefix("__").is_some_and(|rank| rank.parse::<u64>().is_ok());
    name.strip_suffix(".metadata").is_some_and(|stem| stem.is_empty() || is_rank(stem))
}

/// Whether a file's name shows that it is read only together with those of other ranks.
pub fn is_rank_file(path: &str) -> bool {
    writer_of(split_path(path).1).is_some() || stated_world(path) > Some(1)
}

/// The number of ranks, as verl's names state it.
pub(super) fn stated_world(path: &str) -> Option<u64> {
    number_after(split_path(path).1, "world_size_")
}

/// `model` or `optim`, if a file's name starts so, and the rest of the name.
pub(super) fn role(path: &str) -> Option<(&'static str, &str)> {
    let roles = [("model", "model"), ("optimizer", "optim"), ("optim", "optim")];
    roles.into_iter().find_map(|(start, role)| Some((role, split_path(path).1.strip_prefix(start)?)))
}

/// What the names of one save's `torch.save` files have in common, whichever rank and role each has.
fn pattern(path: &str) -> Option<String> {
    let without_role = role(path).map_or_else(|| path.into(), |(_, rest)| format!("{}*{rest}", split_path(path).0));
    Ranked::of(&without_role).map(|name| format!("{}#{}", name.before, name.after))
}

/// `weights` names the checkpoint, if the publisher did.
pub(in crate::formats) fn sets(files: &[UploadedFile], weights: Option<&str>) -> Result<Vec<Set>> {
    let names: HashSet<&str> = files.iter().map(|file| file.name.as_str()).collect();
    let mut groups = IndexMap::<(Writer, String), Vec<usize>>::new();
    for (index, UploadedFile { name: path, .. }) in files.iter().enumerate() {
        let (folder, name) = split_path(path);
        let is_megatron = name == MEGATRON_COMMON && names.contains(sibling(path, "metadata.json").as_str());
        let key = match writer_of(name).or(is_megatron.then_some(Writer::Dcp)) {
            Some(writer) => Some((writer, folder.into())),
            None => pattern(path).map(|pattern| (Writer::Ranks, pattern)),
        };
        if let Some(key) = key {
            groups.entry(key).or_default().push(index);
        }
    }
    let mut sets = Vec::new();
    for ((writer, folder), mut members) in groups {
        members.sort_by_key(|&index| &files[index].name);
        let own = Vec::from_iter(members.iter().map(|&index| &files[index]));
        let is_set = match writer {
            Writer::Dcp => own.iter().any(|file| shows_dcp(file)),
            Writer::DcpSafetensors => true,
            Writer::Ranks => are_ranks(&own),
            Writer::Zero => {
                let wants_module = weights.is_some_and(|name| split_path(name) == (&folder, ZERO_MODEL));
                !wants_module && own.iter().any(|file| file.name.contains(ZERO_RANK))
            }
        };
        if is_set {
            let is_superseded = writer == Writer::Zero && is_superseded(&folder, files)?;
            sets.push(Set { writer, files: members, is_superseded });
        }
    }
    Ok(sets)
}

/// Other tools write a `.metadata` too, which is no pickle.
fn shows_dcp(file: &UploadedFile) -> bool {
    let is_pickle = || matches!(Container::detect(&file.region), Ok(Container::Pickle));
    file.name.ends_with(".distcp") || (is_dcp_metadata(split_path(&file.name).1) && is_pickle())
}

/// Numbered files are more often epochs than ranks, so their names must state a world, or they must hold shards.
fn are_ranks(files: &[&UploadedFile]) -> bool {
    let is_optimizer = |file: &UploadedFile| matches!(role(&file.name), Some(("optim", _)));
    let are_all_optimizers = files.iter().all(|file| is_optimizer(file));
    let deciding = Vec::from_iter(files.iter().filter(|file| are_all_optimizers || !is_optimizer(file)));
    let world = stated_world(&deciding[0].name);
    // A checksum may lie beside each file, under its name.
    let is_save = |file: &&&UploadedFile| file.region.len() == 0 || Container::detect(&file.region).is_ok();
    (world > Some(1) && matches!(role(&deciding[0].name), Some(("model", _))) && deciding.iter().any(is_save))
        || ((deciding.len() > 1 || world.is_some()) && deciding.iter().any(|file| torch::holds_shards(&file.region)))
}

fn is_superseded(folder: &str, files: &[UploadedFile]) -> Result<bool> {
    let (parent, tag) = split_path(folder.trim_end_matches('/'));
    let Some(latest) = files.iter().find(|file| split_path(&file.name) == (parent, "latest")) else { return Ok(false) };
    Ok(latest.region.head(4096)?.trim_ascii() != tag.as_bytes())
}

/// One file for each rank from 0 on, in order. There are `world` ranks, if that is known.
pub(super) fn by_rank<'a>(files: &[&'a UploadedFile], world: Option<u64>) -> Result<Vec<&'a UploadedFile>> {
    let mut ranks = BTreeMap::new();
    for &file in files {
        let name = &file.name;
        let rank = Ranked::of(name).ok_or_else(|| mismatched(format!("`{name}` is named for no rank")))?.rank;
        if let Some(world) = world.filter(|&world| rank >= world) {
            return Err(mismatched(format!("`{name}` is of rank {rank}, but this save has {world} ranks")));
        } else if let Some(other) = ranks.insert(rank, file) {
            return Err(mismatched(format!("rank {rank} is repeated, as `{}` and as `{name}`", other.name)));
        }
        check_saved_name(file)?;
    }
    let world = world.or(ranks.keys().last().map(|last| last.saturating_add(1))).unwrap_or(0);
    within(world, limits::FILES as u64, "the number of ranks")?;
    let example = files.first().and_then(|file| Ranked::of(&file.name));
    let absent = (0..world).filter(|rank| !ranks.contains_key(rank));
    check_missing(absent.filter_map(|rank| Some(example.as_ref()?.of_rank(rank))).collect())?;
    Ok(ranks.into_values().collect())
}

/// `torch.save` records the name that it wrote to, which shows a file that was copied over another rank's.
fn check_saved_name(file: &UploadedFile) -> Result<()> {
    let name = split_path(&file.name).1;
    let (Some(stem), Some((_, extension))) = (torch::saved_name(&file.region), name.rsplit_once('.')) else {
        return Ok(());
    };
    let saved = format!("{stem}.{extension}");
    match Ranked::of(name).zip(Ranked::of(&saved)) {
        Some((now, then)) if now.rank != then.rank && then.of_rank(now.rank) == name => Err(mismatched(format!(
            "`{}` was saved by rank {}, which is repeated or misnamed in the place of rank {}",
            file.name, then.rank, now.rank
        ))),
        _ => Ok(()),
    }
}

/// Refuses a set that lacks some files, naming them and their ranks.
pub(super) fn check_missing(names: Vec<String>) -> Result<()> {
    if names.is_empty() {
        return Ok(());
    }
    let ranks: BTreeSet<u64> = names.iter().filter_map(|name| Some(Ranked::of(name)?.rank)).collect();
    let ranks = Vec::from_iter(ranks.iter().take(20).map(|rank| format!("rank {rank}"))).join(", ");
    Err(incomplete(format!("what was saved by {ranks} is missing: {}", quoted(&names))))
}

#[cfg(test)]
mod tests {
    use super::Ranked;

    #[test]
    fn a_name_gives_its_rank_and_the_other_ranks_names() {
        for (name, rank, twelfth) in [
            ("step_5/model_world_size_16_rank_3.pt", 3, "step_5/model_world_size_16_rank_12.pt"),
            ("bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt", 2, "bf16_zero_pp_rank_12_mp_rank_00_optim_states.pt"),
            ("rank_8/__1_7.distcp", 1, "rank_8/__12_7.distcp"),
            ("rank-004/model_100.pt", 4, "rank-012/model_100.pt"),
            ("shard-00002-of-00016.pt", 2, "shard-00012-of-00016.pt"),
            ("shard-00002-model-1.safetensors", 1, "shard-00013-model-1.safetensors"),
            ("frank/fsdp2-part10.pt", 10, "frank/fsdp2-part12.pt"),
        ] {
            let ranked = Ranked::of(name).unwrap();
            assert_eq!((ranked.rank, ranked.of_rank(12).as_str()), (rank, twelfth));
        }
    }
}
