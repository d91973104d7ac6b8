//! Checksums of files.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// The SHA-256 of `file`, in lower-case hexadecimal.
pub fn sha256(file: &Path) -> Result<String> {
    let contents = File::open(file).with_context(|| format!("cannot read {}", file.display()))?;
    // coreutils is many times faster than a crate in this unoptimised program.
    let output = Command::new("sha256sum")
        .stdin(contents)
        .output()
        .context("cannot run sha256sum")?;
    ensure!(output.status.success(), "sha256sum failed");
    let line = String::from_utf8(output.stdout)?;
    Ok(line.chars().take_while(char::is_ascii_hexdigit).collect())
}
