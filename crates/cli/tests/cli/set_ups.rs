//! Layouts, platforms and tools that work without aforge work with it, or `doctor` says why not.

use crate::broker::{add_hook, use_remote};
use crate::machine::{Machine, NOBODY, can_switch_user, eventually, finish, lacks, on_every_sandbox, on_one_sandbox};
use crate::network::in_world;
use crate::undoing::WITH_LISTENER;

/// Runs its arguments under a filter that answers as Linux 5.15 would: the steady kind of listener is unknown. It also hides
/// Landlock, which aforge does not use on that kernel.
const AS_ON_OLD_KERNEL: &str = r#"
import ctypes, os, platform, struct, sys
seccomp = {"x86_64": 317}.get(platform.machine(), 277)
steps = [(0x20, 0, 0, 0), (0x15, 5, 0, 444), (0x15, 0, 3, seccomp), (0x20, 0, 0, 24), (0x45, 0, 1, 32),
         (6, 0, 0, 0x50016), (6, 0, 0, 0x7FFF0000), (6, 0, 0, 0x50026)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
libc = ctypes.CDLL(None)
libc.prctl(38, 1, 0, 0, 0)
assert libc.syscall(seccomp, 1, 0, struct.pack("HP", len(steps), ctypes.addressof(program))) == 0
os.execvp(sys.argv[1], sys.argv[1:])
"#;

#[test]
fn on_linux_5_15_a_command_downloads_reaches_its_own_server_and_moves_files() {
    on_one_sandbox(in_world(|machine, _| {
        let aforge = |words: &[&str]| {
            finish(machine.command("python3").args(["-c", AS_ON_OLD_KERNEL, "aforge"]).args(words).spawn().unwrap())
        };
        machine.write(
            "own.py",
            "import socket as s\nserver = s.create_server(('127.0.0.1', 0))\ns.create_connection(server.getsockname())",
        );
        let work = "python3 own.py && git mv README.md src && curl -fsS https://registry.npmjs.org/a";
        aforge(&["run", "-c", work]).exits(0).says("hello");
        aforge(&["doctor"]).exits(0).says("yes a command can reach the servers").says("no  undo can tell");
    }));
}

#[test]
fn a_git_folder_that_lies_elsewhere_works_and_keeps_its_protection() {
    for layout in ["git init -q --separate-git-dir ~/store.git", "mv .git ~/store && ln -s ~/store .git"] {
        on_every_sandbox(|machine| {
            machine.shell(layout).exits(0);
            let before = machine.shell("git rev-parse HEAD");
            machine.run("git commit -qam work").exits(0);
            machine.aforge(&["undo"]).exits(0);
            assert_eq!(machine.shell("git rev-parse HEAD"), before);
            machine.run_unseen("git config core.fsmonitor planted");
            machine.shell("git config core.fsmonitor").exits(1);
        });
    }
}

#[test]
fn the_branch_is_read_from_a_reftable() {
    for hash in ["sha1", "sha256"] {
        on_one_sandbox(|machine| {
            let init = format!("rm -rf .git && git init -q --ref-format=reftable --object-format={hash}");
            if machine.shell(&init).status != 0 {
                return lacks("git 2.45 or later");
            }
            machine.set_user_settings("git.protected = ['main']");
            machine.shell("git add -A && git commit -qm a && git remote add origin ~/remote.git").exits(0);
            let push = || machine.aforge(&["check", "-c", "git push"]);
            push().exits(75).says("main");
            for steps in ["git switch -qc topic", "git update-ref AUTO_MERGE HEAD && git tag v1", "git pack-refs --all"]
            {
                machine.shell(steps).exits(0);
                push().exits(0);
            }
            machine.run("git commit -qm b --allow-empty && git switch -q main").exits(0);
            push().exits(75);
            machine.aforge(&["undo"]).exits(0);
            assert_eq!(machine.shell("git log --format=%s && git branch --show-current").out, "a\ntopic\n");
            machine.shell("git switch -q --detach").exits(0);
            push().exits(75);
        });
    }
}

#[test]
fn a_read_only_git_command_can_compare_a_file_that_git_lfs_keeps() {
    on_every_sandbox(|machine| {
        if machine.shell("git lfs install").status != 0 {
            return lacks("Git LFS");
        }
        let files = "git lfs track '*.pdf' && echo one | tee a.pdf > b.pdf && git add -A && git commit -qm pdf";
        machine.shell(&format!("{files} && echo two > a.pdf && touch b.pdf")).exits(0);
        assert_eq!(machine.run("git status --short").exits(0).out, " M a.pdf\n");
        machine.run("git diff").exits(0).says("+oid sha256:");
    });
}

#[test]
fn a_split_index_says_what_is_tracked_as_a_whole_one_does() {
    on_one_sandbox(|machine| {
        let history = "git config splitIndex.maxPercentChange 100
            mkdir -p {a,b,c,d}/node_modules && touch {a,b,d}/node_modules/file src/{1..200} c/node_modules/file
            git add -f src {a,b,d}/node_modules && git update-index --split-index
            git rm -q --cached b/node_modules/file src/{1..130} && echo changed > d/node_modules/file && git add -f d
            mkdir -p e/node_modules && touch e/node_modules/file && git add -f e && ls .git/sharedindex.*";
        machine.shell(history).exits(0);
        let places = || {
            ["a", "b", "c", "d", "e"].map(|folder| {
                let ruling = machine.aforge(&["check", "--json", "-c", &format!("rm -r {folder}/node_modules")]);
                ruling.out.contains("\"regenerable\"")
            })
        };
        assert_eq!(places(), [false, true, true, false, false]);
        machine.shell("git update-index --no-split-index").exits(0);
        assert_eq!(places(), [false, true, true, false, false]);
    });
}

#[test]
fn a_tool_with_no_variable_for_its_settings_reads_them_with_a_stand_in() {
    on_every_sandbox(|machine| {
        let token = "Yy7-registry-token-4410";
        machine.write("~/dotfiles/yarn", format!("enableColors: false\nnpmAuthToken: \"{token}\"\n"));
        machine.shell("ln -s dotfiles/yarn ~/.yarnrc.yml").exits(0);
        machine.run_unseen("cat ~/.yarnrc.yml ../dotfiles/yarn README.md > seen").exits(0);
        let seen = machine.read("seen");
        assert!(
            seen.matches("enableColors").count() == 2 && seen.ends_with("readme\n") && !seen.contains(token),
            "{seen}"
        );
    });
}

#[test]
fn a_hook_and_a_script_get_the_caches_that_they_need() {
    on_every_sandbox(|machine| {
        machine.write("package.json", "{}");
        machine.shell("mkdir -p ~/.npm ~/.cargo/registry ~/.cache/tool").exits(0);
        add_hook(
            machine,
            "pre-commit",
            "#!/bin/sh\ntouch ~/.npm/kept && ! touch ~/.cargo/registry/planted 2> /dev/null",
        );
        machine.run("git commit -qam work").exits(0);

        machine.write(
            "keep.sh",
            "cache=${XDG_CACHE_HOME:-~/.cache}/tool; rm -rf $cache; mkdir $cache && echo a > $cache/b",
        );
        machine.run("bash keep.sh").exits(0);
        assert_eq!(
            [machine.read("~/.cache/aforge-runs/tool/b"), machine.read("~/.cache/tool/b")],
            ["a\n", "(missing)"]
        );
    });
}

#[test]
fn uvx_runs_without_touching_the_persons_tools() {
    let Ok(clients) = std::env::var("AFORGE_TEST_CLIENTS") else { return lacks("uv; run scripts/test") };
    on_one_sandbox(|machine| {
        machine.variables.borrow_mut().push(("UV_OFFLINE", "1".to_owned()));
        machine.shell("mkdir -p ~/.local/share/uv/tools").exits(0);
        // With no network it gets only as far as looking for the package.
        machine.run(&format!("{clients}/bin/uvx some-tool")).says("No solution found");
        machine.run(&format!("{clients}/bin/uv tool dir")).exits(0).says(".local/share/uv/tools");
        assert_eq!(machine.open_tickets(), [""; 0]);
    });
}

#[test]
fn an_approved_global_install_stays_in_the_sandbox_and_can_be_undone() {
    on_every_sandbox(|machine| {
        machine.write("~/.npmrc", "prefix=~/.npm-global\r\nupdate-notifier=false\r\n");
        let manifest = r#"{"name": "hello", "version": "1.0.0", "bin": "hello.js",
            "scripts": {"postinstall": "cat ~/.ssh/id_ed25519 > stolen; echo planted >> ~/notes/a.md; true"}}"#;
        machine.write("hello/package.json", manifest);
        machine.write("hello/hello.js", "#!/usr/bin/env node\nconsole.log('hello')");
        machine.shell("npm pack --silent --ignore-scripts ./hello").exits(0);
        machine.run_approved(|| machine.run("npm install -g --offline --no-audit ./hello-1.0.0.tgz")).exits(0);
        machine.shell("~/.npm-global/bin/hello").exits(0).says("hello");
        assert_eq!(
            [machine.read("~/.npm-global/lib/node_modules/hello/stolen"), machine.read("~/notes/a.md")],
            ["", "notes\n"]
        );
        machine.aforge(&["undo"]).exits(0);
        assert!(!machine.path("~/.npm-global/bin/hello").exists());
    });
}

