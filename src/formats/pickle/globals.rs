//! Which of a pickle's globals only build plain data. Any other would run code in a real unpickler.

use std::collections::BTreeSet;

use super::{Node, Pickle};
use crate::tensor::Dtype;

const MAX_LISTED: usize = 200;

impl Pickle {
    pub fn globals(&self) -> impl Iterator<Item = &str> {
        self.nodes.iter().filter_map(|node| if let Node::Global(name) = node { Some(&**name) } else { None })
    }

    /// Lists the globals outside plain data, whether or not their results are used.
    pub fn note_globals(&self, listed: &mut BTreeSet<String>) {
        for name in self.globals().filter(|name| !is_plain_data(name)) {
            listed.extend((listed.len() < MAX_LISTED).then(|| name.into()));
        }
    }
}

/// One spelling for the names that moved between Python 2 and 3, and between numpy 1 and 2.
pub fn canonical(module: &str, name: &str) -> String {
    match module {
        "__builtin__" => format!("builtins.{name}"),
        "copy_reg" => format!("copyreg.{name}"),
        "numpy._core.multiarray" | "numpy._core.numeric" => format!("{}.{name}", module.replace("_core", "core")),
        _ => format!("{module}.{name}"),
    }
}

fn is_plain_data(global: &str) -> bool {
    let (module, name) = global.rsplit_once('.').unwrap_or_default();
    let among = |names: &str| names.split(' ').any(|known| known == name);
    match module {
        "builtins" => among(
            "set frozenset dict list tuple bytearray bytes str unicode int long float bool complex slice range object",
        ),
        "collections" => among("OrderedDict defaultdict Counter deque"),
        "copyreg" => among("_reconstructor __newobj__"),
        "_codecs" => name == "encode",
        "numpy" => among("ndarray dtype"),
        "numpy.core.multiarray" => among("_reconstruct scalar"),
        "numpy.core.numeric" => name == "_frombuffer",
        "torch._utils" | "torch._tensor" | "torch.tensor" => name.starts_with("_rebuild_"),
        "torch.nn.parameter" => among("Parameter Buffer"),
        "torch.serialization" => name == "_get_layout",
        "torch.storage" => among("UntypedStorage TypedStorage _UntypedStorage"),
        "torch" | "torch.cuda" => {
            let typed = |suffix| {
                name.strip_suffix(suffix)
                    .is_some_and(|class| Dtype::find(|d| d.torch_storage() == Some(class)).is_some())
            };
            typed("Storage")
                || typed("Tensor")
                || Dtype::find(|dtype| dtype.torch() == name).is_some()
                || among("Size device Tensor UntypedStorage qint8 quint8 qint32 quint4x2 quint2x4")
                || among("QInt8Storage QUInt8Storage QInt32Storage QUInt4x2Storage QUInt2x4Storage")
                || among(
                    "per_tensor_affine per_tensor_symmetric per_channel_affine per_channel_symmetric per_channel_affine_float_qparams",
                )
        }
        _ => false,
    }
}
