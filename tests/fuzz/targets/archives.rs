#![no_main]

use statehouse_fuzz::fuzz::read;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // Zip, tar and gzip, told apart by their seeds.
    read(&[("x", input)]).ok();
});
