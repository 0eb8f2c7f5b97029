//! Changes a file of JSON or TOML, and keeps its comments, its order and all else in it.

use jsonc_parser::cst::{CstInputValue, CstObject, CstRootNode};
use serde_json::{Value, json};
use toml_edit::{DocumentMut, Item, Table};

const WRONG_SHAPE: &str = "a setting that aforge must add to is not of the kind that the agent expects";

pub(super) fn edit_json(text: &str, edit: impl FnOnce(&CstObject) -> Option<()>) -> Result<String, String> {
    let root = CstRootNode::parse(text, &Default::default()).map_err(|error| error.to_string())?;
    let before = root.to_serde_value().unwrap_or(json!({}));
    root.object_value_or_create().and_then(|settings| edit(&settings)).ok_or(WRONG_SHAPE)?;
    Ok(if root.to_serde_value() == Some(before) { text.to_owned() } else { root.to_string() })
}

/// The object is made if need be, and removed if the edit leaves it empty.
pub(super) fn edit_object(outer: &CstObject, key: &str, edit: impl FnOnce(&CstObject) -> Option<()>) -> Option<()> {
    let was_empty = outer.object_value(key).is_some_and(|inner| inner.properties().is_empty());
    let inner = outer.object_value_or_create(key)?;
    edit(&inner)?;
    if inner.properties().is_empty() && !was_empty {
        outer.get(key)?.remove();
    }
    Some(())
}

/// Leaves `wanted` as the only one of aforge's items in a list.
pub(super) fn put_in_list(
    outer: &CstObject,
    key: &str,
    wanted: Option<&Value>,
    is_ours: impl Fn(&Value) -> bool,
) -> Option<()> {
    let was_empty = outer.array_value(key).is_some_and(|list| list.elements().is_empty());
    let (list, mut missing) = (outer.array_value_or_create(key)?, wanted);
    for (item, value) in list.elements().into_iter().filter_map(|item| item.to_serde_value().map(|value| (item, value)))
    {
        if missing.take_if(|wanted| **wanted == value).is_none() && is_ours(&value) {
            item.remove();
        }
    }
    missing.into_iter().for_each(|wanted| _ = list.append(as_input(wanted)));
    if list.elements().is_empty() && !was_empty {
        outer.get(key)?.remove();
    }
    Some(())
}

pub(super) fn as_input(value: &Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(value) => CstInputValue::Bool(*value),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => CstInputValue::String(text.clone()),
        Value::Array(items) => CstInputValue::Array(items.iter().map(as_input).collect()),
        Value::Object(fields) => {
            CstInputValue::Object(fields.iter().map(|(key, field)| (key.clone(), as_input(field))).collect())
        }
    }
}

pub(super) fn edit_toml(text: &str, edit: impl FnOnce(&mut Item) -> Option<()>) -> Result<String, String> {
    let mut document: DocumentMut = text.parse().map_err(|error: toml_edit::TomlError| error.to_string())?;
    let before = document.to_string();
    edit(document.as_item_mut()).ok_or(WRONG_SHAPE)?;
    Ok(Some(document.to_string()).filter(|after| *after != before).unwrap_or_else(|| text.to_owned()))
}

/// Sets or removes a key in nested tables, which are made if need be, and removed if that leaves them empty.
pub(super) fn set(outer: &mut Item, tables: &[&str], key: &str, value: Option<toml_edit::Value>) -> Option<()> {
    let outer = outer.as_table_like_mut()?;
    let Some((first, rest)) = tables.split_first() else {
        match value {
            Some(value) => outer.insert(key, Item::Value(value)),
            None => outer.remove(key),
        };
        return Some(());
    };
    let mut unnamed = Table::new();
    unnamed.set_implicit(true);
    let inner = outer.entry(first).or_insert(Item::Table(unnamed));
    set(inner, rest, key, value)?;
    if inner.as_table_like()?.is_empty() {
        outer.remove(first);
    }
    Some(())
}