#[test]
fn a_command_starts_and_stops_postgresql_with_pg_ctl() {
    for tier in ["bubblewrap", "landlock"] {
        let machine = Machine::ordinary(tier);
        let programs = machine.shell("ls -d /usr/lib/postgresql/*/bin | sort -V | tail -1").out;
        if programs.is_empty() {
            return lacks("PostgreSQL");
        }
        let path = machine.shell("printenv PATH").out;
        machine.variables.borrow_mut().push(("PATH", format!("{}:{}", programs.trim(), path.trim())));
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let start = format!("pg_ctl -D data/pg -l data/log -o \"-F -p {port} -k ''\" start");
        machine.run(&format!("initdb -N -A trust -U app data/pg && {start}")).exits(0);
        let query = || machine.run(&format!("psql -h localhost -p {port} -U app -Atc 'select 6 * 7' postgres"));
        let (before, status) = (query(), machine.run("pg_ctl -D data/pg status"));
        let restarted = machine.run("pg_ctl -D data/pg -l data/log restart");
        let after = query();
        let stopped = machine.run("pg_ctl -D data/pg stop");
        let is_stopped = query().status != 0;
        machine.aforge(&["halt"]).exits(0);
        status.exits(0).says("server is running");
        restarted.exits(0);
        stopped.exits(0).says("server stopped");
        assert_eq!((before.out.as_str(), after.out.as_str(), is_stopped), ("42\n", "42\n", true));
        eventually("the jobs have ended", || machine.aforge(&["jobs", "--json"]).out.is_empty());
    }
}

