//! What the flat array formats share: numpy's type codes, and sorting a list of named arrays into weights,
//! optimizer state and counters by the conventions of the framework that wrote it.

use std::collections::HashSet;
use std::io;

use indexmap::IndexMap;

use super::Region;
use super::reading::Reading;
use crate::tensor::{Dtype, Mark, Value, View, widened};

pub(super) type Arrays = Vec<(String, Value)>;

/// A row-major view for a type code such as `<f4`, unless the type is not numeric.
pub(super) fn view(code: &str, shape: Vec<u64>) -> Option<View> {
    let dtype = Dtype::find(|dtype| dtype.numpy() == Some(code.trim_start_matches(['<', '>', '|', '='])))?;
    Some(View { swap: code.starts_with('>') && dtype.size() > 1, ..View::new(0, dtype, shape) })
}

/// The plain value of a view's first element.
pub(super) fn scalar(view: &View, storage: &Region) -> io::Result<Value> {
    let bytes = view.read(storage, 0..1)?;
    let number = widened(view.dtype, &bytes)[0];
    Ok(match view.dtype {
        Dtype::Bool => Value::Bool(number != 0.0),
        Dtype::I64 => Value::Int(bytemuck::pod_read_unaligned(&bytes)),
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::U8 | Dtype::U16 | Dtype::U32 => Value::Int(number as i64),
        Dtype::U64 if number < 9e15 => Value::Int(number as i64),
        dtype if dtype.numbers() > 1 => Value::Text(format!("<{dtype}>").into()),
        _ => Value::Float(number),
    })
}

#[derive(PartialEq)]
pub(super) enum Writer {
    Chainer,
    TensorFlow,
    Unknown,
}

pub(super) fn arrange(arrays: Arrays, reading: &mut Reading) -> (Writer, Value) {
    let any = |test: fn(&str) -> bool| arrays.iter().any(|(name, _)| test(name));
    if any(|name| name.starts_with("updater/model:")) {
        (Writer::Chainer, chainer_snapshot(arrays, reading))
    } else if any(|name| name.starts_with("model:")) && any(|name| name.starts_with("optimizer:")) {
        // An updater saved without its trainer.
        (
            Writer::Chainer,
            chainer_snapshot(
                arrays.into_iter().map(|(name, value)| (format!("updater/{name}"), value)).collect(),
                reading,
            ),
        )
    } else if any(|name| name == "t") && any(|name| name == "epoch") && any(|name| name.ends_with("/t")) {
        arrays.iter().for_each(|(_, value)| reading.mark(value, Mark::TrainingState));
        (Writer::Chainer, Value::mapping([("optimizer", Value::mapping(arrays))]))
    } else if any(|name| name.ends_with(":0") || name.starts_with("model_weights/") || name.contains("/vars/")) {
        (Writer::TensorFlow, tensorflow(arrays, reading))
    } else if any(|name| matches!(name.rsplit('/').next(), Some("W" | "avg_mean"))) {
        (Writer::Chainer, Value::mapping(arrays))
    } else {
        (Writer::Unknown, Value::mapping(arrays))
    }
}

fn chainer_snapshot(arrays: Arrays, reading: &mut Reading) -> Value {
    let mut groups = IndexMap::<String, Arrays>::new();
    let mut counters = Arrays::new();
    let has_main = arrays.iter().any(|(name, _)| name.starts_with("updater/model:main/"));
    for (name, value) in arrays {
        let (group, rest) = match name.strip_prefix("updater/").map(|rest| rest.split_once('/')) {
            Some(Some((part, rest))) => match part.strip_prefix("model:").filter(|_| !has_main) {
                Some(model) => ("updater/model".into(), format!("{model}/{rest}")),
                None if part.starts_with("iterator:") => ("loops".into(), name.clone()),
                None => (format!("updater/{part}"), rest.into()),
            },
            _ => ("loops".into(), name.clone()),
        };
        if name.starts_with("updater/optimizer:") || name.starts_with("updater/iterator:") {
            reading.mark(&value, Mark::TrainingState);
        }
        match name.as_str() {
            "updater/iteration" => counters.push(("iteration".into(), value.clone())),
            "updater/iterator:main/epoch" => counters.push(("epoch".into(), value.clone())),
            _ => {}
        }
        groups.entry(group).or_default().push((rest, value));
    }
    reading.found.weights_key = Some(if has_main { "updater/model:main" } else { "updater/model" }.into());
    Value::mapping(groups.into_iter().map(|(key, arrays)| (key, Value::mapping(arrays))).chain(counters))
}

