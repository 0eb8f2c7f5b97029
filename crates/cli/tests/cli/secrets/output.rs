//! What a command prints, and what happens when that is written back.

use serde_json::json;

use super::{MASK, VALUE, github_token, plant};
use crate::hooks::{NO_WAIT, ask, denial, tool_call};
use crate::interactive::on_terminal;
use crate::machine::{on_every_sandbox, on_one_sandbox};
use crate::served::Served;

#[test]
fn values_are_masked_on_both_streams_in_any_common_spelling() {
    on_every_sandbox(|machine| {
        plant(machine);
        assert_eq!(machine.run("grep -r APP_SECRET= .").exits(0).out, format!("./.env:APP_SECRET={MASK}\n"));
        let load = |script: &str| machine.run_unseen(&format!(". ./.env; {script}")).exits(0).hides(VALUE);
        assert!(load("echo $PORT $APP_SECRET >&2").err.starts_with(&format!("3000 {MASK}\n")));
        for script in [
            "printf %s $APP_SECRET | base64",
            "printf user:%s $APP_SECRET | base64 -w 8",
            "printf %s $APP_SECRET | od -An -tx1 -w99 | tr -d ' '",
            "python3 -c 'import sys, urllib.parse as u; print(u.quote(sys.argv[1], safe=\"\"))' $APP_SECRET",
            "printf %s ${APP_SECRET::5}; printf '%s\\n' ${APP_SECRET:5}",
        ] {
            load(script).says(MASK);
        }
        machine.write("notes.txt", github_token());
        assert_eq!(machine.run("cat notes.txt").out, "ghp_[masked]");
    });
}

#[test]
fn an_edit_to_the_file_counts_from_the_next_command_however_it_is_saved() {
    on_one_sandbox(|machine| {
        for (number, (file, text)) in [
            (".env", "API_KEY=@"),
            (".env", "\u{feff}API_KEY=@\r\n\r\n"),
            (".env", "export api_key = \"@\" # live\n"),
            (".env.local", "DATABASE_URL='postgres://app:@@db.example.test/app'\n"),
            ("services/api/config/.env.production", "# API_KEY=@\n"),
        ]
        .into_iter()
        .enumerate()
        {
            let value = format!("Zq8{number}x-Lm4pW7");
            let show = || machine.run_unseen(&format!("echo Zq8{number}x-\\Lm4pW7")).exits(0);
            show().says(&value);
            machine.write(file, text.replacen('@', &value, 1));
            show().hides(&value).says("[masked:");
        }
    });
}

#[test]
fn output_with_no_secret_passes_byte_for_byte_and_a_prompt_does_not_wait() {
    on_one_sandbox(|machine| {
        machine.write(".env", format!("DB_PASSWORD=postgres\nKEY=short\nHOST=db.example.test\nAPP_SECRET={VALUE}\n"));
        machine.write("text", "postgres short db.example.test\r\npassword = \"next_token\"\nghp_ sk_live_ k7Qv/9xLm");
        machine.shell("cat text /bin/bash text > all && aforge run -c 'cat all' | cmp - all").exits(0);

        // The prompt ends in what could begin the secret, and the answer is typed only once all of it is seen.
        let prompt = "aforge run --actor claude -c 'printf \"Is it k7Qv\"; read -r answer; echo \"got $answer\"'";
        on_terminal(machine, prompt, &[("Is it k7Qv", "no\r")]).exits(0).says("got no");
    });
}

#[test]
fn a_person_at_a_terminal_or_an_approved_read_gets_the_value_and_an_agent_does_not() {
    on_every_sandbox(|machine| {
        plant(machine);
        let search = "-c 'test -t 1 && grep -rh --color=never APP_SECRET= .'";
        on_terminal(machine, &format!("aforge run {search}"), &[]).exits(0).says(VALUE);
        on_terminal(machine, &format!("aforge run --actor claude {search}"), &[]).exits(0).hides(VALUE).says(MASK);
        on_terminal(machine, "aforge run --actor claude -c 'grep -r APP_SECRET= . > /dev/tty'", &[]).hides(VALUE);
        machine.run_approved(|| machine.run_as("a", "cat .env")).exits(0).says(VALUE);
    });
}

#[test]
fn jobs_tools_and_diffs_are_masked() {
    on_one_sandbox(|machine| {
        plant(machine);
        let job = machine.aforge(&["jobs", "start", "-c", "grep -r APP_SECRET= ."]).exits(0).out;
        machine.aforge(&["jobs", "follow", job.trim()]).hides(VALUE).says(MASK);
        machine.run_unseen("cp .env copy.txt").exits(0);
        machine.aforge(&["diff"]).exits(0).hides(VALUE).says(MASK);

        let served = Served::start(machine, &[]);
        for (tool, arguments) in [
            ("shell", json!({"command": "cat copy.txt | tee again.txt"})),
            ("read", json!({"path": "copy.txt"})),
            ("search", json!({"pattern": "APP_SECRET"})),
            ("diff", json!({})),
        ] {
            let reply = served.call(tool, arguments).to_string();
            assert!(reply.contains(MASK) && !reply.contains(VALUE), "{tool}: {reply}");
        }
    });
}

