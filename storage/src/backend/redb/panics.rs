//! Turning a panic in a transaction into an error that says whose fault it was.
//!
//! redb checks nothing on an ordinary read, and meets most damaged pages by panicking. Any other
//! panic is a bug. Only a panic hook is told where a panic came from, so the first use of a store
//! puts one in front of the hook that the program has.

use std::any::Any;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe, Location};
use std::sync::Once;

use crate::backend::{Result, StoreError};

thread_local! {
    static IS_GUARDED: Cell<bool> = const { Cell::new(false) };
    static LAST_WAS_IN_REDB: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`. A panic inside redb becomes damage, and any other an internal error.
pub(super) fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch(work).unwrap_or_else(|payload| Err(error_for(&*payload)))
}

/// The same, but a panic inside redb goes on unwinding, to a [`guarded`] further out.
pub(super) fn guarded_against_bugs<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    match catch(work) {
        Ok(outcome) => outcome,
        Err(payload) if LAST_WAS_IN_REDB.get() => panic::resume_unwind(payload),
        Err(payload) => Err(error_for(&*payload)),
    }
}

/// Drops `value` as a panic would, with no hook called. redb then closes without writing.
pub(super) fn drop_as_if_panicking<T>(value: T) {
    let unwind = move || {
        let _dropped_on_the_way = value;
        panic::resume_unwind(Box::new(()))
    };
    panic::catch_unwind::<_, ()>(AssertUnwindSafe(unwind)).ok();
}

fn catch<T>(work: impl FnOnce() -> T) -> std::thread::Result<T> {
    static HOOK: Once = Once::new();
    // A store may be dropped during a panic, when the hook cannot be changed.
    if !std::thread::panicking() {
        HOOK.call_once(install_hook);
    }
    let was_guarded = IS_GUARDED.replace(true);
    LAST_WAS_IN_REDB.set(false);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_GUARDED.set(was_guarded);
    outcome
}

fn install_hook() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let is_in_redb = panic.location().is_some_and(is_in_redb);
        let was_in_redb = LAST_WAS_IN_REDB.replace(is_in_redb);
        // redb may panic again while it cleans up. Rust then aborts, so this is the last word.
        if IS_GUARDED.get()
            && was_in_redb
            && panic.payload_as_str().is_some_and(|it| it.contains("cleanup"))
        {
            eprintln!(
                "the database file is too damaged to be written to; save its sessions with `dsh export --all`, \
                 or give it to `dsh import --salvage`"
            );
        }
        // Damage is reported as an error. A bug is worth its location and backtrace as well.
        if !(is_in_redb && IS_GUARDED.get()) {
            report(panic);
        }
    }));
}

/// Cargo keeps redb's source in `redb-VERSION/src`, or in `redb/src` when it is vendored.
fn is_in_redb(location: &Location) -> bool {
    let Some((package_path, _)) = location.file().rsplit_once("/src/") else { return false };
    let package = package_path.rsplit('/').next().unwrap_or_default();
    // Slicing by a pair of bounds, as redb does with a page, is reported from the standard library.
    let is_page_slicing = location.file().ends_with("/core/src/slice/index.rs");
    package == "redb" || package.starts_with("redb-") || is_page_slicing
}

fn error_for(payload: &(dyn Any + Send)) -> StoreError {
    let message = if let Some(text) = payload.downcast_ref::<&str>() {
        text
    } else if let Some(text) = payload.downcast_ref::<String>() {
        text.as_str()
    } else {
        "a panic with no message"
    };
    if LAST_WAS_IN_REDB.get() {
        StoreError::FileDamaged(format!("redb cannot read a page: {message}"))
    } else {
        StoreError::Internal(message.to_owned())
    }
}
