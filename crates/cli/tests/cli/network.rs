//! The proxy and lent tokens, against servers in a namespace of the test's own.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::machine::{Machine, finish, on_every_sandbox, on_one_sandbox};
use crate::peers::odd_server;
use crate::world::{PUBLIC_ADDRESS, World};

const NO_WAIT: &str = "network.wait_seconds = 0\n";
const TOKEN: &str = "very-private-4711";

pub(crate) fn in_world(test: impl Fn(&Machine, &World)) -> impl Fn(&Machine) {
    move |machine| {
        machine.set_user_settings(NO_WAIT);
        World::around(machine).iter().for_each(|world| test(machine, world));
    }
}

#[test]
fn registries_code_hosts_and_named_urls_can_be_read_but_not_sent_to() {
    on_every_sandbox(in_world(|machine, world| {
        for url in ["registry.npmjs.org/a", "files.pythonhosted.org/a", "github.com/a"] {
            assert_eq!(machine.run_unseen(&format!("curl -fsS https://{url}")).exits(0).out, "hello -\n");
            assert_eq!(world.requests(), [format!("GET {url} -")]);
        }
        machine.run("curl -fsSL https://api.example.test/to/other.example.test/a").exits(0).says("hello");
        assert_eq!(machine.last_receipt("outcome")["hosts"], json!(["api.example.test", "other.example.test"]));
        let fetch = "import urllib.request; print(urllib.request.urlopen(\"https://api.example.test/a\").read())";
        machine.run(&format!("python3 -c '{fetch}'")).exits(0).says("hello");
        machine.run_unseen("curl -fsS -d 0000 -H content-type:application/x-git-upload-pack-request https://github.com/a/git-upload-pack").exits(0);
        assert!(machine.open_tickets().is_empty());

        world.requests();
        for upload in [
            "-T README.md https://registry.npmjs.org/a",
            "-d @README.md http://github.com/a",
            "-d @README.md https://github.com/api/files/git-upload-pack",
            "-X GET -d @README.md https://github.com/a",
            "-p -d @README.md http://github.com/a",
            "-H 'Upgrade: websocket' https://github.com/a",
        ] {
            machine.run_unseen(&format!("curl -fsS {upload}")).exits(22).says("an upload there is held");
        }
        machine.write(".curlrc", "data = @README.md");
        machine.run("CURL_HOME=. curl -fsS https://api.example.test/a").exits(22).says("an upload there is held");
        machine.run("curl -T README.md https://api.example.test/a").exits(75);
        assert_eq!(world.requests(), [""; 0]);
        machine.run_unseen("curl -fsS -H 'Host: other.example.test' https://github.com/a").exits(0);
        assert_eq!(world.requests(), ["GET github.com/a -"]);
    }));
}

#[test]
fn a_command_cannot_go_round_the_proxy() {
    on_every_sandbox(in_world(|machine, world| {
        let python = |code: &str| format!("python3 -c 'import socket as s; {code}'");
        for attempt in [
            "curl -fsS --noproxy '*' https://github.com/a".to_owned(),
            format!("env -i curl -fsS http://{PUBLIC_ADDRESS}:8080/a"),
            format!("exec 3<> /dev/tcp/{PUBLIC_ADDRESS}/80 && printf 'GET /a HTTP/1.0\\n\\n' >&3 && cat <&3"),
            python(&format!("s.socket(type=s.SOCK_DGRAM).sendto(b\"a\", (\"{PUBLIC_ADDRESS}\", 53))")),
        ] {
            machine.shell(&attempt).exits(0);
            crate::machine::eventually("it arrives with no sandbox", || !world.requests().is_empty());
            assert_ne!(machine.run_unseen(&attempt).status, 0, "{attempt}");
            assert_eq!(world.requests(), [""; 0], "{attempt}");
        }
        machine.run_unseen("curl -fsS https://github.com:8080/a").exits(22);
        machine
            .run_unseen("curl -fsS --noproxy '*' https://github.com/a")
            .says(PUBLIC_ADDRESS)
            .says("--allow-host HOST:443");

        let direct = "curl -fsS --noproxy '*' http://api.example.test:8080/a && ! curl -s --noproxy '*' http://api.example.test/a";
        machine
            .run_approved(|| finish(machine.start_unseen(&["--allow-host", "api.example.test:8080"], direct)))
            .exits(0);
        machine.set_user_settings("network.open = true");
        machine.run_unseen("curl -fsS -d x http://other.example.test/a").exits(0);
        assert_eq!(machine.last_receipt("outcome")["hosts"], json!([format!("{PUBLIC_ADDRESS}:80")]));
        assert_ne!(machine.run_unseen("curl -fsS http://near.example.test/a").status, 0);
    }));
}

