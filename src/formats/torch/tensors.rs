//! The calls with which PyTorch rebuilds tensors, read as descriptions.

use super::legacy;
use super::sharded::is_shard;
use crate::formats::error::{Result, corrupt};
use crate::formats::pickle::{Converter, Item, Node, Pickle};
use crate::tensor::{Dtype, Mark, Opaque, Value, View};

/// The persistent id of a storage.
pub(super) struct StorageId {
    pub key: String,
    /// Absent for untyped and quantized storages.
    dtype: Option<Dtype>,
    pub width: u64,
    pub count: u64,
    device: String,
    /// Where a legacy storage view starts in its root storage, in elements.
    start: u64,
}

impl StorageId {
    pub fn key(pickle: &Pickle, item: Item) -> Option<String> {
        pickle.text(item).map(Into::into).or(item.size().map(|number| number.to_string()))
    }

    /// Every storage that a pickle names, as often as it names it.
    pub fn all(pickle: &Pickle) -> impl Iterator<Item = Self> {
        pickle
            .nodes
            .iter()
            .filter_map(|node| if let Node::Persistent(id) = node { Self::parse(pickle, *id) } else { None })
    }

    pub fn parse(pickle: &Pickle, id: Item) -> Option<Self> {
        // Protocol 0 can only write an id as text: `('storage', <class 'torch.FloatStorage'>, '0', 'cpu', 4)`.
        if let Some(text) = pickle.text(id) {
            let fields: Vec<&str> = text.split(", ").map(|field| field.trim_matches(['(', ')', '\'', '>'])).collect();
            let (["storage", class, key, device, count] | ["storage", class, key, device, count, "None"]) = fields[..]
            else {
                return None;
            };
            return Self::new(class, key.into(), device, count.parse().ok()?, 0);
        }
        let &[_, class, key, device, count, ref rest @ ..] =
            pickle.list(id).filter(|_| pickle.is_tagged(id, "storage"))?
        else {
            return None;
        };
        let start = match rest.first().and_then(|&view| pickle.list(view)) {
            Some(view) => view.get(1)?.size()?,
            None => 0,
        };
        Self::new(
            pickle.global(class)?,
            Self::key(pickle, key)?,
            &pickle.text(device).unwrap_or_default(),
            count.size()?,
            start,
        )
    }

    fn new(class: &str, key: String, device: &str, count: u64, start: u64) -> Option<Self> {
        let class = class.rsplit('.').next()?.strip_suffix("Storage")?;
        let dtype = Dtype::find(|dtype| dtype.torch_storage() == Some(class));
        let width = match class {
            "QInt32" => 4,
            "Untyped" | "_Untyped" | "QInt8" | "QUInt8" | "QUInt4x2" | "QUInt2x4" => 1,
            _ => dtype?.size(),
        };
        Some(Self { key, dtype, width, count, device: format!("{device:.32}"), start })
    }
}

impl Pickle {
    /// The Python attributes of a tensor, if the call that builds it takes any.
    pub fn tensor_attributes(&self, function: &str, arguments: &[Item]) -> Option<Item> {
        let takes_state = function.ends_with("_with_state") || function.contains("._rebuild_from_type");
        arguments.last().copied().filter(|_| takes_state)
    }
}

impl Converter<'_, '_> {
    /// The value of a call, if it builds a tensor.
    pub fn torch_tensor(&mut self, function: &str, arguments: &[Item], state: Item) -> Result<Option<Value>> {
        let pickle = self.pickle;
        let opaque = |kind| Ok(Some(Value::Opaque(kind)));
        let name = match function.rsplit_once('.') {
            _ if is_shard(function) => return opaque(Opaque::Shard),
            Some(("torch._utils" | "torch._tensor" | "torch.tensor", name)) => name,
            Some(("torch.nn.parameter" | "torch.autograd.variable" | "torch.autograd", name)) => name,
            Some(("torch" | "torch.cuda", name)) if name.ends_with("Tensor") => "Tensor",
            _ => return Ok(None),
        };
        let attributes = pickle.tensor_attributes(function, arguments).map(|state| pickle.pairs(state));
        // bitsandbytes hangs the scales on the parameter that holds the codes.
        let has_scales =
            |name| attributes.iter().any(|pairs| pickle.lookup(pairs, name).is_some_and(|it| it != Item::None));
        self.spend(attributes.as_ref().map_or(0, Vec::len))?;
        if has_scales("quant_state") || has_scales("SCB") {
            return opaque(Opaque::Quantized);
        }
        let tensor = self.rebuilt(name, arguments, pickle.list(state).unwrap_or_default())?;
        let is_single = |tensor: &&Value| tensor.view().is_some_and(|view| view.numel() == 1);
        if let Some(parameter) =
            tensor.as_ref().filter(is_single).filter(|_| name == "Parameter" || name.starts_with("_rebuild_parameter"))
        {
            self.reading.mark(parameter, Mark::Parameter);
        }
        Ok(tensor)
    }

