//! Programs at a fixed version: from a package, or else from their makers.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use toolchain::process::capture;
use toolchain::{cache, conda};

use super::apt;
use crate::digest::sha256;
use crate::host;
use crate::progress::announce;

pub struct Release {
    name: &'static str,
    version: &'static str,
    package: Package,
    /// The makers' files for a version and an architecture.
    downloads: fn(&str, &str) -> Vec<Download>,
}

enum Package {
    Conda(&'static [&'static str]),
    /// Only unpacked, at Debian's version. It must hold these programs.
    Debian(&'static str, &'static [&'static str]),
}

struct Download {
    url: String,
    checksum_url: String,
    form: Form,
}

enum Form {
    Program,
    /// A gzipped tar, whose programs lie this many folders deep.
    Archive {
        depth: u8,
    },
}

const KUBERNETES_VERSION: &str = "1.34.3";

pub const KUBERNETES: Release = Release {
    name: "kubernetes",
    version: KUBERNETES_VERSION,
    package: Package::Conda(&["kubernetes-server", "kubernetes-client"]),
    downloads: |version, arch| {
        kubernetes_programs(version, arch, ["kube-apiserver", "kube-proxy", "kubectl"])
    },
};

/// Apart from the rest, so that only those who need these download them.
pub const KUBERNETES_WORKLOADS: Release = Release {
    name: "kubernetes-workloads",
    version: KUBERNETES_VERSION,
    package: Package::Conda(&["kubernetes-server"]),
    downloads: |version, arch| {
        let names = ["kube-controller-manager", "kube-scheduler", "kubelet"];
        kubernetes_programs(version, arch, names)
    },
};

fn kubernetes_programs(version: &str, arch: &str, names: [&str; 3]) -> Vec<Download> {
    let folder = format!("https://dl.k8s.io/release/v{version}/bin/linux/{arch}");
    names
        .map(|name| Download::new(format!("{folder}/{name}"), ".sha256", Form::Program))
        .into()
}

pub const COREDNS: Release = Release {
    name: "coredns",
    version: "1.8.4",
    package: Package::Conda(&["coredns"]),
    downloads: |version, arch| {
        let folder = format!("https://github.com/coredns/coredns/releases/download/v{version}");
        let url = format!("{folder}/coredns_{version}_linux_{arch}.tgz");
        vec![Download::new(url, ".sha256", Form::Archive { depth: 0 })]
    },
};

pub const HELM: Release = Release {
    name: "helm",
    version: "4.2.0",
    package: Package::Conda(&["kubernetes-helm"]),
    downloads: |version, arch| {
        let url = format!("https://get.helm.sh/helm-v{version}-linux-{arch}.tar.gz");
        vec![Download::new(url, ".sha256sum", Form::Archive { depth: 1 })]
    },
};

pub const PROMETHEUS: Release = Release {
    name: "prometheus",
    version: "2.42.0",
    // conda-forge's has no promtool.
    package: Package::Debian("prometheus", &["prometheus", "promtool"]),
    downloads: |version, arch| {
        let folder =
            format!("https://github.com/prometheus/prometheus/releases/download/v{version}");
        vec![Download {
            url: format!("{folder}/prometheus-{version}.linux-{arch}.tar.gz"),
            checksum_url: format!("{folder}/sha256sums.txt"),
            form: Form::Archive { depth: 1 },
        }]
    },
};

impl Release {
    /// The folder with this release's programs.
    pub fn fetch(&self) -> Result<PathBuf> {
        let Self { name, version, .. } = self;
        let dir = cache::ensure(&format!("{name}-{version}"), |dir| {
            match self.fetch_package(dir) {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(error) => announce(&format!("{error:#}")),
            }
            announce(&format!("Downloading {name} {version} from its makers"));
            (self.downloads)(version, host::go_architecture()?)
                .iter()
                .try_for_each(|download| download.fetch_into(&dir.join("bin")))
        })
        .with_context(|| format!("cannot fetch {name} {version}"))?;
        Ok(dir.join("bin"))
    }

    /// False if this machine lacks the package's manager.
    fn fetch_package(&self, dir: &Path) -> Result<bool> {
        let Self { name, version, .. } = self;
        match self.package {
            Package::Conda(packages) if conda::is_available() => {
                announce(&format!("Fetching {name} {version} from conda-forge"));
                let pinned = Vec::from_iter(packages.iter().map(|p| format!("{p}={version}")));
                conda::install(dir, &pinned)?;
            }
            Package::Debian(package, programs) if apt::is_available() => {
                announce(&format!("Unpacking Debian's {package}"));
                apt::unpack(dir, &[package.to_owned()])?;
                fs::create_dir(dir.join("bin"))?;
                for program in programs {
                    fs::rename(
                        dir.join("usr/bin").join(program),
                        dir.join("bin").join(program),
                    )
                    .with_context(|| format!("the package {package} has no {program}"))?;
                }
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

impl Download {
    fn new(url: String, checksum_suffix: &str, form: Form) -> Self {
        let checksum_url = format!("{url}{checksum_suffix}");
        Self {
            url,
            checksum_url,
            form,
        }
    }

    fn fetch_into(&self, bin: &Path) -> Result<()> {
        let name = self.url.rsplit('/').next().unwrap_or(&self.url);
        let checksums = capture(&mut curl(&self.checksum_url))?;
        let expected = checksum_of(name, &checksums)
            .with_context(|| format!("{} has no checksum for {name}", self.checksum_url))?;

        fs::create_dir_all(bin)?;
        let file = bin.join(name);
        capture(curl(&self.url).arg("--output").arg(&file))?;
        let actual = sha256(&file)?;
        if actual != expected {
            fs::remove_file(&file)?;
        }
        ensure!(
            actual == expected,
            "{} has the SHA-256 {actual}, but its makers publish {expected}",
            self.url
        );

        match self.form {
            Form::Program => fs::set_permissions(&file, fs::Permissions::from_mode(0o755))?,
            Form::Archive { depth } => {
                capture(
                    Command::new("tar")
                        .args(["--extract", "--gzip", "--no-same-owner", "--file", name])
                        .arg(format!("--strip-components={depth}"))
                        .current_dir(bin),
                )?;
                fs::remove_file(&file)?;
            }
        }
        Ok(())
    }
}

fn curl(url: &str) -> Command {
    let mut command = Command::new("curl");
    command
        .args(["--fail", "--silent", "--show-error", "--location"])
        .args(["--proto-redir", "=https", "--retry", "2"])
        .args(["--connect-timeout", "20", "--speed-time", "60", url]);
    command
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
    use toolchain::process::is_executable;

    use super::*;

    /// Publishes `file` with a checksum, and downloads it into `bin` beside it.
    fn download(file: &Path, checksums: &str, form: Form) -> Result<()> {
        fs::write(format!("{}.sha256", file.display()), checksums)?;
        Download::new(format!("file://{}", file.display()), ".sha256", form)
            .fetch_into(&file.with_file_name("bin"))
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
        capture(tar.args(["czf", "tool.tgz", "linux"]).current_dir(&site))?;

        let archive = site.path().join("tool.tgz");
        let list = format!("1234  other-tool.tgz\n{}  tool.tgz\n", sha256(&archive)?);
        download(&archive, &list, Form::Archive { depth: 1 })?;
        assert_eq!(fs::read_to_string(site.path().join("bin/tool"))?, "abc");
        Ok(())
    }
}