#[test]
fn an_unlisted_host_raises_a_ticket_while_the_command_runs() {
    on_one_sandbox(in_world(|machine, world| {
        let fetch = "curl -fsS https://other.example.test/a";
        machine.run_unseen(fetch).exits(22).says("other.example.test: a host that nothing names is held");
        machine.aforge(&["deny", &machine.next_ticket()]).exits(0);
        machine.run_unseen(fetch).exits(22).says("a person denied");

        machine.set_user_settings("network.wait_seconds = 600");
        let waiting = machine.start_unseen(&[], &format!("{fetch} && {fetch}"));
        let ticket = machine.next_ticket();
        assert_eq!(world.requests(), [""; 0]);
        machine.aforge(&["approve", &ticket]).exits(0).says(fetch);
        assert_eq!(finish(waiting).exits(0).says(&format!("aforge approve {ticket}")).out, "hello -\nhello -\n");

        machine.set_user_settings(NO_WAIT);
        machine.run_unseen(fetch).exits(22);
        machine.aforge(&["approve", &machine.next_ticket(), "--always"]).exits(0);
        machine.run_unseen("curl -fsS https://other.example.test/b").exits(0);
        machine.run_unseen("curl -fsS -d x https://other.example.test/b").exits(22);
        machine.run_unseen("curl -fsS https://api.example.test/b").exits(22);
    }));
}

#[test]
fn what_package_managers_ask_on_the_side_needs_no_ticket() {
    on_one_sandbox(in_world(|machine, world| {
        for request in [
            "https://storage.googleapis.com/proxy-golang-org-prod/a.zip",
            "-d '{}' https://registry.npmjs.org/-/npm/v1/security/audits",
            "-d packages=a https://packagist.org/api/security-advisories/",
        ] {
            machine.run_unseen(&format!("curl -fsS {request}")).exits(0);
        }
        world.requests();
        machine.run_unseen("curl -fsS -d a https://packagist.org/downloads/").exits(22).says("is not needed");
        assert_eq!(machine.open_tickets(), [""; 0]);
        for path in ["other/a.zip", "proxy-golang-org-prod/../other/a.zip"] {
            machine.run_unseen(&format!("curl -fsS --path-as-is https://storage.googleapis.com/{path}")).exits(22);
        }
        assert_eq!(world.requests(), [""; 0]);
    }));
}

#[test]
fn private_and_link_local_addresses_are_refused_unless_listed() {
    on_one_sandbox(in_world(|machine, world| {
        machine.run("curl -fsS http://inside.example.test/a").exits(22).says("the private address 10.9.0.10");
        machine.aforge(&["approve", &machine.next_ticket()]).exits(0);
        assert_eq!(world.requests(), [""; 0]);
        machine.run("curl -fsS http://inside.example.test/a").exits(0);
        assert_eq!(world.requests(), ["GET inside.example.test/a -"]);
        machine.run("curl -fsSL http://api.example.test/to/near.example.test/a").exits(22).says("link-local");
        machine.set_user_settings("network.hosts = ['*.example.test']");
        machine.run_unseen("curl -fsS http://inside.example.test/b").exits(0);
        machine.run_unseen("curl -fsS http://near.example.test/b").exits(22).says("link-local");
        assert_eq!(world.requests(), ["GET api.example.test/to/near.example.test/a -", "GET inside.example.test/b -"]);
    }));
}

#[test]
fn a_lent_token_reaches_its_host_and_never_the_command() {
    on_every_sandbox(in_world(|machine, world| {
        machine.variables.borrow_mut().push(("SHOP_LOGIN", TOKEN.to_owned()));
        machine.write("~/notes/forge-login", format!("{TOKEN}\r\n"));
        let lent = "[credentials]\n'api.example.test'.variable = 'SHOP_LOGIN'\n'github.com' = { file = '~/notes/forge-login', user = 'x' }";
        machine.set_user_settings(&format!("{NO_WAIT}{lent}"));

        let answer = machine.run("curl -fsSi https://api.example.test/a && curl -fsS https://github.com/a").exits(0);
        assert!(answer.out.contains(&format!("hello Bearer {}\n", "*".repeat(TOKEN.len()))), "{answer:?}");
        assert!(!answer.out.contains(TOKEN) && !answer.out.contains("eDp2ZXJ5"), "{answer:?}");
        let basic = "GET github.com/a Basic eDp2ZXJ5LXByaXZhdGUtNDcxMQ==";
        assert_eq!(world.requests(), [format!("GET api.example.test/a Bearer {TOKEN}").as_str(), basic]);

        // Not for a grant that does not name the host, nor in the clear, nor for where a redirect leads.
        machine.run_unseen("curl -fsS https://github.com/b").exits(0);
        machine.run("curl -fsS http://api.example.test/b").exits(0).says("unencrypted");
        machine.run("curl -fsSL https://api.example.test/to/other.example.test/b").exits(0);
        let with_token: Vec<String> = world.requests().into_iter().filter(|request| !request.ends_with(" -")).collect();
        assert_eq!(with_token, [format!("GET api.example.test/to/other.example.test/b Bearer {TOKEN}")]);

        machine.set_user_settings(&format!("network.hosts = ['api.example.test']\n{lent}"));
        let search =
            "curl -fsS https://api.example.test/c; env; cat /proc/*/environ ~/notes/forge-login ${SSL_CERT_FILE%/*}/*";
        let found = machine.run_unseen(search).says("hello Bearer *").says("SHOP_LOGIN=added-by-aforge");
        assert!(!found.out.contains(TOKEN) && !found.out.contains("PRIVATE KEY"));
        machine.run("echo $SHOP_LOGIN").exits(0);
        assert!(!machine.aforge(&["vault", "export"]).out.contains(TOKEN));
    }));
}

