//! One transaction. A statement whose rows are not needed is sent without waiting, and checked at
//! the next that is waited for. Nothing outlasts the transaction, not even a prepared statement, so a
//! pooler may give the server's connection to another client afterwards.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::Duration;

use deadpool_postgres::Object;
use futures_util::future::{LocalBoxFuture, MaybeDone, maybe_done};
use futures_util::{FutureExt, TryFutureExt};
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};

use super::pools::{PATIENCE, Pools, Use, unavailable};
use crate::backend::{Result, StoreError};

const KEPT_BUFFER_BYTES: usize = 2 << 20;

/// Ids are `bytea`, which takes NUL and sorts as Rust does.
pub(super) trait Param {
    /// Its value, its type and about how many bytes it has.
    fn typed(&self) -> (Box<dyn ToSql + Sync>, Type, usize);
}

macro_rules! params {
    ($($rust:ty => $sql:ident, |$value:ident| $convert:expr $(, $len:expr)?;)*) => {$(
        impl Param for $rust {
            fn typed(&self) -> (Box<dyn ToSql + Sync>, Type, usize) {
                let $value = self;
                (Box::new($convert), Type::$sql, 0 $(+ $len)?)
            }
        }
    )*};
}

params! {
    bool => BOOL, |it| *it;
    i64 => INT8, |it| *it;
    u64 => INT8, |it| signed(*it);
    Option<u64> => INT8, |it| it.map(signed);
    u128 => BYTEA, |it| it.to_be_bytes().to_vec();
    &str => BYTEA, |it| it.as_bytes().to_vec();
    Option<&str> => BYTEA, |it| it.map(|it| it.as_bytes().to_vec());
    &[u8] => BYTEA, |it| it.to_vec(), it.len();
    Vec<u8> => BYTEA, |it| it.clone(), it.len();
    crate::ContentId => BYTEA, |it| it.as_bytes().to_vec();
    Vec<i64> => INT8_ARRAY, |it| it.clone(), 12 * it.len();
    &[u64] => INT8_ARRAY, |it| Vec::from_iter(it.iter().copied().map(signed)), 12 * it.len();
    &[&str] => BYTEA_ARRAY, |it| Vec::from_iter(it.iter().map(|it| it.as_bytes().to_vec())), it.iter().map(|it| it.len()).sum::<usize>();
    Duration => FLOAT8, |it| it.as_secs_f64();
}

/// No count comes near the limit, and `u64::MAX`, which stands for "last", keeps its place.
fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

pub(super) fn number(row: &Row, column: usize) -> u64 {
    match row.get(column) {
        i64::MAX => u64::MAX,
        other => other.cast_unsigned(),
    }
}

pub(super) fn text(row: &Row, column: usize) -> String {
    String::from_utf8_lossy(row.get(column)).into_owned()
}

type Sent = MaybeDone<LocalBoxFuture<'static, Result<Vec<Row>, tokio_postgres::Error>>>;

pub(super) struct Txn<'a> {
    pools: &'a Pools,
    /// `None` only while it is dropped.
    connection: Option<Rc<Object>>,
    pub patience: Duration,
    sent: RefCell<Vec<Sent>>,
    /// The first failure, which has doomed the transaction even if the store passed over it.
    failure: RefCell<Option<StoreError>>,
    /// That failure was a lock, which a later try may get.
    pub was_contended: Cell<bool>,
    /// Nobody knows what state the connection is in.
    is_broken: Cell<bool>,
    has_grown: Cell<bool>,
    is_open: Cell<bool>,
    /// Sets its locks apart from those of a store in another schema.
    pub schema: i64,
    pub locks: HashSet<u64>,
    pub has_written: bool,
}

impl<'a> Txn<'a> {
    /// Each statement is then a transaction by itself.
    pub fn none(pools: &'a Pools, purpose: Use) -> Result<Self> {
        Ok(Self {
            pools,
            connection: Some(pools.connection(purpose)?.into()),
            patience: PATIENCE,
            sent: RefCell::default(),
            failure: RefCell::default(),
            was_contended: Cell::default(),
            is_broken: Cell::default(),
            has_grown: Cell::default(),
            is_open: Cell::default(),
            schema: 0,
            locks: HashSet::new(),
            has_written: false,
        })
    }

    /// `opening` starts with `BEGIN`.
    pub fn begin(pools: &'a Pools, purpose: Use, opening: &str) -> Result<Self> {
        let txn = Self::none(pools, purpose)?;
        txn.is_open.set(true);
        txn.send_script(opening);
        Ok(txn)
    }

