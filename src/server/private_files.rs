//! Small files of secrets in the data directory, which only the directory's owner may read.

use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;
use std::time::Duration;

use tokio::task::JoinHandle;

const RETRY: Duration = Duration::from_millis(250);

pub struct PrivateFile {
    pub name: &'static str,
    pub text: String,
}

impl PrivateFile {
    /// Temporary files are readable by their owner alone, and the rename keeps them so.
    fn write(&self, dir: &Path) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(self.text.as_bytes())?;
        // A file left as root's would lock the directory's owner out. Only root may give a file
        // away; for anyone else this changes nothing or fails, and the file stays theirs.
        let directory = dir.metadata()?;
        fchown(file.as_file(), Some(directory.uid()), Some(directory.gid())).ok();
        file.persist(dir.join(self.name))?;
        Ok(())
    }
}

/// Writes `files` now. The task that it returns keeps trying those that failed, since a server
/// starts on a full disk too, so that sessions can be read and deleted.
pub fn write_when_possible(dir: &Path, files: Vec<PrivateFile>) -> JoinHandle<()> {
    let mut unwritten = Vec::new();
    for file in files {
        if let Err(error) = file.write(dir) {
            tracing::warn!(file = file.name, %error, "a file cannot be written yet");
            unwritten.push(file);
        }
    }
    let dir = dir.to_owned();
    tokio::spawn(async move {
        while !unwritten.is_empty() {
            tokio::time::sleep(RETRY).await;
            unwritten.retain(|file| file.write(&dir).is_err());
        }
    })
}
