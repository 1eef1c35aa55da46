//! Writes an uncompressed npz.

use super::zip::ZipLayout;
use super::{Contents, Segment, WriteError};

/// `numpy.array(None)`, pickled: how Chainer saves a parameter that is not initialized.
const NONE: &[u8] = b"\x80\x02cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01)\
cnumpy\ndtype\nX\x02\0\0\0O8\x89\x88\x87R(K\x03X\x01\0\0\0|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK?tb\x89]Natb.";

pub fn lay_out(contents: &Contents) -> Result<Vec<Segment>, WriteError> {
    let mut zip = ZipLayout::default();
    for (name, index) in &contents.names {
        let tensor = &contents.tensors[*index];
        let refuse = |what: String| WriteError { name: name.clone(), what, format: "npz" };
        let code =
            tensor.dtype.numpy().ok_or_else(|| refuse(format!("{} ({})", tensor.dtype, tensor.dtype.torch())))?;
        if name.contains('\0') {
            return Err(refuse("a name with a NUL character".into()));
        }
        let order = if tensor.dtype.size() == 1 { '|' } else { '<' };
        zip.add(&format!("{name}.npy"), &header(&format!("{order}{code}"), &tensor.shape), Some((*index, tensor)));
    }
    for name in &contents.uninitialized {
        zip.add(&format!("{name}.npy"), &[&header("|O", &[]), NONE].concat(), None);
    }
    Ok(zip.finish())
}

fn header(code: &str, shape: &[u64]) -> Vec<u8> {
    let shape: String = shape.iter().map(|size| format!("{size}, ")).collect();
    let mut text = format!("{{'descr': '{code}', 'fortran_order': False, 'shape': ({shape}), }}").into_bytes();
    text.resize((text.len() + 11).next_multiple_of(64) - 11, b' ');
    text.push(b'\n');
    [b"\x93NUMPY\x01\x00".as_slice(), &(text.len() as u16).to_le_bytes(), &text].concat()
}
