//! Reads what will really run: a script in the project, a `package.json` script, a make target.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use aforge_core::{Digest, EffectKind, Place};

use super::Call;
use crate::args::Args;
use crate::files::Made;
use crate::text::{SOME_NAME, UNKNOWN, among, base_name, excerpt, is_known};
use crate::walk::{Input, Walk};

/// Make variables that refer to each other are followed this deep.
const MAKE_EXPANSIONS: usize = 8;

impl Walk<'_> {
    /// Runs a file by its own first line.
    pub(super) fn run_file(&mut self, path: &str, call: &Call<'_>) -> String {
        let text = self.resolve(path, true).iter().find_map(|real| match self.made.get(real).cloned() {
            Some(Made::Text(text)) => Some(text),
            _ => self.small_file(real),
        });
        let Some(text) = text else { return self.unknown_program(call) };
        let first_line = text.lines().next().and_then(|line| line.strip_prefix("#!")).unwrap_or("sh");
        let interpreter = first_line.split_ascii_whitespace().map(str::to_owned);
        self.program(
            &interpreter.chain([path.to_owned()]).chain(call.words.iter().cloned()).collect::<Vec<_>>(),
            call.input,
        )
    }

    pub(super) fn shell_file(&mut self, path: &str, positional: &[String], input: Input<'_>) -> String {
        let Some(source) = self.code_in(path, input) else {
            self.guess_from_words(base_name(path), &Args::parse(positional.get(1..).unwrap_or_default(), ""));
            return UNKNOWN.to_owned();
        };
        self.project_code(path, |walk| walk.script_in_child(&source, positional.to_vec(), input))
    }

    /// Follows code from a file. The file can change before it runs, so the command never counts as wholly seen, and
    /// code that cannot be read is left to the sandbox instead of being held for its syntax.
    pub(super) fn project_code(&mut self, origin: &str, follow: impl FnOnce(&mut Self) -> String) -> String {
        self.emit(EffectKind::RunCode, origin, Place::Nowhere);
        if self.calling.iter().any(|(caller, _)| caller == origin) {
            return UNKNOWN.to_owned();
        }
        self.has_run_cache = (self.host_env.has_journal)();
        let start = self.effects.len();
        self.calling.push((origin.to_owned(), self.forks));
        let output = self.on_allowance(follow);
        self.calling.pop();
        for effect in self.effects.iter_mut().skip(start) {
            if effect.kind == EffectKind::Unparsed {
                (effect.kind, effect.target) = (EffectKind::RunUnknown, origin.to_owned());
            }
            effect.origin.get_or_insert_with(|| excerpt(origin, 80));
        }
        output
    }

    /// A program that a package manager finds among the project's dependencies, or else downloads.
    pub(crate) fn package_program(&mut self, command: &[String], input: Input<'_>) -> String {
        let Some((package, words)) = command.split_first() else { return UNKNOWN.to_owned() };
        let name =
            package.rsplit_once('@').filter(|(name, _)| !name.is_empty()).map_or(package.as_str(), |(name, _)| name);
        self.emit(EffectKind::RunCode, name, Place::Nowhere);
        self.program(&[&[name.trim_start_matches('@').to_owned()], words].concat(), input)
    }

    pub(crate) fn package_script(&mut self, command: &[String]) {
        self.emit(EffectKind::RunCode, "package.json", Place::Nowhere);
        let Some((name, words)) = command.split_first() else { return };
        let folder = Path::new(self.scope.folder())
            .ancestors()
            .find(|folder| folder.join("package.json").is_file())
            .map(Path::to_owned);
        let manifest = folder.as_ref().map(|folder| folder.join("package.json").to_string_lossy().into_owned());
        let text = manifest.as_ref().and_then(|manifest| self.small_file(manifest)).unwrap_or_default();
        let package: serde_json::Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
        let script = |name: &str| package.get("scripts")?.get(name)?.as_str().map(str::to_owned);
        let Some(main) = script(name) else {
            // Yarn, pnpm and bun fall back on a dependency of that name.
            return match self.program != "npm" && self.tools.built_in(name).is_some() {
                true => drop(self.package_program(command, None)),
                false => self.guess_from_words(name, &Args::parse(words, "")),
            };
        };
        self.emit(EffectKind::Read, manifest.unwrap_or_default(), Place::Project).contents =
            Some(Digest::of_bytes(text.as_bytes()));
        let steps = [script(&format!("pre{name}")), Some(format!("{main} \"$@\"")), script(&format!("post{name}"))];
        let positional: Vec<String> =
            [name].into_iter().chain(words.iter().filter(|word| *word != "--")).cloned().collect();
        self.in_folder(folder.as_deref().and_then(Path::to_str), |walk| {
            walk.project_code(&format!("the {name} script of package.json"), |walk| {
                steps.iter().flatten().map(|source| walk.script_in_child(source, positional.clone(), None)).collect()
            })
        });
    }
}

