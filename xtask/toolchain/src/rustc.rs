//! Facts about the Rust compiler in use.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::capture;

pub struct Rustc {
    /// As in `1.95.0`.
    pub release: String,
    pub host: String,
    pub llvm_major: String,
    pub sysroot: PathBuf,
}

impl Rustc {
    pub fn detect() -> Result<Self> {
        let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
        let version = capture(Command::new(&rustc).arg("-vV"))?;
        let sysroot = capture(Command::new(&rustc).args(["--print", "sysroot"]))?;
        let field = |name: &str| {
            version
                .lines()
                .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
                .with_context(|| format!("`rustc -vV` does not give its {name}"))
        };
        let llvm = field("LLVM version")?;
        Ok(Self {
            release: field("release")?.to_owned(),
            host: field("host")?.to_owned(),
            llvm_major: llvm.split('.').next().unwrap_or(llvm).to_owned(),
            sysroot: sysroot.trim_end().into(),
        })
    }

    /// The shared LLVM library that this compiler runs on.
    pub fn llvm_library(&self) -> Option<PathBuf> {
        llvm_library_of(&self.sysroot.join("bin/rustc"))
    }
}

/// The version of the compiler, and so of its standard library.
pub fn rust_version() -> Result<String> {
    Ok(Rustc::detect()?.release)
}

/// The shared LLVM library that `program` loads, if it loads one.
pub fn llvm_library_of(program: &Path) -> Option<PathBuf> {
    llvm_in_ldd_output(&capture(Command::new("ldd").arg(program)).ok()?)
}

fn llvm_in_ldd_output(output: &str) -> Option<PathBuf> {
    output.lines().find_map(|line| {
        let (name, found) = line.trim().split_once(" => ")?;
        let (path, _address) = found.rsplit_once(" (")?;
        name.starts_with("libLLVM").then(|| path.into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_llvm_in_a_folder_with_spaces() {
        let output = "\tlibc.so.6 => /lib/libc.so.6 (0x1)\n\
                      \tlibLLVM.so.22.1 => /my tools (new)/libLLVM.so.22.1 (0x2)\n";
        assert_eq!(
            llvm_in_ldd_output(output),
            Some("/my tools (new)/libLLVM.so.22.1".into())
        );
    }

    #[test]
    fn a_missing_llvm_is_not_a_path() {
        assert_eq!(llvm_in_ldd_output("\tlibLLVM.so.22.1 => not found\n"), None);
    }
}
