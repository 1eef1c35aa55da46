//! Reads numpy's `.npz` and `.npy`, as Chainer and Tensorpack write them.

use super::Region;
use super::arrays::{self, Writer};
use super::detect::check_end;
use super::error::{ReadError, Result, corrupt, within};
use super::pickle::{Converter, Pickle};
use super::reading::Reading;
use super::torch::TorchFile;
use super::zip::Archive;
use crate::records::quoted;
use crate::tensor::{Opaque, Value};

pub(super) fn read(archive: &Archive, reading: &mut Reading) -> Result<Value> {
    if !archive.entries().any(|entry| entry.name.ends_with(".npy")) {
        let names = quoted(archive.entries().map(|entry| &entry.name));
        return Err(ReadError::NothingInside("zip", names));
    }
    let mut found = Vec::new();
    for entry in archive.entries() {
        let Some(name) = entry.name.strip_suffix(".npy") else { continue };
        found.push((name.to_owned(), array(name, &entry.contents(reading.scratch)?, reading)?));
    }
    match arrays::arrange(found, reading) {
        (Writer::Chainer, root) => reading.finish("chainer-npz", root),
        (Writer::TensorFlow, root) => reading.finish("tensorpack-npz", root),
        (Writer::Unknown, root) => reading.finish("npz", root),
    }
}

pub(super) fn read_single(file: &Region, reading: &mut Reading) -> Result<Value> {
    let root = array("tensor", file, reading)?;
    reading.finish("npz", root)
}

fn array(name: &str, file: &Region, reading: &mut Reading) -> Result<Value> {
    let what = format!("array `{name}`");
    let invalid = || corrupt(format!("{what} has an invalid header"));
    let (prefix, len) = match file.slice(0, 12, &what)?.head(12)?[6..] {
        [1, _, a, b, ..] => (10, u64::from(u16::from_le_bytes([a, b]))),
        [2 | 3, _, a, b, c, d] => (12, u64::from(u32::from_le_bytes([a, b, c, d]))),
        _ => return Err(invalid()),
    };
    within(len, 10_000, "the size in bytes of an npy header")?;
    let text = file.slice(0, prefix + len, &what)?.structure()?;
    let Some((code, fortran, shape)) = describe(&text[prefix as usize..]) else {
        let is_record = text.windows(10).any(|word| word == b"'descr': [");
        return if is_record { Ok(Value::Opaque(Opaque::Custom)) } else { Err(invalid()) };
    };
    let data = file.after(prefix + len);
    match (arrays::view(&code, shape.clone()), code.trim_start_matches(['<', '>', '|', '='])) {
        (Some(view), _) => {
            let region = data.slice(0, view.len(), &what)?;
            check_end(&data.after(view.len()), reading)?;
            reading.array(name, region, if fortran { view.column_major() } else { view })
        }
        // An array of objects is a pickle. Chainer writes None for a parameter that has no shape yet.
        (None, "O") => Ok(match Converter::new(&Pickle::parse(&data)?, reading, TorchFile::default()).root()? {
            Value::Null => Value::Opaque(Opaque::Uninitialized),
            other => other,
        }),
        (None, kind) if kind.starts_with(['U', 'S', 'M', 'm']) => Ok(Value::Text(format!("<{code} array>").into())),
        (None, _) => Ok(Value::Opaque(Opaque::Custom)),
    }
}

/// The type code, Fortran flag and shape of a header such as `{'descr': '<f4', 'fortran_order': False, 'shape': (2,)}`.
fn describe(header: &[u8]) -> Option<(String, bool, Vec<u64>)> {
    let header = str::from_utf8(header).ok()?.replace('"', "'");
    let field =
        |name: &str| Some(header.split_once(&format!("'{name}'"))?.1.trim_start().strip_prefix(':')?.trim_start());
    let code = field("descr")?.strip_prefix('\'')?.split_once('\'')?.0;
    let fortran = [("True", true), ("False", false)]
        .into_iter()
        .find(|(word, _)| field("fortran_order").is_some_and(|value| value.starts_with(word)))?
        .1;
    let sizes =
        field("shape")?.strip_prefix('(')?.split_once(')')?.0.split(',').map(str::trim).filter(|size| !size.is_empty());
    Some((code.into(), fortran, sizes.map(|size| size.trim_end_matches('L').parse().ok()).collect::<Option<_>>()?))
}
