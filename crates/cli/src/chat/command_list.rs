//! The list of slash commands, which `/help` prints and the editor completes.

/// Each with its argument and its purpose.
pub(super) const COMMANDS: [(&str, &str, &str); 17] = [
    ("/help", "", "this list"),
    ("/status", "", "the models, the profile, the budget and what has been spent"),
    ("/tools", "", "the tools that the model is offered"),
    ("/federation", "", "how your MCP servers and agents are"),
    ("/profile", "NAME", "go on as explore, audit, forge or general"),
    ("/retry", "", "ask again for the last reply; no tool call is repeated"),
    ("/forge", "COMMAND", "run a command of your own through the gate; the model sees its output"),
    ("/undo", "[RUN]", "put back all that the last task changed, or one run"),
    ("/multi", "", "type several lines; a lone . sends them, and /cancel drops them"),
    ("/save", "[NAME]", "keep a copy under a name; the conversation itself is saved at every step"),
    ("/load", "[NAME]", "take up a saved conversation, or the newest"),
    ("/sessions", "", "list this folder's conversations"),
    ("/delete", "NAME", "remove a saved conversation"),
    ("/remember", "TEXT", "add to your own memory"),
    ("/recall", "WORDS", "search the memory; `aforge memory` does the rest"),
    ("/clear", "", "start a new conversation"),
    ("/quit", "", "leave, as Ctrl-C and Ctrl-D do at an empty prompt; during a task, Ctrl-C stops only that"),
];
