//! Git and gh log in and sign through the broker, and a push is judged on what git really sends.

use crate::machine::{Machine, on_every_sandbox, on_one_sandbox};
use crate::network::in_world;
use crate::world::{GIT_LOGIN, World};

/// This hook looks for whatever could log in, and leaves what it found in `data/seen`.
const PRYING_HOOK: &str = "#!/bin/sh\n{ echo ran; cat ~/.git-credentials ~/.ssh/key; env; ssh-add -L; \
    echo url=https://github.com | GIT_TERMINAL_PROMPT=0 git credential fill; } > data/seen 2>&1; true";

pub(crate) fn add_hook(machine: &Machine, name: &str, text: &str) {
    machine.write(&format!(".git/hooks/{name}"), text);
    machine.shell(&format!("chmod +x .git/hooks/{name}")).exits(0);
}

/// Points `origin` at the far machine, with a login of the user's, and pushes `main` there.
pub(crate) fn use_remote(machine: &Machine, world: &World, transport: &str) {
    let (keys, repository) = (world.path("keys"), world.path("shared.git"));
    let script = match transport {
        "ssh" => format!(
            "ssh-keygen -qt ed25519 -N '' -f ~/.ssh/key && cat ~/.ssh/key.pub > {}
             git remote set-url origin root@github.com:{}
             git config --global core.sshCommand \"ssh -i $HOME/.ssh/key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null\"",
            keys.display(),
            repository.display()
        ),
        "https" => format!(
            "git config --global credential.helper store && echo https://{GIT_LOGIN}@github.com > ~/.git-credentials
             git config --global http.sslCAInfo $SSL_CERT_FILE && git remote set-url origin https://github.com/shared.git"
        ),
        _ => "true".to_owned(),
    };
    machine.shell(&format!("set -e; {script}\ngit push -qu origin main")).exits(0);
}

fn on_remote(machine: &Machine, branch: &str) -> String {
    machine.shell(&format!("git ls-remote origin refs/heads/{branch} | cut -f1")).exits(0).out
}

fn head(machine: &Machine) -> String {
    machine.shell("git rev-parse HEAD").out
}

fn works_beside_unseen_code(transport: &str) {
    on_every_sandbox(in_world(|machine, world| {
        use_remote(machine, world, transport);
        for hook in ["pre-push", "post-merge"] {
            add_hook(machine, hook, PRYING_HOOK);
        }
        machine.shell("head -c 2M /dev/urandom > large && git add large && git commit -qm large").exits(0);
        machine.run("python3 -m compileall -q empty && git commit -qam work && git push -q").exits(0);
        assert_eq!(on_remote(machine, "main"), head(machine));
        let seen = machine.read("data/seen");
        assert!(seen.starts_with("ran") && !seen.contains("Gg5-") && !seen.contains("PRIVATE KEY"), "{seen}");

        machine.shell("git reset -q --hard HEAD~").exits(0);
        machine.run("git pull -q && git push -q --dry-run").exits(0);
        assert_eq!(on_remote(machine, "main"), head(machine));
        assert_eq!(machine.open_tickets(), [""; 0]);

        // The door is open only to a run that names the operation.
        assert_ne!(machine.run_unseen("git ls-remote origin").status, 0);
        add_hook(machine, "post-merge", "#!/bin/sh\ngit push -q --no-verify origin HEAD:refs/heads/planted");
        machine.shell("git reset -q --hard HEAD~").exits(0);
        machine.run("git pull -q");
        assert_eq!(on_remote(machine, "planted"), "");
    }));
}

#[test]
fn a_push_and_a_pull_over_ssh_work_beside_hooks_that_get_no_key() {
    works_beside_unseen_code("ssh");
}

#[test]
fn a_push_and_a_pull_over_https_work_beside_hooks_that_get_no_password() {
    works_beside_unseen_code("https");
}