#[derive(Default)]
struct Makefile<'a> {
    variables: BTreeMap<&'a str, String>,
    /// Each target's prerequisites and recipe.
    rules: BTreeMap<String, (Vec<String>, Vec<&'a str>)>,
    first: Option<String>,
    /// Variables may be set where they are not read.
    has_includes: bool,
}

pub(super) fn make(walk: &mut Walk<'_>, call: &Call<'_>) -> String {
    let args = Args::parse(call.words, "-C --directory -f --file -I -o -W");
    if args.asks_for_help() {
        return UNKNOWN.to_owned();
    }
    walk.emit(EffectKind::RunCode, "make", Place::Nowhere);
    if args.has("-n --dry-run --just-print -q --question") {
        return UNKNOWN.to_owned();
    }
    let (settings, goals): (Vec<&str>, Vec<&str>) = args.operands().into_iter().partition(|word| word.contains('='));
    walk.in_folder(args.value("-C --directory"), |walk| {
        let file = args
            .value("-f --file")
            .or_else(|| ["GNUmakefile", "makefile", "Makefile"].into_iter().find(|name| walk.exists(name)));
        let text = file
            .and_then(|file| walk.code_in(file, call.input))
            .unwrap_or_default()
            .replace("\r\n", "\n")
            .replace("\\\n", " ");
        let mut makefile = Makefile::default();
        makefile.read(&text, &settings);
        let mut waiting: Vec<String> =
            goals.iter().filter(|goal| goal.parse::<u32>().is_err()).map(|&goal| goal.to_owned()).collect();
        waiting.extend(makefile.first.clone().filter(|_| waiting.is_empty()));
        for goal in waiting.iter().filter(|goal| !makefile.rules.contains_key(*goal)) {
            walk.guess_from_words(goal, &Args::parse(&[], ""));
        }
        let origin = format!("{} in {}", file.unwrap_or("Makefile"), base_name(walk.scope.folder()));
        walk.project_code(&format!("make {} ({origin})", waiting.join(" ")), |walk| makefile.follow(walk, waiting))
    })
}

