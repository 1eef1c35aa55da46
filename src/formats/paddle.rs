//! Reads Paddle's `.pdparams` pickles (and so any bare pickle of arrays), and its v2 parameter tars.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexMap;
use prost::Message;

use super::detect::{check_end, is_save};
use super::error::{ReadError, Result, corrupt, within};
use super::pickle::{Converter, Item, Node, Pickle};
use super::reading::Reading;
use super::torch::TorchFile;
use super::{Foreign, Region, limits};
use crate::records::quoted;
use crate::tensor::{BLOCK, Dtype, Kind, Opaque, Value, View, steps};

const INTERNAL_NAMES: &str = "StructuredToParameterName@@";
const SPLIT_PARAMETERS: &str = "UnpackBigParamInfor@@";

pub(super) fn read_pickle(file: &Region, reading: &mut Reading) -> Result<Value> {
    let pickle = Pickle::parse(file)?;
    check_end(&file.after(pickle.len), reading)?;
    let is_mark = |(index, node): (usize, &Node)| match node {
        Node::Call(call) => matches!(pickle.callee(call).0, "builtins.tuple" | "builtins.eval"),
        _ => {
            pickle.text(Item::Node(index as u32)).is_some_and(|text| text == INTERNAL_NAMES || text == SPLIT_PARAMETERS)
        }
    };
    let paddle = pickle.nodes.iter().enumerate().any(is_mark) || reading.name.ends_with(".pdparams");
    let mut converter = Converter::new(&pickle, reading, TorchFile::default());
    converter.paddle = paddle;
    let mut root = converter.root()?;
    if root.group().is_some_and(|group| group.kind == Kind::Mapping) && paddle {
        root = rejoin(&root, reading)?;
    }
    reading.finish(if paddle { "paddle-pickle" } else { "pickle" }, root)
}

/// Drops Paddle's bookkeeping, and joins the parameters that it split to fit old pickle protocols.
fn rejoin(root: &Value, reading: &mut Reading) -> Result<Value> {
    let mut entries: IndexMap<Arc<str>, Option<Value>> = IndexMap::new();
    for (key, value) in root.entries().iter().filter(|(key, _)| ![INTERNAL_NAMES, SPLIT_PARAMETERS].contains(&&**key)) {
        if entries.insert(key.clone(), Some(value.clone())).is_some() {
            return Err(corrupt(format!("`{key}` occurs twice")));
        }
    }
    for (name, record) in root.get(SPLIT_PARAMETERS).map(Value::entries).unwrap_or_default() {
        let invalid = || corrupt(format!("the pieces of the split parameter `{name}` do not fit together"));
        let field = |key| record.get(key).map(|list| list.entries().iter().map(|(_, item)| item)).ok_or_else(invalid);
        let size = |size: &Value| u64::try_from(size.int()?).ok();
        let shape: Vec<u64> = field("OriginShape")?.map(size).collect::<Option<_>>().ok_or_else(invalid)?;
        let piece = |key: &Value| entries.get_mut(key.text()?)?.take()?.view().filter(|view| view.is_plain()).cloned();
        let pieces: Vec<View> = field("slices")?.map(piece).collect::<Option<_>>().ok_or_else(invalid)?;
        let whole = View::new(0, pieces.first().ok_or_else(invalid)?.dtype, shape);
        if pieces.iter().any(|piece| piece.dtype != whole.dtype)
            || pieces.iter().map(|piece| piece.len()).sum::<u64>() != whole.len()
        {
            return Err(invalid());
        }
        let joined = reading.scratch.reserve(whole.len())?;
        let mut position = 0;
        for piece in pieces {
            for part in steps(piece.numel(), BLOCK) {
                let bytes = reading.found.values(&piece, part)?;
                joined.write_at(position, &bytes)?;
                position += bytes.len() as u64;
            }
        }
        entries.insert(name.clone(), Some(reading.array(name, joined, whole)?));
    }
    Ok(Value::mapping(entries.into_iter().filter_map(|(key, value)| Some((key, value?)))))
}

#[derive(Message)]
struct ParameterConfig {
    #[prost(uint64, tag = 2)]
    size: u64,
    #[prost(uint64, repeated, tag = 9)]
    dims: Vec<u64>,
    #[prost(bool, tag = 14)]
    is_sparse: bool,
}

pub(super) fn read_tar(file: &Region, reading: &mut Reading) -> Result<Value> {
    let members = members(file)?;
    if let Some(foreign) = Foreign::of_tar(members.keys()) {
        return Err(ReadError::Foreign(foreign));
    }
    if ["storages", "tensors", "pickle"].iter().all(|name| members.contains_key(*name)) {
        return Err(ReadError::Unsupported(
            "this is the tar format of PyTorch 0.1, which is not read; load it with PyTorch and save it again".into(),
        ));
    }
    let configs: HashMap<&str, &Region> =
        members.iter().filter_map(|(name, region)| Some((name.strip_suffix(".protobuf")?, region))).collect();
    if configs.is_empty() {
        let names = quoted(members.keys());
        for member in members.values() {
            if is_save(member)? {
                return Err(ReadError::Wrapped("tar", names));
            }
        }
        return Err(ReadError::NothingInside("tar", names));
    }
    if let Some(name) = configs.keys().find(|name| !members.contains_key(**name)) {
        return Err(corrupt(format!("parameter `{name}` has no values")));
    }
    let end = members.values().filter_map(|member| Some(member.offset_in(file)? + member.len())).max();
    check_end(&file.after(end.unwrap_or(0)), reading)?;
    let mut entries = Vec::new();
    for (name, member) in members.iter().filter(|(name, _)| !name.ends_with(".protobuf")) {
        let what = format!("parameter `{name}`");
        let config = configs
            .get(name.as_str())
            .ok_or_else(|| ReadError::Truncated(format!("{what}, before its description")))?;
        let config =
            ParameterConfig::decode(&*config.structure()?).map_err(|error| corrupt(format!("{what}: {error}")))?;
        let header = member.slice(0, 16, &what)?.head(16)?;
        if header != [&0u32.to_le_bytes()[..], &4u32.to_le_bytes(), &config.size.to_le_bytes()].concat() {
            return Err(corrupt(format!("{what} does not start with the header of {} float32 values", config.size)));
        }
        let view = View::new(0, Dtype::F32, if config.dims.is_empty() { vec![1, config.size] } else { config.dims });
        let is_packed = config.is_sparse && view.numel() != config.size;
        entries.push((
            name.as_str(),
            if is_packed { Value::Opaque(Opaque::Sparse) } else { reading.array(name, member.after(16), view)? },
        ));
    }
    reading.finish("paddle-tar", Value::mapping(entries))
}

/// Paddle never closes its tars, so the end blocks may be missing.
fn members(file: &Region) -> Result<IndexMap<String, Region>> {
    let broken = |error| corrupt(format!("its tar structure cannot be read, so it may be truncated ({error})"));
    let mut archive = tar::Archive::new(file.reader());
    let mut members = IndexMap::new();
    for entry in archive.entries_with_seek().map_err(broken)? {
        let entry = entry.map_err(broken)?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).trim_start_matches("./").to_owned();
        if entry.header().entry_type().is_file() {
            let region = file.slice(entry.raw_file_position(), entry.size(), format_args!("tar member `{name}`"))?;
            if members.insert(name.clone(), region).is_some() {
                return Err(corrupt(format!("tar member `{name}` occurs twice")));
            }
        }
        within(members.len() as u64, 2 * limits::TENSORS, "the number of tar members")?;
    }
    Ok(members)
}
