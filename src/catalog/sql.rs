//! One SQL text for both databases. Statements use `?`.

use sqlx::database::HasStatementCache;
use sqlx::pool::PoolConnection;
use sqlx::postgres::PgRow;
use sqlx::query::Query;
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, Database, Encode, FromRow, Sqlite, SqliteConnection, Transaction, Type};

use super::Result;
use super::columns::Arg;
use super::session::Session;

/// Rows or list items per statement, well inside both databases' limits on parameters.
pub(super) const BATCH: usize = 512;

#[derive(Clone)]
pub(super) struct Sql {
    text: String,
    args: Vec<Arg>,
}

macro_rules! sql {
    ($text:expr $(, $arg:expr)* $(,)?) => {
        $crate::catalog::sql::Sql::new($text, vec![$($arg.into()),*])
    };
}
pub(super) use sql;

impl Sql {
    /// Only the program's own text becomes SQL; everything else is an argument.
    pub fn new(text: &'static str, args: Vec<Arg>) -> Self {
        Self { text: text.into(), args }
    }

    pub fn then(mut self, more: Self) -> Self {
        self.text.extend([" ", &more.text]);
        self.args.extend(more.args);
        self
    }

    /// Appends `(?, ?, …)`.
    pub fn list(mut self, items: impl IntoIterator<Item = impl Into<Arg>>) -> Self {
        let before = self.args.len();
        self.args.extend(items.into_iter().map(Into::into));
        self.text.extend([" (", &vec!["?"; self.args.len() - before].join(","), ")"]);
        self
    }

    /// Appends `(?, ?), (?, ?), …`.
    pub fn rows<const N: usize>(mut self, rows: impl IntoIterator<Item = [Arg; N]>) -> Self {
        for row in rows {
            self = self.list(row);
            self.text.push(',');
        }
        self.text.pop();
        self
    }

    /// The first characters of its text.
    pub fn start(&self, count: usize) -> String {
        self.text.chars().take(count).collect()
    }

    pub fn numbered(mut self) -> Self {
        let parts = self.text.split('?').enumerate();
        self.text =
            parts.map(|(index, part)| if index == 0 { part.into() } else { format!("${index}{part}") }).collect();
        self
    }

    pub fn query<DB: Database + HasStatementCache>(self) -> Query<'static, DB, DB::Arguments>
    where
        for<'q> Option<i64>: Encode<'q, DB> + Type<DB>,
        for<'q> Option<f64>: Encode<'q, DB> + Type<DB>,
        for<'q> Option<String>: Encode<'q, DB> + Type<DB>,
        for<'q> Option<Vec<u8>>: Encode<'q, DB> + Type<DB>,
    {
        // Long lists vary in length, and would only crowd the statement cache.
        let query = sqlx::query(AssertSqlSafe(self.text)).persistent(self.args.len() <= 32);
        self.args.into_iter().fold(query, |query, arg| match arg {
            Arg::Int(value) => query.bind(value),
            Arg::Real(value) => query.bind(value),
            Arg::Text(value) => query.bind(value),
            Arg::Bytes(value) => query.bind(value),
        })
    }
}

pub(super) trait Row: for<'r> FromRow<'r, PgRow> + for<'r> FromRow<'r, SqliteRow> {}
impl<T: for<'r> FromRow<'r, PgRow> + for<'r> FromRow<'r, SqliteRow>> Row for T {}

/// A connection, perhaps inside a transaction, which rolls back unless it is committed. Every query is a method of it.
pub enum Conn {
    Postgres(Session),
    Sqlite(PoolConnection<Sqlite>),
    SqliteTx(Transaction<'static, Sqlite>),
}

pub(super) enum Raw<'a> {
    Postgres(&'a mut Session),
    Sqlite(&'a mut SqliteConnection),
}

enum Rows {
    Postgres(Vec<PgRow>),
    Sqlite(Vec<SqliteRow>),
}

impl Conn {
    pub async fn commit(self) -> Result<()> {
        match self {
            Self::Postgres(session) => Ok(session.commit().await?),
            Self::SqliteTx(tx) => Ok(tx.commit().await?),
            Self::Sqlite(_) => Ok(()),
        }
    }

    /// The numbers of a JSON array, as a subquery: a list of any length in one argument.
    pub(super) fn integers(&self, array: String) -> Sql {
        match self {
            Self::Postgres(_) => {
                sql!("(SELECT CAST(value AS BIGINT) FROM json_array_elements_text(CAST(? AS JSON)))", array)
            }
            Self::Sqlite(_) | Self::SqliteTx(_) => sql!("(SELECT value FROM json_each(?))", array),
        }
    }

    pub(super) fn raw(&mut self) -> Raw<'_> {
        match self {
            Self::Postgres(session) => Raw::Postgres(session),
            Self::Sqlite(conn) => Raw::Sqlite(conn),
            Self::SqliteTx(tx) => Raw::Sqlite(tx),
        }
    }

    /// A row-locking clause. SQLite has one writer at a time, and needs none.
    pub(super) fn locking(&mut self, clause: &'static str) -> Sql {
        sql!(if matches!(self.raw(), Raw::Postgres(_)) { clause } else { "" })
    }

    /// Runs a statement, and says how many rows it changed.
    pub(super) async fn run(&mut self, sql: Sql) -> Result<u64> {
        Ok(match self.raw() {
            Raw::Postgres(session) => Box::pin(session.execute(sql)).await?,
            Raw::Sqlite(conn) => sql.query().execute(conn).await?.rows_affected(),
        })
    }

    async fn rows(&mut self, sql: Sql) -> Result<Rows> {
        Ok(match self.raw() {
            Raw::Postgres(session) => Rows::Postgres(Box::pin(session.fetch_all(sql)).await?),
            Raw::Sqlite(conn) => Rows::Sqlite(sql.query().fetch_all(conn).await?),
        })
    }

    pub(super) async fn all<T: Row>(&mut self, sql: Sql) -> Result<Vec<T>> {
        let decoded: sqlx::Result<_> = match self.rows(sql).await? {
            Rows::Postgres(rows) => rows.iter().map(T::from_row).collect(),
            Rows::Sqlite(rows) => rows.iter().map(T::from_row).collect(),
        };
        Ok(decoded?)
    }

    pub(super) async fn optional<T: Row>(&mut self, sql: Sql) -> Result<Option<T>> {
        Ok(self.all(sql).await?.into_iter().next())
    }

    pub(super) async fn one<T: Row>(&mut self, sql: Sql) -> Result<T> {
        Ok(self.optional(sql).await?.ok_or(sqlx::Error::RowNotFound)?)
    }

    /// The values of a statement that gives one column.
    pub(super) async fn column<T>(&mut self, sql: Sql) -> Result<Vec<T>>
    where
        (T,): Row,
    {
        Ok(self.all(sql).await?.into_iter().map(|(value,)| value).collect())
    }

    pub(super) async fn optional_value<T>(&mut self, sql: Sql) -> Result<Option<T>>
    where
        (T,): Row,
    {
        Ok(self.column(sql).await?.into_iter().next())
    }

    pub(super) async fn value<T>(&mut self, sql: Sql) -> Result<T>
    where
        (T,): Row,
    {
        self.one(sql).await.map(|(value,)| value)
    }
}
