//! Holds the layout that `docs/architecture.md` describes.

use std::fs;
use std::path::{Path, PathBuf};

/// A layer imports only those before it.
const LAYERS: [&str; 17] = [
    "tensor",
    "cpu",
    "records",
    "memory",
    "codec",
    "formats",
    "normalize",
    "convert",
    "manifest",
    "analysis",
    "catalog",
    "chunks",
    "registry",
    "jobs",
    "server",
    "client",
    "cli",
];

/// Words that only some layers may use.
const OWNED: [(&str, &[&str]); 9] = [
    ("sqlx::", &["catalog"]),
    ("apalis::", &["jobs"]),
    ("object_store::", &["chunks"]),
    ("ObjectKey", &["catalog", "chunks"]),
    ("_lease(", &["catalog", "chunks"]),
    ("axum", &["server"]),
    ("reqwest", &["server", "client", "cli"]),
    ("SystemTime::now", &["catalog"]),
    ("Time::now", &["catalog", "chunks", "registry", "jobs", "server"]),
];

fn position(layer: &str) -> Option<usize> {
    LAYERS.iter().position(|known| *known == layer)
}

/// What a file of a layer may not say.
fn offences(layer: &str, code: &str) -> Vec<String> {
    let paths = code.split("crate::").skip(1);
    let imported = paths.map(|path| path.split(|c: char| !c.is_alphanumeric()).next().unwrap_or_default());
    // A group, as in `crate::{a, b}`, names no layer, and so is refused too.
    let upward = imported.filter(|other| position(other).is_none_or(|other| Some(other) > position(layer)));
    let foreign = OWNED.iter().filter(|(word, owners)| code.contains(word) && !owners.contains(&layer));
    upward.map(|other| format!("crate::{other}")).chain(foreign.map(|(word, _)| word.to_string())).collect()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

fn sources(path: PathBuf) -> Vec<PathBuf> {
    if path.is_dir() {
        return entries(&path).filter(|path| !path.ends_with("tests")).flat_map(sources).collect();
    }
    let is_source = path.extension().is_some_and(|extension| extension == "rs") && !path.ends_with("tests.rs");
    Vec::from_iter(is_source.then_some(path))
}

#[test]
fn imports_go_one_way() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for folder in entries(&root).filter(|path| path.is_dir()) {
        let layer = folder.file_name().unwrap().to_str().unwrap();
        assert!(position(layer).is_some(), "give `{layer}` its place among the layers");
        for file in sources(folder.clone()) {
            let text = fs::read_to_string(&file).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            assert_eq!(offences(layer, code), [""; 0], "in {}", file.display());
        }
    }
}

#[test]
fn an_import_the_wrong_way_is_noticed() {
    assert_eq!(offences("manifest", "use crate::tensor::View; use crate::catalog::Conn;"), ["crate::catalog"]);
    assert_eq!(offences("registry", "use crate::{cpu, server}; sqlx::query()"), ["crate::", "sqlx::"]);
}
