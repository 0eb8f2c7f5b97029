//! The manual's own examples, and the packages.

use std::path::{Path, PathBuf};

use crate::machine::{Machine, finish, on_one_sandbox};
use crate::peers::{Listening, PYTHON};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

pub(crate) fn pages() -> Vec<PathBuf> {
    let files = Path::new(ROOT).join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    files.chain([Path::new(ROOT).join("README.md")]).filter(|file| file.extension().unwrap() == "md").collect()
}

fn blocks(page: impl AsRef<Path>, language: &str) -> Vec<String> {
    let text = std::fs::read_to_string(Path::new(ROOT).join(page)).unwrap();
    let fenced = text.split("```").skip(1).step_by(2);
    fenced.filter_map(|block| Some(block.strip_prefix(language)?.strip_prefix('\n')?.to_owned())).collect()
}

fn bash(machine: &Machine, script: &str) -> crate::machine::Done {
    machine.shell(&format!("set -ex\n{script}")).exits(0)
}

#[test]
fn the_readmes_session_is_what_aforge_says() {
    on_one_sandbox(|machine| {
        let without_ids = |text: &str| text.split(|c: char| c.is_ascii_hexdigit()).collect::<String>();
        for exchange in blocks("README.md", "console").concat().split("$ ").skip(1) {
            let (command, shown) = exchange.split_once('\n').unwrap();
            assert_eq!(without_ids(&machine.shell(&format!("{command} 2>&1")).out), without_ids(shown), "{shown}");
        }
    });
}

#[test]
fn the_examples_of_memory_run_as_written() {
    let Some(folder) = crate::scripted::real("embedder") else { return };
    on_one_sandbox(|machine| {
        let hub = Listening::start(machine, PYTHON, crate::remembering::HUB, folder.to_str().unwrap());
        machine.variables.borrow_mut().push(("HF_ENDPOINT", hub.url.clone()));
        let done = bash(machine, &blocks("docs/memory.md", "sh").concat());
        assert_eq!(done.out.matches("I prefer tabs").count(), 2, "{done:?}");
        assert!(!done.err.contains("newest"), "{done:?}");
    });
}

/// Each page's blocks up to the first that needs another machine, with what their reader would have done first.
#[test]
fn the_commands_of_the_manual_run() {
    let last_run = "$(aforge log --json | grep -oP '\"run\":\"\\K\\w+' | tail -n 1)";
    let runs = "for n in 1 2 3; do aforge run --session s -c \"echo $n | tee -a README.md src/main.py\"; done";
    let npm = "mkdir ~/bin; ln -s /bin/true ~/bin/npm; PATH=~/bin:$PATH; touch ~/releases.txt";
    for (page, count, before, replaced) in [
        ("undo", 1, runs, vec![(" ID ", format!(" {last_run} ")), ("undo --turn", "undo --turn --help".to_owned())]),
        ("vault", 3, &format!("{runs}; KEY=$(aforge vault key)"), vec![("4271199f", last_run.to_owned())]),
        ("agents", 1, "", vec![]),
        ("commands", 1, npm, vec![]),
        (
            "plans",
            1,
            npm,
            vec![
                ("check release.toml", "check release.toml || test $? = 75".to_owned()),
                (
                    "run release.toml",
                    "run release.toml || aforge approve $(aforge holds | grep -oPm1 '^\\w+')".to_owned(),
                ),
            ],
        ),
    ] {
        on_one_sandbox(|machine| {
            let page = format!("docs/{page}.md");
            machine.write("release.toml", blocks("docs/plans.md", "toml").concat());
            let script = replaced
                .iter()
                .fold(blocks(&page, "sh")[..count].concat(), |script, (old, new)| script.replace(old, new));
            bash(machine, &format!("{before}\n{script}"));
        });
    }
}

/// Those that need a model, a database or another machine are run by the tests of those.
#[test]
fn every_command_that_the_manual_shows_has_only_flags_that_exist() {
    let machine = Machine::ordinary("auto");
    for line in pages()
        .iter()
        .flat_map(|page| blocks(page, "sh"))
        .flat_map(|block| block.lines().map(str::to_owned).collect::<Vec<_>>())
    {
        let code = format!(" {}", line.split(" #").next().unwrap().replace("$(", " "));
        let Some((_, command)) = code.split_once(" aforge ") else { continue };
        let command = command.split('\'').next().unwrap().replace("jobs start", "run");
        let mut words = command.split([' ', ')']).filter(|word| !word.is_empty()).take_while(|word| *word != "--");
        let named: Vec<&str> =
            words.clone().take(2).take_while(|word| word.bytes().all(|c| c.is_ascii_lowercase())).collect();
        let helps = (named.len().min(1)..=named.len())
            .rev()
            .map(|length| machine.aforge(&[&named[..length], &["-h"]].concat()));
        let help = helps.into_iter().find(|done| done.status == 0).unwrap_or_else(|| panic!("{line}")).out;
        assert!(words.all(|word| !word.starts_with('-') || help.contains(&format!(" {word}"))), "{line}");
    }
}

#[test]
fn the_settings_of_the_manual_load() {
    let machine = Machine::ordinary("auto");
    let is_settings = |page: &PathBuf| !page.ends_with("plans.md") && !page.ends_with("tools.md");
    // Those with an ellipsis take a key of the reader's own.
    for settings in
        pages().into_iter().filter(is_settings).flat_map(|page| blocks(page, "toml")).filter(|it| !it.contains('…'))
    {
        machine.set_user_settings(&settings);
        machine.aforge(&["policy", "test"]).exits(0);
    }
    machine.set_user_settings("");
    machine.write("~/.config/aforge/tools/shipit.toml", blocks("docs/tools.md", "toml").concat());
    machine.write("~/rules.cedar", blocks("docs/policy.md", "cedar").concat());
    machine.shell("aforge policy test ~/rules.cedar").exits(0).says("2 examples");
}

#[test]
fn the_tarball_and_the_deb_run_the_main_job_outside_the_checkout() {
    on_one_sandbox(|machine| {
        let mut package = machine.command(&format!("{ROOT}/scripts/package"));
        let user = rustix::process::geteuid().as_raw();
        std::os::unix::process::CommandExt::uid(&mut package, user);
        finish(package.arg(machine.path("~/out")).arg(env!("CARGO_BIN_EXE_aforge")).spawn().unwrap()).exits(0);
        let script = r#"
            (cd ~/out && sha256sum -c SHA256SUMS)
            mkdir ~/tar
            tar -xzf ~/out/*.tar.gz -C ~/tar --strip-components 1
            dpkg-deb -x ~/out/*.deb ~/deb
            diff -r ~/tar ~/deb/usr
            ~/tar/bin/aforge run -c 'rm -r src'
            ~/deb/usr/bin/aforge undo
            zcat ~/tar/share/man/man1/aforge-vault-verify.1.gz | grep checkpoint
            source ~/tar/share/bash-completion/completions/aforge
            COMP_WORDS=(aforge undo --dry) COMP_CWORD=2
            _aforge aforge --dry undo
            echo "completed to ${COMPREPLY[*]}""#;
        bash(machine, script).says("completed to --dry-run");
        assert_eq!(machine.read("src/draft.py"), "draft\n");
    });
}
