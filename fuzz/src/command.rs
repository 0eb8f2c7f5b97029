//! The shell's grammar and expansions, each program's arguments, and inline SQL, Python and JavaScript.
#![no_main]

mod sample;

use aforge_inspect::{aftermath, is_prose, is_unfinished, literal_words};

libfuzzer_sys::fuzz_target!(|script: &str| {
    sample::with(|sample| {
        let site = sample.site();
        sample.inspect(script, &site, &sample.tools);
        aftermath(script, &sample.project, &site, &sample.tools);
        is_prose(script, &site, &sample.tools);
        literal_words(script, &site.home);
        is_unfinished(script);
    })
});