    /// The driver queues a statement when its future is first polled.
    fn start(
        &self,
        statement: impl AsyncFnOnce(Rc<Object>) -> Result<Vec<Row>, tokio_postgres::Error> + 'static,
    ) {
        let Some(connection) = self.connection.clone() else { return };
        let mut sent = maybe_done(async move { statement(connection).await }.boxed_local());
        let _ = Pin::new(&mut sent).poll(&mut Context::from_waker(Waker::noop()));
        self.sent.borrow_mut().push(sent);
    }

    pub fn send_script(&self, script: &str) {
        let script = script.to_owned();
        self.start(async move |client| client.batch_execute(&script).map_ok(|()| Vec::new()).await);
    }

    /// The driver's buffers never shrink, so a connection that has carried much at once is not kept.
    fn note_carried(&self, bytes: usize) {
        self.has_grown.set(self.has_grown.get() || bytes > KEPT_BUFFER_BYTES);
    }

    pub fn send(&self, sql: &'static str, params: &[&dyn Param]) {
        let params = Vec::from_iter(params.iter().map(|param| param.typed()));
        self.note_carried(params.iter().map(|(_, _, bytes)| bytes).sum());
        self.start(async move |client| {
            let params =
                Vec::from_iter(params.iter().map(|(value, kind, _)| (&**value, kind.clone())));
            client.query_typed(sql, &params).await
        });
    }

    /// Waits for all that has been sent, and gives the rows of the last.
    pub fn flush(&self) -> Result<Vec<Row>> {
        let sent = self.sent.take();
        if let Some(failure) = self.failure.borrow().clone() {
            return Err(failure);
        }
        let all = async {
            let mut rows = Vec::new();
            for mut each in sent {
                (&mut each).await;
                rows = Pin::new(&mut each).take_output().transpose()?.unwrap_or_default();
            }
            Ok(rows)
        };
        let outcome = self.pools.wait(self.patience, all).inspect_err(|_| self.is_broken.set(true));
        let outcome = outcome.and_then(|rows| rows.map_err(|error| self.explain(&error)));
        outcome.iter().flatten().for_each(|row| self.note_carried(row.raw_size_bytes()));
        outcome.inspect_err(|failure| *self.failure.borrow_mut() = Some(failure.clone()))
    }

    fn explain(&self, error: &tokio_postgres::Error) -> StoreError {
        let is_lock =
            |code| [SqlState::LOCK_NOT_AVAILABLE, SqlState::T_R_DEADLOCK_DETECTED].contains(code);
        self.was_contended.set(error.code().is_some_and(is_lock));
        self.is_broken.set(!self.was_contended.get());
        match error.as_db_error() {
            // The detail could quote a row.
            Some(refusal) => StoreError::Unavailable(format!("Postgres: {}", refusal.message())),
            None => unavailable(error),
        }
    }

    pub fn rows(&self, sql: &'static str, params: &[&dyn Param]) -> Result<Vec<Row>> {
        self.send(sql, params);
        self.flush()
    }

    pub fn row(&self, sql: &'static str, params: &[&dyn Param]) -> Result<Option<Row>> {
        Ok(self.rows(sql, params)?.pop())
    }

    pub fn has(&self, sql: &'static str, params: &[&dyn Param]) -> Result<bool> {
        Ok(self.row(sql, params)?.is_some())
    }

    pub fn bytes(&self, sql: &'static str, params: &[&dyn Param]) -> Result<Option<Vec<u8>>> {
        Ok(self.row(sql, params)?.and_then(|row| row.get(0)))
    }

    /// `None` also for null.
    pub fn number(&self, sql: &'static str, params: &[&dyn Param]) -> Result<Option<u64>> {
        let row = self.row(sql, params)?.filter(|row| row.get::<_, Option<i64>>(0).is_some());
        Ok(row.map(|row| number(&row, 0)))
    }

    pub fn texts(&self, sql: &'static str, params: &[&dyn Param]) -> Result<Vec<String>> {
        Ok(self.rows(sql, params)?.iter().map(|row| text(row, 0)).collect())
    }

    /// A failure leaves it unknown whether it has committed.
    pub fn commit(self) -> Result<()> {
        self.send_script("COMMIT");
        self.flush().map(|_| self.is_open.set(false))
    }
}

impl Drop for Txn<'_> {
    fn drop(&mut self) {
        if self.is_open.get() && !self.is_broken.get() {
            self.send_script("ROLLBACK");
        }
        self.sent.take();
        if let Some(connection) = self
            .connection
            .take()
            .and_then(Rc::into_inner)
            .filter(|_| self.is_broken.get() || self.has_grown.get())
        {
            drop(Object::take(connection));
        }
    }
}
