//! Writes a PyTorch state dict that opens with `weights_only=True` and `mmap=True`. Tied names share a storage.

use bytes::BufMut;
use serde_json::Value;

use super::zip::ZipLayout;
use super::{Contents, Described, Segment};
use crate::tensor::View;

pub fn lay_out(contents: &Contents) -> Vec<Segment> {
    let mut zip = ZipLayout::default();
    zip.add("archive/data.pkl", &state_dict(contents), None);
    zip.add("archive/byteorder", b"little", None);
    for (index, tensor) in contents.tensors.iter().enumerate() {
        zip.add(&format!("archive/data/{index}"), &[], Some((index, tensor)));
    }
    zip.add("archive/version", b"3\n", None);
    zip.finish()
}

fn state_dict(contents: &Contents) -> Vec<u8> {
    let mut pickler = Pickler(b"\x80\x02".to_vec());
    pickler.ordered_dict();
    for (name, index) in &contents.names {
        pickler.text(name);
        pickler.tensor(*index, &contents.tensors[*index]);
        pickler.raw(b"s");
    }
    if !contents.modules.is_empty() {
        pickler.raw(b"}");
        pickler.text("_metadata");
        pickler.ordered_dict();
        pickler.entries(&contents.modules);
        pickler.raw(b"sb");
    }
    pickler.raw(b".");
    pickler.0
}

struct Pickler(Vec<u8>);

impl Pickler {
    fn raw(&mut self, opcodes: &[u8]) {
        self.0.put_slice(opcodes);
    }

    fn global(&mut self, module: &str, name: &str) {
        self.raw(format!("c{module}\n{name}\n").as_bytes());
    }

    fn ordered_dict(&mut self) {
        self.global("collections", "OrderedDict");
        self.raw(b")R");
    }

    fn text(&mut self, text: &str) {
        self.raw(b"X");
        self.0.put_u32_le(text.len() as u32);
        self.raw(text.as_bytes());
    }

    fn int(&mut self, value: i64) {
        match i32::try_from(value) {
            Ok(small) => self.raw(&[b"J".as_slice(), &small.to_le_bytes()].concat()),
            Err(_) => self.raw(&[b"\x8a\x08".as_slice(), &value.to_le_bytes()].concat()),
        }
    }

    fn sizes(&mut self, sizes: &[u64]) {
        self.raw(b"(");
        sizes.iter().for_each(|&size| self.int(size as i64));
        self.raw(b"t");
    }

    fn tensor(&mut self, key: usize, tensor: &Described) {
        let class = tensor.dtype.torch_storage();
        self.global("torch._utils", if class.is_some() { "_rebuild_tensor_v2" } else { "_rebuild_tensor_v3" });
        self.raw(b"((");
        self.text("storage");
        match class {
            Some(class) => self.global("torch", &format!("{class}Storage")),
            None => self.global("torch.storage", "UntypedStorage"),
        }
        self.text(&key.to_string());
        self.text("cpu");
        self.int((tensor.len / class.map_or(1, |_| tensor.dtype.size())) as i64);
        self.raw(b"tQ");
        self.int(0);
        self.sizes(&tensor.shape);
        self.sizes(&View::row_major(&tensor.shape));
        self.raw(b"\x89");
        self.ordered_dict();
        if class.is_none() {
            self.global("torch", tensor.dtype.torch());
        }
        self.raw(b"tR");
    }

    fn entries(&mut self, entries: &serde_json::Map<String, Value>) {
        for (key, value) in entries {
            self.text(key);
            self.plain(value);
            self.raw(b"s");
        }
    }

    fn plain(&mut self, value: &Value) {
        match value {
            Value::Null => self.raw(b"N"),
            Value::Bool(value) => self.raw(if *value { b"\x88" } else { b"\x89" }),
            Value::Number(number) => match number.as_i64() {
                Some(value) => self.int(value),
                None => self.raw(&[b"G".as_slice(), &number.as_f64().unwrap_or_default().to_be_bytes()].concat()),
            },
            Value::String(text) => self.text(text),
            Value::Array(items) => {
                self.raw(b"](");
                items.iter().for_each(|item| self.plain(item));
                self.raw(b"e");
            }
            Value::Object(entries) => {
                self.raw(b"}");
                self.entries(entries);
            }
        }
    }
}
