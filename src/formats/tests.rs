//! Seeded properties of the readers and writers together.

use proptest::prelude::*;

use super::ReadError;
use super::write::{Contents, Described, Format, Segment};
use crate::fuzz::{forecast_of, read, tf_index, torch_zip};
use crate::tensor::{Dtype, Value};
use crate::testing::seeded;

type Tensors = Vec<(String, Dtype, Vec<u64>, Vec<u8>)>;

fn tensors() -> impl Strategy<Value = Tensors> {
    let tensor = (prop::sample::select(Dtype::ALL), prop::collection::vec(0..4u64, 0..4), any::<u8>());
    prop::collection::btree_map("[a-zé \"./]{1,8}", tensor, 1..6).prop_map(|tensors| {
        let fill = |(name, (dtype, shape, seed)): (String, (Dtype, Vec<u64>, u8))| {
            let values = (0..shape.iter().product::<u64>() * dtype.size())
                .map(|index| (index as u8).wrapping_mul(37) ^ seed)
                .collect();
            (name, dtype, shape, values)
        };
        tensors.into_iter().map(fill).collect()
    })
}

/// Those of the tensors that the format can carry, and its file of them.
fn written(format: Format, mut tensors: Tensors) -> (Tensors, Vec<u8>) {
    tensors.retain(|(_, dtype, shape, _)| match format {
        Format::Npz => dtype.numpy().is_some(),
        Format::Safetensors => dtype.safetensors().is_some() && !(*dtype == Dtype::F4x2 && shape.is_empty()),
        _ => true,
    });
    let mut contents = Contents::default();
    for (index, (name, dtype, shape, values)) in tensors.iter().enumerate() {
        contents.names.push((name.clone(), index));
        contents.tensors.push(Described {
            dtype: *dtype,
            shape: shape.clone(),
            len: values.len() as u64,
            crc32: crc32fast::hash(values),
        });
    }
    let file = format.lay_out(&contents).unwrap().into_iter().flat_map(|segment| match segment {
        Segment::Literal(bytes) => bytes,
        Segment::Tensor(index) => tensors[index].3.clone(),
    });
    let file = file.collect();
    (tensors, file)
}

fn formats() -> impl Strategy<Value = Format> {
    prop::sample::select(&[Format::Safetensors, Format::Pt, Format::Npz][..])
}

/// Files that the real frameworks wrote, each set with its checkpoint first.
fn fixtures() -> Vec<Vec<(String, Vec<u8>)>> {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/frameworks/files");
    let mut sets: Vec<Vec<_>> = std::fs::read_dir(folder)
        .unwrap()
        .map(|set| {
            let files = std::fs::read_dir(set.unwrap().path())
                .unwrap()
                .map(|file| file.unwrap().path())
                .filter(|path| path.is_file());
            let mut files: Vec<_> = files
                .map(|path| (path.file_name().unwrap().to_string_lossy().into_owned(), std::fs::read(path).unwrap()))
                .collect();
            files.retain(|(name, _)| name != "expected.json");
            files.sort_by(|a, b| b.0.cmp(&a.0));
            files
        })
        .collect();
    sets.retain(|files| !files.is_empty() && read(&borrowed(files)).is_ok());
    sets.sort();
    assert!(sets.len() >= 10, "only {} fixtures were read", sets.len());
    sets
}

fn borrowed(files: &[(String, Vec<u8>)]) -> Vec<(&str, &[u8])> {
    files.iter().map(|(name, bytes)| (name.as_str(), bytes.as_slice())).collect()
}

fn edits() -> impl Strategy<Value = Vec<(prop::sample::Index, u8)>> {
    prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![Just(0xff), Just(0), any::<u8>()]), 1..5)
}

fn edited(mut bytes: Vec<u8>, edits: &[(prop::sample::Index, u8)]) -> Vec<u8> {
    let len = bytes.len();
    edits.iter().for_each(|(at, byte)| bytes[at.index(len)] = *byte);
    bytes
}

