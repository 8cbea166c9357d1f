//! A damaged store as an input. Its bundle may be many times its size, so it comes through a pipe.

use std::io::{self, PipeReader, Read};
use std::path::Path;
use std::thread::JoinHandle;

use dsh_storage::StoreError;
use dsh_storage::interchange::rescue_store;

use crate::cli::terminal::note;

pub struct Rescued {
    bundle: PipeReader,
    rescuing: Option<JoinHandle<Result<(), StoreError>>>,
}

pub fn rescued(path: &Path, salvage: bool) -> io::Result<Rescued> {
    if !salvage {
        return Err(io::Error::other(
            "this is a store's own file; export from that store, or give --salvage if it is damaged",
        ));
    }
    let (path, (bundle, out)) = (path.to_owned(), io::pipe()?);
    let rescue =
        move || rescue_store(&path, out, |loss| note(format_args!("{}: {loss}", path.display())));
    Ok(Rescued { bundle, rescuing: Some(std::thread::spawn(rescue)) })
}

impl Read for Rescued {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.bundle.read(buffer)?;
        if let Some(rescuing) = self.rescuing.take_if(|_| len == 0) {
            let outcome = rescuing.join().map_err(|_| io::Error::other("the rescue failed"))?;
            outcome.map_err(io::Error::other)?;
        }
        Ok(len)
    }
}
