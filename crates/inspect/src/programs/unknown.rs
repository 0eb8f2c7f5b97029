//! Calls that no rule describes are judged by their words, not by our ignorance of them.

use aforge_core::{EffectKind, Place};

use super::Call;
use crate::args::Args;
use crate::code::{Database, looks_like_sql};
use crate::text::{UNKNOWN, among, derived_from, is_known};
use crate::walk::Walk;

const DESTROYS: &str =
    "delete destroy drop purge wipe terminate truncate flushall flushdb erase nuke teardown decommission revoke";
/// Common in harmless local tools too, so they count only beside a sign of force or production, or for a service.
const MAY_DESTROY: &str = "rm rb del remove reset prune clear flush kill stop uninstall rollback cancel down";
const DEPLOYS: &str = "deploy publish unpublish promote upload";
const MAY_CHANGE: &str =
    "apply push release migrate sync restart scale update upgrade set import restore seed run exec up";
const READS: &str = "get list ls describe show view status info logs log tail search query lookup head history diff plan preview
    check validate verify help version whoami wait watch top explain inspect scan events checks browse read stat du cat completion";
const HARMLESS: &str = "test help check lint plan preview status list";
const SECRETS: &str = "secret secrets token password credentials keys";

/// The words of a name such as `db:drop`, `delete-stack` or `deploy_prod.sh`.
fn words_in(text: &str) -> impl Iterator<Item = String> {
    let is_name = text.len() < 64 && !text.contains([' ', '/', '=', '\n']);
    text.split([':', '-', '_', '.']).filter(move |_| is_name).map(str::to_ascii_lowercase)
}

impl Walk<'_> {
    pub(super) fn unknown_program(&mut self, call: &Call<'_>) -> String {
        let args = Args::parse(call.words, "");
        self.emit(EffectKind::RunUnknown, call.name, Place::Nowhere);
        for operand in args.operands().into_iter().take(64).filter(|operand| operand.contains('/') && is_known(operand))
        {
            if self
                .resolve(operand, true)
                .iter()
                .any(|real| self.scope.is_local() && self.host_env.is_hidden(real.as_ref()))
            {
                self.look(operand);
            }
        }
        self.guess_from_words(call.name, &args);
        if ["sql", "db", "query"].iter().any(|sign| call.name.contains(sign)) || args.has("--sql --execute") {
            self.sql_among(call.words, call.name);
        }
        derived_from(call.input)
    }

    pub(super) fn guess_from_words(&mut self, name: &str, args: &Args<'_>) {
        let commands = args.operands().into_iter().take(3).filter(|word| !word.contains('.') && !self.exists(word));
        let commands: Vec<&str> = commands.collect();
        let switches =
            args.flag_names().filter_map(|flag| flag.strip_prefix("--")).filter(|flag| among(flag, DESTROYS));
        let words: Vec<String> =
            [name].iter().copied().chain(commands.iter().copied()).chain(switches).flat_map(words_in).collect();
        let find = |list: &str| words.iter().find(|word| among(word, list));
        let in_production = args
            .words_from(0)
            .iter()
            .map(String::as_str)
            .chain(args.flag_names())
            .chain(args.values("--env --stage --target --environment"));
        let is_service_client = ["ctl", "-cli", "admin", "adm"].iter().any(|ending| name.ends_with(ending));
        let is_grave = args.has("--force --yes -y --all --hard --confirm --auto-approve")
            || in_production.flat_map(words_in).any(|word| among(&word, "prod production"));
        let is_harmless = args.asks_for_help()
            || args.has("--dry-run --dryrun --check --preview")
            || commands.iter().any(|word| among(word, "help plan preview status list"))
            || words
                .iter()
                .find(|word| [HARMLESS, DESTROYS, MAY_DESTROY, DEPLOYS].iter().any(|list| among(word, list)))
                .is_some_and(|first| among(first, HARMLESS));
        let (kind, word) = match (
            find(DESTROYS).or(find(MAY_DESTROY).filter(|_| is_grave || is_service_client)),
            find(DEPLOYS),
            find(MAY_CHANGE),
        ) {
            _ if is_harmless => return,
            (Some(word), ..) => (EffectKind::Destroy, word),
            (_, Some(word), _) => (EffectKind::Deploy, word),
            (.., Some(word)) if is_grave && word != "run" => (EffectKind::Change, word),
            _ => return,
        };
        self.emit(kind, name, Place::Remote).detail =
            Some(format!("says `{word}`, and aforge cannot see what that would reach"));
    }

    /// For the client of a service: the first verb decides, and a call with no reading verb is taken as a change.
    pub(crate) fn guess_service_call(&mut self, args: &Args<'_>, host: &str) {
        let words: Vec<String> = args.operands().into_iter().take(5).flat_map(words_in).collect();
        let verbs =
            [READS, DESTROYS, MAY_DESTROY, DEPLOYS, MAY_CHANGE, "create add put edit start invoke print access"];
        let verb = words.iter().find(|word| verbs.iter().any(|list| among(word, list))).map_or(UNKNOWN, String::as_str);
        let shows_secret =
            among(verb, "get show view read print access") && words.iter().any(|word| among(word, SECRETS));
        let kind = match verb {
            _ if words.is_empty() || shows_secret || among(verb, READS) => EffectKind::Fetch,
            _ if among(verb, DESTROYS) || among(verb, MAY_DESTROY) => EffectKind::Destroy,
            _ if among(verb, DEPLOYS) => EffectKind::Deploy,
            _ => EffectKind::Change,
        };
        if shows_secret {
            self.emit(EffectKind::ReadSecret, host, Place::Remote);
        }
        self.contact(kind, host);
        self.sql_among(args.words_from(0), host);
    }

    /// Follows any argument that is a statement of SQL.
    pub(crate) fn sql_among(&mut self, words: &[String], host: &str) {
        let values = words.iter().map(|word| {
            word.split_once('=').filter(|_| word.starts_with("--")).map_or(word.as_str(), |(_, value)| value)
        });
        values
            .filter(|value| looks_like_sql(value))
            .for_each(|source| self.sql(source, &Database::Server(host.to_owned())));
    }
}
