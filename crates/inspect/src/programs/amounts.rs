//! Finds the amount that a call names, so that a policy can put a ceiling on it.

use crate::text::UNKNOWN;

/// Reads `--amount 5`, `amount=5` and `"amount": 5`. An amount that is not known yet could be any.
pub(crate) fn largest_amount(words: &[String]) -> Option<u64> {
    let line = words.join(" ").to_ascii_lowercase();
    let amounts = line.split("amount").skip(1).filter_map(|after| {
        let value = after.strip_prefix([' ', '=', ':', '"', '\''])?.trim_start_matches([' ', '=', ':', '"', '\'', '$']);
        let number = value.split(|c: char| !c.is_ascii_digit() && !".e+_".contains(c)).next()?;
        match value.strip_prefix(number) {
            Some(rest) if rest.starts_with(UNKNOWN) => Some(u64::MAX),
            _ => number.replace('_', "").parse::<f64>().ok().map(|amount| amount.ceil() as u64),
        }
    });
    // JSON keeps whole numbers exact only up to here.
    amounts.max().map(|amount| amount.min((1 << 53) - 1))
}
