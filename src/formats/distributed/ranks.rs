//! One `torch.save` on each rank, as verl writes: a state dict of distributed tensors, and copies of plain ones.

use indexmap::IndexMap;

use super::join::Joining;
use super::{incomplete, names};
use crate::formats::UploadedFile;
use crate::formats::error::Result;
use crate::tensor::Value;

/// With the optimizer's files beside the model's, the two are under the keys `model` and `optim`.
pub(super) fn read<'r>(files: &[&'r UploadedFile], joining: &mut Joining<'_, 'r>) -> Result<Value> {
    let mut by_role = IndexMap::<&str, Vec<&UploadedFile>>::new();
    for file in files {
        by_role.entry(names::role(&file.name).map_or("", |(role, _)| role)).or_default().push(file);
    }
    if by_role.len() == 1 {
        return join("", files, joining);
    }
    let roles = by_role.into_iter().map(|(role, files)| Ok((role, join(role, &files, joining)?)));
    Ok(Value::mapping(roles.collect::<Result<Vec<_>>>()?))
}

fn join<'r>(key: &str, files: &[&'r UploadedFile], joining: &mut Joining<'_, 'r>) -> Result<Value> {
    let files = names::by_rank(files, names::stated_world(&files[0].name))?;
    let roots: Vec<Value> = files.iter().map(|file| joining.read_file(file)).collect::<Result<_>>()?;
    // The last stages of a pipeline would leave no gap.
    names::by_rank(&files, Some(joining.reading.world.max(files.len() as u64)))?;
    let held = Vec::from_iter(files.iter().map(|file| file.name.as_str()).zip(&roots));
    if let Some(rank) = roots.iter().position(|root| root.tensors() == 0)
        && roots.iter().any(|root| root.tensors() > 0)
    {
        return Err(incomplete(format!("`{}`, of rank {rank}, is empty of tensors", files[rank].name)));
    }
    joining.merge(key, &held)
}
