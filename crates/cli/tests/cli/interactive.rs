//! `aforge shell`, `aforge wrap`, and programs that need a terminal.

use crate::machine::{Done, Machine, finish, on_every_sandbox, on_one_sandbox};

/// Its arguments are a command, and then in turn what to wait for and what to type.
const TYPIST: &str = r#"
import os, pty, signal, sys, termios
pid, terminal = pty.fork()
if pid == 0:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.execvpe("bash", ["bash", "-c", sys.argv[1]], {**os.environ, "TERM": "xterm"})
termios.tcsetwinsize(terminal, (50, 200))
signal.alarm(60)
def read_until(awaited):
    seen = b""
    while awaited not in seen:
        seen += (more := os.read(terminal, 1))
        os.write(1, more)
        if seen.endswith(b"\x1b[6n"): os.write(terminal, b"\x1b[1;1R")
for awaited, typed in zip(sys.argv[2::2], sys.argv[3::2]):
    read_until(awaited.encode())
    os.write(terminal, typed.encode())
try: read_until(b"\xff")
except OSError: sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))"#;

pub(crate) fn on_terminal(machine: &Machine, command: &str, dialogue: &[(&str, &str)]) -> Done {
    let turns = dialogue.iter().flat_map(|(awaited, typed)| [awaited, typed]);
    finish(machine.command("python3").args(["-c", TYPIST, command]).args(turns).spawn().unwrap())
}

#[test]
fn the_shell_carries_the_folder_and_variables_over_and_governs_each_line() {
    on_one_sandbox(|machine| {
        let lines = "cd src\r\nexport A='a b'\n\nfor n in 1 2; do\n echo $A $n\ndone\nls\ncd -\nrm -r src\naforge undo\n\
            git push -f\nread -r line; echo $line\nfor the command\nexit 3\n";
        let done = machine.aforge_fed(&["shell"], lines.as_bytes()).exits(3).says("held:").says("undone:");
        assert!(
            done.out.starts_with("a b 1\na b 2\ndraft.py\nmain.py\n") && done.out.ends_with("for the command\n"),
            "{done:?}"
        );
        assert!(machine.path("src/draft.py").exists() && machine.open_tickets().len() == 1);
    });
}

#[test]
fn the_shell_keeps_an_activated_environment_wherever_it_goes() {
    on_one_sandbox(|machine| {
        machine.write("env/bin/activate", "PATH=/env:$PATH");
        let show = "echo $PATH | cut -d: -f1,2";
        let lines = format!(
            "source env/bin/activate # mine\ncd src\nexport PATH=/a:/usr/bin\n{show}\nfalse\necho $?\ndeactivate\n{show}\n"
        );
        assert_eq!(machine.aforge_fed(&["shell"], lines.as_bytes()).exits(0).out, "/env:/a\n1\n/a:/usr/bin\n");
    });
}

#[test]
fn the_shell_asks_the_person_at_the_terminal() {
    on_one_sandbox(|machine| {
        let dialogue = [
            ("project", "echo no >> ~/notes/a.md\r"),
            ("[y/N]", "\r"),
            ("[77]", "echo yes >> ~/notes/a.md; exit 9\r"),
            ("[y/N]", "y\r"),
            ("[9]", "exit\r"),
        ];
        on_terminal(machine, "aforge shell", &dialogue).exits(9);
        assert_eq!(machine.read("~/notes/a.md"), "notes\nyes\n");
    });
}

#[test]
fn a_program_that_reads_keys_gets_the_terminal_and_survives_ctrl_c() {
    const READS_KEYS: &str = "import os, signal, time, tty
signal.signal(signal.SIGINT, lambda *_: os.write(1, b'caught'))
tty.setcbreak(0); print('ready', os.get_terminal_size().columns); key = os.read(0, 1); time.sleep(2.5); print('got', key)";
    on_every_sandbox(|machine| {
        machine.write("keys.py", READS_KEYS);
        on_terminal(machine, "aforge run -- python3 keys.py", &[("ready 200", "\x03"), ("caught", "k")])
            .exits(0)
            .says("got b'k'");
    });
}

#[test]
fn wrap_contains_an_agent_and_shows_what_it_changed() {
    on_one_sandbox(|machine| {
        machine.shell("ln -s /bin/bash ~/helper && mkdir ~/.helper").exits(0);
        machine
            .variables
            .borrow_mut()
            .extend([("OPENAI_API_KEY", "its-own".to_owned()), ("OTHER_TOKEN", "not-its".to_owned())]);
        let work = "echo $OPENAI_API_KEY ${OTHER_TOKEN%-OTHER*} > ~/.helper/seen; echo x > ~/notes/a.md; rm -r src; echo more >> README.md; exit 4";
        let before = machine.tree();
        machine
            .aforge(&["wrap", "--", "../helper", "-c", work])
            .exits(4)
            .says("api.openai.com")
            .says("+more")
            .says("-draft");
        assert_eq!(
            [machine.read("~/.helper/seen"), machine.read("~/notes/a.md")],
            ["its-own aforge-stand-in\n", "notes\n"]
        );
        machine.aforge(&["undo"]).exits(0);
        assert_eq!(machine.tree(), before);
        machine.aforge(&["wrap", "--", "git", "push", "-f"]).exits(75);
        machine.run("aforge wrap -- true").exits(77);
    });
}
