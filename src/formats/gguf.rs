//! Reads GGUF, versions 2 and 3: key-value pairs, a table of tensors, and their data at aligned offsets.
//! Plain tensors are decoded. Quantized ones are listed, and only the original carries them.

use std::collections::HashSet;
use std::io::{BufReader, Read};

use super::detect::check_end;
use super::error::{ReadError, Result, corrupt, within};
use super::reading::Reading;
use super::shards::Numbered;
use super::{Region, limits};
use crate::tensor::{Dtype, Opaque, Value, View, widened};

pub(super) const MAGIC: &[u8] = b"GGUF";
const HEADER: &str = "the GGUF header";
/// Longer texts, such as a chat template, are kept only in the original. So are lists, such as a vocabulary.
const LONGEST_TEXT: usize = 1024;
const MOST_PAIRS: u64 = 100_000;
const TEXT: u32 = 8;
const LIST: u32 = 9;

enum Type {
    Plain(Dtype),
    /// So many values in so many bytes.
    Blocks(u64, u64),
}

fn tensor_type(code: u32) -> Option<Type> {
    Some(match code {
        0 => Type::Plain(Dtype::F32),
        1 => Type::Plain(Dtype::F16),
        24 => Type::Plain(Dtype::I8),
        25 => Type::Plain(Dtype::I16),
        26 => Type::Plain(Dtype::I32),
        27 => Type::Plain(Dtype::I64),
        28 => Type::Plain(Dtype::F64),
        30 => Type::Plain(Dtype::BF16),
        2 | 20 => Type::Blocks(32, 18),
        3 => Type::Blocks(32, 20),
        6..=8 => Type::Blocks(32, [22, 24, 34][code as usize - 6]),
        10..=19 => Type::Blocks(256, [84, 110, 144, 176, 210, 292, 66, 74, 98, 50][code as usize - 10]),
        21..=23 => Type::Blocks(256, [110, 82, 136][code as usize - 21]),
        29 => Type::Blocks(256, 56),
        34 => Type::Blocks(256, 54),
        35 => Type::Blocks(256, 66),
        39 => Type::Blocks(32, 17),
        40 => Type::Blocks(64, 36),
        41 => Type::Blocks(128, 18),
        _ => return None,
    })
}

