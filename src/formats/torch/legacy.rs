//! The format before PyTorch 1.6: five pickles, then each storage behind its element count.

use std::collections::HashMap;

use super::TorchFile;
use super::tensors::StorageId;
use crate::formats::Region;
use crate::formats::detect::check_end;
use crate::formats::error::{Result, corrupt};
use crate::formats::pickle::{Converter, Item, Pickle};
use crate::formats::reading::Reading;
use crate::tensor::Value;

/// The magic number is pickled: in binary from protocol 2 on, and in decimal before.
pub fn is_legacy(head: &[u8]) -> bool {
    head.starts_with(b"L119547037146038801333356")
        || head.windows(12).take(16).any(|bytes| bytes == b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19")
}

pub fn read_legacy(file: &Region, reading: &mut Reading) -> Result<Value> {
    let (pickle, storages) = locate(file, reading)?;
    let root = Converter::new(&pickle, reading, TorchFile { storages, ..TorchFile::default() }).root()?;
    reading.finish("torch-legacy", root)
}

/// The object's pickle alone, which is the fourth.
pub(super) fn object(file: &Region) -> Option<Pickle> {
    file.head(64).ok().filter(|head| is_legacy(head))?;
    let start = (0..3).try_fold(0, |start, _| Some(start + Pickle::parse(&file.after(start)).ok()?.len))?;
    Pickle::parse(&file.after(start)).ok()
}

/// The object's pickle, and where its storages lie. Only that pickle knows their element sizes.
pub(super) fn locate(file: &Region, reading: &mut Reading) -> Result<(Pickle, HashMap<String, u32>)> {
    let mut position = 0;
    let mut next = || Pickle::parse(&file.after(position)).inspect(|pickle| position += pickle.len);
    let magic = next()?;
    let protocol = next()?;
    let system = next()?;
    if protocol.root != Item::Int(1001) {
        return Err(corrupt("its serialization protocol is not 1001"));
    }
    let object = next()?;
    let keys = next()?;
    for pickle in [&magic, &protocol, &system, &object, &keys] {
        pickle.note_globals(&mut reading.found.globals);
    }
    let declared: HashMap<String, (u64, u64)> =
        StorageId::all(&object).map(|id| (id.key, (id.count, id.width))).collect();
    let mut storages = HashMap::new();
    for &key in keys.list(keys.root).ok_or_else(|| corrupt("it has no list of storages"))? {
        let key = StorageId::key(&keys, key).unwrap_or_default();
        let &(count, width) =
            declared.get(&key).ok_or_else(|| corrupt(format!("storage `{key}` has no known type")))?;
        let what = format_args!("storage `{key}`");
        if file.slice(position, 8, what)?.head(8)? != count.to_le_bytes() {
            return Err(corrupt(format!("storage `{key}` is not of the size that the pickle states")));
        }
        let region = file.slice(position + 8, count.saturating_mul(width), what)?;
        position += 8 + region.len();
        storages.insert(key.clone(), reading.storage(key, region)?);
    }
    check_end(&file.after(position), reading)?;
    Ok((object, storages))
}
