//! What the fuzz targets in `tests/fuzz` call, and the property tests too. It uses only the pure modules, which the
//! targets compile by themselves.

use std::io::{Cursor, Write};
use std::ops::Range;

use bytes::{Bytes, BytesMut};
use zip::write::SimpleFileOptions;

use crate::codec::packet::Packet;
use crate::codec::{combine, decode, encode, is_as_written_here};
use crate::formats::{
    Checkpoint, Forecast, ReadError, Region, Scratch, Upload, UploadedFile, read_values, storages_alone,
};
use crate::normalize::{Flattened, Naming, Wanted, open, select};
use crate::records::Digest;
use crate::tensor::{Dtype, Value};

/// Reads a checkpoint, names its weights, and reads both ends of each tensor: a view that was admitted must be readable.
pub fn read(files: &[(&str, &[u8])]) -> Result<Checkpoint, ReadError> {
    let spool = |(name, bytes): &(&str, &[u8])| {
        Ok(UploadedFile { name: name.to_string(), region: spooled(bytes)?, sha256: Digest([0; 32]) })
    };
    let upload = Upload { files: files.iter().map(spool).collect::<std::io::Result<_>>()? };
    assert!(forecast_of(files[0].1)?.is_sorted_by(|a, b| a.end <= b.start));
    storages_alone(&upload.files[0].region, &scratch()?);
    let checkpoint = open(&upload, Wanted::File(files[0].0), &scratch()?)?.checkpoint;
    let flat = Flattened::of(&checkpoint.root).unwrap_or_default();
    for (_, value) in flat.leaves.iter().take(64) {
        assert!(!matches!(value, Value::Shard(_)), "every shard is joined or refused");
        let Value::Tensor(layout) = value else { continue };
        for elements in [0..layout.numel().min(64), layout.numel().saturating_sub(64)..layout.numel()] {
            let is_sane = layout.len() < 1 << 60;
            assert!(!is_sane || read_values(&checkpoint.storages, layout, elements).is_ok());
        }
    }
    if !flat.leaves.is_empty()
        && let Ok(selection) = select(&checkpoint, &flat, None)
    {
        Naming::default().apply(selection.members.into_iter().map(|(index, path)| (path, index)).collect()).ok();
    }
    Ok(checkpoint)
}

/// Where a forecast expects a file's storages, with all its bytes at hand.
pub fn forecast_of(bytes: &[u8]) -> std::io::Result<Vec<Range<u64>>> {
    let file = spooled(bytes)?;
    let forecast = Forecast::of(&file, &scratch()?);
    let Some((_, mut forecast)) = forecast else { return Ok(Vec::new()) };
    Ok(std::iter::from_fn(|| forecast.next_storage(&file)).map(|(_, place)| place).collect())
}

/// Reads packets, and decodes each chunk twice: what it gives must not depend on what the decoders did before.
pub fn packets(input: &[u8]) {
    let mut input = BytesMut::from(input);
    while let Ok(packet) = Packet::take(&mut input) {
        let Some(chunk) = packet.chunk() else { continue };
        let size = chunk.size as usize;
        let base = Bytes::from_iter((0..size).map(|index| (index * 7) as u8));
        if let Ok(plain) = chunk.decode(Some(&base)) {
            assert!(chunk.encoded.is_none() || Digest::of(&plain) == chunk.hash);
        }
        let encoded = chunk.encoded.as_deref().unwrap_or_default();
        let decoded = || decode(encoded, size, Some(&base)).ok().map(|plain| plain.to_vec());
        let first = decoded();
        changed(&base[..size.min(512)]);
        assert_eq!(first, decoded());
        if is_as_written_here(encoded, size) {
            assert_eq!(first, decode(encoded, size, None).ok().map(|plain| plain.to_vec()));
        }
        if let Some(rewritten) = combine(&[encoded], size) {
            assert_eq!(first, decode(&rewritten, size, Some(&base)).ok().map(|plain| plain.to_vec()));
        }
    }
}

/// Takes the first byte for a dtype and the rest for changes to a base, and encodes the result, which proves itself.
pub fn changed(input: &[u8]) {
    let Some((pick, changes)) = input.split_first() else { return };
    let base = Vec::from_iter((0..4096_u32).map(|index| ((index * index) >> 3) as u8));
    let mut plain = base.clone();
    for [low, high, byte] in changes.as_chunks().0 {
        plain[usize::from(u16::from_le_bytes([*low, *high])) % base.len()] = *byte;
    }
    encode(&plain, Some(Dtype::ALL[usize::from(*pick) % Dtype::ALL.len()]), Some(&base)).expect("it comes back");
}

fn spooled(bytes: &[u8]) -> std::io::Result<Region> {
    let mut file = tempfile::tempfile()?;
    file.write_all(bytes)?;
    Region::whole(file)
}

fn scratch() -> std::io::Result<Scratch> {
    Scratch::new(&std::env::temp_dir(), 16 << 20)
}

/// A PyTorch archive around a pickle, so that changes to it are not all stopped by a checksum.
pub fn torch_zip(pickle: &[u8]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let storages = (0..8).map(|key| (format!("a/data/{key}"), &[0x3c; 512][..]));
    for (name, bytes) in [("a/data.pkl".into(), pickle)].into_iter().chain(storages) {
        zip.start_file(name, SimpleFileOptions::default()).expect("a vector takes any write");
        zip.write_all(bytes).expect("a vector takes any write");
    }
    zip.finish().expect("a vector takes any write").into_inner()
}

/// A TensorFlow index around one block, for the same reason.
pub fn tf_index(block: &[u8]) -> Vec<u8> {
    let handle = |offset: usize, size: usize| {
        let mut bytes = Vec::new();
        [offset, size].into_iter().for_each(|number| prost::encoding::encode_varint(number as u64, &mut bytes));
        bytes
    };
    let with_checksum = |block: &[u8]| {
        let block = [block, &[0]].concat();
        [&block[..], &crc32c::crc32c(&block).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()].concat()
    };
    let first = handle(0, block.len());
    let index = [&[0, 0, first.len() as u8], &first[..], &[0; 4]].concat();
    let mut footer = [handle(0, 0), handle(block.len() + 5, index.len())].concat();
    footer.resize(40, 0);
    [with_checksum(block), with_checksum(&index), footer, 0xdb47_7524_8b80_fb57_u64.to_le_bytes().into()].concat()
}
