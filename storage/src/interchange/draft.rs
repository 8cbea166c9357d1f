//! A file that gets its name only once it is whole, so that a kill leaves nothing of it.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::fs::{AtFlags, CWD};
use tempfile::{Builder, TempPath};

/// Only its owner can read it.
pub struct Draft(File);

impl Draft {
    /// Starts a file on the file system of `dir`.
    pub fn new_in(dir: &Path) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        {
            use rustix::fs::{Mode, OFlags};
            // The `tempfile` crate would add `O_EXCL`, which forbids naming the file later.
            let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
            if let Ok(file) = rustix::fs::open(dir, flags, Mode::RUSR | Mode::WUSR) {
                return Ok(Self(file.into()));
            }
        }
        tempfile::tempfile_in(dir).map(Self)
    }

    /// Names the file `path`, and fails if that name is taken.
    pub fn create(mut self, path: &Path) -> io::Result<()> {
        self.0.sync_all()?;
        match self.link(path) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                Ok(self.copy_beside(path)?.persist_noclobber(path)?)
            }
            linked => linked,
        }
    }

    /// Names the file `path`, in one step in place of any file of that name.
    pub fn replace(mut self, path: &Path) -> io::Result<()> {
        self.0.sync_all()?;
        if self.link(path).is_ok() {
            return Ok(());
        }
        // Only a rename can replace a file, so the draft has another name for an instant.
        let interim = match interim_name().make_in(folder_of(path), |name| self.link(name)) {
            Ok(linked) => linked.into_temp_path(),
            Err(_) => self.copy_beside(path)?,
        };
        Ok(interim.persist(path)?)
    }

    fn link(&self, path: &Path) -> io::Result<()> {
        let own_path = format!("/proc/self/fd/{}", self.0.as_raw_fd());
        Ok(rustix::fs::linkat(CWD, own_path, CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }

    /// For file systems that cannot name an open file, such as NFS and FAT.
    fn copy_beside(&mut self, path: &Path) -> io::Result<TempPath> {
        let mut copy = interim_name().tempfile_in(folder_of(path))?;
        self.0.rewind()?;
        io::copy(&mut self.0, copy.as_file_mut())?;
        copy.as_file().sync_all()?;
        Ok(copy.into_temp_path())
    }
}

/// Not a hidden name: if a kill does leave the file, the user must see it.
fn interim_name() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix("dsh-export-").suffix(".partial");
    builder
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_draft_has_no_name_until_it_is_whole_even_where_it_cannot_be_linked() {
        let unlinkable = |dir: &Path| tempfile::tempfile_in(dir).map(Draft);
        for start in [Draft::new_in, unlinkable] {
            let dir = tempfile::tempdir().unwrap();
            let (path, files) =
                (dir.path().join("file"), || dir.path().read_dir().unwrap().count());
            let [first, second, third] = ["first", "second", "third"].map(|text| {
                let mut draft = start(dir.path()).unwrap();
                draft.write_all(text.as_bytes()).unwrap();
                draft
            });
            assert_eq!(files(), 0);
            first.create(&path).unwrap();
            assert_eq!(second.create(&path).unwrap_err().kind(), io::ErrorKind::AlreadyExists);
            assert_eq!(std::fs::read_to_string(&path).unwrap(), "first");
            third.replace(&path).unwrap();
            assert_eq!((&std::fs::read_to_string(&path).unwrap()[..], files()), ("third", 1));
        }
    }
}
