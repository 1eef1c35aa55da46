//! Faults in the object store, at every operation of a publish, a cast and a collection.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::*;

use super::{Draft, Labels, Options, Publish, Registry, Settings, Spool};
use crate::catalog::Catalog;
use crate::chunks::{Bucket, Collected, Collection};
use crate::convert::{Backend, Conversion, convert};
use crate::formats::write::Format;
use crate::manifest::{Casting, Download};
use crate::records::{Filter, JobStatus, Status, Target, Version};
use crate::tensor::Dtype;
use crate::testing::{safetensors, weights};

/// Fails one operation: before it happens, or after, as when only the answer is lost.
#[derive(Debug, Default)]
struct Faulty {
    inner: InMemory,
    countdown: AtomicI64,
    after_the_fact: bool,
}

#[derive(Debug)]
struct Shared(Arc<Faulty>);

impl Faulty {
    async fn attempt<T>(&self, operation: impl Future<Output = Result<T>>) -> Result<T> {
        if self.countdown.fetch_sub(1, SeqCst) != 1 {
            return operation.await;
        } else if self.after_the_fact {
            operation.await.ok();
        }
        Err(Error::Generic { store: "faulty", source: "an injected fault".into() })
    }
}

impl fmt::Display for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("faulty")
    }
}

#[async_trait::async_trait]
impl ObjectStore for Shared {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.0.attempt(self.0.inner.put_opts(path, payload, options)).await
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.0.attempt(self.0.inner.put_multipart_opts(path, options)).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.0.attempt(self.0.inner.get_opts(path, options)).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let faulty = self.0.clone();
        let delete = move |path: Path| {
            let faulty = faulty.clone();
            async move { faulty.attempt(faulty.inner.delete(&path)).await.map(|()| path) }
        };
        paths.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let faulty = self.0.clone();
        let listing = self.0.inner.list(prefix);
        stream::once(async move { faulty.attempt(async { Ok(listing) }).await }).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.0.attempt(self.0.inner.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.0.attempt(self.0.inner.copy_opts(from, to, options)).await
    }
}

type Tensors = Vec<(&'static str, Vec<u8>)>;

struct Fixture {
    registry: Registry,
    faulty: Arc<Faulty>,
    /// What was acknowledged and not deleted, with the tensors that it holds.
    promised: Vec<(Version, Tensors)>,
    folder: tempfile::TempDir,
}

impl Fixture {
    async fn new(after_the_fact: bool) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let faulty = Arc::new(Faulty { after_the_fact, ..Faulty::default() });
        let catalog = Catalog::sqlite(&folder.path().join("catalog.db")).await.unwrap();
        let settings =
            Settings { spool: folder.path().into(), lease: Duration::from_secs(30), job_wait: Duration::ZERO };
        let registry = Registry::open(catalog, Bucket::new(Arc::new(Shared(faulty.clone()))), settings).await.unwrap();
        Self { registry, faulty, promised: Vec::new(), folder }
    }

    /// Two tensors that drift with the generation, and so become deltas, beside a large one that is new each time.
    async fn publish(&mut self, generation: u64, options: Options) -> Option<Version> {
        let drift = generation as f32 * 1e-6;
        let tensors = vec![
            ("a", weights(1, 2000, drift)),
            ("fresh", weights(10 + generation, 20_000, 0.0)),
            ("b", weights(2, 2000, drift)),
        ];
        let publish = Publish {
            model: "m".parse().unwrap(),
            options,
            labels: Labels::default(),
            idempotency_key: None,
            actor: "test".into(),
        };
        let spooling = Spool::new(self.folder.path().into(), u64::MAX, None, 1).admit(None).unwrap();
        let mut draft = Draft::new(&self.registry.ingest, &publish, spooling);
        draft.add("x", stream::iter([Ok(Bytes::from(safetensors(&tensors)))])).await.unwrap();
        let version = self.registry.ingest.publish(draft, &mut Default::default()).await.ok()?.version;
        self.promised.push((version.clone(), tensors));
        Some(version)
    }

    async fn delete(&mut self, version: &Version) {
        self.registry.models.delete_version(&version.at(), "test").await.unwrap();
        self.promised.retain(|(kept, _)| kept.version != version.version);
    }

    async fn collect(&self) -> super::Result<Collected> {
        self.registry.maintain.collect(&Collection { grace: Duration::ZERO, dry_run: false, sweep: true }, "test").await
    }

    async fn download(&self, version: &Version, download: Download) -> Vec<u8> {
        let prepared = self.registry.export.prepare(version, &download).await.unwrap();
        let whole = 0..prepared.plan.len;
        self.registry.export.stream(prepared, whole).await.unwrap().try_collect::<Vec<_>>().await.unwrap().concat()
    }

    /// Arms the fault, and says afterwards whether it was reached.
    fn arm(&self, operation: i64) -> impl Fn() -> bool + use<> {
        let faulty = self.faulty.clone();
        faulty.countdown.store(operation, SeqCst);
        move || faulty.countdown.swap(0, SeqCst) <= 0
    }

    /// Exactly the promised versions exist, each is exact before and after a collection, and nothing outlives them.
    async fn audit(mut self) {
        let listed = self
            .registry
            .models
            .versions(&"m".parse().unwrap(), &Filter::default(), &"version".parse().unwrap(), None, 100)
            .await
            .unwrap();
        assert_eq!(listed.len(), self.promised.len());
        for _ in 0..2 {
            for (version, (_, tensors)) in listed.iter().zip(&self.promised) {
                assert_eq!(version.status, Status::Ready);
                let mut values = tensors.iter().flat_map(|(_, bytes)| bytes.clone()).collect::<Vec<u8>>();
                let is_cast = version.summary.normalization.cast.is_some();
                if is_cast {
                    values = convert(Dtype::F32, Conversion { to: Dtype::F16, clamp: false }, &values);
                } else {
                    assert!(
                        self.download(version, Download { format: Some(Format::Original), ..Download::default() })
                            .await
                            == safetensors(tensors)
                    );
                }
                assert!(self.download(version, Download::default()).await.ends_with(&values));
            }
            assert!(self.registry.maintain.fsck().await.unwrap().ok);
            self.collect().await.unwrap();
        }
        for version in &listed {
            self.delete(version).await;
        }
        self.collect().await.unwrap();
        assert_eq!(self.faulty.inner.list(Some(&"packs".into())).count().await, 0);
        assert_eq!(self.registry.maintain.totals().await.unwrap().chunks, 0);
    }
}

