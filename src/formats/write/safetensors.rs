//! Writes safetensors. The format has no ties, so each name gets its own copy.

use std::io::Write;

use serde_json::json;

use super::{Contents, Segment, WriteError};
use crate::tensor::Dtype;

pub fn lay_out(contents: &Contents) -> Result<Vec<Segment>, WriteError> {
    // Wider elements first, which aligns every tensor without the gaps that the format forbids.
    let mut names: Vec<&(String, usize)> = contents.names.iter().collect();
    names.sort_by_key(|(_, index)| std::cmp::Reverse(contents.tensors[*index].dtype.size()));
    let mut header = vec![0; 8];
    // Growing would hold a large header twice.
    header.reserve(names.iter().map(|(name, _)| name.len() + 96).sum());
    let mut append = |text: std::fmt::Arguments| header.write_fmt(text).expect("a vector takes any write");
    append(format_args!("{{\"__metadata__\":{}", json!(contents.metadata)));
    let mut position = 0;
    for (name, index) in &names {
        let tensor = &contents.tensors[*index];
        let refuse = |what: String| WriteError { name: name.clone(), what, format: "safetensors" };
        let dtype =
            tensor.dtype.safetensors().ok_or_else(|| refuse(format!("{} ({})", tensor.dtype, tensor.dtype.torch())))?;
        let mut shape = tensor.shape.clone();
        if tensor.dtype == Dtype::F4x2 {
            *shape.last_mut().ok_or_else(|| refuse("a packed float4 of rank 0".into()))? *= 2;
        }
        if name == "__metadata__" {
            return Err(refuse("a reserved name".into()));
        }
        let offsets = [position, position + tensor.len];
        append(format_args!(",{}:{}", json!(name), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets})));
        position += tensor.len;
    }
    header.push(b'}');
    header.resize(header.len().next_multiple_of(8), b' ');
    let len = header.len() as u64 - 8;
    header[..8].copy_from_slice(&len.to_le_bytes());
    Ok([Segment::Literal(header)].into_iter().chain(names.iter().map(|(_, index)| Segment::Tensor(*index))).collect())
}
