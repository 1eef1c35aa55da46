//! An object store on a local folder, which fails one operation on request.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::*;

/// Fails one operation before it happens, or one write after it, as when only the answer is lost.
#[derive(Debug)]
pub struct Faulty {
    pub inner: LocalFileSystem,
    countdown: AtomicI64,
    after_the_fact: bool,
}

#[derive(Debug)]
pub struct Shared(pub Arc<Faulty>);

impl Faulty {
    pub fn new(folder: &std::path::Path, after_the_fact: bool) -> Arc<Self> {
        let inner = LocalFileSystem::new_with_prefix(folder).unwrap();
        Arc::new(Self { inner, countdown: AtomicI64::new(0), after_the_fact })
    }

    /// Makes the nth operation from now fail.
    pub fn arm(&self, operation: i64) {
        self.countdown.store(operation, SeqCst);
    }

    /// Says whether the fault was reached.
    pub fn disarm(&self) -> bool {
        self.countdown.swap(0, SeqCst) <= 0
    }

    async fn read<T>(&self, operation: impl Future<Output = Result<T>>) -> Result<T> {
        if self.after_the_fact { operation.await } else { self.attempt(operation).await }
    }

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
        self.0.read(self.0.inner.get_opts(path, options)).await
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
        stream::once(async move { faulty.read(async { Ok(listing) }).await }).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.0.read(self.0.inner.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.0.attempt(self.0.inner.copy_opts(from, to, options)).await
    }
}
