//! The flags that say where a registry's data is, shared by every command that opens it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};

use super::flags::duration;
use crate::catalog::Catalog;
use crate::chunks::{Bucket, ChunkStore};
use crate::cpu;
use crate::memory::Memory;
use crate::registry::{Registry, Settings};

#[derive(clap::Args)]
#[command(next_help_heading = "Storage")]
pub struct Storage {
    /// The folder of the spool, and of the embedded database and objects
    #[arg(long, env = "STATEHOUSE_DATA_DIR", default_value = "statehouse-data", global = true)]
    data_dir: PathBuf,
    /// A postgres:// URL, in place of the embedded database
    #[arg(long, env = "STATEHOUSE_DATABASE_URL", hide_env_values = true, global = true)]
    database_url: Option<String>,
    /// An s3://, gs://, az:// or file:// URL, in place of the embedded objects
    #[arg(long, env = "STATEHOUSE_STORE_URL", hide_env_values = true, global = true)]
    store_url: Option<String>,
    /// Without keys in the environment, get the store's credentials from the machine's cloud identity
    #[arg(long, env = "STATEHOUSE_AMBIENT_CREDENTIALS", global = true)]
    ambient_credentials: bool,
    /// How long an upload or a job outlives a process that has gone silent; give every process the same
    #[arg(long, env = "STATEHOUSE_LEASE", default_value = "30s", value_parser = duration, global = true)]
    lease: Duration,
    /// How long a request is repeated while the object store throttles, fails or is silent
    #[arg(long, env = "STATEHOUSE_STORE_WAIT", default_value = "90s", value_parser = duration, global = true)]
    store_wait: Duration,
}

pub fn default_memory() -> u64 {
    (224 + 32 * cpu::threads() as u64) << 20
}

impl Storage {
    pub fn spool(&self) -> PathBuf {
        self.data_dir.join("spool")
    }

    async fn connect(&self) -> anyhow::Result<(Catalog, Bucket)> {
        ensure!(self.lease >= Duration::from_secs(1), "--lease must be at least a second");
        std::fs::create_dir_all(&self.data_dir)
            .with_context(|| format!("cannot create {}", self.data_dir.display()))?;
        let bucket = match &self.store_url {
            Some(url) => Bucket::open(
                &url.parse().context("--store-url is not a URL")?,
                self.ambient_credentials,
                self.store_wait,
            )?,
            None => Bucket::local(&self.data_dir.join("objects"))?,
        };
        let catalog = match &self.database_url {
            Some(url) => {
                ensure!(
                    url.starts_with("postgres://") || url.starts_with("postgresql://"),
                    "--database-url must start with postgres://"
                );
                let url = url.parse().context("--database-url is not a URL")?;
                Catalog::postgres(&url).await.context("cannot open the Postgres database")?
            }
            None => {
                Catalog::sqlite(&self.data_dir.join("catalog.db")).await.context("cannot open the embedded database")?
            }
        };
        Ok((catalog, bucket))
    }

    fn settings(&self, job_wait: Duration, memory: Memory) -> Settings {
        Settings { spool: self.spool(), lease: self.lease, job_wait, memory }
    }

    pub async fn open(&self) -> anyhow::Result<Registry> {
        self.open_with(Duration::ZERO, Memory::new(default_memory())).await
    }

    pub async fn open_with(&self, job_wait: Duration, memory: Memory) -> anyhow::Result<Registry> {
        let (catalog, bucket) = self.connect().await?;
        Registry::open(catalog, bucket, self.settings(job_wait, memory)).await
    }

    /// The database may be new, but the objects must be there.
    pub async fn open_to_recover(&self) -> anyhow::Result<Registry> {
        let exists = self.store_url.is_some() || self.data_dir.join("objects").exists();
        ensure!(exists, "there is no registry in {}; set --data-dir or --store-url", self.data_dir.display());
        let (catalog, bucket) = self.connect().await?;
        ChunkStore::adopt(&catalog, &bucket).await?;
        Registry::open(catalog, bucket, self.settings(Duration::ZERO, Memory::new(default_memory()))).await
    }

    /// For commands that make no sense on a new registry, which a mistyped folder would otherwise create.
    pub async fn open_existing(&self) -> anyhow::Result<Registry> {
        let exists = self.database_url.is_some() || self.data_dir.join("catalog.db").exists();
        ensure!(exists, "there is no registry in {}; set --data-dir or --database-url", self.data_dir.display());
        self.open().await
    }
}
