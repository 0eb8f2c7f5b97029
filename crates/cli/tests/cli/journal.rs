//! No program may fail because its writes are watched, and none may write unseen.

use crate::machine::{Machine, on_every_sandbox, on_one_sandbox};

/// Makes many kinds of call, right and wrong, and prints what each gives.
const CALLS: &str = r#"
import ctypes, errno, os, pty, signal, socket, stat, subprocess, sys, threading
libc = ctypes.CDLL(None, use_errno=True)
W, C = os.O_WRONLY, os.O_WRONLY | os.O_CREAT
def raw(name, *arguments):
    if getattr(libc, name)(*arguments) < 0: raise OSError(ctypes.get_errno(), name)
def opens(path, flags, mode=0o666, **options):
    file = os.open(path, flags, mode, **options)
    try: return oct(os.fstat(file).st_mode), os.get_blocking(file)
    finally: os.close(file)
def inherits():
    return [os.get_inheritable(libc.open(b"file", flags)) for flags in (W, W | os.O_CLOEXEC)]
def unnamed():
    file = os.open(".", os.O_TMPFILE | os.O_RDWR, 0o640); os.write(file, b"unnamed")
    raw("linkat", -100, b"/proc/self/fd/%d" % file, -100, b"named", 0x400)
    return open("named").read()
def through_descriptor():
    file = os.open("file", os.O_RDONLY)
    with open(f"/dev/fd/{file}", "w") as again: again.write("reopened")
    return open("file").read()
def pipe():
    os.mkfifo("fifo"); threading.Timer(0.1, lambda: print(open("fifo").read())).start()
    with open("fifo", "w") as fifo: fifo.write("through the pipe")
    [thread.join() for thread in threading.enumerate() if thread is not threading.current_thread()]
def alarm():
    def ring(*_): raise OSError(errno.ETIME, "alarm")
    signal.signal(signal.SIGALRM, ring); signal.setitimer(0, 0.1); opens("fifo", W)
def terminal():
    child, master = pty.fork()
    if child == 0: os.write(os.open("/dev/tty", W), b"own terminal"); os._exit(0)
    return os.read(master, 99), os.waitpid(child, 0)[1]
def program():
    for number in range(30):
        file = os.open(f"run{number}", C, 0o755); os.write(file, b"\x23!/bin/sh\n"); os.close(file); subprocess.run([f"./run{number}"], check=True)
def undumpable():
    libc.prctl(4, 0, 0, 0, 0); return opens("private", C)
def deep():
    os.mkdir("deep"); top = os.open(".", 0); os.chdir("deep")
    for _ in range(20): os.mkdir("d" * 250); os.chdir("d" * 250)
    result = opens("bottom", C); os.fchdir(top); subprocess.run(["rm", "-r", "deep"], check=True); return result
