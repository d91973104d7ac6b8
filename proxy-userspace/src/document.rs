//! YAML and JSON files as people save them: any line ending, a byte-order mark, UTF-16, comments,
//! several documents or empty ones.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

use crate::model::Printable;

const MAX_FILE_MIB: u64 = 64;
const MAX_DEPTH: usize = 64;

pub fn read_text(path: &Path) -> Result<String> {
    // Opening a FIFO would otherwise wait for a writer.
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    let metadata = file.metadata()?;
    ensure!(metadata.is_file(), "it is not a regular file");
    let limit = MAX_FILE_MIB << 20;
    ensure!(
        metadata.len() <= limit,
        "it is larger than the limit of {MAX_FILE_MIB} MiB"
    );
    let mut bytes = Vec::with_capacity(metadata.len() as usize);
    file.take(limit).read_to_end(&mut bytes)?;
    decode(bytes)
}

fn decode(bytes: Vec<u8>) -> Result<String> {
    // Windows PowerShell writes UTF-16 for `kubectl get -o yaml > file`.
    let utf16 = |body: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = body.as_chunks();
        let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
        text.ok()
            .filter(|_| rest.is_empty())
            .context("it is not valid UTF-16")
    };
    let text = match bytes.as_slice() {
        [0xff, 0xfe, body @ ..] => utf16(body, u16::from_le_bytes)?,
        [0xfe, 0xff, body @ ..] => utf16(body, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let line = valid.split(|&byte| byte == b'\n').count();
            anyhow!("line {line} is not valid UTF-8: save the file as UTF-8")
        })?,
    };
    ensure!(
        !text.contains('\0'),
        "it has NUL bytes: save it as UTF-8 text"
    );
    // Files joined with `cat` keep a mark at the start of each.
    Ok(if text.contains('\u{feff}') {
        text.replace('\u{feff}', "")
    } else {
        text
    })
}

/// Calls `each` with every document that is not empty, one at a time, so that a long file is never
/// in memory as a tree.
pub fn for_each(text: &str, mut each: impl FnMut(Value) -> Result<()>) -> Result<()> {
    let mut each = |document: Value| {
        if document.is_null() {
            Ok(())
        } else {
            each(document)
        }
    };

    // JSON is nearly a subset of YAML, but its own parser is far faster and takes `{...}{...}`.
    let mut json_error = None;
    if text.trim_start().starts_with(['{', '[', '/']) {
        let mut skimmed =
            serde_json::Deserializer::from_str(text).into_iter::<serde::de::IgnoredAny>();
        json_error = skimmed.find_map(Result::err);
        if json_error.is_none() {
            let mut documents = serde_json::Deserializer::from_str(text).into_iter();
            return documents.try_for_each(|document| each(document?));
        }
    }
    // YAML would read such a comment as part of the next key.
    if let Some(error) = json_error
        .as_ref()
        .filter(|error| is_at_comment(text, error))
    {
        bail!(
            "invalid JSON: line {} has a comment: remove it, or begin it with #",
            error.line()
        );
    }

    let options = serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            // The file's size bounds these. What aliases can add has limits of its own.
            max_documents: usize::MAX,
            max_events: text.len() + 1_000_000,
            max_nodes: text.len() + 250_000,
            enforce_alias_anchor_ratio: false,
        },
    };
    for document in serde_saphyr::read_with_options(&mut text.as_bytes(), options) {
        match (document, &json_error) {
            (Ok(document), _) => each(document)?,
            (Err(_), Some(error)) => bail!("invalid JSON: {error}"),
            (Err(error), None) => bail!("invalid YAML: {}", Printable(&error.to_string())),
        }
    }
    Ok(())
}

/// The one of `known` that differs from `key` only in letter case, hyphens or underscores.
pub fn respelling<'a>(key: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let plain = |key: &str| key.replace(['-', '_'], "").to_lowercase();
    let wanted = plain(key);
    (known.into_iter()).find(|field| *field != key && plain(field) == wanted)
}

/// What to add to the error about a missing `field`, if `document` has it in another spelling.
pub fn misspelling_of(field: &str, document: &Value) -> String {
    let mut keys = document.as_object().into_iter().flat_map(Map::keys);
    let found = keys.find(|key| respelling(key, [field]).is_some());
    found.map_or_else(String::new, |key| format!(": write {key:?} as {field:?}"))
}

fn is_at_comment(text: &str, error: &serde_json::Error) -> bool {
    let line = text.lines().nth(error.line().saturating_sub(1));
    line.and_then(|line| line.get(error.column().saturating_sub(1)..))
        .is_some_and(|rest| rest.starts_with("//") || rest.starts_with("/*"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(bytes: impl Into<Vec<u8>>) -> Result<Vec<Value>> {
        let mut documents = Vec::new();
        for_each(&decode(bytes.into())?, |document| {
            documents.push(document);
            Ok(())
        })?;
        Ok(documents)
    }

    #[test]
    fn every_way_of_saving_gives_the_same_documents() {
        let utf16 = "\u{feff}a: 1\r\n---\r\nb: x\r\n".encode_utf16();
        for bytes in [
            "a: 1\n---\nb: x\n".into(),
            "\u{feff}a: 1\r\n---\r\n\u{feff}b: x".into(),
            "# note\n---\n---\na: 1 # one\n---\n# nothing\n---\nb: x\n...\n".into(),
            "\u{feff}{\n\t\"a\": 1\n}\n{\"b\": \"x\"}".into(),
            "{\"a\": 1}\n---\n{b: x}".into(),
            "{\"a\": 1 # one\n}\n---\n{b: x}".into(),
            utf16
                .clone()
                .flat_map(u16::to_le_bytes)
                .collect::<Vec<u8>>(),
            utf16.flat_map(u16::to_be_bytes).collect(),
        ] {
            assert_eq!(parse(bytes).unwrap(), [json!({"a": 1}), json!({"b": "x"})]);
        }
    }

    #[test]
    fn errors_give_the_place_and_the_cause() {
        let mut bomb = String::from("a0: &a0 [x, x, x, x, x, x, x, x]\n");
        for i in 1..12 {
            bomb += &format!("a{i}: &a{i} [{}]\n", format!("*a{}, ", i - 1).repeat(8));
        }
        for (bytes, expected) in [
            (b"a: 1\nb: [\n".to_vec(), "line 2"),
            (b"a: 1\na: 2\n".to_vec(), "duplicate"),
            (b"// note\n{}".to_vec(), "line 1 has a comment"),
            (
                b"{\"a\": 1, // one\n\"b\": 2}".to_vec(),
                "line 1 has a comment",
            ),
            (b"{\"a\":\r\n/* one */ 1}".to_vec(), "line 2 has a comment"),
            (b"a: 1\n# caf\xe9\n".to_vec(), "line 2 is not valid UTF-8"),
            (
                b"{\"a\":\n[1".to_vec(),
                "invalid JSON: EOF while parsing a list at line 2",
            ),
            (
                ("[".repeat(9999) + &"]".repeat(9999)).into(),
                "recursion limit",
            ),
            (("- ".repeat(9999) + "x").into(), "Depth"),
            (bomb.into(), "invalid YAML"),
        ] {
            let error = parse(bytes).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
