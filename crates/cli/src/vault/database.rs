//! `aforge vault setup` and `migrate`.

use aforge_engine::Engine;
use aforge_plans::Store;
use aforge_vault::DatabaseUrl;

use crate::error::{CliError, Status};
use crate::terminal::{GOOD, counted, plain, say};

fn url(engine: &Engine) -> Result<&DatabaseUrl, CliError> {
    let unset = "no database is named; set AFORGE_DATABASE_URL to postgres://USER:PASSWORD@HOST/DATABASE";
    engine.database.as_ref().ok_or(CliError::Other(unset.to_owned()))
}

pub(super) fn set_up(engine: &Engine, role: Option<&str>) -> Status {
    url(engine)?.set_up(role)?;
    // Opening the vault notes that it is in the database.
    engine.vault()?;
    let granted = role.map(|role| format!(", and {} can use them", plain(role))).unwrap_or_default();
    say(&format!("{GOOD}set up:{GOOD:#} the tables are up to date{granted}"))
}

pub(super) fn migrate(engine: &Engine) -> Status {
    let (url, own) = (url(engine)?, engine.unshared());
    let verified =
        own.verify_vault(None, None).map_err(|cause| CliError::Other(format!("nothing was moved: {cause}")))?;
    if verified.entries() == 0 {
        return say("This machine's vault is empty, so there is nothing to move.");
    }
    let checkpoint = own.vault()?.checkpoint(Some(&verified))?;
    let moved = own.vault()?.move_to(url)?;
    Store::move_in(engine)?;
    let damaged = |cause| CliError::Other(format!("the copy does not verify: {cause}; vault.db still has every entry"));
    engine.verify_vault(None, Some(checkpoint)).map_err(damaged)?;
    engine.share_actors()?;
    let next = "vault.db takes no more, so set AFORGE_DATABASE_URL wherever aforge runs here";
    say(&format!("{GOOD}moved:{GOOD:#} {}, which verify there; {next}", counted(moved, "receipt")))
}
