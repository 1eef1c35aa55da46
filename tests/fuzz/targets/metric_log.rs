#![no_main]

use statehouse_fuzz::analysis::log::Log;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    Log::parse(input).ok();
});