/// Damage is the file's fault, and must never look like the server's.
fn is_answered(files: &[(&str, &[u8])]) -> bool {
    !matches!(read(files), Err(ReadError::Spool(_)))
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn a_forecast_finds_the_storages(format in prop::sample::select(&[Format::Safetensors, Format::Pt][..]), tensors in tensors()) {
        let (tensors, bytes) = written(format, tensors);
        let places = forecast_of(&bytes).unwrap().into_iter();
        let mut found: Vec<Vec<u8>> = places.map(|place| bytes[place.start as usize..place.end as usize].into()).collect();
        let mut expected: Vec<Vec<u8>> = tensors.into_iter().map(|(.., values)| values).collect();
        found.sort();
        expected.sort();
        prop_assert_eq!(found, expected);
    }

    #[test]
    fn what_is_written_is_read_back(format in formats(), tensors in tensors()) {
        let (tensors, file) = written(format, tensors);
        prop_assume!(!tensors.is_empty());
        let checkpoint = read(&[("x", &file)]).unwrap();
        prop_assert_eq!(checkpoint.root.entries().len(), tensors.len());
        for (name, dtype, shape, values) in &tensors {
            let view = checkpoint.root.get(name).and_then(Value::view).unwrap();
            let found = checkpoint.values(view, 0..view.numel()).unwrap();
            prop_assert_eq!((view.dtype, &view.shape, &found), (*dtype, shape, values));
        }
    }

    #[test]
    fn a_truncated_file_is_refused(format in formats(), tensors in tensors(), cut: prop::sample::Index) {
        let file = written(format, tensors).1;
        let outcome = read(&[("x", &file[..cut.index(file.len())])]);
        prop_assert!(outcome.is_err_and(|error| !matches!(error, ReadError::Spool(_))));
    }

    #[test]
    fn a_mutated_file_is_read_or_refused(format in formats(), tensors in tensors(), edits in edits()) {
        prop_assert!(is_answered(&[("x", &edited(written(format, tensors).1, &edits))]));
    }

    #[test]
    fn a_mutated_pickle_is_read_or_refused(tensors in tensors(), edits in edits()) {
        let Segment::Literal(entry) = Format::Pt.lay_out(&Contents {
            names: tensors.iter().enumerate().map(|(index, tensor)| (tensor.0.clone(), index)).collect(),
            tensors: tensors.into_iter().map(|(_, dtype, shape, values)| Described { dtype, shape, len: values.len() as u64, crc32: 0 }).collect(),
            ..Contents::default()
        }).unwrap().remove(0) else { panic!("the pickle comes first") };
        prop_assert!(read(&[("x", &torch_zip(&entry[64..]))]).is_ok());
        prop_assert!(is_answered(&[("x", &torch_zip(&edited(entry[64..].to_vec(), &edits)))]));
    }

    #[test]
    fn any_block_of_an_index_is_read_or_refused(entries in prop::collection::vec(prop_oneof![0..12u8, any::<u8>()], 0..60)) {
        let block = [&[0, 0, 2, 8, 1], &entries[..], &[0; 4]].concat();
        prop_assert!(is_answered(&[("x.index", &tf_index(&block)), ("x.data-00000-of-00001", &[0; 64])]));
    }
}

#[test]
fn damaged_files_of_other_frameworks_are_read_or_refused() {
    let cases = (prop::sample::select(fixtures()), edits(), any::<Option<prop::sample::Index>>());
    proptest!(seeded(1500), |((mut files, edits, cut) in cases)| {
        let bytes = edited(std::mem::take(&mut files[0].1), &edits);
        files[0].1 = bytes[..cut.map_or(bytes.len(), |cut| cut.index(bytes.len()))].to_vec();
        prop_assert!(is_answered(&borrowed(&files)));
    });
}

#[test]
fn declared_sizes_allocate_nothing() {
    let huge = (1u64 << 60).to_le_bytes();
    for file in [
        [b"\x80\x04\x8e", &huge[..]].concat(),
        [b"\x80\x04\x8d", &huge[..]].concat(),
        b"\x80\x02\x8b\xff\xff\xff\x7f".to_vec(),
    ] {
        assert_eq!(read(&[("x", &file)]).unwrap_err().code(), "truncated");
    }
    assert_eq!(read(&[("x", b"\x80\x02Nr\xff\xff\xff\xff.")]).unwrap().root.tensors(), 0);
}

#[test]
fn an_hdf5_chunk_that_is_larger_than_its_file_is_refused_before_it_is_read() {
    let file = include_bytes!("../../tests/fixtures/hdf5-chunk-beyond-the-file.h5.gz");
    let error = read(&[("x", file)]).unwrap_err().to_string();
    assert!(error.contains("ends inside a chunk of dataset"), "{error}");
}
