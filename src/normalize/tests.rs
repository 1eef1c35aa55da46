//! The promise of this module, as a seeded property.

use std::collections::HashSet;

use proptest::prelude::*;

use super::{Flattened, NormalizeError, select, under_key};
use crate::formats::Checkpoint;
use crate::tensor::{Dtype, Group, Kind, Mark, Value, View};
use crate::testing::seeded;

/// Wrappers, the names of training state, names that only resemble those, and plain ones.
const KEYS: [&str; 20] = [
    "model",
    "state_dict",
    "module",
    "net",
    "optimizer",
    "optimizer_states",
    "opt",
    "callbacks",
    "loops",
    "amp",
    "lr_scheduler",
    "scaler",
    "rng",
    "metrics",
    "upscaler",
    "ema",
    "critic",
    "state",
    "weight",
    "log_alpha",
];

/// A checkpoint's shape. The generator knows which of its tensors are training state; the rules must find out.
#[derive(Debug, Clone)]
enum Shape {
    Tensor(Vec<u64>),
    ScalarParameter,
    /// An optimizer, and whatever else was put in its state dict.
    Optimizer(Vec<(&'static str, Shape)>),
    Group(Kind, Vec<(&'static str, Shape)>),
}

fn shapes() -> impl Strategy<Value = Shape> {
    let leaf = prop_oneof![prop::collection::vec(2..4u64, 1..3).prop_map(Shape::Tensor), Just(Shape::ScalarParameter)];
    leaf.prop_recursive(4, 40, 4, |inner| {
        let entries = |size| prop::collection::btree_map(prop::sample::select(&KEYS[..]), inner.clone(), size);
        let kinds = prop::sample::select(vec![Kind::Mapping, Kind::Mapping, Kind::List, Kind::Object("a.B".into())]);
        prop_oneof![
            3 => (kinds, entries(1..5)).prop_map(|(kind, entries)| Shape::Group(kind, Vec::from_iter(entries))),
            1 => entries(0..2).prop_map(|extra| Shape::Optimizer(extra.into_iter().filter(|it| it.0 != "state").collect())),
        ]
    })
}

#[derive(Default)]
struct Builder {
    checkpoint: Checkpoint,
    storages: u32,
    state: HashSet<u32>,
}

impl Builder {
    fn tensor(&mut self, shape: Vec<u64>) -> Value {
        self.storages += 1;
        View::new(self.storages, Dtype::F32, shape).into()
    }

    fn build(&mut self, shape: &Shape) -> Value {
        match shape {
            Shape::Tensor(shape) => self.tensor(shape.clone()),
            Shape::ScalarParameter => {
                let parameter = self.tensor(Vec::new());
                self.checkpoint.marks.insert(parameter.layout().unwrap().clone(), Mark::Parameter);
                parameter
            }
            Shape::Optimizer(extra) => {
                let slots = Value::mapping([("0", Value::mapping([("exp_avg", self.tensor(vec![2]))]))]);
                self.state.insert(self.storages);
                let extra: Vec<_> = extra.iter().map(|(key, shape)| (*key, self.build(shape))).collect();
                Value::mapping([("state", slots), ("param_groups", Value::Null)].into_iter().chain(extra))
            }
            Shape::Group(kind, entries) => {
                let entries = entries.iter().map(|(key, shape)| ((*key).into(), self.build(shape))).collect();
                Group::new(kind.clone(), entries).into()
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn every_tensor_is_served_or_training_state_or_named_in_a_warning(
        shape in shapes(),
        key in prop::option::weighted(0.2, prop::sample::select(&KEYS[..])),
    ) {
        let mut builder = Builder::default();
        builder.checkpoint.root = super::as_group(builder.build(&shape));
        let flat = Flattened::of(&builder.checkpoint.root).unwrap();
        let selection = match select(&builder.checkpoint, &flat, key) {
            Err(NormalizeError::NoWeights(_) | NormalizeError::UnknownKey { .. }) => return Ok(()),
            selection => selection.unwrap(),
        };
        let quoted = selection.warnings.iter().flat_map(|warning| warning.message.split('`').skip(1).step_by(2));
        let named: Vec<&str> = quoted.filter(|name| *name != "key").collect();
        let mut needed = HashSet::<&&str>::new();
        for (index, (path, value)) in flat.leaves.iter().enumerate() {
            let is_served = selection.members.iter().any(|(member, _)| *member == index);
            let is_state = builder.state.contains(&value.view().unwrap().storage);
            let name = named.iter().find(|name| under_key(path, name).is_some());
            prop_assert!(is_served || is_state || name.is_some(), "{path:?} is dropped without a word");
            prop_assert!(!(is_served && name.is_some()), "{path:?} is served, and said to be left out");
            prop_assert!(!(is_served && is_state) || key.is_some(), "{path:?} is an optimizer's, and is served");
            needed.extend(name.filter(|_| !is_state));
        }
        prop_assert_eq!(needed.len(), named.len(), "training state alone earns no warning");
    }
}
