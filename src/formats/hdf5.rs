//! Reads HDF5, as Keras and Chainer write it. Datasets are decoded into the scratch file a few rows at a time.

use hdf5_pure::{DType, Dataset, Datatype, DatatypeByteOrder, File, Group, Layout, ReadSeekSource};

use super::arrays::{self, Arrays, Writer};
use super::detect::check_end;
use super::error::{ReadError, Result, corrupt, within};
use super::reading::Reading;
use super::{Region, limits};
use crate::tensor::{BLOCK, Dtype, Opaque, Value, View, steps};

/// The library decodes whole rows and whole chunks, so these bound its memory.
const LARGEST_PIECE: u64 = 128 << 20;
const DEEPEST_GROUP: u64 = 64;

fn broken(error: impl std::fmt::Display) -> ReadError {
    match error.to_string() {
        reason if reason.contains("version") || reason.contains("nsupported") => ReadError::Unsupported(format!(
            "this HDF5 file uses a feature that is not read, or is corrupt ({reason}); save it with h5py's default `libver` and gzip"
        )),
        reason => corrupt(format!("its HDF5 structure cannot be read, so it may be truncated ({reason})")),
    }
}

pub(super) fn read(file: &Region, reading: &mut Reading) -> Result<Value> {
    let found = datasets(file, reading)?;
    arrange(found, reading)
}

pub(super) fn arrange(found: Arrays, reading: &mut Reading) -> Result<Value> {
    let (writer, root) = arrays::arrange(found, reading);
    reading.finish(if writer == Writer::Chainer { "chainer-hdf5" } else { "hdf5" }, root)
}

/// Keras names its shards `NAME_00000.weights.h5` and so on, as a callback may name its epochs, which count from 1.
/// Only the first shard has the model's own `vars`.
fn check_whole(name: &str, root: &Group) -> Result<()> {
    let numbered = name.strip_suffix(".weights.h5").and_then(|stem| stem.rsplit_once('_'));
    match numbered.filter(|(_, number)| number.len() == 5 && number.parse::<u32>().is_ok()) {
        Some((_, number)) if number == "00000" || root.group("vars").is_err() => Err(ReadError::Part {
            what: "one shard of a Keras model".into(),
            remedy: "send all the shards together with their `.weights.json`",
        }),
        _ => Ok(()),
    }
}

pub(super) fn datasets(file: &Region, reading: &mut Reading) -> Result<Arrays> {
    let source = File::from_source(ReadSeekSource::new(file.reader()).map_err(broken)?).map_err(broken)?;
    let end = source.superblock().eof_address;
    if end > file.len() {
        return Err(ReadError::Truncated("the HDF5 data".into()));
    }
    check_end(&file.after(end), reading)?;
    check_whole(reading.name, &source.root())?;
    // Links can form cycles; an honest file has no more objects than it has room to describe.
    let mut walk = Walk {
        reading,
        found: Arrays::new(),
        file_len: file.len(),
        objects_left: limits::TENSORS.min(file.len() / 16),
    };
    walk.group(&source.root(), "", 0)?;
    Ok(walk.found)
}

struct Walk<'a, 'r> {
    reading: &'a mut Reading<'r>,
    found: Arrays,
    objects_left: u64,
    file_len: u64,
}

impl Walk<'_, '_> {
    fn count(&mut self) -> Result<()> {
        let over = ReadError::Limit { what: "the number of HDF5 objects, following links,", limit: limits::TENSORS };
        self.objects_left = self.objects_left.checked_sub(1).ok_or(over)?;
        Ok(())
    }

    fn group(&mut self, group: &Group, prefix: &str, depth: u64) -> Result<()> {
        within(depth, DEEPEST_GROUP, "the depth of HDF5 groups")?;
        for (name, dataset) in group.iter_datasets().map_err(broken)? {
            self.count()?;
            let name = format!("{prefix}{name}");
            let value = self.dataset(&name, &dataset)?;
            self.found.push((name, value));
        }
        for (name, child) in group.iter_groups().map_err(broken)? {
            self.count()?;
            self.group(&child, &format!("{prefix}{name}/"), depth + 1)?;
        }
        Ok(())
    }

