//! A file that its makers publish beside a checksum.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::archive::{EXECUTABLE, unpack_programs};
use crate::digest::sha256;

pub struct Download {
    pub url: String,
    pub checksum_url: String,
    pub form: Form,
}

pub enum Form {
    Program,
    /// A gzipped tar with programs in it.
    Archive,
}

impl Download {
    pub fn new(url: String, checksum_suffix: &str, form: Form) -> Self {
        let checksum_url = format!("{url}{checksum_suffix}");
        Self {
            url,
            checksum_url,
            form,
        }
    }

    /// Puts its programs into `bin`, if the checksum is right. `get` fetches a URL.
    pub fn fetch_into(&self, bin: &Path, get: impl Fn(&str) -> Result<Vec<u8>>) -> Result<()> {
        let name = self.url.rsplit('/').next().unwrap_or(&self.url);
        let checksums = get(&self.checksum_url)?;
        let checksums = String::from_utf8_lossy(&checksums);
        let expected = checksum_of(name, &checksums)
            .with_context(|| format!("{} has no checksum for {name}", self.checksum_url))?;

        let contents = get(&self.url)?;
        let actual = sha256(&contents);
        ensure!(
            actual == expected,
            "{} has the SHA-256 {actual}, but its makers publish {expected}",
            self.url
        );

        fs::create_dir_all(bin)?;
        match self.form {
            Form::Program => {
                let file = bin.join(name);
                fs::write(&file, contents)?;
                Ok(fs::set_permissions(
                    file,
                    fs::Permissions::from_mode(EXECUTABLE),
                )?)
            }
            Form::Archive => {
                unpack_programs(&contents, bin).with_context(|| format!("cannot unpack {name}"))
            }
        }
    }
}

/// Reads a bare checksum, or the line for `name` in a list as `sha256sum` writes it.
fn checksum_of<'a>(name: &str, checksums: &'a str) -> Option<&'a str> {
    checksums.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let checksum = words.next()?;
        let is_ours = |file: &str| file.rsplit(['/', '*']).next() == Some(name);
        words.next().is_none_or(is_ours).then_some(checksum)
    })
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use toolchain::process::{capture, is_executable};

    use super::*;
    use crate::digest::sha256_of_file;

    /// Publishes `file` with a checksum, and downloads it into `bin` beside it.
    fn download(file: &Path, checksums: &str, form: Form) -> Result<()> {
        fs::write(format!("{}.sha256", file.display()), checksums)?;
        Download::new(file.display().to_string(), ".sha256", form)
            .fetch_into(&file.with_file_name("bin"), |path| Ok(fs::read(path)?))
    }

    #[test]
    fn a_program_is_kept_only_with_the_right_checksum() -> Result<()> {
        let site = tempfile::tempdir()?;
        let (published, fetched) = (site.path().join("tool"), site.path().join("bin/tool"));
        fs::write(&published, "abc")?;

        let error = download(&published, &"0".repeat(64), Form::Program).unwrap_err();
        assert!(error.to_string().contains("its makers publish 0000"));
        assert!(!fetched.exists());

        let right = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        download(&published, right, Form::Program)?;
        assert!(is_executable(&fetched));
        Ok(())
    }

    #[test]
    fn an_archive_is_found_in_a_checksum_list_and_unpacked() -> Result<()> {
        let site = tempfile::tempdir()?;
        fs::create_dir(site.path().join("linux"))?;
        fs::write(site.path().join("linux/tool"), "abc")?;
        let mut tar = Command::new("tar");
        capture(
            tar.args(["czf", "tool.tgz", "--mode=755", "linux"])
                .current_dir(&site),
        )?;

        let archive = site.path().join("tool.tgz");
        let list = format!(
            "1234  other-tool.tgz\n{}  tool.tgz\n",
            sha256_of_file(&archive)?
        );
        download(&archive, &list, Form::Archive)?;
        let fetched = site.path().join("bin/tool");
        assert_eq!(fs::read_to_string(&fetched)?, "abc");
        assert!(is_executable(&fetched));
        Ok(())
    }
}
