#![no_main]

use busbw::internals::parse_size;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Some(bytes) = parse_size(text) {
        assert_eq!(parse_size(&bytes.to_string()), Some(bytes));
    }
});
