//! Opens a Postgres database, or says what must change for that to work.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use sqlx::migrate::MigrateError;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{PgConnection, PgPool, Row};
use url::Url;

use super::session::{Session, Watch};
use super::tls::{Attempts, is_tls_failure};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Set by statements, because a pooler refuses them at start-up. The locks of this crate assume read committed. And a
/// process that vanishes inside a transaction would otherwise hold its model's lock until TCP gives up. The
/// planner takes recursive statements for huge, and would spend far longer compiling one than running it.
const SETTINGS: &str = "SET default_transaction_isolation = 'read committed'; SET idle_in_transaction_session_timeout = '20s'; SET jit = off";

/// Readers and writers have separate pools, so a transaction can always wait for a read.
#[derive(Clone)]
pub struct Postgres {
    readers: PgPool,
    writers: PgPool,
    watch: Arc<Watch>,
}

impl Postgres {
    pub async fn open(url: &Url) -> anyhow::Result<Self> {
        let options = accepted(Attempts::of(url)?).await?;
        let watch = Arc::new(Watch::new(options.clone()));
        let pool =
            watch.testing(PgPoolOptions::new()).max_connections(8).acquire_timeout(CONNECT_TIMEOUT).after_connect(
                |conn, _| Box::pin(async move { sqlx::raw_sql(SETTINGS).execute(conn).await.map(drop) }),
            );
        let readers = pool.clone().connect_lazy_with(options.clone());
        let writers = pool.connect_lazy_with(options);
        let migrate = async { Ok(sqlx::migrate!("migrations/postgres").run(&writers).await) };
        watch.during("", migrate).await?.map_err(explain_migration)?;
        Ok(Self { readers, writers, watch })
    }

    pub async fn reader(&self) -> sqlx::Result<Session> {
        Ok(Session::new(self.readers.acquire().await?, self.watch.clone()))
    }

    pub async fn writer(&self) -> sqlx::Result<Session> {
        Ok(Session::new(self.writers.acquire().await?, self.watch.clone()))
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writers.close().await;
    }
}

/// The options of the first attempt that the server accepts.
async fn accepted(Attempts { first, second, tightened }: Attempts) -> anyhow::Result<PgConnectOptions> {
    // The driver's default is a start-up parameter that PgBouncer refuses, and that only text results need.
    let mut options = first.extra_float_digits(None);
    let mut outcome = keeps_sessions(&options).await;
    // `invalid_authorization_specification` is what pg_hba.conf answers.
    let is_refusal = |error: &sqlx::Error| is_tls_failure(error) || has_code(error, &["28000"]);
    if let Some(second) = second.filter(|_| outcome.as_ref().is_err_and(is_refusal)) {
        options = second.extra_float_digits(None);
        outcome = keeps_sessions(&options).await;
    }
    ensure!(
        outcome.map_err(|error| explain_connection(error, tightened))?,
        "a pooler gives each transaction another session, so prepared statements and settings would be lost; \
         in PgBouncer set `pool_mode = session` for this database or user, or connect to Postgres directly"
    );
    Ok(options)
}

/// Whether each connection has a server process to itself.
async fn keeps_sessions(options: &PgConnectOptions) -> sqlx::Result<bool> {
    // Without a prepared statement, which is what such a pooler loses.
    async fn process(conn: &mut PgConnection) -> sqlx::Result<i32> {
        sqlx::raw_sql("SELECT pg_backend_pid()").fetch_one(conn).await?.try_get(0)
    }
    // A pool waits for a server that is still starting.
    let pool = PgPoolOptions::new().acquire_timeout(CONNECT_TIMEOUT).connect_lazy_with(options.clone());
    let mut one = pool.acquire().await?.detach();
    let mut other = pool.acquire().await?.detach();
    let compare = async {
        let own = process(&mut one).await?;
        if process(&mut other).await? == own {
            return Ok(false);
        }
        // A pooler that has several to choose from gives the one that was used last, or the next in turn.
        Ok(process(&mut one).await? == own && process(&mut one).await? == own)
    };
    tokio::time::timeout(CONNECT_TIMEOUT, compare).await.map_err(|_| sqlx::Error::PoolTimedOut)?
}

fn has_code(error: &sqlx::Error, codes: &[&str]) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|code| codes.contains(&&*code))
}

fn explain_connection(error: sqlx::Error, tightened: Option<String>) -> anyhow::Error {
    match (&error, tightened) {
        (_, Some(mode)) if is_tls_failure(&error) => anyhow!(
            "{error}. `sslmode={mode}` checks the certificate against `sslrootcert` and, unlike in libpq, its host name \
             too; if the name differs, connect to that name and give the address as `hostaddr`"
        ),
        _ if is_tls_failure(&error) => anyhow!("{error}; check `sslmode` and `sslrootcert`"),
        (sqlx::Error::PoolTimedOut, _) => {
            anyhow!(
                "it did not answer within {} s, or had no connection to spare; behind PgBouncer, check `pool_size`",
                CONNECT_TIMEOUT.as_secs()
            )
        }
        _ if error.to_string().contains("unsupported startup parameter") => anyhow!(
            "{error}; PgBouncer passes on no `options`, so remove them, and set them with `ALTER ROLE … SET` instead"
        ),
        (sqlx::Error::Database(refusal), _) => anyhow!("{}", refusal.message()),
        _ => anyhow!("{error}"),
    }
}

fn explain_migration(error: MigrateError) -> anyhow::Error {
    match &error {
        // `insufficient_privilege`, and `invalid_schema_name`.
        MigrateError::Execute(cause) | MigrateError::ExecuteMigration(cause, _)
            if has_code(cause, &["42501", "3F000"]) =>
        {
            anyhow!(
                "{cause}; the role must own the registry's tables, so `GRANT USAGE, CREATE` on the first schema of its `search_path`"
            )
        }
        MigrateError::Execute(sqlx::Error::PoolTimedOut) => explain_connection(sqlx::Error::PoolTimedOut, None),
        _ => super::error::explain_migration(error),
    }
}