/// Runs a scenario with a fault at operation 1, 2, … until one is never reached. It must have at least `least`.
async fn at_every_operation(least: i64, scenario: impl AsyncFn(&mut Fixture, i64) -> bool) {
    for after_the_fact in [false, true] {
        for operation in 1.. {
            let mut fixture = Fixture::new(after_the_fact).await;
            let reached = scenario(&mut fixture, operation).await;
            fixture.audit().await;
            if !reached {
                assert!(operation > least, "the scenario has only {} operations", operation - 1);
                break;
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_publish_is_whole_or_absent_whichever_operation_fails() {
    at_every_operation(2, async |fixture, operation| {
        fixture.publish(0, Options::default()).await.unwrap();
        let reached = fixture.arm(operation);
        let published = fixture.publish(1, Options::default()).await;
        let reached = reached();
        assert!(reached || published.is_some());
        reached
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cast_succeeds_at_its_next_attempt_whichever_operation_fails() {
    at_every_operation(4, async |fixture, operation| {
        let backend = Arc::new(Backend::Native);
        let mut reached = false;
        for generation in 0..2 {
            let options = Options {
                casting: Casting { dtype: Some(Target::Fp16), ..Casting::default() },
                keep_original: Some(false),
                wait: Some(false),
                ..Options::default()
            };
            let job = fixture.publish(generation, options).await.unwrap().job.unwrap().id;
            let was_reached = fixture.arm(if generation == 1 { operation } else { i64::MAX });
            fixture.registry.derive.run_job(job, "worker", &backend).await.unwrap();
            reached = was_reached();
            fixture.registry.derive.run_job(job, "worker", &backend).await.unwrap();
            assert_eq!(fixture.registry.derive.job(job).await.unwrap().status, JobStatus::Succeeded);
        }
        reached
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_collection_loses_nothing_whichever_operation_fails() {
    at_every_operation(5, async |fixture, operation| {
        let mut versions = Vec::new();
        for generation in 0..3 {
            versions.push(fixture.publish(generation, Options::default()).await.unwrap());
        }
        // The first pack now holds little but the bases of the second version, and the third pack nothing.
        fixture.delete(&versions[0]).await;
        fixture.delete(&versions[2]).await;
        let reached = fixture.arm(operation);
        let collected = fixture.collect().await;
        let reached = reached();
        assert!(reached || collected.is_ok_and(|collected| collected.rewritten_packs == 1 && collected.objects == 2));
        reached
    })
    .await;
}
