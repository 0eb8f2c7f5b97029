//! Writes output that other programs read.

use std::io::Write;

use serde::Serialize;

pub(crate) fn write_json(out: &mut impl Write, value: &impl Serialize) -> std::io::Result<()> {
    out.write_all((aforge_core::plain_json(serde_json::to_string(value)?) + "\n").as_bytes())
}
