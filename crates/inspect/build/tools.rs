//! Indexes the files in `tools/` by program name and by what they read in the home, so that a run parses only the ones that it needs.

use std::error::Error;
use std::fmt::Write;

pub(crate) fn index() -> Result<String, Box<dyn Error>> {
    let (mut files, mut names) = (String::new(), Vec::new());
    let (mut readable, mut settings) = (Vec::new(), Vec::new());
    let (mut project_caches, mut redirects) = (Vec::new(), Vec::new());
    let mut paths = std::fs::read_dir("tools")?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.sort();
    for (index, path) in paths.iter().enumerate() {
        let table: toml::Table =
            std::fs::read_to_string(path)?.parse().map_err(|error| format!("{}: {error}", path.display()))?;
        let listed =
            table.get("names").and_then(|names| names.as_str()).ok_or(format!("{} has no names", path.display()))?;
        names.extend(listed.split_ascii_whitespace().map(|name| (name.to_owned(), index)));
        let listed = table.get("readable").and_then(|paths| paths.as_str()).unwrap_or_default();
        readable.extend(listed.split_whitespace().map(str::to_owned));
        let uses = table.get("uses").and_then(|uses| uses.as_array()).into_iter().flatten();
        let caches: Vec<&str> = uses.filter_map(|step| step.as_str()?.strip_prefix("use_cache ")).collect();
        readable.extend(caches.iter().map(|cache| (*cache).to_owned()));
        for file in table.get("project_files").and_then(|files| files.as_str()).unwrap_or_default().split_whitespace() {
            project_caches.push(format!("({file:?}, &{caches:?})"));
        }
        settings.extend(pairs_in(&table, "settings"));
        redirects.extend(pairs_in(&table, "redirects"));
        writeln!(files, "include_str!(concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/{}\")),", path.display())?;
    }
    names.sort();
    if let Some(((name, _), _)) = names.iter().zip(names.iter().skip(1)).find(|(a, b)| a.0 == b.0) {
        return Err(format!("two tool files describe {name}").into());
    }
    let index =
        format!("static FILES: [&str; {}] = [{files}];\nstatic NAMES: &[(&str, usize)] = &{names:?};\n", paths.len());
    let index = format!(
        "{index}static READABLE: &[&str] = &{readable:?};\nstatic SETTINGS: &[(&str, &str)] = &{settings:?};\n"
    );
    let index = format!(
        "{index}static REDIRECTS: &[(&str, &str)] = &{redirects:?};\nstatic PROJECT_CACHES: &[(&str, &[&str])] = &[{}];\n",
        project_caches.join(", ")
    );
    Ok(index)
}

fn pairs_in(tool: &toml::Table, section: &str) -> Vec<(String, String)> {
    let entries = tool.get(section).and_then(|section| section.as_table()).into_iter().flatten();
    entries.map(|(path, variable)| (path.clone(), variable.as_str().unwrap_or_default().to_owned())).collect()
}
