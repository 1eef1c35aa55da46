#![no_main]

use statehouse_fuzz::fuzz::{changed, packets};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    packets(input);
    changed(input);
});
