//! The shell's grammar and expansions, each program's arguments, and inline SQL, Python and JavaScript.
#![no_main]

mod sample;

use aforge_inspect::{final_shell_state, is_prose, is_unfinished, literal_words};

libfuzzer_sys::fuzz_target!(|script: &str| {
    sample::with(|sample| {
        let host_env = sample.host_env();
        sample.inspect(script, &host_env, &sample.tools);
        final_shell_state(script, &sample.project, &host_env, &sample.tools);
        is_prose(script, &host_env, &sample.tools);
        literal_words(script, &host_env.home);
        is_unfinished(script);
    })
});
