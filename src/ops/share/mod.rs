//! Sessions as files for people to read. They cannot be imported.

mod html;
mod markdown;

use std::io::{self, Write};

use dsh_storage::StoreError;
use dsh_storage::interchange::Selection;

use super::Operations;
use crate::users::{Caller, Scope};
use crate::{ApiError, ErrorCode};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Readable {
    Markdown,
    Html,
}

#[derive(Debug, thiserror::Error)]
pub enum ShareError {
    #[error(transparent)]
    Refused(#[from] ApiError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Output(#[from] io::Error),
}

impl From<ShareError> for ApiError {
    fn from(error: ShareError) -> Self {
        match error {
            ShareError::Refused(error) => error,
            ShareError::Store(error) => error.into(),
            ShareError::Output(error) => ErrorCode::Internal.because(error),
        }
    }
}

impl Operations {
    /// Of the descendants, it leaves out those that are not the caller's. It blocks.
    pub fn share(
        &self,
        caller: &Caller,
        selection: &Selection,
        format: Readable,
        out: &mut dyn Write,
    ) -> Result<(), ShareError> {
        if selection.all {
            caller.check(Scope::Operator)?;
        }
        selection.ids.iter().try_for_each(|id| caller.session(&self.store, id).map(drop))?;
        let ids = selection.resolve(&self.store)?;
        let sessions = ids.iter().map(|id| caller.session(&self.store, id));
        let mut sessions = sessions.filter(|it| !matches!(it, Err(StoreError::NotFound(_))));
        match format {
            Readable::Markdown => {
                sessions.try_for_each(|session| markdown::write(&session?, out))?
            }
            Readable::Html => html::write(&self.store, sessions, out)?,
        }
        Ok(out.flush()?)
    }
}
