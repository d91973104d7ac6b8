//! Packing and unpacking tar archives.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use tar::{Archive, Builder, EntryType, Header};

pub const EXECUTABLE: u32 = 0o755;
pub const READABLE: u32 = 0o644;

/// Each file's mode and contents, by its relative path.
pub type Files = BTreeMap<PathBuf, (u32, Vec<u8>)>;

/// Packs `files` and their folders. Nothing in the result depends on who made it, or when.
pub fn tar(files: &Files) -> Result<Vec<u8>> {
    let mut archive = Builder::new(Vec::new());
    let mut append = |kind, path: &Path, mode, contents: &[u8]| {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header.set_size(contents.len() as u64);
        archive.append_data(&mut header, path, contents)
    };
    let folders = files.keys().flat_map(|file| file.ancestors().skip(1));
    for folder in BTreeSet::from_iter(folders.filter(|folder| folder.file_name().is_some())) {
        append(EntryType::Directory, folder, EXECUTABLE, &[])?;
    }
    for (path, (mode, contents)) in files {
        append(EntryType::Regular, path, *mode, contents)?;
    }
    Ok(archive.into_inner()?)
}

pub fn gzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(bytes)?;
    Ok(encoder.finish()?)
}

/// Puts the executable files of a gzipped tar into `dir`, without the folders that they were in.
pub fn unpack_programs(gzipped: &[u8], dir: &Path) -> Result<()> {
    for entry in Archive::new(GzDecoder::new(gzipped)).entries()? {
        let mut entry = entry?;
        let header = entry.header();
        let is_program = header.entry_type().is_file() && header.mode()? & 0o111 != 0;
        let path = entry.path()?.into_owned();
        if is_program && let Some(name) = path.file_name() {
            entry.unpack(dir.join(name))?;
        }
    }
    Ok(())
}