const TF1_SLOTS: [&str; 17] = [
    "Adam",
    "AdamW",
    "Adamax",
    "Nadam",
    "Momentum",
    "RMSProp",
    "RMSprop",
    "Adagrad",
    "Adadelta",
    "AccumGrad",
    "Ftrl",
    "ProximalAdagrad",
    "SGD",
    "adam_m",
    "adam_v",
    "beta1_power",
    "beta2_power",
];

fn is_count(value: &Value) -> bool {
    value.view().is_some_and(|view| view.numel() == 1 && !view.dtype.is_float())
}

/// Splits TensorFlow variables into `variables`, `optimizer` and the counters.
pub(super) fn tensorflow(arrays: Arrays, reading: &mut Reading) -> Value {
    // A slot's key spells the path of its optimizer, whatever the user called that.
    let slots = arrays.iter().filter_map(|(name, _)| name.split_once("/.OPTIMIZER_SLOT/"));
    let paths = slots.filter_map(|(_, slot)| slot.split("/.ATTRIBUTES").next()?.rsplit_once('/')).map(|(path, _)| path);
    let keras = arrays.iter().filter_map(|(name, _)| name.split_once("/_iterations/.ATTRIBUTES")).map(|(path, _)| path);
    // In Keras 3's HDF5, an optimizer's first variable counts its steps.
    let counted =
        arrays.iter().filter(|(_, value)| is_count(value)).filter_map(|(name, _)| name.strip_suffix("/vars/0"));
    let counted = counted.filter(|path| path.contains("optimizer"));
    let optimizers: HashSet<String> = paths.chain(keras).chain(counted).map(String::from).collect();
    let mut variables = Arrays::new();
    let mut optimizer = Arrays::new();
    let mut plain = Arrays::new();
    for (key, value) in arrays {
        let object_based = key.strip_suffix("/.ATTRIBUTES/VARIABLE_VALUE");
        let name = object_based.or(key.strip_suffix(":0")).unwrap_or(&key);
        let segments: Vec<&str> = name.split('/').collect();
        let leaf = segments[segments.len() - 1];
        let is_counter = is_count(&value)
            && (matches!(leaf, "global_step" | "save_counter") || matches!(name, "step" | "epoch" | "iteration"));
        let is_slot = |segment: &&str| {
            object_based.is_none()
                && TF1_SLOTS.contains(&segment.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_'))
        };
        // Keras 3 may file a model's own variables under the optimizer that trains them.
        let is_trained = segments.contains(&"_trainable_variables");
        let in_optimizer = name.starts_with("optimizer_weights/")
            || name.match_indices('/').any(|(end, _)| optimizers.contains(&name[..end]));
        let is_state = name.contains("/.OPTIMIZER_SLOT/")
            || name.contains("keras_api/metrics/")
            || (name.starts_with("metrics/") && name.contains("/vars/"))
            || leaf == "_state_var"
            || is_slot(&leaf)
            || (in_optimizer && !is_trained);
        // A scope's name alone sets a variable aside, but does not prove that it is no weight.
        let scopes = &segments[..segments.len() - 1];
        let seems_state = scopes.iter().any(|scope| is_slot(scope) || (scope.contains("optimizer") && !is_trained));
        if is_state {
            reading.mark(&value, Mark::TrainingState);
        }
        match () {
            _ if is_counter && leaf != "save_counter" => plain.push((leaf.into(), value)),
            _ if value.tensors() == 0 => {}
            _ if is_state || seems_state || is_counter => optimizer.push((name.into(), value)),
            _ => variables.push((name.into(), value)),
        }
    }
    reading.found.weights_key = (!variables.is_empty()).then(|| "variables".into());
    let groups = [("variables".into(), Value::mapping(variables)), ("optimizer".into(), Value::mapping(optimizer))];
    Value::mapping(groups.into_iter().filter(|(_, group)| group.tensors() > 0).chain(plain))
}