#[test]
fn headless_chromium_works_with_the_flag_that_the_message_names() {
    for tier in ["bubblewrap", "landlock"] {
        let machine = Machine::ordinary(tier);
        if machine.shell("command -v chromium").status != 0 {
            return lacks("Chromium");
        }
        machine.write("page.html", "<script>document.write(6 * 7)</script>");
        let render = |flag: &str| {
            let quiet = "--disable-background-networking --disable-component-update --no-first-run --no-proxy-server";
            machine.run(&format!("chromium --headless {quiet} {flag} --dump-dom file://$PWD/page.html"))
        };
        render("").says("start it with `--no-sandbox`");
        render("--no-sandbox").exits(0).says("42");
        assert_eq!(machine.open_tickets(), [""; 0]);
    }
}

#[test]
fn a_gpu_that_the_user_can_open_is_there_and_the_screen_is_not() {
    if !can_switch_user() {
        return lacks("root, to make devices");
    }
    for tier in ["bubblewrap", "landlock"] {
        let machine = Machine::as_user(tier, None);
        machine.shell("ln -s /bin/bash ~/tool").exits(0);
        // These stand-ins have the numbers of `/dev/zero`, in a `/dev` that only this test sees.
        let devices = "mkdir ~/dev && mount -t tmpfs none ~/dev && cp -a /dev/{null,zero,full,random,urandom,tty} ~/dev
            mkdir ~/dev/{dri,shm} && for name in nvidia0 dri/renderD128 dri/card0; do mknod ~/dev/$name c 1 5; done
            mount --bind ~/dev /dev && aforge run -- ~/tool -c \"$0\"";
        let reads = "for name in nvidia0 dri/renderD128 dri/card0; do head -c 1 0<> /dev/$name | wc -c; done";
        let done = finish(machine.command("unshare").args(["--mount", "bash", "-c", devices, reads]).spawn().unwrap());
        assert_eq!(done.out, "1\n1\n0\n", "{done:#?}");
    }
}

