#![no_main]

use dsh::provider::Protocol;

libfuzzer_sys::fuzz_target!(|body: &[u8]| dsh_fuzz::check_adapter(Protocol::Responses, body));
