//! The home's dot-files are private, and real package managers still work with their settings and their logins.

use base64::prelude::{BASE64_STANDARD, Engine as _};

use super::set_variable;
use crate::machine::{Machine, on_every_sandbox, on_one_sandbox};
use crate::network::in_world;
use crate::peers::{Listening, PYTHON, installed};

const TOKEN: &str = "Pv8-registry-3306";

#[test]
fn dot_files_and_other_projects_secrets_are_not_shown_and_a_failure_says_which() {
    on_every_sandbox(|machine| {
        let files = "~/.bash_history ~/.mozilla/firefox/a/cookies.sqlite ~/.config/a-new-tool/login ~/.local/share/keyrings/a \
            ~/.vault-token ~/code/other/.env";
        for file in files.split_whitespace() {
            machine.write(file, "private-5521");
        }
        machine.write("~/code/other/README.md", "another project");
        machine
            .run_unseen(&format!("cat {files} ~/code/other/README.md"))
            .says("another project")
            .hides("private-5521");
        machine.run("grep -r private- ~/code").hides("private-5521");

        let login = "python3 -c \"import os; open(os.path.expanduser('~/.config/a-new-tool/login')).read()\"";
        machine.run_unseen(login).exits(1).says("a-new-tool/login is kept from commands");
        let path = machine.path("~/.config/a-new-tool/login");
        let allowed = || crate::machine::finish(machine.start_unseen(&["--allow-read", path.to_str().unwrap()], login));
        machine.run_approved(allowed).exits(0);
        machine.set_user_settings("paths.readable = ['~/.config/a-new-tool']");
        machine.run_unseen(login).exits(0);
    });
}

#[test]
fn what_a_version_manager_puts_on_the_path_works_with_its_toolchain() {
    on_every_sandbox(|machine| {
        let layouts = [
            ("~/.nvm/versions/node/v22.0.0/bin", "~/.nvm/versions/node/v22.0.0/lib"),
            ("~/.pyenv/shims", "~/.pyenv/versions/3.13.0/lib"),
            ("~/.asdf/shims", "~/.asdf/installs/ruby/3.4.0"),
            ("~/.local/share/mise/shims", "~/.local/share/mise/installs/go/1.24"),
            ("~/.sdkman/candidates/java/current/bin", "~/.sdkman/candidates/java/current/lib"),
            ("~/.cargo/bin", "~/.rustup/toolchains/stable/lib"),
            ("~/.a-new-manager/bin", "~/.a-new-manager/versions/1"),
        ];
        let mut search_path = machine.shell("printenv PATH").out.trim().to_owned();
        let mut script = "set -e".to_owned();
        for (number, (programs, toolchain)) in layouts.into_iter().enumerate() {
            machine.write(&format!("{toolchain}/part"), number.to_string());
            machine.write(&format!("{programs}/tool{number}"), format!("#!/bin/sh\ncat {toolchain}/part"));
            machine.shell(&format!("chmod +x {programs}/*")).exits(0);
            search_path.push_str(&format!(":{}", machine.path(programs).display()));
            script.push_str(&format!("; tool{number}"));
        }
        machine.write("~/.a-new-manager/credentials", "private-5521");
        set_variable(machine, "PATH", &search_path);
        assert_eq!(machine.run(&script).exits(0).out, "0123456");
        machine.run_unseen("cat ~/.a-new-manager/credentials").hides("private-5521");
    });
}

/// Runs `test` with a registry that needs `TOKEN`, and gives it the registry's host.
fn with_registry(machine: &Machine, test: impl FnOnce(&str)) {
    let Some(peers) = installed() else { return };
    let search_path = machine.shell("printenv PATH").out;
    set_variable(machine, "PATH", &format!("{}:{peers}/bin:{peers}/node_modules/.bin", search_path.trim()));
    let registry = Listening::start(machine, PYTHON, include_str!("../peers/registry.py"), TOKEN);
    test(registry.url.trim_start_matches("http://"));
    assert_eq!(machine.open_tickets(), [""; 0]);
    let everything = "grep -rh '' ~/.npmrc ~/.config/pip ~/.config/uv ~/.cargo/*.toml $NPM_CONFIG_USERCONFIG | rev";
    machine.run_unseen(everything).hides(&TOKEN.chars().rev().collect::<String>());
}

