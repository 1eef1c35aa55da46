#![no_main]

use statehouse_fuzz::fuzz::{read, torch_zip};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    read(&[("x", &torch_zip(input))]).ok();
});
