//! `aforge vault setup` and `migrate`.

use aforge_forge::{DatabaseUrl, Forge};
use aforge_plans::Store;

use crate::terminal::{GOOD, counted, plain, say};
use crate::{Failure, Status};

fn url(forge: &Forge) -> Result<&DatabaseUrl, Failure> {
    let unset = "no database is named; set AFORGE_DATABASE_URL to postgres://USER:PASSWORD@HOST/DATABASE";
    forge.database.as_ref().ok_or(Failure::Other(unset.to_owned()))
}

pub(super) fn set_up(forge: &Forge, role: Option<&str>) -> Status {
    url(forge)?.set_up(role)?;
    let granted = role.map(|role| format!(", and {} can use them", plain(role))).unwrap_or_default();
    say(&format!("{GOOD}set up:{GOOD:#} the tables are up to date{granted}"))
}

pub(super) fn migrate(forge: &Forge) -> Status {
    let (url, own) = (url(forge)?, forge.unshared());
    let verified =
        own.verify_vault(None, None).map_err(|cause| Failure::Other(format!("nothing was moved: {cause}")))?;
    if verified.entries() == 0 {
        return say("This machine's vault is empty, so there is nothing to move.");
    }
    let checkpoint = own.vault()?.checkpoint(Some(&verified))?;
    let moved = own.vault()?.move_to(url)?;
    Store::move_in(forge)?;
    let damaged = |cause| Failure::Other(format!("the copy does not verify: {cause}; vault.db still has every entry"));
    forge.verify_vault(None, Some(checkpoint)).map_err(damaged)?;
    forge.share_actors()?;
    let next = "vault.db takes no more, so set AFORGE_DATABASE_URL wherever aforge runs here";
    say(&format!("{GOOD}moved:{GOOD:#} {}, which verify there; {next}", counted(moved, "receipt")))
}
