//! Reads a tool's JSON arguments, and describes them to clients.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::ToolError;

/// A JSON Schema.
pub type Schema = Map<String, Value>;

/// Reads arguments as their type, or says how they do not fit.
pub fn parse<T: DeserializeOwned>(arguments: &Value) -> Result<T, ToolError> {
    T::deserialize(arguments)
        .map_err(|error| ToolError::Invalid(format!("the arguments do not fit the schema: {error}")))
}

/// Returns the schema of a type of arguments.
///
/// Several clients cannot follow a reference, so there are none.
pub fn schema_of<T: JsonSchema>() -> Schema {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| (settings.inline_subschemas, settings.meta_schema) = (true, None));
    let mut schema = settings.into_generator().into_root_schema_for::<T>().as_object().cloned().unwrap_or_default();
    schema.remove("title");
    schema
}

/// Returns a string as it is, and any other value as JSON.
pub fn text_of(value: Value) -> String {
    if let Value::String(text) = value { text } else { value.to_string() }
}
