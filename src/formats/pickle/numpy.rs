//! Pickled numpy arrays and scalars. Their data lies inside the pickle, and stays there where it can.

use std::io::BufReader;

use super::Converter;
use super::graph::{Data, Item, Node};
use super::text::Latin1;
use crate::formats::error::{Result, corrupt};
use crate::formats::{Region, arrays};
use crate::tensor::{Dtype, Opaque, Value, View};

impl Converter<'_, '_> {
    /// The value of a call, if it is one of numpy's.
    pub fn numpy(&mut self, function: &str, arguments: &[Item], state: Item) -> Result<Option<Value>> {
        let pickle = self.pickle;
        let invalid = || corrupt("it holds an invalid numpy array");
        // JAX wraps the call that builds an array on the host, with its arguments and its state.
        let (function, arguments, state) = match (function, arguments) {
            ("jax._src.array._reconstruct_array", &[inner, arguments, state, ..]) => {
                (pickle.global(inner).ok_or_else(invalid)?, pickle.list(arguments).unwrap_or_default(), state)
            }
            _ => (function, arguments, state),
        };
        let (shape, dtype, fortran, data) = match (function, arguments, pickle.list(state).unwrap_or_default()) {
            (
                "numpy.core.multiarray._reconstruct",
                _,
                &[_, shape, dtype, fortran, data] | &[shape, dtype, fortran, data],
            ) => (pickle.sizes(shape), dtype, fortran.is_true(), data),
            // A masked array or another subclass with a state of its own.
            ("numpy.core.multiarray._reconstruct", ..) => return Ok(Some(Value::Opaque(Opaque::Custom))),
            ("numpy.core.numeric._frombuffer", &[data, dtype, shape, order], _) => {
                (pickle.sizes(shape), dtype, pickle.text(order).is_some_and(|order| order == "F"), data)
            }
            ("numpy.core.numeric._frombuffer", &[data, dtype, shape, _, axes], _) => {
                let (shape, axes) = pickle.sizes(shape).zip(pickle.sizes(axes)).ok_or_else(invalid)?;
                return self.permuted(data, dtype, shape, &axes).map(Some);
            }
            ("numpy.core.multiarray.scalar", &[dtype, data], _) => (Some(Vec::new()), dtype, false, data),
            _ => return Ok(None),
        };
        let shape = shape.ok_or_else(invalid)?;
        let code = self.type_code(dtype).ok_or_else(invalid)?;
        let Some(view) = self.view(&code, shape.clone()) else {
            return Ok(Some(match pickle.list(data) {
                Some(&[only]) if shape.is_empty() => self.value(only)?,
                _ if code[1..].starts_with(['O', 'U', 'S', 'M', 'm']) && !code.contains('.') => {
                    Value::Text(format!("<{code} array>").into())
                }
                _ => Value::Opaque(Opaque::Custom),
            }));
        };
        let region = self.bytes(data)?;
        if function.ends_with("scalar") {
            return Ok(Some(arrays::scalar(&view, &region).map_err(|_| invalid())?));
        }
        self.reading.array("numpy array", region, if fortran { view.column_major() } else { view }).map(Some)
    }

    /// An array that is contiguous in some order of its axes, as newer numpy writes under protocol 5.
    fn permuted(&mut self, data: Item, dtype: Item, stored: Vec<u64>, axes: &[u64]) -> Result<Value> {
        let mut sorted = axes.to_vec();
        sorted.sort_unstable();
        if !sorted.into_iter().eq(0..stored.len() as u64) {
            return Err(corrupt("it holds a numpy array with invalid axes"));
        }
        let reorder = |values: &[u64]| axes.iter().map(|&axis| values[axis as usize]).collect();
        let Some(view) = self.type_code(dtype).and_then(|code| self.view(&code, reorder(&stored))) else {
            return Ok(Value::Opaque(Opaque::Custom));
        };
        let region = self.bytes(data)?;
        self.reading.array("numpy array", region, view.strided(reorder(&View::row_major(&stored))))
    }

    fn view(&self, code: &str, shape: Vec<u64>) -> Option<View> {
        if code == "<ml_dtypes.bfloat16" {
            return Some(View::new(0, Dtype::BF16, shape));
        }
        let view = arrays::view(code, shape)?;
        Some(if self.paddle && view.dtype == Dtype::U16 { View { dtype: Dtype::BF16, ..view } } else { view })
    }

    /// A dtype's code with its byte order, such as `<f4`.
    fn type_code(&self, dtype: Item) -> Option<String> {
        let call = self.pickle.call(dtype)?;
        let ("numpy.dtype", [code, ..]) = self.pickle.callee(call) else { return None };
        let order = self.pickle.list(call.state).and_then(|state| self.pickle.text(*state.get(1)?));
        let order = if order.is_some_and(|order| order == ">") { '>' } else { '<' };
        Some(format!(
            "{order}{}",
            self.pickle.text(*code).or(self.pickle.global(*code).map(Into::into)).unwrap_or("V".into())
        ))
    }

    /// The contents of a bytes object, however the protocol spells one.
    pub fn bytes(&mut self, mut item: Item) -> Result<Region> {
        let pickle = self.pickle;
        let scratch = self.reading.scratch;
        let what = "an array's data";
        if let Some(("builtins.bytearray", &[inner])) = pickle.call(item).map(|call| pickle.callee(call)) {
            item = inner;
        }
        match (pickle.node(item), pickle.call(item).map(|call| pickle.callee(call))) {
            (Some(Node::Bytes(Data::Spooled(region)) | Node::OldString(Data::Spooled(region))), _) => {
                Ok(region.clone())
            }
            (Some(Node::Bytes(Data::Inline(bytes)) | Node::OldString(Data::Inline(bytes))), _) => {
                scratch.keep(&**bytes, what)
            }
            (_, Some(("builtins.bytes" | "builtins.bytearray", []))) => scratch.reserve(0),
            (_, Some(("_codecs.encode", &[text, encoding])))
                if pickle.text(encoding).is_some_and(|encoding| matches!(&*encoding, "latin1" | "latin-1")) =>
            {
                match pickle.node(text) {
                    Some(Node::Text(Data::Inline(text))) => scratch.keep(Latin1::new(&**text), what),
                    Some(Node::Text(Data::Spooled(text))) => {
                        scratch.keep(Latin1::new(BufReader::new(text.reader())), what)
                    }
                    _ => Err(corrupt("an array's data is not text")),
                }
            }
            _ => Err(corrupt("an array's data is not bytes")),
        }
    }
}