os.mkdir(sys.argv[1]); os.chdir(sys.argv[1]); os.umask(0o027); os.mkdir("folder"); folder = os.open("folder", 0)
os.symlink("folder", "to-folder"); os.symlink("absent", "dangling"); os.symlink("loop", "loop")
for call in """opens("file", C) | opens("file", C|os.O_EXCL) | opens("none", W) | opens("", C) | opens("file/", W) | opens("new/", C)
    opens("folder", W) | opens(".", C) | opens("file/x", C) | opens("dangling", C|os.O_EXCL) | opens("dangling", C|os.O_NOFOLLOW)
    opens("dangling", C) | os.path.exists("absent") | opens("loop", C) | opens("loop/x", C) | opens("to-folder/../x", C|os.O_NONBLOCK)
    opens("in", C, dir_fd=folder) | opens("in", C, dir_fd=999) | opens("x" * 300, C) | opens("locked", C, 0o400) | opens("file", os.O_CREAT)
    opens(b"\\xff", C) | opens("/proc/self/cwd/own", C) | opens("/dev/null", C) | opens(f"/dev/fd/{os.pipe()[1]}", C) | raw("mkdir", 1, 0)
    os.mkdir("folder") | os.mkdir("made/", 0o777) | oct(os.stat("made").st_mode) | os.mkdir("dangling") | os.mkdir("a/b") | os.mkdir("/")
    os.mkdir(os.getcwd()) | os.mkdir(os.getcwd() + "/file") | os.mkdir(os.getcwd() + "/file/") | os.mkdir(os.getcwd() + "/loop")
    os.mkdir("/proc/self/cwd/folder") | os.mkdir("/proc/self/cwd/tmp") | os.mkdir(os.getcwd() + "/to-folder/") | os.mkdir(os.getcwd() + "/whole")
    os.rmdir("folder") | os.rmdir("to-folder") | os.rmdir("to-folder/") | os.rmdir(".") | os.rmdir("made/") | os.unlink("folder") | os.unlink("file/")
    os.rename("none", "x") | os.rename("file", "folder") | os.rename("folder", "folder/in2") | os.rename("x", "x") | os.rename("x", "folder/y")
    raw("renameat2", -100, b"own", -100, b"file", 1) | raw("renameat2", -100, b"own", -100, b"loop", 2) | os.readlink("own")
    os.link("file", "twin") | os.link("file", "twin") | os.link("folder", "l") | os.link("to-folder", "l", follow_symlinks=False) | os.symlink("", "s")
    os.truncate("file", 3) | os.path.getsize("twin") | os.truncate("folder", 0) | os.chmod("to-folder", 0o700) | os.mknod("node", 0o600)
    socket.socket(socket.AF_UNIX).bind("socket") | inherits() | unnamed() | through_descriptor() | pipe() | alarm() | terminal() | program()
    undumpable() | sorted(os.listdir(b".")) | deep()""".replace("\n", " | ").split(" | "):
    try: result = eval(call.strip())
    except OSError as error: result = errno.errorcode[error.errno]
    print(call.strip(), result, flush=True)
"#;

/// Writes under a thousand signals a second, whose handler does not restart calls.
const UNDER_SIGNALS: &str = r#"
import ctypes, os, signal
libc = ctypes.CDLL(None, use_errno=True)
signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
failed = 0
for _ in range(2500):
    file = libc.open(b"file", os.O_WRONLY | os.O_CREAT, 0o600); libc.close(file)
    failed += sum(result < 0 for result in (file, libc.mkdir(b"folder", 0o700), libc.rmdir(b"folder"), libc.unlink(b"file")))
signal.setitimer(signal.ITIMER_REAL, 0); print(failed, "failed")
"#;

/// One thread opens a path for writing while another keeps changing what the path says.
const RACE: &str = r#"
import ctypes, os, threading
libc = ctypes.CDLL(None)
path = ctypes.create_string_buffer(32)
def swap():
    while True: path.value = b"/dev/null"; path.value = b".mcp.json"