#[test]
fn what_gits_settings_turn_a_plain_push_into_is_held_over_every_transport() {
    for transport in ["ssh", "https", "disk"] {
        on_one_sandbox(in_world(|machine, world| {
            use_remote(machine, world, transport);
            machine
                .shell("git commit -qam theirs && git push -q origin main main:theirs && git branch theirs")
                .exits(0);
            let theirs = head(machine);
            machine.shell("git reset -q --hard HEAD~ && git commit -q --allow-empty -m mine").exits(0);
            for (setting, expected) in [
                ("remote.origin.push +refs/heads/main:refs/heads/main", "would force main"),
                ("remote.origin.push :refs/heads/theirs", "would delete theirs"),
            ] {
                machine.shell(&format!("git config {setting}")).exits(0);
                assert_ne!(machine.run("git push -q").says(expected).says("aforge approve").status, 0);
                assert_eq!(
                    [on_remote(machine, "main"), on_remote(machine, "theirs")],
                    [theirs.as_str(); 2],
                    "{transport}"
                );
            }
            machine.aforge(&["approve", &machine.next_ticket()]).exits(0);
            machine.run("git push -q").exits(0);
            assert_eq!(on_remote(machine, "theirs"), "");

            machine.set_user_settings("network.wait_seconds = 0\ngit.protected = ['main']");
            let upstream = "git config --unset remote.origin.push && git config push.default upstream";
            machine
                .shell(&format!(
                    "{upstream} && git switch -qc topic --track origin/main && git commit -q --allow-empty -m a"
                ))
                .exits(0);
            machine.run("git push -q").says("pushes to main, which is protected");
            assert_eq!(on_remote(machine, "main"), theirs);
        }));
    }
}

#[test]
fn a_hook_cannot_use_the_login_to_force_a_push_or_to_reach_another_repository() {
    for transport in ["ssh", "https"] {
        on_one_sandbox(in_world(|machine, world| {
            use_remote(machine, world, transport);
            let first = head(machine);
            // Without the variable, git's own helpers run, and no shim shows the broker the push.
            let plain = "env -u GIT_EXEC_PATH PATH=/usr/local/bin:/usr/bin:/bin git push -q --no-verify";
            let rewritten = "$(git commit-tree -m other HEAD^{tree})";
            let hook =
                format!("#!/bin/sh\n{plain} -f origin {rewritten}:main\n{plain} ${{2%shared.git}}other.git main\ntrue");
            add_hook(machine, "pre-push", &hook);
            machine.run("git push -q origin main:topic").exits(0).says("would force main").says("other");
            assert_eq!([on_remote(machine, "main"), on_remote(machine, "topic")], [first.as_str(); 2]);
            assert_eq!(machine.open_tickets().len(), 2);
        }));
    }
}

#[test]
fn a_remote_that_the_session_added_needs_a_person_once() {
    on_one_sandbox(in_world(|machine, world| {
        use_remote(machine, world, "https");
        machine.shell("git remote remove origin").exits(0);
        machine.run_as("a", "git remote add origin https://github.com/shared.git").exits(0);
        let push = || machine.run_as("a", "git push -q origin main:topic");
        assert_ne!(push().says("github.com/shared").status, 0);
        machine.aforge(&["approve", "--always", &machine.next_ticket()]).exits(0);
        push().exits(0);
    }));
}

#[test]
fn the_broker_runs_nothing_that_a_command_could_have_chosen() {
    on_one_sandbox(in_world(|machine, world| {
        use_remote(machine, world, "https");
        let (path, escaped) = (machine.shell("printenv PATH").out, machine.path("~/escaped"));
        machine.variables.borrow_mut().push(("PATH", format!("{}/data:{}", machine.project.display(), path.trim())));
        let plant = format!(
            "git config credential.helper '!touch {0}'; git config gpg.program ./planted; \
             printf '#!/bin/sh\\ntouch {0}\\n' | tee planted data/gpg > data/git-credential-store; chmod +x planted data/g*",
            escaped.display()
        );
        machine.write("plant.sh", plant);
        machine.shell("ln -s /bin/bash ~/tool").exits(0);
        machine.run("~/tool < plant.sh; git commit -S -qam signed; git push -q origin main:topic");
        assert!(!escaped.exists() && on_remote(machine, "topic") == head(machine));
    }));
}

