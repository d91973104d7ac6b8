//! Programs at a fixed version: from a package, or else from their makers.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use toolchain::{cache, conda};

use super::download::{Download, Form};
use super::{apt, https};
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
    /// Only its API server is wanted, under the release's name, so that it hides no other version.
    ApiServer,
    /// Only unpacked, at Debian's version. It must hold these programs.
    Debian(&'static str, &'static [&'static str]),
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

pub const API_SERVER_1_21: Release = api_server("kube-apiserver-1.21", "1.21.0");
/// conda-forge has no 1.28.
pub const API_SERVER_1_29: Release = api_server("kube-apiserver-1.29", "1.29.4");
pub const API_SERVER_1_32: Release = api_server("kube-apiserver-1.32", "1.32.3");

const fn api_server(name: &'static str, version: &'static str) -> Release {
    Release {
        name,
        version,
        package: Package::ApiServer,
        downloads: |version, arch| kubernetes_programs(version, arch, ["kube-apiserver"]),
    }
}

fn kubernetes_programs<const N: usize>(
    version: &str,
    arch: &str,
    names: [&str; N],
) -> Vec<Download> {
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
        vec![Download::new(url, ".sha256", Form::Archive)]
    },
};

pub const HELM: Release = Release {
    name: "helm",
    version: "4.2.0",
    package: Package::Conda(&["kubernetes-helm"]),
    downloads: |version, arch| {
        let url = format!("https://get.helm.sh/helm-v{version}-linux-{arch}.tar.gz");
        vec![Download::new(url, ".sha256sum", Form::Archive)]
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
            form: Form::Archive,
        }]
    },
};

impl Release {
    /// The folder with this release's programs.
    pub fn fetch(&self) -> Result<PathBuf> {
        let Self { name, version, .. } = self;
        let dir = cache::ensure(&format!("{name}-{version}"), |dir| {
            if matches!(self.package, Package::ApiServer) {
                let whole = dir.join("whole");
                fs::create_dir_all(dir.join("bin"))?;
                self.fetch_into(&whole)?;
                fs::rename(whole.join("bin/kube-apiserver"), dir.join("bin").join(name))?;
                return Ok(fs::remove_dir_all(whole)?);
            }
            self.fetch_into(dir)
        })
        .with_context(|| format!("cannot fetch {name} {version}"))?;
        Ok(dir.join("bin"))
    }

    fn fetch_into(&self, dir: &Path) -> Result<()> {
        let Self { name, version, .. } = self;
        match self.fetch_package(dir) {
            Ok(true) => return Ok(()),
            Ok(false) => {}
            Err(error) => announce(&format!("{error:#}")),
        }
        announce(&format!("Downloading {name} {version} from its makers"));
        (self.downloads)(version, host::go_architecture()?)
            .iter()
            .try_for_each(|download| download.fetch_into(&dir.join("bin"), https::get))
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
            Package::ApiServer if conda::is_available() => {
                announce(&format!("Fetching {name} from conda-forge"));
                let package = format!("kubernetes-server={version}");
                conda::install_without_dependencies(dir, &[package])?;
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