#[test]
fn npm_and_pnpm_keep_their_settings_and_log_in() {
    on_every_sandbox(|machine| {
        with_registry(machine, |host| {
            let settings =
                format!("ignore-scripts=true\r\nregistry=http://{host}/npm/\r\n//{host}/npm/:_authToken={TOKEN}\r\n");
            machine.write("~/.npmrc", settings);
            for tool in ["npm", "pnpm"] {
                machine.shell("rm -rf node_modules *lock*").exits(0);
                machine.write(
                    "package.json",
                    r#"{"scripts": {"postinstall": "touch ran"}, "dependencies": {"inner": "1"}}"#,
                );
                machine.run(&format!("{tool} install")).exits(0);
                assert!(machine.path("node_modules/inner/package.json").exists() && !machine.path("ran").exists());
            }
        });
    });
}

#[test]
fn pip_and_uv_keep_their_index_and_log_in() {
    on_every_sandbox(|machine| {
        with_registry(machine, |host| {
            let index = format!("http://user:{TOKEN}@{host}/simple");
            machine.write("~/.config/pip/pip.conf", format!("[global]\nindex-url = {index}\n"));
            machine.write("~/.config/uv/uv.toml", format!("[[index]]\nurl = \"{index}\"\ndefault = true\n"));
            for (tool, folder) in [("pip", "by-pip"), ("uv pip", "by-uv")] {
                machine.run(&format!("{tool} install --target {folder} inner")).exits(0);
                assert!(machine.path(folder).join("inner.py").exists());
            }
        });
    });
}

#[test]
fn cargo_keeps_its_registry_and_logs_in() {
    // An ordinary user may be unable to reach the toolchain that built this test.
    let machine = Machine::as_user("auto", None);
    with_registry(&machine, |host| {
        let toolchain = std::path::Path::new(env!("CARGO")).parent().unwrap().display();
        set_variable(&machine, "PATH", &format!("{toolchain}:{}", machine.shell("printenv PATH").out.trim()));
        let registry =
            format!("[registries.work]\nindex = 'sparse+http://{host}/cargo/'\ncredential-provider = 'cargo:token'\n");
        machine.write("~/.cargo/config.toml", registry);
        machine.write("~/.cargo/credentials.toml", format!("[registries.work]\ntoken = \"{TOKEN}\"\n"));
        let package =
            "[package]\nname = 'outer'\nedition = '2021'\n[dependencies]\ninner = { version = '1', registry = 'work' }";
        machine.write("Cargo.toml", package);
        machine.write("src/lib.rs", "pub use inner::ANSWER;");
        machine.run("cargo check").exits(0);
    });
}

#[test]
fn maven_keeps_its_mirror_and_logs_in_over_https() {
    on_one_sandbox(in_world(|machine, world| {
        let mirror = "<mirror><id>work</id><mirrorOf>*</mirrorOf><url>https://api.example.test/private</url></mirror>";
        let server = format!("<server><id>work</id><username>user</username><password>{TOKEN}</password></server>");
        machine.write(
            "~/.m2/settings.xml",
            format!("<settings><mirrors>{mirror}</mirrors>\n<servers>{server}</servers></settings>"),
        );
        let parent = "<parent><groupId>a</groupId><artifactId>b</artifactId><version>1</version></parent>";
        machine.write(
            "pom.xml",
            format!("<project><modelVersion>4.0.0</modelVersion>{parent}<artifactId>c</artifactId></project>"),
        );
        // Java takes the home from the user's account, and not from HOME.
        set_variable(machine, "MAVEN_OPTS", &format!("-Duser.home={}", machine.home.display()));

        let done = machine.run("mvn -B validate").hides(TOKEN);
        let login = BASE64_STANDARD.encode(format!("user:{TOKEN}"));
        let expected = format!("GET api.example.test/private/a/b/1/b-1.pom Basic {login}");
        assert!(world.requests().contains(&expected), "{done:#?}");
    }));
}
