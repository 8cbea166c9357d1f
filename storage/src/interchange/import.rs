//! Imports inputs of any kind, one after another.

use std::io::Read;
use std::path::Path;

use super::input::Input;
use super::reports::Reports;
use super::{EarlierParent, ImportOptions, Outcome};
use crate::Store;

/// Imports any number of inputs, and reports each log's [`Outcome`] once it is on disk.
pub struct Importer<'s> {
    store: &'s Store,
    options: ImportOptions,
    reports: Reports<'s>,
}

impl<'s> Importer<'s> {
    pub fn new(store: &'s Store, options: ImportOptions, report: impl FnMut(Outcome) + 's) -> Self {
        Self { store, options, reports: Reports::new(store, report) }
    }

    /// Imports a log, a bundle or an archive. `home` is an upstream home to find attachments in.
    pub fn import(&mut self, source: &str, input: impl Read, home: Option<&Path>) {
        self.import_after(None, source, input, home);
    }

    /// The same for an input that holds children of a log in an earlier one. Any outcome that is
    /// [such a parent](Outcome::as_parent) is reported before this returns.
    pub fn import_after(
        &mut self,
        parent: Option<&EarlierParent>,
        source: &str,
        input: impl Read,
        home: Option<&Path>,
    ) {
        Input::new(self.store, self.options, &mut self.reports, home, parent).import(source, input);
    }

    /// Reports an input that cannot be read, in its place among the others.
    pub fn fail(&mut self, source: &str, error: impl ToString) {
        self.reports.give_up(Outcome::failed(source, None, error));
    }

    /// Waits for everything to be on disk, and reports it.
    pub fn finish(mut self) {
        self.reports.confirm();
    }
}
