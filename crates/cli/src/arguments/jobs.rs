//! The arguments of `aforge jobs`. They are apart from the command because it uses the whole parser.

use std::ffi::OsString;

use clap::Subcommand;

#[derive(Subcommand)]
pub(crate) enum Action {
    /// Start work that outlives this terminal, and print its id
    #[command(
        after_help = "Examples:\n  aforge jobs start -c 'npm test'\n  aforge jobs start plan run release.toml\n  aforge jobs start chat -p 'mend the failing test'"
    )]
    Start {
        /// The arguments of `aforge run`; or plan, build, audit, deploy, code or chat, with theirs
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        work: Vec<OsString>,
    },
    /// List the jobs that are running
    List,
    /// Print what a job has written
    Log {
        /// The job's id, or the start of it
        id: String,
    },
    /// Print that until the job ends, and exit with its status
    Follow {
        /// The job's id, or the start of it
        id: String,
    },
    /// Stop a job
    Cancel {
        /// The job's id, or the start of it
        id: String,
    },
}
