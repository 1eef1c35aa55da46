//! Lays out a zip archive of stored entries whose data is aligned for memory mapping.

use bytes::BufMut;

use super::{Described, Segment};

const ALIGNMENT: u64 = 64;
/// In a 32-bit field, this says that the value is in the zip64 extra field.
const WIDE: u64 = u32::MAX as u64;

#[derive(Default)]
pub struct ZipLayout {
    segments: Vec<Segment>,
    position: u64,
    directory: Vec<u8>,
    count: u64,
}

impl ZipLayout {
    /// Adds an entry that holds `literal`, followed by a tensor's values if one is given.
    pub fn add(&mut self, name: &str, literal: &[u8], tensor: Option<(usize, &Described)>) {
        let mut crc = crc32fast::Hasher::new();
        crc.update(literal);
        let mut size = literal.len() as u64;
        if let Some((_, tensor)) = tensor {
            crc.combine(&crc32fast::Hasher::new_with_initial_len(tensor.crc32, tensor.len));
            size += tensor.len;
        }
        let crc = crc.finalize();
        let shared_fields = |out: &mut Vec<u8>, extra: &[u8]| {
            // Version 4.5, UTF-8 names, stored, 1980-01-01 00:00.
            [45, 0x0800, 0, 0, 0x21].into_iter().for_each(|field| out.put_u16_le(field));
            [crc, size.min(WIDE) as u32, size.min(WIDE) as u32].into_iter().for_each(|field| out.put_u32_le(field));
            [name.len(), extra.len()].into_iter().for_each(|field| out.put_u16_le(field as u16));
        };

        let mut extra = zip64(&[size, size]);
        let unpadded = self.position + (30 + name.len() + extra.len() + 4) as u64;
        let padding = (unpadded.next_multiple_of(ALIGNMENT) - unpadded) as usize;
        extra.put_slice(b"FB");
        extra.put_u16_le(padding as u16);
        extra.put_bytes(0, padding);
        let mut local = b"PK\x03\x04".to_vec();
        shared_fields(&mut local, &extra);
        local.extend([name.as_bytes(), &extra, literal].concat());

        let extra = zip64(&[size, size, self.position]);
        self.directory.put_slice(b"PK\x01\x02\x2d\x00");
        shared_fields(&mut self.directory, &extra);
        self.directory.put_bytes(0, 10);
        self.directory.put_u32_le(self.position.min(WIDE) as u32);
        self.directory.extend([name.as_bytes(), &extra].concat());

        self.count += 1;
        self.position += local.len() as u64 + size - literal.len() as u64;
        self.segments.push(Segment::Literal(local));
        self.segments.extend(tensor.map(|(index, _)| Segment::Tensor(index)));
    }

    pub fn finish(mut self) -> Vec<Segment> {
        let start = self.position;
        let size = self.directory.len() as u64;
        let mut end = self.directory;
        end.put_slice(b"PK\x06\x06");
        end.put_u64_le(44);
        end.put_slice(b"\x2d\x00\x2d\x00");
        [0, self.count, self.count, size, start].into_iter().for_each(|field| end.put_u64_le(field));
        end.put_slice(b"PK\x06\x07\0\0\0\0");
        end.put_u64_le(start + size);
        end.put_u32_le(1);
        end.put_slice(b"PK\x05\x06\0\0\0\0");
        [self.count; 2].into_iter().for_each(|count| end.put_u16_le(count.min(0xffff) as u16));
        [size, start].into_iter().for_each(|field| end.put_u32_le(field.min(WIDE) as u32));
        end.put_u16_le(0);
        self.segments.push(Segment::Literal(end));
        self.segments
    }
}

/// The extra field for those of the values that do not fit 32 bits.
fn zip64(values: &[u64]) -> Vec<u8> {
    let wide: Vec<u8> = values.iter().filter(|&&value| value >= WIDE).flat_map(|value| value.to_le_bytes()).collect();
    if wide.is_empty() { wide } else { [&[1, 0, wide.len() as u8, 0], wide.as_slice()].concat() }
}
