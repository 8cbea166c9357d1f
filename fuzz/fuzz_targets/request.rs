#![no_main]

libfuzzer_sys::fuzz_target!(|body: &[u8]| dsh::exchange::check_any_bytes(body));