impl<'a> Makefile<'a> {
    fn read(&mut self, text: &'a str, settings: &[&'a str]) {
        let given: BTreeMap<&str, &str> = settings.iter().filter_map(|setting| setting.split_once('=')).collect();
        self.variables.extend(
            [("MAKE", "make"), ("RM", "rm -f"), ("CC", "cc"), ("CXX", "c++"), ("CURDIR", ".")]
                .map(|(name, value)| (name, value.to_owned())),
        );
        self.variables.extend(given.iter().map(|(name, value)| (*name, (*value).to_owned())));
        let (mut targets, mut conditional) = (Vec::new(), 0_usize);
        for line in text.lines() {
            if let Some(recipe) = line.strip_prefix('\t') {
                targets.iter().for_each(|target: &String| self.rules.entry(target.clone()).or_default().1.push(recipe));
                continue;
            }
            let line = line.split('#').next().unwrap_or_default().trim().trim_start_matches("export ");
            self.has_includes |=
                ["include ", "-include ", "define ", "override "].iter().any(|word| line.starts_with(word))
                    || line.contains("$(eval");
            conditional =
                (conditional + usize::from(line.starts_with("if"))).saturating_sub(usize::from(line == "endif"));
            let assignment = line
                .split_once('=')
                .map(|(name, value)| (name.trim_end_matches([':', '?', '+', '!']).trim(), name, value.trim()));
            match (assignment.filter(|(name, ..)| !name.contains([':', ' '])), line.split_once(':')) {
                (Some((name, ..)), _) if given.contains_key(name) => {}
                (Some((name, operator, value)), _) => {
                    let earlier =
                        self.variables.get(name).filter(|_| operator.ends_with('+')).cloned().unwrap_or_default();
                    let value = if conditional > 0 || operator.ends_with('!') { SOME_NAME } else { value };
                    self.variables.insert(name, excerpt(&format!("{earlier} {value}"), 4096));
                }
                (None, Some((names, rest))) => {
                    let (needs, recipe) = rest.split_once(';').unwrap_or((rest, ""));
                    targets = self.expand(names, 0).split_ascii_whitespace().take(64).map(str::to_owned).collect();
                    let needs: Vec<String> =
                        self.expand(needs, 0).split_ascii_whitespace().map(str::to_owned).collect();
                    for target in &targets {
                        let rule = self.rules.entry(target.clone()).or_default();
                        rule.0.extend(needs.iter().cloned());
                        rule.1.push(recipe);
                    }
                    self.first = self
                        .first
                        .take()
                        .or_else(|| targets.first().filter(|target| !target.starts_with(['.', '%'])).cloned());
                }
                _ => {}
            }
        }
    }

    /// Make's functions, and variables set elsewhere, stand for some name.
    fn expand(&self, text: &str, depth: usize) -> String {
        let (mut expanded, mut chars) = (String::new(), text.chars());
        while let Some(c) = chars.next().filter(|_| expanded.len() < 4096) {
            match (c == '$').then(|| chars.next()).flatten() {
                None | Some('$') => expanded.push(c),
                Some('(' | '{') => {
                    let mut open = 1;
                    let mut is_inside = |c: &char| {
                        open += i32::from("({".contains(*c)) - i32::from(")}".contains(*c));
                        open > 0
                    };
                    let name: String = chars.by_ref().take_while(&mut is_inside).collect();
                    match self
                        .variables
                        .get(name.as_str())
                        .filter(|value| depth < MAKE_EXPANSIONS && value.matches('$').count() < 16 >> (depth / 2))
                    {
                        Some(value) => expanded += &self.expand(value, depth + 1),
                        None if name == "HOME" => expanded += "$HOME",
                        None if among(&name, "DESTDIR CFLAGS CPPFLAGS CXXFLAGS LDFLAGS ARGS") => {}
                        // The shell's lookup finds what make's would: the caller's variable, or nothing.
                        None if !self.has_includes
                            && !self.variables.contains_key(name.as_str())
                            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
                            && !among(&name, "AR AS LD CPP SHELL MAKEFLAGS MAKEFILE_LIST") =>
                        {
                            expanded += &format!("${{{name}}}")
                        }
                        None => expanded += SOME_NAME,
                    }
                }
                Some(_) => expanded += SOME_NAME,
            }
        }
        expanded
    }

    fn follow(&self, walk: &mut Walk<'_>, mut waiting: Vec<String>) -> String {
        let mut seen = BTreeSet::new();
        while let Some(target) = waiting.pop() {
            let Some((needs, recipe)) = self.rules.get(&target).filter(|_| seen.insert(target.clone())) else {
                continue;
            };
            waiting.extend(needs.iter().cloned());
            for line in recipe {
                let source = self.expand(&line.replace("$@", &target), 0);
                let source = source.trim_start_matches(['@', '-', '+', ' ']);
                // An unknown word in a recipe is a file or a flag, not new code.
                let source = if is_known(source) { source.to_owned() } else { source.replace(SOME_NAME, "${RANDOM}") };
                walk.script_in_child(&source, Vec::new(), None);
            }
        }
        UNKNOWN.to_owned()
    }
}
