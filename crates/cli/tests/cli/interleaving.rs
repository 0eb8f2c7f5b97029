//! Two agents, a job and a person work in one project in a random order. Any undo then restores exactly that party's
//! paths, and can itself be undone.

use std::collections::BTreeMap;
use std::process::Child;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::machine::{Machine, eventually, finish, lacks};

const PARTIES: [&str; 4] = ["one", "two", "job", "person"];
/// Each party has its own names in these folders. The last is ignored by git, and too large for the mirror.
const FOLDERS: [&str; 3] = [".", "src", "build"];
/// Runs each numbered script that appears in a folder of the home, until the one named `end`.
const OBEY: &str = r#"n=0; until test -e ~/$1/end; do
    if test -e ~/$1/$n; then bash ~/$1/$n > /dev/null 2>&1; echo "$1 did $n"; n=$((n + 1)); else sleep 0.01; fi; done"#;

/// Maps each path outside `.git` to its kind, mode, link target and checksum.
type Tree = BTreeMap<String, String>;

#[derive(Debug, Clone)]
struct Operation {
    party: &'static str,
    /// `$A` and `$B` stand for two of the party's own paths, and `$ME` for its name.
    script: &'static str,
    paths: [(&'static str, u8); 2],
}

fn operation() -> impl Strategy<Value = Operation> {
    let scripts = vec![
        "echo $RANDOM > $A",
        "echo $RANDOM >> $A",
        "rm -rf $A",
        "rm -rf $A; mkdir -p $A/in; echo $RANDOM > $A/in/file",
        "mv -T $A $B",
        "rm -rf $B; cp -r $A $B",
        "chmod 700 $A",
        "rm -rf $A; ln -s $ME-target $A",
        "sed -i s/1/22/ $A",
        "git add -f $A && git commit -qm $ME -- $A",
        "git checkout -q HEAD -- $A",
        "git branch -f $ME",
        "git status",
    ];
    let path = || (prop::sample::select(FOLDERS.to_vec()), 0..2_u8);
    (prop::sample::select(PARTIES.to_vec()), prop::sample::select(scripts), [path(), path()])
        .prop_map(|(party, script, paths)| Operation { party, script, paths })
}

impl Operation {
    fn text(&self) -> String {
        let [a, b] = self.paths.map(|(folder, number)| format!("{folder}/{}-{number}", self.party));
        format!("A={a} B={b} ME={}; {}", self.party, self.script)
    }
}

fn tree(machine: &Machine) -> Tree {
    let listing = "find . -name .git -prune -o -printf '%p %y%m%l\\n' -type f -size -99k -exec cksum {} \\;";
    let mut tree = Tree::new();
    for line in machine.shell(listing).exits(0).out.lines() {
        let (path, fact) =
            if line.starts_with('.') { line.split_once(' ') } else { line.rsplit_once(' ').map(|(a, b)| (b, a)) }
                .unwrap();
        tree.entry(path.to_owned()).or_default().push_str(fact);
    }
    tree
}

fn is_of(party: &str, path: &str) -> bool {
    path.contains(&format!("/{party}-"))
}

/// A run that lasts for the whole test, so that everybody else works while its record is open.
struct LongRun<'a> {
    machine: &'a Machine,
    party: &'static str,
    done: u32,
    /// A job has no process of the test's.
    child: Option<Child>,
}

impl<'a> LongRun<'a> {
    fn start(machine: &'a Machine, party: &'static str) -> Self {
        machine.shell(&format!("mkdir ~/{party}")).exits(0);
        let script = format!("~/tool ~/obey {party}");
        let mut run = Self { machine, party, done: 0, child: None };
        if party == "job" {
            machine.run_as(party, &format!("{script} &")).exits(0);
        } else {
            let line = format!("exec aforge run --actor claude --session {party} -c '{script}' > ~/{party}.log");
            run.child = Some(machine.command("bash").args(["-c", &line]).spawn().unwrap());
        }
        run
    }

    fn obey(&mut self, script: &str) {
        let Self { machine, party, done, .. } = *self;
        machine.write("~/next", script);
        machine.shell(&format!("mv ~/next ~/{party}/{done}")).exits(0);
        let logs = format!("cat ~/*.log ~/.local/state/aforge/job-output/* | grep -q '{party} did {done}$'");
        eventually("the script has run", || machine.shell(&logs).status == 0);
        self.done += 1;
    }

    fn end(self) {
        self.machine.shell(&format!("touch ~/{}/end", self.party)).exits(0);
        if let Some(child) = self.child {
            finish(child).exits(0);
        }
    }
}

fn interleave(machine: &Machine, operations: &[Operation]) {
    machine.write("~/obey", OBEY);
    let names = "{.,src,build}/{one,two,job,person}-0";
    machine.shell(&format!("ln -s /bin/bash ~/tool; truncate -s 33M build/large; for file in {names}; do echo 1 $file > $file; done; git add -A; git commit -qm all")).exits(0);
    let before = tree(machine);

    let mut long_runs = ["two", "job"].map(|party| LongRun::start(machine, party));
    let mut persons_commits = Vec::new();
    for operation in operations {
        match long_runs.iter_mut().find(|run| run.party == operation.party) {
            Some(run) => run.obey(&operation.text()),
            None if operation.party == "one" => {
                machine.write("~/once", operation.text());
                machine.run_as("one", "~/tool ~/once");
            }
            None if machine.shell(&operation.text()).status == 0 && operation.script.contains("commit") => {
                persons_commits.push(machine.shell("git rev-parse HEAD").out.trim().to_owned());
            }
            None => {}
        }
    }
    long_runs.into_iter().for_each(LongRun::end);
    eventually("the job has ended", || machine.aforge(&["jobs", "--json"]).out.is_empty());

    let (after, exactly) = (tree(machine), machine.tree());
    for party in ["one", "two", "job"] {
        let done = machine.aforge(&["undo", "--session", party]);
        let mut expected = after.clone();
        expected.retain(|path, _| !is_of(party, path));
        expected.extend(before.clone().into_iter().filter(|(path, _)| is_of(party, path)));
        assert_eq!(tree(machine), expected, "{party} on {}: {done:?}", machine.tier);
        assert!(done.status == 0 || done.err.contains("not undone: .git") || expected == after, "{done:?}");
        machine.shell("git fsck --strict --no-dangling").exits(0);
        for commit in &persons_commits {
            machine
                .shell(&format!("git merge-base --is-ancestor {commit} main && git reflog --format=%H | grep {commit}"))
                .exits(0);
        }
        if done.out.contains("takes this back") {
            machine.aforge(&["undo", &machine.last_run()]).exits(0);
        }
        assert_eq!(machine.tree(), exactly, "undoing the undo of {party} on {}", machine.tier);
    }
}

#[test]
fn any_undo_restores_exactly_that_partys_paths_and_can_itself_be_undone() {
    let cases = std::env::var("AFORGE_TEST_CASES").map_or(2, |cases| cases.parse().unwrap());
    for (tier, seed) in [("bubblewrap", 17), ("landlock", 71)] {
        if Machine::ordinary(tier).aforge(&["check", "-c", "true"]).status != 0 {
            lacks(&format!("the {tier} sandbox"));
            continue;
        }
        let config = Config {
            cases,
            rng_seed: RngSeed::Fixed(seed),
            max_shrink_iters: 0,
            failure_persistence: None,
            ..Config::default()
        };
        let result = TestRunner::new(config).run(&prop::collection::vec(operation(), 30..50), |operations| {
            interleave(&Machine::ordinary(tier), &operations);
            Ok(())
        });
        result.unwrap();
    }
}
