//! A registry on a faulty store, with a ledger of what it has acknowledged.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use object_store::ObjectStore;

use super::faulty::{Faulty, Shared};
use crate::catalog::Catalog;
use crate::chunks::{Bucket, ChunkStore, Collected, Collection, Recovered};
use crate::convert::{Backend, Conversion, convert};
use crate::formats::write::Format;
use crate::manifest::Download;
use crate::memory::Memory;
use crate::records::{Filter, Status, Version};
use crate::registry::{Caller, Draft, Labels, Options, Publish, Registry, Result, Runner, Settings, Spool};
use crate::tensor::{Dtype, Real};
use crate::testing::{safetensors, weights};

pub struct Fixture {
    pub registry: Registry,
    pub faulty: Arc<Faulty>,
    /// The generation of each version that was ever acknowledged.
    acknowledged: BTreeMap<i64, u64>,
    /// A version may or may not exist between the two.
    deleting: BTreeSet<i64>,
    deleted: BTreeSet<i64>,
    folder: tempfile::TempDir,
    databases: usize,
    /// The one in use.
    database: usize,
}

/// Two tensors that drift with the generation, and so become deltas, beside one that is new each time.
fn tensors(generation: u64) -> [(&'static str, Vec<u8>); 3] {
    let drift = generation as f32 * 1e-6;
    [("a", weights(1, 1000, drift)), ("fresh", weights(10 + generation, 1000, 0.0)), ("b", weights(2, 1000, drift))]
}

async fn open(folder: &tempfile::TempDir, database: usize, faulty: &Arc<Faulty>) -> anyhow::Result<Registry> {
    let catalog = Catalog::sqlite(&database_path(folder, database)).await?;
    let bucket = Bucket::new(Arc::new(Shared(faulty.clone())));
    if database > 0 {
        ChunkStore::adopt(&catalog, &bucket).await?;
    }
    let settings = Settings {
        spool: folder.path().into(),
        lease: Duration::from_secs(30),
        job_wait: Duration::ZERO,
        memory: memory(),
    };
    Registry::open(catalog, bucket, settings).await
}

fn memory() -> Memory {
    Memory::new(64 << 20)
}

fn database_path(folder: &tempfile::TempDir, database: usize) -> PathBuf {
    folder.path().join(format!("catalog-{database}.db"))
}

impl Fixture {
    pub async fn new(after_the_fact: bool) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let objects = folder.path().join("objects");
        fs::create_dir(&objects).unwrap();
        let faulty = Faulty::new(&objects, after_the_fact);
        Self {
            registry: open(&folder, 0, &faulty).await.unwrap(),
            faulty,
            acknowledged: BTreeMap::new(),
            deleting: BTreeSet::new(),
            deleted: BTreeSet::new(),
            folder,
            databases: 0,
            database: 0,
        }
    }

    /// The name of a database that does not exist yet.
    pub fn new_database(&mut self) -> usize {
        self.databases += 1;
        self.databases
    }

    async fn connect(&self) -> sqlx::SqlitePool {
        sqlx::SqlitePool::connect(database_path(&self.folder, self.database).to_str().unwrap()).await.unwrap()
    }

    pub async fn back_up(&mut self) -> usize {
        let backup = self.new_database();
        let path = database_path(&self.folder, backup);
        sqlx::query("VACUUM INTO ?").bind(path.to_str()).execute(&self.connect().await).await.unwrap();
        backup
    }

    /// Goes on with another database. The present one gets no chance to catch up.
    pub async fn switch_to(&mut self, database: usize) -> anyhow::Result<()> {
        self.registry = open(&self.folder, database, &self.faulty).await?;
        self.database = database;
        Ok(())
    }

    pub async fn recover_into(&mut self, database: usize) -> anyhow::Result<Recovered> {
        self.switch_to(database).await?;
        Ok(self.registry.maintain.recover().await?)
    }

    pub async fn publish(&mut self, generation: u64, options: Options) -> Result<Version> {
        let labels = Labels {
            tags: [("generation".parse().unwrap(), generation.to_string())].into(),
            metrics: [("loss".parse().unwrap(), Real(generation as f64))].into(),
        };
        let model = "m".parse().unwrap();
        let publish = Publish::new(model, options, labels, Caller::anonymous());
        let spooling = Spool::new(self.folder.path().into(), u64::MAX, None, 1, memory()).admit(None).unwrap();
        let mut draft = Draft::new(&self.registry.ingest, &publish, spooling);
        draft.add("x", stream::iter([Ok(Bytes::from(safetensors(&tensors(generation))))])).await.unwrap();
        let version = self.registry.ingest.publish(draft, &mut Default::default()).await?.version;
        assert_eq!(self.acknowledged.insert(version.version, generation), None, "a number was given out twice");
        Ok(version)
    }

    pub async fn delete(&mut self, version: &Version) -> Result<()> {
        self.deleting.insert(version.version);
        self.registry.models.delete_version(&version.at(), "test").await?;
        self.deleted.insert(version.version);
        Ok(())
    }

    /// Gives each queued task an attempt, without the pause after a failure. Every tensor is a task of its own.
    pub async fn work(&self) {
        sqlx::query("UPDATE tasks SET due_at = 0").execute(&self.connect().await).await.unwrap();
        let derive = &self.registry.derive;
        let runner = Runner { backend: Arc::new(Backend::Native), task_size: 1 };
        let due = async || derive.catalog.read().await.unwrap().due_task().await.unwrap();
        while let Some(task) = due().await {
            derive.run_task(task, "worker", &runner).await.unwrap();
        }
    }

    /// With no grace period, and only from the notes that changes leave.
    pub async fn collect(&self) -> Result<Collected> {
        self.registry
            .maintain
            .collect(&Collection { grace: Duration::ZERO, dry_run: false, sweep: false }, "test")
            .await
    }

    pub async fn download(&self, version: &Version, download: Download) -> Vec<u8> {
        let prepared = self.registry.export.prepare(version, &download).await.unwrap();
        let whole = 0..prepared.plan.len;
        self.registry.export.stream(prepared, whole).await.unwrap().try_collect::<Vec<_>>().await.unwrap().concat()
    }

    pub async fn versions(&self) -> Vec<Version> {
        let model = "m".parse().unwrap();
        let sort = "version".parse().unwrap();
        self.registry.models.versions(&model, &Filter::default(), &sort, None, 100).await.unwrap()
    }

    /// Every version that was acknowledged is there, and none that was deleted. Each that is there is exact.
    pub async fn verify(&self) {
        self.work().await;
        let mut listed = BTreeMap::new();
        for version in self.versions().await {
            let generation = version.tags["generation"].parse().unwrap();
            listed.insert(version.version, generation);
            assert_eq!((version.status, version.metrics["loss"]), (Status::Ready, Real(generation as f64)));
            let tensors = tensors(generation);
            let mut values: Vec<u8> = tensors.iter().flat_map(|(_, bytes)| bytes.clone()).collect();
            if version.summary.normalization.cast.is_some() {
                values = convert(Dtype::F32, Conversion { to: Dtype::F16, clamp: false }, &values);
            } else {
                let original = Download { format: Some(Format::Original), ..Download::default() };
                assert!(self.download(&version, original).await == safetensors(&tensors));
            }
            assert!(self.download(&version, Download::default()).await.ends_with(&values));
        }
        for (number, generation) in self.acknowledged.iter().filter(|(number, _)| !self.deleting.contains(number)) {
            assert_eq!(listed.get(number), Some(generation));
        }
        assert!(self.deleted.iter().all(|number| !listed.contains_key(number)));
    }

    /// The versions are exact before and after a collection, and nothing outlives them.
    pub async fn audit(self) {
        self.verify().await;
        self.collect().await.unwrap();
        self.verify().await;
        assert!(self.registry.maintain.fsck().await.unwrap().ok);
        for version in self.versions().await {
            for alias in &version.aliases {
                self.registry.promote.delete_alias(&version.model, &alias.parse().unwrap(), "test").await.unwrap();
            }
        }
        self.registry.models.delete_model(&"m".parse().unwrap(), "test").await.unwrap();
        self.collect().await.unwrap();
        for folder in ["packs", "manifests"] {
            assert_eq!(self.faulty.inner.list(Some(&folder.into())).count().await, 0, "in {folder}");
        }
        assert_eq!(self.registry.maintain.totals().await.unwrap().chunks, 0);
    }
}

/// Runs a scenario with a fault at operation 1, 2, … until one is never reached. It must have at least `least`.
/// The scenario arms the fault, and says whether it was reached.
pub async fn at_every_operation(least: i64, scenario: impl AsyncFn(&mut Fixture, i64) -> bool) {
    for after_the_fact in [false, true] {
        for operation in 1.. {
            let mut fixture = Fixture::new(after_the_fact).await;
            let reached = scenario(&mut fixture, operation).await;
            fixture.audit().await;
            if !reached {
                assert!(after_the_fact || operation > least, "the scenario has only {} operations", operation - 1);
                break;
            }
        }
    }
}
