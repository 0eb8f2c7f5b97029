//! `aforge witness`.

use std::net::{IpAddr, SocketAddr};

use aforge_engine::Engine;
use aforge_vault::ledger_key;
use clap::{Args, Subcommand};

use crate::error::Status;
use crate::serve::address;
use crate::terminal::{BAD, GOOD, plain, say, tell, tell_styled};

#[derive(Args)]
#[command(subcommand_negates_reqs = true)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
    /// A ledger's public key, from `aforge vault key`. Give it once for each ledger, and again after a rotation
    #[arg(long, value_name = "KEY", required = true, value_parser = ledger_key)]
    log: Vec<String>,
    /// All that it takes and gives is signed, so it needs no TLS
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1", value_parser = address)]
    host: IpAddr,
    /// 0 picks a free one
    #[arg(long, default_value_t = 7380)]
    port: u16,
}

#[derive(Subcommand)]
enum Action {
    /// Print this witness's public key
    Key,
}

pub(crate) fn witness(engine: &Engine, arguments: Arguments) -> Status {
    let witness = engine.witness(arguments.log)?;
    let key = witness.key();
    if arguments.action.is_some() {
        return say(&key.to_string());
    }
    let on_ready = |url: &str| tell(GOOD, "witnessing", &format!("{url} with the key {key}"));
    aforge_server::serve_witness(
        witness,
        SocketAddr::new(arguments.host, arguments.port),
        on_ready,
        |what, checkpoint| {
            tell(BAD, "refused", what);
            tell_styled(&checkpoint.lines().map(|line| plain(line) + "\n").collect::<String>());
        },
    )?;
    Ok(0)
}
