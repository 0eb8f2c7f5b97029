//! Turns `vocabulary.toml` into sorted tables, so that a run parses nothing to look a word up.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::Write;

/// The first word of each phrase has this sense, and each name of a currency the next.
const DERIVED_SENSES: [&str; 2] = ["BeginsPhrase", "Currency"];
const BEGINS_PHRASE: u128 = 1;
const CURRENCY: u128 = 2;

pub(crate) fn tables() -> Result<String, Box<dyn Error>> {
    let file: toml::Table = std::fs::read_to_string("vocabulary.toml")?.parse()?;
    let section =
        |name: &str| file.get(name).and_then(toml::Value::as_table).ok_or(format!("the vocabulary lacks [{name}]"));

    let mut senses: Vec<String> = DERIVED_SENSES.map(str::to_owned).into();
    let mut words: BTreeMap<&str, u128> = BTreeMap::new();
    for (name, list) in section("senses")? {
        let bit = 1_u128.checked_shl(senses.len().try_into()?).ok_or("the vocabulary has too many senses")?;
        senses.push(name.split('_').map(capitalised).collect());
        for word in words_in(list) {
            *words.entry(word).or_default() |= bit;
        }
    }
    let mut currencies = BTreeMap::new();
    for (code, list) in section("currencies")? {
        for word in words_in(list) {
            *words.entry(word).or_default() |= CURRENCY;
            currencies.insert(word, code);
        }
    }
    let beginnings: Vec<&str> = words.keys().filter_map(|word| Some(word.split_once('_')?.0)).collect();
    for word in beginnings {
        *words.entry(word).or_default() |= BEGINS_PHRASE;
    }
    let irregular: BTreeMap<_, _> =
        section("irregular")?.iter().filter_map(|(form, base)| Some((form, base.as_str()?))).collect();
    let numbers: BTreeMap<_, _> =
        section("numbers")?.iter().filter_map(|(word, value)| Some((word, value.as_integer()?))).collect();

    // Offsets into one text need no relocation when the program starts, as two thousand references would.
    let (mut spellings, mut entries) = (String::new(), Vec::new());
    for (word, bits) in words {
        entries.push((spellings.len(), spellings.len() + word.len(), bits));
        spellings.push_str(word);
    }
    let mut code = format!("#[derive(Clone, Copy)]\npub(crate) enum Sense {{ {} }}\n", senses.join(", "));
    writeln!(code, "static SPELLINGS: &str = {spellings:?};\nstatic WORDS: &[(u32, u32, u128)] = &{entries:?};")?;
    writeln!(code, "static CURRENCIES: &[(&str, &str)] = &{:?};", Vec::from_iter(currencies))?;
    writeln!(code, "static IRREGULAR: &[(&str, &str)] = &{:?};", Vec::from_iter(irregular))?;
    writeln!(code, "static NUMBERS: &[(&str, u64)] = &{:?};", Vec::from_iter(numbers))?;
    Ok(code)
}

fn words_in(list: &toml::Value) -> impl Iterator<Item = &str> {
    list.as_str().unwrap_or_default().split_whitespace()
}

fn capitalised(word: &str) -> String {
    let mut letters = word.chars();
    letters.next().map(|first| first.to_ascii_uppercase()).into_iter().chain(letters).collect()
}