    fn rebuilt(&mut self, name: &str, arguments: &[Item], state: &[Item]) -> Result<Option<Value>> {
        let pickle = self.pickle;
        let opaque = |kind| Ok(Some(Value::Opaque(kind)));
        match (name, arguments) {
            ("_rebuild_tensor" | "_rebuild_tensor_v2", _) => self.dense(arguments, None, arguments.get(6)).map(Some),
            ("_rebuild_tensor_v3", _) => match arguments.get(6).and_then(|&dtype| pickle.dtype(dtype)) {
                Some(dtype) => self.dense(arguments, Some(dtype), arguments.get(7)).map(Some),
                None => opaque(Opaque::Custom),
            },
            ("Tensor", []) if state.len() == 4 => self.dense(state, None, None).map(Some),
            ("Parameter" | "Variable", _) if state.len() == 5 => self.wrapped(state[0]),
            (
                "Parameter"
                | "Buffer"
                | "Variable"
                | "_rebuild_parameter"
                | "_rebuild_parameter_with_state"
                | "_rebuild_device_tensor_from_cpu_tensor"
                | "_rebuild_device_tensor_from_numpy"
                | "_rebuild_xla_tensor"
                | "_rebuild_mlc_tensor",
                [data, rest @ ..],
            ) => {
                let tensor = self.wrapped(*data)?;
                let dtype = rest.first().and_then(|&dtype| pickle.global(dtype)?.strip_prefix("torch."));
                if dtype.is_some() {
                    self.device(rest.get(1).and_then(|&device| pickle.text(device)).unwrap_or_default().into());
                }
                match (tensor.as_ref().and_then(Value::view), dtype) {
                    // A bfloat16 device tensor was widened for numpy; PyTorch narrows it again on load.
                    (Some(view), Some("bfloat16")) if view.dtype == Dtype::F32 && !view.swap => {
                        self.upper_halves(view).map(Some)
                    }
                    (Some(view), Some(dtype)) if view.dtype.torch() != dtype => opaque(Opaque::Custom),
                    _ => Ok(tensor),
                }
            }
            ("_rebuild_from_type" | "_rebuild_from_type_v2", &[inner, class, arguments, ref rest @ ..]) => {
                match (pickle.global(inner), pickle.list(arguments)) {
                    _ if let Some(class) = pickle.global(class).filter(|class| is_shard(class)) => {
                        self.shard(class, arguments, rest.first().copied().unwrap_or(Item::None)).map(Some)
                    }
                    (Some(inner), Some(arguments)) if !inner.contains("from_type") => {
                        Ok(self.torch_tensor(inner, arguments, Item::None)?.or(Some(Value::Opaque(Opaque::Custom))))
                    }
                    _ => opaque(Opaque::Custom),
                }
            }
            ("_rebuild_wrapper_subclass", [class, ..]) if pickle.global(*class).is_some_and(is_shard) => {
                opaque(Opaque::Shard)
            }
            ("_rebuild_qtensor", _) => opaque(Opaque::Quantized),
            ("_rebuild_sparse_tensor" | "_rebuild_sparse_csr_tensor", _) => opaque(Opaque::Sparse),
            ("_rebuild_nested_tensor" | "_rebuild_njt", _) => opaque(Opaque::Nested),
            ("_rebuild_meta_tensor_no_storage" | "UninitializedParameter" | "UninitializedBuffer", _) => {
                opaque(Opaque::Meta)
            }
            _ => opaque(Opaque::Custom),
        }
    }