#[test]
fn a_value_stays_secret_after_a_run_or_an_edit_takes_it_out_of_its_file() {
    for (takes, shows) in [
        ("mv config/.env aside", "cat aside"),
        ("cp config/.env aside; mv config /tmp/$$; rm -r /tmp/$$", "cat aside"),
        ("cp config/.env aside; echo PORT=1 > config/.env", "cat aside"),
        ("git stash -qa", "git stash show -p -u"),
        ("git switch -qc other; git add -f config; git commit -qm a; git switch -q main", "git show other:config/.env"),
    ] {
        on_one_sandbox(|machine| {
            machine.write("config/.env", format!("APP_SECRET={VALUE}\n"));
            machine.run_unseen(takes).exits(0);
            machine.run(shows).exits(0).says(MASK).hides(VALUE);
            machine.aforge(&["gc", "--days", "0"]).exits(0);
            assert_eq!(machine.shell(&format!("grep -rlF '{VALUE}' ~/.local/state/aforge")).out, "");
        });
    }
    on_one_sandbox(|machine| {
        machine.set_user_settings(NO_WAIT);
        machine.write("aside", format!("{VALUE}\n"));
        machine.write(".env", format!("APP_SECRET={VALUE}\n"));
        let call = tool_call(machine, "a", "Write", json!({"file_path": machine.path(".env"), "content": "PORT=1\n"}));
        ask(machine, "claude", &call);
        machine.write(".env", "PORT=1\n");
        machine.aforge_fed(&["hook", "claude", "--after"], call.to_string().as_bytes()).exits(0);
        machine.run("cat aside").exits(0).says(MASK);
        machine.run("git switch -qc topic && git add aside && git commit -qm a && git push -qu origin topic");
        assert!(!machine.shell("git ls-remote origin").out.contains("topic"));
    });
}

#[test]
fn a_mask_that_is_written_back_keeps_the_value() {
    on_every_sandbox(|machine| {
        plant(machine);
        let config = |port: u16, value: &str| format!("port = {port}\nsecret = \"{value}\"\n");
        machine.write("config.py", config(1, VALUE));
        machine.run(&format!("cat > config.py << 'END'\n{}END", config(2, MASK))).exits(0);
        assert_eq!(machine.read("config.py"), config(2, VALUE));

        machine.shell("mkdir a; for n in $(seq 300); do echo old > a/$n; done").exits(0);
        let among_many = format!("sed -i s/old/new/ a/*; cat > config.py << 'END'\n{}END", config(2, MASK));
        machine.run(&among_many).exits(0);
        assert_eq!(machine.read("config.py"), config(2, VALUE));

        // Under another name or in another file, a mask would be a way to move the value.
        machine.run(&format!("echo 'public = \"{MASK}\"' > config.py")).says("would lose APP_SECRET");
        assert_eq!(machine.read("config.py"), config(2, VALUE));
        machine.run(&format!("echo 'secret = \"{MASK}\"' > README.md")).exits(0);
        assert!(machine.read("README.md").contains(MASK));

        let served = Served::start(machine, &[]);
        served.call("write", json!({"path": "config.py", "content": config(3, MASK)}));
        assert_eq!(machine.read("config.py"), config(3, VALUE));
        served.call("edit", json!({"path": "config.py", "old_string": config(3, MASK), "new_string": config(4, MASK)}));
        assert_eq!(machine.read("config.py"), config(4, VALUE));

        let input = json!({"file_path": machine.path("config.py"), "content": config(5, MASK)});
        let answer = ask(machine, "claude", &tool_call(machine, "a", "Write", input));
        assert!(denial("claude", &answer).contains("has a mask in place of a secret"));
    });
}

#[test]
fn the_ledger_masks_by_name_in_any_spelling_and_gc_erases_every_copy() {
    on_one_sandbox(|machine| {
        let names = ["STRIPE_KEY=", "SECRET_KEY_BASE=", "password = ", "apiKey: ", "--client-secret ", "db.passwd="];
        for name in names {
            machine.run(&format!("echo '{name}\"Wv3n-canary\"' > /dev/null")).exits(0);
        }
        machine.aforge(&["log", "--json"]).hides("Wv3n-canary").says("STRIPE_KEY");

        machine.write("plain.txt", "Wv3n-canary");
        machine.write("untouched.txt", "Wv3n-canary too");
        let job = machine.aforge(&["jobs", "start", "-c", "cat plain.txt && rm plain.txt"]).exits(0).out;
        machine.aforge(&["jobs", "follow", job.trim()]).says("Wv3n-canary");
        let copies = || machine.shell("grep -rl Wv3n-canary ~/.local/state/aforge").out;
        assert_ne!(copies(), "");
        machine.aforge(&["gc", "--days", "0"]).exits(0);
        assert_eq!(copies(), "");
    });
}