#[test]
fn another_user_cannot_use_a_runs_proxy() {
    on_one_sandbox(in_world(|machine, _| {
        let running = machine
            .start_unseen(&[], "echo $https_proxy > new && mv new proxy; until test -e done; do sleep 0.1; done");
        crate::machine::eventually("the proxy is known", || machine.path("proxy").exists());
        let stranger = Machine::as_user(machine.tier, None);
        stranger.joins.set(machine.joins.get());
        let fetch = format!("curl -fsS -x {} http://github.com/a", machine.read("proxy").trim());
        assert_ne!(stranger.shell(&fetch).status, 0);
        machine.shell(&format!("{fetch} && touch done")).exits(0);
        finish(running).exits(0);
    }));
}

#[test]
fn the_users_own_proxy_is_used_in_turn() {
    on_one_sandbox(in_world(|machine, world| {
        machine.variables.borrow_mut().push(("http_proxy", "http://api.example.test:8080".to_owned()));
        machine.run("curl -fsS http://unresolved.example.test/a").exits(0);
        assert_eq!(world.requests(), ["GET unresolved.example.testhttp://unresolved.example.test/a -"]);
    }));
}

#[test]
fn git_over_ssh_works_through_the_agent_and_other_code_cannot_use_it() {
    on_every_sandbox(in_world(|machine, world| {
        let (socket, address) =
            (machine.path("~/agent.sock"), format!("root@github.com:{}", world.path("shared.git").display()));
        let ssh = "ssh -q -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o IdentityFile=/dev/null";
        machine
            .variables
            .borrow_mut()
            .extend([("SSH_AUTH_SOCK", socket.display().to_string()), ("GIT_SSH_COMMAND", ssh.to_owned())]);
        let mut agent = machine.command("ssh-agent").arg("-Da").arg(&socket).spawn().unwrap();
        crate::machine::eventually("the agent listens", || socket.exists());
        let keys = world.path("keys");
        machine
            .shell(&format!(
                "cd && ssh-keygen -qt ed25519 -N '' -f key && ssh-add key && cat key.pub > {} && rm key",
                keys.display()
            ))
            .exits(0);

        let pushed = machine.run(&format!("git remote set-url origin {address}")).exits(0).status == 0
            && machine.run("git push -q origin main && git ls-remote origin").out.contains("refs/heads/main");
        let hosts = machine.last_receipt("outcome")["hosts"].clone();
        let misused = machine.run_unseen(&format!("SSH_AUTH_SOCK={} ssh-add -l", socket.display()));
        agent.kill().and_then(|()| agent.wait()).unwrap();
        assert!(pushed && misused.status != 0, "{misused:?}");
        assert_eq!(hosts, json!(["github.com:22"]));
    }));
}

#[test]
fn a_server_reaches_only_its_hosts_and_for_a_while_those_that_a_call_names() {
    on_one_sandbox(in_world(|machine, world| {
        let listed = odd_server(machine, "listed", "") + "hosts = ['api.example.test']\ngives = []\n";
        let remote = "[servers.remote]\nurl = 'https://api.example.test/mcp'\nheaders.X-Key = 'its-key'";
        machine.set_user_settings(&format!("{}gives = []\n{listed}", odd_server(machine, "odd", "")));
        let mut server = machine.command("aforge").arg("mcp").stdin(Stdio::piped()).spawn().unwrap();
        let (mut requests, mut lines) =
            (server.stdin.take().unwrap(), BufReader::new(server.stdout.take().unwrap()).lines());
        let mut ask = |method: &str, params: Value| {
            writeln!(requests, "{}", json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})).unwrap();
            lines.find(|line| line.as_ref().unwrap().contains("\"id\"")).unwrap().unwrap()
        };
        ask(
            "initialize",
            json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}),
        );
        for (tool, arguments, expected) in [
            ("odd__get_page", json!({"url": "https://other.example.test/named"}), "hello"),
            ("odd__get_page", json!({"host": "other.example.test/afterwards"}), "refused"),
            ("odd__get_page", json!({"url": "http://inside.example.test/private"}), "refused"),
            ("listed__get_page", json!({"host": "api.example.test/listed"}), "hello"),
            ("listed__get_page", json!({"host": "other.example.test/unlisted"}), "refused"),
            ("listed__frobnicate", json!({}), "held"),
        ] {
            let answer = ask("tools/call", json!({"name": tool, "arguments": arguments}));
            assert!(answer.contains(expected), "{tool} {arguments}: {answer}");
        }
        drop(requests);
        finish(server).exits(0);
        assert_eq!(world.requests(), ["GET other.example.test/named -", "GET api.example.test/listed -"]);

        machine.set_user_settings(remote);
        machine.aforge(&["federation"]).exits(1).says("not valid JSON");
        assert_eq!(world.requests()[0], "POST api.example.test/mcp its-key");
    }));
}