    fn dataset(&mut self, name: &str, dataset: &Dataset) -> Result<Value> {
        let Some((dtype, swap)) = element(dataset)? else {
            let is_text = matches!(dataset.dtype().map_err(broken)?, DType::String | DType::VariableLengthString);
            return Ok(if is_text { Value::Text("<text>".into()) } else { Value::Opaque(Opaque::Custom) });
        };
        let view = View { swap, ..View::new(0, dtype, dataset.shape().map_err(broken)?) };
        let chunk = match dataset.layout().map_err(broken)? {
            Layout::Chunked { chunk_shape, .. } => {
                // The library allocates what the index says that a chunk takes, before it looks at the file.
                if dataset
                    .chunks()
                    .map_err(broken)?
                    .iter()
                    .any(|chunk| chunk.address.saturating_add(chunk.storage_size) > self.file_len)
                {
                    return Err(ReadError::Truncated(format!("a chunk of dataset `{name}`")));
                }
                chunk_shape
            }
            // A null dataspace, which is how Chainer writes None.
            Layout::Contiguous { size: 0, .. } | Layout::Compact { size: 0 } if view.shape.is_empty() => {
                return Ok(Value::Opaque(Opaque::Uninitialized));
            }
            _ => Vec::new(),
        };
        let region = self.reading.scratch.reserve(view.len())?;
        let rows = view.shape.first().copied().unwrap_or(1);
        if view.len() > 0 {
            let row = view.len() / rows;
            within(
                row.max(View::new(0, dtype, chunk.clone()).len()),
                LARGEST_PIECE,
                "the size in bytes of an HDF5 row or chunk",
            )?;
            let band = chunk.first().copied().unwrap_or(1).clamp(1, (LARGEST_PIECE / 4 / row).max(1));
            for part in steps(rows, band * (8 * BLOCK / (band * row)).max(1)) {
                let bytes = dataset.read_raw_rows(part.start, part.end - part.start).map_err(broken)?;
                if bytes.len() as u64 != (part.end - part.start) * row {
                    return Err(corrupt(format!("dataset `{name}` is not of its stated size")));
                }
                region.write_at(part.start * row, &bytes)?;
            }
        }
        self.reading.array(name, region, view)
    }
}

/// A dataset's element type, and whether it is big-endian.
fn element(dataset: &Dataset) -> Result<Option<(Dtype, bool)>> {
    let (code, size, order) = match dataset.datatype().map_err(broken)? {
        Datatype::FixedPoint { size, byte_order, layout }
            if layout.bit_offset == 0 && u32::from(layout.bit_precision) == size.saturating_mul(8) =>
        {
            (if layout.signed { 'i' } else { 'u' }, size, byte_order)
        }
        Datatype::FloatingPoint { size, byte_order, layout } => {
            match (size, layout.exponent_size, layout.exponent_bias) {
                (2, 5, 15) | (4, 8, 127) | (8, 11, 1023) => ('f', size, byte_order),
                _ => return Ok(None),
            }
        }
        // Keras writes bfloat16 as opaque pairs of bytes, and names the type in an attribute.
        Datatype::Opaque { size: 2, .. } => {
            let attributes = dataset.attrs().map_err(broken)?;
            let named = attributes.get("dtype").and_then(|dtype| dtype.as_str());
            return Ok((named == Some("bfloat16")).then_some((Dtype::BF16, false)));
        }
        Datatype::Enumeration { size: 1, members, .. }
            if members.iter().map(|member| member.name.as_str()).eq(["FALSE", "TRUE"]) =>
        {
            return Ok(Some((Dtype::Bool, false)));
        }
        _ => return Ok(None),
    };
    let order = match order {
        DatatypeByteOrder::LittleEndian => '<',
        DatatypeByteOrder::BigEndian => '>',
        _ => return Ok(None),
    };
    Ok(arrays::view(&format!("{order}{code}{size}"), Vec::new()).map(|view| (view.dtype, view.swap)))
}