    /// The tensor inside a parameter, or the array inside a device tensor.
    fn wrapped(&mut self, data: Item) -> Result<Option<Value>> {
        let pickle = self.pickle;
        let array = pickle.call(data).map(|call| (pickle.callee(call), call.state));
        let array =
            array.map(|((function, arguments), state)| self.numpy(function, arguments, state)).transpose()?.flatten();
        Ok(Some(match array.map_or_else(|| self.value(data), Ok)? {
            tensor if tensor.is_leaf() => tensor,
            _ => Value::Opaque(Opaque::Custom),
        }))
    }

    fn upper_halves(&mut self, view: &View) -> Result<Value> {
        let strides = view.strides.clone().unwrap_or_else(|| View::row_major(&view.shape));
        let halves = View { offset: view.offset + 2, dtype: Dtype::BF16, ..view.clone() };
        self.reading.tensor(halves.strided(strides.iter().map(|stride| stride.saturating_mul(2)).collect()))
    }

    fn device(&mut self, device: String) {
        if !device.is_empty() && device.len() <= 32 && self.reading.found.devices.len() < 64 {
            self.reading.found.devices.insert(device);
        }
    }

    fn dense(&mut self, arguments: &[Item], dtype: Option<Dtype>, metadata: Option<&Item>) -> Result<Value> {
        let pickle = self.pickle;
        let invalid = || corrupt("a tensor has an invalid storage, offset, shape or strides");
        let &[storage, offset, shape, strides, ..] = arguments else { return Err(invalid()) };
        if storage == Item::None {
            // Before 0.4, an empty tensor had no storage.
            let nothing = self.reading.scratch.reserve(0)?;
            return self.reading.array("empty", nothing, View::new(0, Dtype::F32, vec![0]));
        }
        let (storage, id) = self.storage(storage)?;
        let (shape, strides) = pickle.sizes(shape).zip(pickle.sizes(strides)).ok_or_else(invalid)?;
        let dtype = dtype.or(id.dtype).filter(|_| shape.len() == strides.len()).ok_or_else(invalid)?;
        let offset = offset.size().ok_or_else(invalid)?.saturating_mul(dtype.size());
        let metadata = metadata.map(|&item| pickle.pairs(item)).unwrap_or_default();
        self.spend(metadata.len())?;
        let flag = |name| pickle.lookup(&metadata, name).is_some_and(Item::is_true);
        let view = View {
            offset: offset.saturating_add(id.start.saturating_mul(id.width)),
            swap: self.torch.big_endian && dtype.component().size() > 1,
            conj: flag("conj"),
            neg: flag("neg"),
            ..View::new(storage, dtype, shape)
        };
        let negatable = dtype.component().is_float() || dtype.is_signed_integer() || dtype == Dtype::U8;
        if view.neg && !negatable {
            return Ok(Value::Opaque(Opaque::Custom));
        }
        self.device(id.device);
        self.reading.tensor(view.strided(strides))
    }

    fn storage(&mut self, item: Item) -> Result<(u32, StorageId)> {
        let pickle = self.pickle;
        let parse = |pickle: &Pickle, item| match pickle.node(item) {
            Some(Node::Persistent(id)) => StorageId::parse(pickle, *id),
            _ => None,
        };
        let invalid = || corrupt("a tensor's storage is of an unknown kind");
        // `pickle.dump` of a tensor embeds its storage as a whole legacy file.
        if let Some(("torch.storage._load_from_bytes", &[data])) = pickle.call(item).map(|call| pickle.callee(call)) {
            let file = self.bytes(data)?;
            let (inner, storages) = legacy::locate(&file, self.reading)?;
            self.spend(inner.len as usize)?;
            let id = parse(&inner, inner.root).ok_or_else(invalid)?;
            return Ok((*storages.get(&id.key).ok_or_else(invalid)?, id));
        }
        let id = parse(pickle, item).ok_or_else(invalid)?;
        if let Some(&index) = self.torch.storages.get(&id.key) {
            return Ok((index, id));
        }
        let entry =
            self.torch.archive.as_ref().and_then(|(archive, folder)| archive.get(&format!("{folder}{}", id.key)));
        let entry = entry.ok_or_else(|| corrupt(format!("storage `{}` is missing", id.key)))?;
        let index = self.reading.storage(&entry.name, entry.unchecked(self.reading.scratch)?)?;
        self.reading.found.storages[index as usize].crc32 = entry.crc32;
        self.torch.storages.insert(id.key.clone(), index);
        Ok((index, id))
    }
}