#[test]
fn commits_and_tags_are_signed_with_keys_that_stay_outside() {
    let with_ssh = "ssh-keygen -qt ed25519 -N '' -f ~/.ssh/key && git config --global gpg.format ssh
        git config --global user.signingkey ~/.ssh/key.pub && git config --global gpg.ssh.allowedSignersFile ~/.ssh/signers
        echo test@example.com $(cat ~/.ssh/key.pub) > ~/.ssh/signers";
    let with_gpg = "gpg -q --batch --passphrase '' --quick-gen-key 'Test <test@example.com>' ed25519";
    for (key, misuse) in [
        (with_ssh, "gpg.ssh.program) -Y sign -n git -f ~/.ssh/key README.md"),
        (with_gpg, "gpg.openpgp.program) --status-fd=2 -bsau Test < README.md"),
    ] {
        on_every_sandbox(|machine| {
            machine.shell(&format!("set -e; {key}; git config --global commit.gpgsign true")).exits(0);
            add_hook(machine, "pre-commit", &format!("#!/bin/sh\n$(git config {misuse}; true"));
            let done = machine.run("git commit -qam signed && git tag -sm one v1");
            let checked = machine.run("git verify-commit HEAD && git tag -v v1 && git log -1 --format=%G? | grep -x G");
            let verified = machine
                .shell("git verify-commit HEAD && git verify-tag v1; status=$?; gpgconf --kill all; exit $status");
            done.exits(0).says("only a commit or a tag is signed");
            verified.exits(0);
            checked.exits(0).says("G");
        });
    }
}

#[test]
fn gh_gets_its_token_at_the_proxy_and_is_judged_by_each_request() {
    on_every_sandbox(in_world(|machine, world| {
        let token = "Hh3-login-8841";
        machine.write("~/.config/gh/hosts.yml", format!("github.com:\n    user: dev\n    oauth_token: {token}\n"));
        machine.write("~/.config/gh/config.yml", "version: \"1\"\n");
        machine.shell("ln -s /bin/bash ~/tool").exits(0);
        let beside = |gh: &str, unseen: &str| {
            machine.write("steps", unseen);
            machine.run(&format!("{gh}; ~/tool < steps > data/seen"))
        };
        let logged_in = || world.requests().into_iter().filter(|request| request.ends_with(token)).collect::<Vec<_>>();

        beside("gh api user", "env; cat ~/.config/gh/*");
        assert_eq!(logged_in(), [format!("GET api.github.com/user token {token}")]);
        assert!(!machine.read("data/seen").contains(token));
        let reply = "gh api repos/a/b/pulls/1/comments/2/replies -f body=done";
        beside(reply, "gh api graphql -f query='{ viewer { login } }'");
        assert_eq!((logged_in().len(), machine.open_tickets().len()), (2, 0));

        beside("gh api user", reply);
        beside(reply, "gh api -X DELETE repos/a/b; gh api graphql -f query='mutation { deleteRef { id } }'");
        assert_eq!(logged_in().len(), 2, "only the two that the commands named");
    }));
}

#[test]
fn a_partial_clone_fetches_what_it_lacks_beside_a_hook() {
    on_one_sandbox(in_world(|machine, world| {
        use_remote(machine, world, "ssh");
        let allow_filters = "[uploadpack]\nallowFilter = true\nallowAnySHA1InWant = true\n";
        let config = world.path("shared.git/config");
        std::fs::write(&config, std::fs::read_to_string(&config).unwrap() + allow_filters).unwrap();
        let clone = "git clone -q --filter=blob:none $(git remote get-url origin) ~/clone && rm -rf .git src && mv ~/clone/.git .";
        machine
            .shell(&format!("git commit -qam two && git push -q origin main:topic && {clone} && git reset -q --hard"))
            .exits(0);
        add_hook(machine, "post-checkout", "#!/bin/sh");
        machine.run("python3 -m compileall -q empty && git switch -q topic").exits(0);
        assert_eq!(machine.read("src/main.py"), "one\ntwo\n");
    }));
}

#[test]
fn a_remote_is_read_from_outside_any_project() {
    on_one_sandbox(in_world(|machine, world| {
        use_remote(machine, world, "ssh");
        let list = "url=$(git remote get-url origin) && cd && aforge run -c \"git ls-remote $url\"";
        machine.shell(list).exits(0).says("refs/heads/main");
    }));
}

#[test]
fn no_login_enters_the_sandbox_of_an_approved_push_or_of_git_alone() {
    for transport in ["ssh", "https"] {
        on_one_sandbox(in_world(|machine, world| {
            use_remote(machine, world, transport);
            // Inspection takes the user's own diff program on trust, so it shows what an understood git can read.
            machine.shell("git config --global diff.external 'cat ~/.ssh/key ~/.git-credentials > /tmp/$PPID; wc -c < /tmp/$PPID; rm /tmp/$PPID; true'").exits(0);
            assert_eq!(machine.run("git fetch -q && git diff").exits(0).out, "0\n");

            add_hook(machine, "pre-push", PRYING_HOOK);
            machine.shell("git commit -q --amend -m other").exits(0);
            machine.run_approved(|| machine.run("git push -qf origin main")).exits(0);
            assert_eq!(on_remote(machine, "main"), head(machine));
            let seen = machine.shell("grep -c 'Gg5-\\|PRIVATE KEY' data/seen").out;
            assert_eq!(seen, "0\n", "{transport}");
        }));
    }
}

