//! What a conversion makes, and from what. A plan follows from names, shapes, statistics and configurations alone, so
//! a refusal comes before any data moves, and every worker arrives at the same plan.

use std::collections::HashMap;
use std::ops::Range;

use indexmap::IndexMap;
use serde::Serialize;

use super::{Conversion, ConvertError, Kernel, Kind, Lora, average, cast, merge, quantize};
use crate::records::{Digest, KeptTensor, Operation, Warning};
use crate::tensor::{Dtype, View};

/// A `config.json` or an `adapter_config.json`.
pub type Config = serde_json::Map<String, serde_json::Value>;

/// A source of a conversion.
pub struct Model<'a> {
    pub tensors: IndexMap<&'a str, Named<'a>>,
    pub config: Option<&'a Config>,
    pub adapter_config: Option<&'a Config>,
}

/// One name of a source's tensor.
#[derive(Clone, Copy)]
pub struct Named<'a> {
    pub name: &'a str,
    /// Tied names have the same.
    pub input: Input,
    pub shape: &'a [u64],
    /// Whether it has no NaN and no infinity.
    pub is_finite: bool,
    /// The largest finite magnitude.
    pub peak: f64,
    pub crc32: u32,
    /// What the conversion's `dtype` does to it.
    pub cast: Option<Conversion>,
}

/// A tensor of one of the sources.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct Input {
    pub source: usize,
    pub tensor: u32,
    pub dtype: Dtype,
}

#[derive(Debug, Clone, Serialize)]
pub enum Method {
    Copy,
    /// These bytes, from no input.
    Constant(Vec<u8>),
    Run(Kernel),
    /// A kernel that is made once the adapter's tensors have been read.
    Merge(Lora),
}

/// How some new tensors are made from inputs that have one shape. A task is a run of works.
#[derive(Debug, Clone, Serialize)]
pub struct Work {
    pub method: Method,
    pub inputs: Vec<Input>,
    /// Among the plan's tensors.
    pub outputs: Range<usize>,
}

pub struct Plan {
    /// The kernel that does most of it.
    pub kind: Kind,
    pub works: Vec<Work>,
    /// Each fills the storage that has its index.
    pub tensors: Vec<View>,
    /// The new weights, each with its tensor.
    pub names: Vec<(String, usize)>,
    /// What the report lists as converted, each with its work.
    pub converted: Vec<(String, usize)>,
    pub kept: Vec<KeptTensor>,
    pub warnings: Vec<Warning>,
    /// Fields to set in `config.json`. A null removes one.
    pub config: Config,
    /// Works by the digest of their method and inputs, so that tied names stay tied.
    known: HashMap<Digest, usize>,
}

impl Named<'_> {
    /// The type that it has after the conversion's cast.
    pub fn target(&self) -> Dtype {
        self.cast.map_or(self.input.dtype, |cast| cast.to)
    }
}

impl Model<'_> {
    pub fn setting(&self, key: &str) -> &serde_json::Value {
        self.config.and_then(|config| config.get(key)).unwrap_or(&serde_json::Value::Null)
    }
}

impl Plan {
    /// Casts a model's tensors as each says.
    pub fn of_cast(model: &Model) -> Self {
        let mut plan = Self::new(Kind::Cast);
        for tensor in model.tensors.values() {
            let work = plan.carry(tensor.name, tensor);
            plan.converted.extend(tensor.cast.map(|_| (tensor.name.into(), work)));
        }
        plan
    }

    /// There must be as many models as [`Operation::check`] allows, after a merge's base.
    pub fn of(operation: &Operation, models: &[Model]) -> Result<Self, ConvertError> {
        match operation {
            Operation::Quantize(quantization) => quantize::plan(quantization, &models[0]),
            Operation::MergeLora {} => merge::plan(&models[0], &models[1]),
            Operation::Average { weights } => average::plan(weights, models),
        }
    }

    pub(super) fn new(kind: Kind) -> Self {
        Self {
            kind,
            works: Vec::new(),
            tensors: Vec::new(),
            names: Vec::new(),
            converted: Vec::new(),
            kept: Vec::new(),
            warnings: Vec::new(),
            config: Config::new(),
            known: HashMap::new(),
        }
    }

    /// Adds a work, with the name, type and shape of each tensor that it makes, and returns its index.
    pub(super) fn add(&mut self, method: Method, inputs: Vec<Input>, outputs: &[(&str, Dtype, &[u64])]) -> usize {
        let first = self.tensors.len();
        for &(name, dtype, shape) in outputs {
            self.names.push((name.into(), self.tensors.len()));
            self.tensors.push(View::new(self.tensors.len() as u32, dtype, shape.to_vec()));
        }
        self.works.push(Work { method, inputs, outputs: first..self.tensors.len() });
        self.works.len() - 1
    }

    /// The same for one tensor. If the same work already makes one, that gets another name.
    pub(super) fn add_once(&mut self, method: Method, inputs: Vec<Input>, output: (&str, Dtype, &[u64])) -> usize {
        let key = Digest::of_json(&(&method, &inputs));
        if let Some(&work) = self.known.get(&key) {
            self.names.push((output.0.into(), self.works[work].outputs.start));
            return work;
        }
        self.known.insert(key, self.works.len());
        self.add(method, inputs, &[output])
    }

    /// Takes a tensor over as it is, or cast.
    pub(super) fn carry(&mut self, name: &str, tensor: &Named) -> usize {
        let caster = |conversion| Method::Run(Kernel::Cast(cast::Caster { from: tensor.input.dtype, conversion }));
        let method = tensor.cast.map_or(Method::Copy, caster);
        self.add_once(method, vec![tensor.input], (name, tensor.target(), tensor.shape))
    }

    pub(super) fn warn(&mut self, code: &str, message: impl Into<String>) {
        self.warnings.push(Warning::new(code, message));
    }
}

#[cfg(test)]
impl<'a> Model<'a> {
    /// Of finite f32 tensors that are not tied.
    pub(super) fn of(source: usize, tensors: &[(&'a str, &'a [u64])], config: Option<&'a Config>) -> Self {
        let named = |(tensor, &(name, shape)): (u32, &(&'a str, &'a [u64]))| {
            let input = Input { source, tensor, dtype: Dtype::F32 };
            (name, Named { name, input, shape, is_finite: true, peak: 1.0, crc32: tensor, cast: None })
        };
        Self { tensors: (0..).zip(tensors).map(named).collect(), config, adapter_config: config }
    }
}
