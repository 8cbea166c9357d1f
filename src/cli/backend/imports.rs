//! Importing one input after another, wherever the work is done. All of it blocks.

use std::io::Read;
use std::path::Path;

use dsh_storage::Store;
use dsh_storage::interchange::{EarlierParent, ImportOptions, Importer, Outcome};
use tokio::runtime::Handle;

use super::Backend;
use crate::client::Client;

pub enum Imports<'a> {
    /// Small inputs share a commit, so an outcome may be reported only after later inputs are read.
    Local {
        importer: Box<Importer<'a>>,
        store: &'a Store,
    },
    Remote {
        client: &'a Client,
        options: ImportOptions,
        report: Box<dyn FnMut(Outcome) + 'a>,
    },
}

impl Backend {
    /// `report` is given each log's outcome once that is on disk.
    pub fn imports<'a>(
        &'a self,
        options: ImportOptions,
        report: impl FnMut(Outcome) + 'a,
    ) -> anyhow::Result<Imports<'a>> {
        Ok(match self {
            Self::Local(service) => Imports::Local {
                importer: service.ops.importer(options, report)?.into(),
                store: service.store(),
            },
            Self::Remote(client) => Imports::Remote { client, options, report: Box::new(report) },
        })
    }
}

impl Imports<'_> {
    /// `home` is an upstream home to find attachments in.
    pub fn import(
        &mut self,
        name: &str,
        input: impl Read + Send + 'static,
        home: Option<&Path>,
        parent: Option<&EarlierParent>,
    ) {
        match self {
            Self::Local { importer, .. } => importer.import_after(parent, name, input, home),
            Self::Remote { client, options, report } => {
                match Handle::current().block_on(client.upload(name, input, home, *options, parent))
                {
                    Ok(outcomes) => outcomes.into_iter().for_each(report),
                    Err(error) => self.fail(name, format!("{error:#}")),
                }
            }
        }
    }

    /// Reports an input that cannot be read, in its place among the others.
    pub fn fail(&mut self, name: &str, error: impl ToString) {
        match self {
            Self::Local { importer, .. } => importer.fail(name, error),
            Self::Remote { report, .. } => report(Outcome::failed(name, None, error)),
        }
    }

    pub fn finish(self) {
        if let Self::Local { importer, store } = self {
            importer.finish();
            // A server does this by itself when it is idle. It is only tidying, and may fail.
            store.reclaim().ok();
        }
    }
}