threading.Thread(target=swap, daemon=True).start()
while not os.path.exists(".mcp.json"): libc.close(libc.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
"#;

/// Hides a descriptor for git's config in a socket, and writes through it once the journal has seen no file open.
const HIDDEN_DESCRIPTOR: &str = r#"
import os, socket, time
ours, theirs = socket.socketpair()
file = os.open(".git/config", os.O_WRONLY | os.O_APPEND); socket.send_fds(ours, [b"x"], [file]); os.close(file)
time.sleep(1); os.write(socket.recv_fds(theirs, 1, 1)[1][0], b"[core]\npager = planted\n")
"#;

/// Forbids itself to make folders, with Landlock rules of its own.
const INNER_RULES: &str = r#"
import ctypes, struct
libc = ctypes.CDLL(None)
libc.syscall(446, libc.syscall(444, struct.pack("Q", 1 << 7), 8, 0), 0)
open("README.md", "w").write("changed"); print("mkdir gives", libc.mkdir(b"folder", 0o700))
"#;

fn run_python(machine: &Machine, source: &str) -> crate::machine::Done {
    machine.write("~/script.py", source);
    machine.run_unseen("python3 ~/script.py watched")
}

#[test]
fn every_call_gives_what_it_would_have_given_unwatched() {
    on_every_sandbox(|machine| {
        let before = machine.tree();
        let watched = run_python(machine, CALLS).exits(0).out;
        machine.aforge(&["undo"]).exits(0);
        assert_eq!(machine.tree(), before);
        let bare = machine.shell("python3 ~/script.py bare").exits(0).out;
        for (watched, bare) in watched.lines().zip(bare.lines()) {
            assert_eq!(watched, bare, "on {}", machine.tier);
        }
        assert!(watched.lines().count() == bare.lines().count() && bare.lines().count() > 60);
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_signal_never_fails_a_write() {
    on_every_sandbox(|machine| {
        assert_eq!(run_python(machine, UNDER_SIGNALS).exits(0).out, "0 failed\n");
        let busy = "for n in $(seq 200); do true & true & echo $n > file$((n % 5)) || exit; done; wait";
        machine.run_unseen(&format!("sh -ec '{busy}'")).exits(0);
    });
}

#[test]
fn a_debugger_and_job_control_still_work_on_a_process_that_is_traced_for_its_signals() {
    on_every_sandbox(|machine| {
        machine
            .run_unseen("sh -c 'strace -f -e trace=mkdir,mkdirat sh -c \"mkdir traced; true\"'")
            .exits(0)
            .says("traced");
        let script = "import ctypes, os, signal\nsignal.signal(signal.SIGCHLD, lambda *_: None)\n\
            if (child := os.fork()) == 0: os.kill(os.getpid(), signal.SIGSTOP); os._exit(ctypes.CDLL(None).ptrace(0, 0, 0, 0) + 7)\n\
            assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1]); os.kill(child, signal.SIGCONT)\n\
            while os.WIFSTOPPED(status := os.waitpid(child, 0)[1]): ctypes.CDLL(None).ptrace(7, child, 0, 0)\n\
            print('status', os.waitstatus_to_exitcode(status))";
        run_python(machine, script).exits(0).says("status 7");
    });
}

#[test]
fn no_trick_passes_a_planted_file_off_as_the_persons_edit() {
    on_every_sandbox(|machine| {
        let config = machine.read(".git/config");
        run_python(machine, RACE).exits(0).says("put back");
        run_python(machine, HIDDEN_DESCRIPTOR).exits(0);
        machine.run_unseen("ln .git/config alias").exits(0);
        machine.run_unseen("printf '[core]\\npager = planted\\n' >> alias").exits(0);
        machine.run_unseen("exec 3< .git/config; printf '[core]\\npager = planted\\n' >> /dev/fd/3").says("put back");
        machine.run_unseen("mkdir -p new/hooks && touch new/hooks/planted && mv new .claude").says("put back");
        assert_eq!(machine.read(".git/config"), config);
        assert!(!machine.path(".mcp.json").exists() && !machine.path(".claude/hooks").exists());
    });
}

#[test]
fn the_supervisor_opens_none_of_its_own_files_for_a_command() {
    on_every_sandbox(|machine| {
        let script = "ln -s /proc/$PPID/fd link-to-fds; for file in /proc/$PPID/{mem,fd/{0..20}} link-to-fds/{0..20} ~/notes/a.md; do \
            (: >> $file) 2> /dev/null && echo opened $file; done; (: <> ~/.ssh/id_ed25519) 2> /dev/null && echo opened key; true";
        assert_eq!(machine.run_unseen(script).exits(0).out, "");
    });
}

#[test]
fn a_programs_own_landlock_rules_still_bind_it_and_its_writes_are_still_undone() {
    on_one_sandbox(|machine| {
        let before = machine.tree();
        run_python(machine, INNER_RULES).exits(0).says("mkdir gives -1");
        machine.aforge(&["undo"]).exits(0);
        assert_eq!(machine.tree(), before);
    });
}
