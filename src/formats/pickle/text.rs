//! The textual literals of pickle protocol 0, and the Latin-1 in which protocols up to 2 carry bytes.

use std::io::{self, BufRead, Read};

fn hex(digits: &[u8]) -> Option<u32> {
    u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

/// Decodes the `repr` of a Python 2 string.
pub fn unquote(line: &[u8]) -> Option<Vec<u8>> {
    let [b'\'' | b'"', body @ .., b'\'' | b'"'] = line.trim_ascii_end() else { return None };
    let mut rest = body;
    let mut out = Vec::new();
    while !rest.is_empty() {
        let (byte, len) = match rest {
            [b'\\', b'x', ..] => (hex(rest.get(2..4)?)? as u8, 4),
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', quoted @ (b'\\' | b'\'' | b'"'), ..] => (*quoted, 2),
            [b'\\', ..] => return None,
            _ => (rest[0], 1),
        };
        out.push(byte);
        rest = &rest[len..];
    }
    Some(out)
}

/// Decodes `raw-unicode-escape` into UTF-8.
pub fn unescape_unicode(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut out = String::new();
    while !rest.is_empty() {
        let (code, len) = match rest {
            [b'\\', b'u', ..] => (hex(rest.get(2..6)?)?, 6),
            [b'\\', b'U', ..] => (hex(rest.get(2..10)?)?, 10),
            _ => (rest[0].into(), 1),
        };
        out.push(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER));
        rest = &rest[len..];
    }
    Some(out.into_bytes())
}

/// Streams UTF-8 as the Latin-1 bytes that it stands for.
pub struct Latin1<R> {
    input: R,
    lead: Option<u8>,
}

impl<R> Latin1<R> {
    pub fn new(input: R) -> Self {
        Self { input, lead: None }
    }
}

impl<R: BufRead> Read for Latin1<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let mut written = 0;
        while written == 0 && !out.is_empty() {
            let input = self.input.fill_buf()?;
            let input = &input[..input.len().min(out.len())];
            if input.is_empty() {
                return if self.lead.is_some() { Err(io::ErrorKind::InvalidData.into()) } else { Ok(0) };
            }
            for &byte in input {
                out[written] = match (self.lead.take(), byte) {
                    (None, 0..0x80) => byte,
                    (Some(lead), 0x80..0xc0) => lead << 6 | byte & 0x3f,
                    (None, 0xc2 | 0xc3) => {
                        self.lead = Some(byte);
                        continue;
                    }
                    _ => return Err(io::ErrorKind::InvalidData.into()),
                };
                written += 1;
            }
            let consumed = input.len();
            self.input.consume(consumed);
        }
        Ok(written)
    }
}