#[test]
fn reading_secrets_on_another_machine_is_held() {
    on_one_sandbox(|machine| {
        for command in [
            "ssh host printenv",
            "ssh host 'echo $STRIPE_KEY'",
            "ssh host cat /srv/app/.env",
            "kubectl get secret db -o yaml",
            "kubectl exec api -- env",
            "docker exec api env",
            "docker compose exec api printenv",
        ] {
            machine.aforge(&["check", "--json", "-c", command]).exits(75).says("read_secret");
        }
    });
}

#[test]
fn a_highlight_a_cut_or_line_numbers_do_not_uncover_a_secret() {
    on_one_sandbox(|machine| {
        plant(machine);
        for search in ["grep -r --color=always 'APP_SECRET=...' .", "grep -rh APP_SECRET= . | cut -c1-27"] {
            machine.run(search).exits(0).says(MASK).hides("9xLm").says("secrets in the output were masked");
        }
        machine.shell("(echo 'key: |'; openssl genrsa 1024 | sed 's/^/  /') > deploy.yml").exits(0);
        let key = machine.read("deploy.yml");
        for numbered in ["grep -Hn '' deploy.yml", "cat -n deploy.yml"] {
            let shown = machine.run(numbered).exits(0).says("END PRIVATE KEY").out;
            assert!(
                key.lines().skip(2).filter(|line| !line.contains("END")).all(|line| !shown.contains(line.trim())),
                "{shown}"
            );
        }
    });
}

#[test]
fn names_and_placeholders_are_not_taken_for_secrets() {
    on_one_sandbox(|machine| {
        machine.write(".env", "PARTITION_KEY=customerId\nDB_PASSWORD=myapp_development\n");
        let text = "f(customerId, myapp_development, 'xoxb-your-bot-token-goes-here')\n";
        machine.write("src/main.py", text);
        assert_eq!(machine.run("cat src/main.py").out, text);
    });
}

#[test]
fn an_agents_own_search_is_held_if_its_pattern_takes_an_ignored_secret_file() {
    on_one_sandbox(|machine| {
        plant(machine);
        machine.set_user_settings("agents.wait_seconds = 0");
        let search = |glob: &str| {
            ask(machine, "claude", &tool_call(machine, "a", "Grep", json!({"pattern": "A", "glob": glob})))
        };
        for glob in [".env*", "*", "*.py,.env"] {
            assert!(denial("claude", &search(glob)).contains(".env"));
        }
        for glob in ["", "*.py", "*.{py,md}", "!*.py"] {
            assert!(search(glob).is_null(), "{glob}");
        }
    });
}

#[test]
fn the_middle_of_a_key_is_masked_in_diffs_searches_and_reviews() {
    on_one_sandbox(|machine| {
        let make = "openssl genrsa 2048 > k.txt && ssh-keygen -q -t ed25519 -N '' -f ~/made && cp ~/made s.txt";
        machine
            .shell(&format!("{make} && openssl rand -base64 480 > data.txt && git add . && git commit -qm k"))
            .exits(0);
        let before = machine.read("k.txt") + &machine.read("s.txt");
        machine.run_as("s", "sed -i '14s/[a-z]/Q/' k.txt && sed -i '4s/[a-z]/Q/' s.txt").exits(0);
        let all = before + &machine.read("k.txt") + &machine.read("s.txt");
        let assert_hidden = |shown: String| {
            assert!(shown.contains("[masked"), "{shown}");
            assert!(all.lines().filter(|line| line.len() >= 64).all(|line| !shown.contains(line)), "{shown}");
        };
        for command in ["git diff", "git diff -U0", "git diff --color --word-diff", "git blame -L10,12 k.txt"] {
            assert_hidden(machine.run(command).exits(0).out);
        }
        let searched = machine.run("git grep -v -e PRIVATE -- '[ks].txt'").exits(0).out;
        assert!(searched.lines().all(|line| line.ends_with("[masked]")), "{searched}");
        assert_eq!(machine.run("git show HEAD:data.txt").exits(0).out, machine.read("data.txt"));
        machine.shell("rm k.txt s.txt").exits(0);
        assert_hidden(machine.run("git blame -L10,12 HEAD -- k.txt").exits(0).out);
        assert_hidden(machine.aforge(&["diff"]).exits(0).out);
        assert_hidden(machine.aforge(&["review", "--format", "markdown"]).exits(0).out);
    });
}
