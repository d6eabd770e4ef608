#![no_main]

use busbw::internals::parsers::{ParsedLog, wire};

libfuzzer_sys::fuzz_target!(|log: &[u8]| {
    let (reading, mut transport) = (ParsedLog::of(log).unwrap(), Default::default());
    reading.describe(&mut transport);
    wire::troubles(&reading, true);
    wire::of_nccl(
        &transport,
        &reading,
        &Default::default(),
        &Default::default(),
    );
    assert!(!transport.proven || reading.lines > 0);
});
