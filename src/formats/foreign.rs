//! Formats that are known but not read, each with the way from it to one that is.

use super::zip::Archive;

#[derive(Debug, PartialEq)]
pub struct Foreign {
    pub what: &'static str,
    pub remedy: &'static str,
    pub code: &'static str,
    pub holds_weights: bool,
}

const fn model(what: &'static str, remedy: &'static str) -> Foreign {
    Foreign { what, remedy, code: "not_a_checkpoint", holds_weights: true }
}

const fn archive(what: &'static str, remedy: &'static str) -> Foreign {
    Foreign { code: "unsupported_format", ..model(what, remedy) }
}

const FROM_SOURCE: &str = "publish the checkpoint that it was exported from, and send this file beside it to keep it";

static TFLITE: Foreign = model("a TensorFlow Lite model", FROM_SOURCE);
static ONNX: Foreign = model("an ONNX model", FROM_SOURCE);
static FLAX: Foreign = model(
    "a Flax msgpack checkpoint",
    "convert it with `pickle.dump(flax.serialization.msgpack_restore(open(path, 'rb').read()), open('model.pkl', 'wb'))`, and publish that",
);
static ORBAX: Foreign = model(
    "a file of an Orbax checkpoint",
    "convert its folder with `pickle.dump(orbax.checkpoint.StandardCheckpointer().restore(folder), open('model.pkl', 'wb'))`, and publish that",
);
static PT2: Foreign = archive(
    "a `.pt2` archive of `torch.export` that is from before PyTorch 2.9, or is not one program with plain tensors",
    "save its weights with `torch.save(torch.export.load(path).state_dict, 'model.pt')`",
);
static NEMO: Foreign = archive(
    "a NeMo `.nemo` archive",
    "unpack it with `tar -xf`, and publish `model_weights.ckpt` with `model_config.yaml` beside it",
);
static TENSORBOARD: Foreign = Foreign {
    holds_weights: false,
    ..model(
        "a TensorBoard event file",
        "it holds no weights. Export its scalars with `tbparse.SummaryReader(path).scalars.to_csv('log.csv')`, and send that to a version's `/metrics`",
    )
};

impl Foreign {
    /// The format of a file that starts with these bytes.
    pub fn of(head: &[u8]) -> Option<&'static Self> {
        let first = &head[..head.len().min(64)];
        Some(match head {
            [_, _, _, _, b'T', b'F', b'L', b'3', ..] => &TFLITE,
            [0x0c, 0xdb, 0x3a, 0x2a, ..] => &ORBAX,
            [_, _, 0, 0, ..] if first.windows(12).any(|word| word == b"brain.Event:") => &TENSORBOARD,
            // A protobuf of the IR version, then the producer, its version, a domain, a number, a text or the graph.
            [0x08, 3..=31, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a, ..] => &ONNX,
            // A msgpack map with a text key, and further on the extension that Flax writes for an array.
            [0x81..=0x8f, 0xa1..=0xbf | 0xd9, ..] | [0xde, _, _, 0xa1..=0xbf | 0xd9, ..]
                if head.windows(3).any(|bytes| matches!(bytes, [0x01, 0x93, 0x90..=0x9f])) =>
            {
                &FLAX
            }
            _ => return None,
        })
    }

    pub(super) fn of_zip(archive: &Archive) -> Option<&'static Self> {
        let is_marker = |name: &str| name.ends_with("/archive_format") || name == "serialized_exported_program.json";
        archive.entries().any(|entry| is_marker(&entry.name)).then_some(&PT2)
    }

    pub(super) fn of_tar<'a>(mut members: impl Iterator<Item = &'a String>) -> Option<&'static Self> {
        members.any(|name| name == "model_config.yaml").then_some(&NEMO)
    }
}
