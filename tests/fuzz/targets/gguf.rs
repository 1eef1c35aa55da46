#![no_main]

use statehouse_fuzz::fuzz::read;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    read(&[("x", &[b"GGUF", input].concat())]).ok();
});
