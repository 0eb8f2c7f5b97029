//! The files that inspection reads: git's index and config, Makefiles, package scripts and tool files.
#![no_main]

mod sample;

use aforge_inspect::{Catalog, is_harmless_git_config_change};

const COMMAND: &str =
    "make; make clean; npm run build; git st; git push; git reset --hard; git clean -fdx; rm -r build";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    sample::with(|sample| {
        for name in [".git/index", ".git/config", ".gitignore", "Makefile", "package.json"] {
            std::fs::write(sample.project.join(name), bytes).unwrap();
        }
        let (host_env, mut tools) = (sample.host_env(), Catalog::default());
        sample.inspect(COMMAND, &host_env, &sample.tools);
        is_harmless_git_config_change(".git/config".as_ref(), b"", bytes);
        if tools.add(&String::from_utf8_lossy(bytes)).is_ok() {
            tools.added_examples().for_each(|(command, _)| sample.inspect(command, &host_env, &tools));
        }
    })
});