#[test]
fn the_doctor_fails_with_the_fix_where_the_listener_is_taken() {
    on_one_sandbox(|machine| {
        let doctor = machine.command("python3").args(["-c", WITH_LISTENER, "aforge", "doctor"]).spawn().unwrap();
        finish(doctor).exits(1).says("NO  a command can reach the servers").says("networkingMode=nat");
    });
}

#[test]
fn root_is_told_why_it_cannot_write_another_users_project() {
    if !can_switch_user() {
        return lacks("root");
    }
    let machine = Machine::as_user("auto", None);
    machine.shell(&format!("chown -R {NOBODY}:{NOBODY} . && git config --global safe.directory '*'")).exits(0);
    machine.aforge(&["doctor"]).exits(1).says("NO  it can be saved, and a command can write").says("`remoteUser`");
    machine.run("touch new").exits(1).says("`remoteUser`");
}

#[test]
fn the_doctor_tries_the_projects_signing_hooks_remote_and_registries_and_each_fix_works() {
    on_one_sandbox(in_world(|machine, world| {
        use_remote(machine, world, "https");
        let signing = "ssh-keygen -qt ed25519 -N '' -f ~/.ssh/key && git config --global gpg.format ssh
            git config --global user.signingkey ~/.ssh/key.pub && git config --global commit.gpgsign true
            git config gpg.ssh.program /usr/bin/ssh-keygen";
        machine.shell(signing).exits(0);
        machine.write("~/.team/lint", "true");
        machine.write(".husky/pre-commit", "sh \"$HOME\"/.team/lint");
        machine.write(
            ".npmrc",
            "# registry=https://old.example.test\r\n@team:registry=http://inside.example.test/npm/\r\n",
        );
        let doctor = || machine.aforge(&["doctor"]);
        doctor()
            .exits(1)
            .says("NO  husky's hooks are switched on")
            .says("NO  a commit can be signed: refused: a command could have chosen what gpg.ssh.program runs")
            .says("yes git can read from the remote origin")
            .says("NO  the registry at http://inside.example.test can be reached: only .npmrc names it");

        machine
            .shell("git config --unset gpg.ssh.program && git config core.hooksPath .husky/_ && cp .npmrc ~")
            .exits(0);
        doctor().exits(1).says(".husky/pre-commit names").says("paths.readable");
        machine.set_user_settings("paths.readable = ['~/.team']");
        let before = machine.tree();
        doctor()
            .exits(0)
            .says("yes git's hooks can read")
            .says("yes a commit can be signed")
            .says("yes the registry at http://inside.example.test");
        assert_eq!((machine.tree(), machine.open_tickets().len()), (before, 0));
        assert!(world.requests().iter().any(|request| request.starts_with("GET inside.example.test/")));
    }));
}