fn scalar_type(code: u32) -> Result<Dtype> {
    use Dtype::{Bool, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    match code {
        0..=7 => Ok([U8, I8, U16, I16, U32, I32, F32, Bool][code as usize]),
        10..=12 => Ok([U64, I64, F64][code as usize - 10]),
        _ => Err(corrupt(format!("{HEADER} has a value of the unknown type {code}"))),
    }
}

struct Described {
    name: String,
    /// With the outermost dimension first, which the file has last.
    shape: Vec<u64>,
    code: u32,
    offset: u64,
}

struct Header<R> {
    reader: R,
    position: u64,
}

impl<R: Read> Header<R> {
    fn bytes(&mut self, len: u64) -> Result<Vec<u8>> {
        self.position = self.position.saturating_add(len);
        within(self.position, limits::STRUCTURE_BYTES, "the size in bytes of the GGUF header")?;
        let mut bytes = Vec::new();
        self.reader.by_ref().take(len).read_to_end(&mut bytes)?;
        if bytes.len() as u64 == len { Ok(bytes) } else { Err(ReadError::Truncated(HEADER.into())) }
    }

    fn u32(&mut self) -> Result<u32> {
        Ok(u32::from_le_bytes(self.bytes(4)?.as_chunks().0[0]))
    }

    fn u64(&mut self) -> Result<u64> {
        Ok(u64::from_le_bytes(self.bytes(8)?.as_chunks().0[0]))
    }

    fn text(&mut self) -> Result<String> {
        let len = self.u64()?;
        Ok(String::from_utf8_lossy(&self.bytes(len)?).into_owned())
    }

    /// A value as text, unless it is a list.
    fn value(&mut self, code: u32, depth: u32) -> Result<Option<String>> {
        within(depth.into(), limits::DEPTH.into(), "the nesting of the file's values")?;
        if code == TEXT {
            return self.text().map(Some);
        } else if code == LIST {
            let item = self.u32()?;
            let count = self.u64()?;
            match item {
                TEXT | LIST => (0..count).try_for_each(|_| self.value(item, depth + 1).map(drop))?,
                _ => drop(self.bytes(count.saturating_mul(scalar_type(item)?.size()))?),
            }
            return Ok(None);
        }
        let dtype = scalar_type(code)?;
        let bytes = self.bytes(dtype.size())?;
        let number = widened(dtype, &bytes)[0];
        Ok(Some(match dtype {
            Dtype::Bool => (number != 0.0).to_string(),
            Dtype::F32 => (number as f32).to_string(),
            Dtype::U64 => u64::from_le_bytes(bytes.as_chunks().0[0]).to_string(),
            Dtype::I64 => i64::from_le_bytes(bytes.as_chunks().0[0]).to_string(),
            _ => number.to_string(),
        }))
    }

    fn tensor(&mut self) -> Result<Described> {
        let name = self.text()?;
        let rank = self.u32()?;
        within(rank.into(), limits::RANK as u64, "a tensor's number of dimensions")?;
        let mut shape: Vec<u64> = (0..rank).map(|_| self.u64()).collect::<Result<_>>()?;
        shape.reverse();
        Ok(Described { name, shape, code: self.u32()?, offset: self.u64()? })
    }
}

pub(super) fn read(file: &Region, reading: &mut Reading) -> Result<Value> {
    let start = MAGIC.len() as u64;
    let mut header = Header { reader: BufReader::with_capacity(1 << 16, file.after(start).reader()), position: start };
    match header.u32()? {
        2 | 3 => {}
        version if (2..=3).contains(&version.swap_bytes()) => {
            return Err(ReadError::Unsupported(
                "this GGUF file is big-endian; convert it with `gguf-convert-endian`".into(),
            ));
        }
        version => {
            return Err(ReadError::Unsupported(format!("this is GGUF version {version}, and only 2 and 3 are read")));
        }
    }
    let tensors = header.u64()?;
    let pairs = header.u64()?;
    within(tensors, limits::TENSORS, "the number of tensors")?;
    within(pairs, MOST_PAIRS, "the number of the GGUF header's keys")?;
    let mut alignment = 32;
    for _ in 0..pairs {
        let key = header.text()?;
        let code = header.u32()?;
        let Some(value) = header.value(code, 0)?.filter(|value| value.len().max(key.len()) <= LONGEST_TEXT) else {
            continue;
        };
        match key.as_str() {
            "general.alignment" => {
                let stated = value.parse::<u32>().ok().filter(|stated| stated.is_power_of_two());
                alignment = stated.ok_or_else(|| corrupt("`general.alignment` is no power of two"))?.into();
            }
            "split.count" if !matches!(&*value, "0" | "1") && Numbered::of(reading.name).is_none() => {
                let advice = "send them all, under the names that they were saved with";
                return Err(ReadError::Unsupported(format!("this is one of a model's {value} GGUF files; {advice}")));
            }
            _ if key.starts_with("split.") => {}
            _ => drop(reading.found.metadata.insert(key, value)),
        }
    }
    let described = (0..tensors).map(|_| header.tensor()).collect::<Result<_>>()?;
    let root = read_tensors(described, &file.after(header.position.next_multiple_of(alignment)), reading)?;
    reading.finish("gguf", root)
}

fn read_tensors(mut described: Vec<Described>, data: &Region, reading: &mut Reading) -> Result<Value> {
    described.sort_by_key(|tensor| tensor.offset);
    let mut names = HashSet::new();
    let mut entries = Vec::new();
    let mut end = 0;
    for Described { name, shape, code, offset } in described {
        let unknown = || ReadError::Unsupported(format!("tensor `{name}` has the unknown GGUF type {code}"));
        let kind = tensor_type(code).ok_or_else(unknown)?;
        let (values, bytes) = match kind {
            Type::Plain(dtype) => (1, dtype.size()),
            Type::Blocks(values, bytes) => (values, bytes),
        };
        let numel = shape.iter().fold(1u64, |product, &size| product.saturating_mul(size));
        if shape.last().unwrap_or(&1) % values > 0 {
            return Err(corrupt(format!("the rows of tensor `{name}` are no whole number of blocks")));
        } else if (offset < end && numel > 0) || !names.insert(name.clone()) {
            return Err(corrupt(format!("tensor `{name}` overlaps another, or has its name")));
        }
        let region = data.slice(offset, (numel / values).saturating_mul(bytes), format_args!("tensor `{name}`"))?;
        end = end.max(offset + region.len());
        let value = match kind {
            Type::Plain(dtype) => reading.array(&name, region, View::new(0, dtype, shape))?,
            // As a storage of its own, it is shared with other versions that have the same tensor.
            Type::Blocks(..) => reading.storage(&name, region).map(|_| Value::Opaque(Opaque::Quantized))?,
        };
        entries.push((name, value));
    }
    check_end(&data.after(end), reading)?;
    Ok(Value::mapping(entries))
}