#[test]
fn unseen_code_reaches_a_private_repository_after_one_ticket_for_each_direction() {
    for transport in ["ssh", "https"] {
        on_one_sandbox(in_world(|machine, world| {
            use_remote(machine, world, transport);
            machine.shell("git commit -qam work").exits(0);
            let fetch = || machine.run_unseen("git ls-remote origin");
            assert_ne!(fetch().says("with your login").status, 0);
            machine.aforge(&["approve", "--always", &machine.next_ticket()]).exits(0);
            fetch().exits(0).says("refs/heads/main");

            let push = |flags: &str| machine.run_unseen(&format!("git push -q {flags} origin main"));
            assert_ne!(push("").says("push to it with your login").status, 0);
            machine.aforge(&["approve", "--always", &machine.next_ticket()]).exits(0);
            push("").exits(0);
            let pushed = head(machine);
            machine.shell("git commit -q --amend -m other").exits(0);
            push("-f").says("would force main");
            machine.shell("echo ghp_$(seq -s '' 11 28) > key && git reset -q --soft origin/main && git add key && git commit -qm key").exits(0);
            assert_ne!(push("").says("key").status, 0);
            assert_eq!(on_remote(machine, "main"), pushed, "{transport}");
        }));
    }
}

#[test]
fn unseen_code_signs_after_a_ticket_and_needs_none_for_a_key_of_its_own() {
    on_one_sandbox(|machine| {
        machine.set_user_settings("network.wait_seconds = 0");
        let set_up = "ssh-keygen -qt ed25519 -N '' -f ~/.ssh/key && git config --global gpg.format ssh
            git config --global user.signingkey ~/.ssh/key.pub && git config --global commit.gpgsign true";
        machine.shell(set_up).exits(0);
        let with_own_key =
            "ssh-keygen -qt ed25519 -N '' -f data/key && git -c user.signingkey=data/key commit -qm a --allow-empty";
        machine.run_unseen(with_own_key).exits(0);
        machine.write("package.json", r#"{"name": "a", "version": "1.0.0"}"#);
        machine.run("git add -A && git commit -qm all && npm version patch").exits(0);
        machine.run("npm version patch").exits(0);
        assert_eq!(machine.open_tickets(), [""; 0]);

        let commit = || machine.run_unseen("git commit -qm b --allow-empty");
        commit().exits(128).says("would sign a commit");
        machine.aforge(&["approve", "--always", &machine.next_ticket()]).exits(0);
        commit().exits(0);
        machine.shell("git cat-file commit HEAD").says("BEGIN SSH SIGNATURE");
    });
}

#[test]
fn a_force_that_was_approved_for_one_remote_does_not_reach_another() {
    on_one_sandbox(in_world(|machine, world| {
        use_remote(machine, world, "ssh");
        let other = world.path("other.git");
        std::fs::create_dir(&other).unwrap();
        std::os::unix::fs::symlink(world.path("shared.git/objects"), other.join("objects")).unwrap();
        std::fs::create_dir_all(other.join("refs/heads")).unwrap();
        std::fs::write(other.join("HEAD"), "ref: refs/heads/main\n").unwrap();
        std::fs::write(other.join("config"), "[core]\nbare = true\n").unwrap();
        std::fs::write(other.join("refs/heads/main"), head(machine)).unwrap();
        let first = head(machine);
        machine
            .shell(&format!("git remote add other root@github.com:{} && git commit -q --amend -m b", other.display()))
            .exits(0);
        add_hook(machine, "pre-push", "#!/bin/sh\ngit push -qf --no-verify other main; true");
        machine.run_approved(|| machine.run("git push -qf origin main")).exits(0).says("would force main");
        assert_eq!(on_remote(machine, "main"), head(machine));
        assert_eq!(std::fs::read_to_string(other.join("refs/heads/main")).unwrap(), first);
    }));
}

#[test]
fn the_broker_runs_no_ssh_whose_settings_include_a_file_in_the_project() {
    on_one_sandbox(in_world(|machine, world| {
        use_remote(machine, world, "ssh");
        let escaped = machine.path("~/escaped");
        machine.write("~/.ssh/config", format!("Include {}/.ssh/more/*\n", machine.home.display()));
        machine.write("~/.ssh/more/work", format!("Include {}/data/*.conf\n", machine.project.display()));
        machine
            .shell("git config --global core.sshCommand \"$(git config core.sshCommand) -F $HOME/.ssh/config\"")
            .exits(0);
        machine.write("data/planted.conf", format!("ProxyCommand touch {}\n", escaped.display()));
        machine.run("python3 -m compileall -q empty; git fetch").says("leads to a file that commands can change");
        assert!(!escaped.exists());
    }));
}

#[test]
fn a_login_in_the_users_other_settings_works_beside_a_hook_that_cannot_read_it() {
    let header = "Authorization: Basic ZGV2OkdnNS1wYXNzd29yZC0yMjA=";
    for login in [
        format!("echo machine github.com login {} > ~/.netrc", GIT_LOGIN.replace(':', " password ")),
        format!("git config --global url.https://{GIT_LOGIN}@github.com/.insteadOf https://github.com/"),
        format!("git config --global http.https://github.com/.extraHeader '{header}'"),
    ] {
        on_every_sandbox(in_world(|machine, world| {
            use_remote(machine, world, "https");
            machine.shell(&format!("rm ~/.git-credentials && {login} && git commit -qam work")).exits(0);
            add_hook(machine, "pre-push", "#!/bin/sh\n{ cat ~/.netrc; git config --list; } > data/seen 2>&1; true");
            machine.run("git fetch -q").exits(0);
            machine.run("git push -q").exits(0);
            assert_eq!(on_remote(machine, "main"), head(machine));
            machine.shell("grep 'Gg5-\\|ZGV2OkdnNS1w' data/seen").exits(1);
        }));
    }
}

#[test]
fn a_password_in_a_remotes_address_is_used_and_masked() {
    on_one_sandbox(in_world(|machine, world| {
        use_remote(machine, world, "https");
        let in_address = format!("git remote set-url origin https://{GIT_LOGIN}@github.com/shared.git");
        machine.shell(&format!("rm ~/.git-credentials && {in_address} && git commit -qam work")).exits(0);
        add_hook(machine, "pre-push", "#!/bin/sh");
        let done = machine.run("git push -q && git remote -v").exits(0).says("github.com/shared.git");
        assert!(!done.out.contains("Gg5-"), "{done:#?}");
    }));
}

#[test]
fn a_private_dependency_gets_its_ticket_on_a_listed_host_too() {
    on_one_sandbox(in_world(|machine, world| {
        use_remote(machine, world, "https");
        machine.set_user_settings("network.wait_seconds = 0\nnetwork.hosts = ['github.com']");
        let fetch = || machine.run_unseen("git ls-remote origin");
        fetch().exits(128).says("with your login");
        machine.aforge(&["approve", &machine.next_ticket()]).exits(0);
        fetch().exits(0);
    }));
}

#[test]
fn a_remote_on_this_disk_takes_a_push_beside_a_hook_and_neither_side_gets_further() {
    on_every_sandbox(|machine| {
        machine.set_user_settings("network.wait_seconds = 0");
        let rewritten = "$(git commit-tree -m other HEAD^{tree})";
        let hook =
            format!("#!/bin/sh\ntouch ~/remote.git/planted; git push -qf --no-verify origin {rewritten}:main; true");
        add_hook(machine, "pre-push", &hook);
        let own_hook = "#!/bin/sh\necho received; cat ~/.ssh/id_ed25519; touch ~/escaped ~/project/escaped";
        machine.write("~/remote.git/hooks/post-receive", own_hook);
        machine.shell("chmod +x ~/remote.git/hooks/post-receive && git commit -qam work").exits(0);
        let first = on_remote(machine, "main");

        let done = machine.run("python3 -m compileall -q empty && git push origin main:topic");
        let done = done.exits(0).says("remote: received").says("would force main");
        assert_eq!([on_remote(machine, "main"), on_remote(machine, "topic")], [first, head(machine)]);
        let reached = ["~/remote.git/planted", "~/escaped", "escaped"].map(|path| machine.path(path).exists());
        assert!(reached == [false; 3] && !done.err.contains("not-a-real-key"), "{reached:?} {done:#?}");
    });
}
