//! The input is several files: names and contents, each before a separator. A `.pt` is only its pickle.
#![no_main]

use std::collections::BTreeMap;

use statehouse_fuzz::fuzz::{read, torch_zip};

const SEPARATOR: &[u8] = b"\n--\n";

fn file([name, contents]: &[&[u8]; 2]) -> (String, Vec<u8>) {
    let name = String::from_utf8_lossy(name).into_owned();
    let contents = if name.ends_with(".pt") { torch_zip(contents) } else { contents.to_vec() };
    (name, contents)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut parts = Vec::new();
    let mut rest = input;
    while let Some(end) = rest.windows(SEPARATOR.len()).position(|bytes| bytes == SEPARATOR) {
        parts.push(&rest[..end]);
        rest = &rest[end + SEPARATOR.len()..];
    }
    let files: BTreeMap<String, Vec<u8>> = parts.as_chunks().0.iter().take(16).map(file).collect();
    // The first is the one that is named as the checkpoint, and DeepSpeed's model alone would be read by itself.
    let files = Vec::from_iter(files.iter().rev().map(|(name, contents)| (name.as_str(), &contents[..])));
    if !files.is_empty() {
        read(&files).ok();
    }
});
