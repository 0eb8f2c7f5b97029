//! The reader of requests in words.
#![no_main]

mod sample;

use aforge_core::Operation;

libfuzzer_sys::fuzz_target!(|text: &str| {
    sample::with(|sample| {
        sample.inspect_as(Operation::Words { text: text.to_owned() }, &sample.host_env(), &sample.tools)
    })
});
