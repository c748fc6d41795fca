#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| namegate_fuzz::record(bytes));
