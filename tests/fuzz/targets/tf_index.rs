#![no_main]

use statehouse_fuzz::fuzz::{read, tf_index};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // The data comes first, so that a seed keeps its checksums.
    let (data, block) = input.split_at(input.len().min(8192));
    read(&[("x.index", &tf_index(block)), ("x.data-00000-of-00001", data)]).ok();
});
