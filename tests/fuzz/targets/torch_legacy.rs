#![no_main]

use statehouse_fuzz::fuzz::read;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    read(&[("x", &[b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.", input].concat())]).ok();
});
