//! The object store: a local folder, S3, Google Cloud Storage or Azure. A write that returns is durable.
//!
//! An object counts as absent only on the store's own word. A 404 alone may come from a proxy, another bucket or a disk
//! that is not mounted.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use futures_util::stream::{BoxStream, StreamExt, TryStreamExt};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{Error, GetOptions, GetResultPayload, ObjectMeta, ObjectStore, ObjectStoreExt, PutPayload, Result};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::spawn_blocking;
use url::Url;

use super::cloud;
use crate::catalog::{ObjectKey, StoredObject};
use crate::cpu::{self, Buffer};
use crate::memory::TINY;

const INSTANCE: &str = "instance";

#[derive(Clone)]
pub struct Bucket {
    objects: Arc<dyn ObjectStore>,
    /// Set for a local store.
    folder: Option<PathBuf>,
    /// The instance id that it was first seen with.
    id: Arc<OnceLock<String>>,
    /// Large reads and writes take turns, so that small ones never queue behind hundreds for a thread or in the store.
    reads: Arc<Semaphore>,
    writes: Arc<Semaphore>,
}

/// Refuses a write that would leave a disk so full that the database could not even record a deletion.
pub fn ensure_room(folder: &std::path::Path, bytes: u64) -> io::Result<()> {
    let disk = fs4::statvfs(folder)?;
    let headroom = (disk.total_space() / 8).min(64 << 20);
    if disk.available_space() < bytes.saturating_add(headroom) {
        Err(io::ErrorKind::StorageFull.into())
    } else {
        Ok(())
    }
}

fn local_error(error: io::Error) -> Error {
    Error::Generic { store: "local", source: error.into() }
}

async fn turn(turns: &Semaphore, bytes: u64) -> Option<SemaphorePermit<'_>> {
    if bytes <= TINY { None } else { turns.acquire().await.ok() }
}

/// Cuts bytes that start with the first of some ranges into those ranges, as far as they go.
fn slices(bytes: Bytes, ranges: &[Range<u64>]) -> impl Iterator<Item = Bytes> {
    ranges.iter().map(move |range| {
        let within = |offset: u64| bytes.len().min((offset - ranges[0].start) as usize);
        bytes.slice(within(range.start)..within(range.end))
    })
}

impl Bucket {
    pub fn new(objects: Arc<dyn ObjectStore>) -> Self {
        Self::with(objects, None, 16 * cpu::threads())
    }

    fn with(objects: Arc<dyn ObjectStore>, folder: Option<PathBuf>, at_once: usize) -> Self {
        let turns = || Arc::new(Semaphore::new(at_once));
        Self { objects, folder, id: Arc::default(), reads: turns(), writes: turns() }
    }

    pub fn local(folder: &std::path::Path) -> anyhow::Result<Self> {
        std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let objects = Arc::new(LocalFileSystem::new_with_prefix(folder)?.with_fsync(true));
        Ok(Self::with(objects, Some(folder.into()), cpu::threads() + 2))
    }

    pub fn open(url: &Url, ambient: bool, store_wait: Duration) -> anyhow::Result<Self> {
        match url.scheme() {
            "file" => Self::local(&url.to_file_path().ok().context("a file:// store needs an absolute path")?),
            _ => Ok(Self::new(Arc::new(cloud::open(url, ambient, store_wait)?))),
        }
    }

    /// Whether each request crosses a network, so that many should be under way at once.
    pub fn is_remote(&self) -> bool {
        self.folder.is_none()
    }

    fn path(key: &ObjectKey) -> Path {
        Path::from_iter([key.folder(), key.name()])
    }

    /// Refuses a pack that would fill a local disk. Small objects use the room that this leaves.
    pub fn ensure_room(&self, bytes: u64) -> Result<()> {
        self.folder.iter().try_for_each(|folder| ensure_room(folder, bytes)).map_err(local_error)
    }

    pub async fn put(&self, key: &ObjectKey, bytes: impl IntoIterator<Item = Bytes>) -> Result<()> {
        let payload = PutPayload::from_iter(bytes);
        let _turn = turn(&self.writes, payload.content_length() as u64).await;
        self.objects.put(&Self::path(key), payload).await.map(drop)
    }

    pub async fn get_whole(&self, key: &ObjectKey) -> Result<Option<Bytes>> {
        let path = Self::path(key);
        match self.unless_absent(&path, || self.objects.get(&path)).await? {
            Some(found) => found.bytes().await.map(Some),
            None => Ok(None),
        }
    }

    pub async fn has(&self, key: &ObjectKey) -> Result<bool> {
        let path = Self::path(key);
        Ok(self.unless_absent(&path, || self.objects.head(&path)).await?.is_some())
    }

    /// Some ranges of a pack, ascending and close together. One is short, or empty, where the pack is cut or gone.
    pub async fn get(&self, key: &ObjectKey, ranges: Vec<Range<u64>>) -> Result<Vec<Bytes>> {
        let path = Self::path(key);
        let span = ranges[0].start..ranges[ranges.len() - 1].end;
        let _turn = turn(&self.reads, span.end - span.start).await;
        let read = || self.objects.get_opts(&path, GetOptions::new().with_range(Some(span.clone())));
        let found = match self.unless_absent(&path, read).await {
            Err(_) if self.ends_before(&path, span.start).await => None,
            found => found?,
        };
        let Some(found) = found else { return Ok(vec![Bytes::new(); ranges.len()]) };
        let end = found.range.end;
        let GetResultPayload::File(file, _) = found.payload else {
            return Ok(slices(found.bytes().await?, &ranges).collect());
        };
        // A large chunk gets a buffer to itself, and small ones share a read.
        let read = move || {
            let mut parts = Vec::new();
            for group in cpu::batches(ranges, 64 << 10, |range| range.end - range.start) {
                let mut buffer =
                    Buffer::dirty(end.min(group[group.len() - 1].end).saturating_sub(group[0].start) as usize);
                file.read_exact_at(&mut buffer, group[0].start)?;
                parts.extend(slices(buffer.into(), &group));
            }
            Ok(parts)
        };
        spawn_blocking(read).await?.map_err(local_error)
    }

    /// Whether a range was refused because the object is too short. If the store is away instead, it is not waited for again.
    async fn ends_before(&self, path: &Path, offset: u64) -> bool {
        let head = tokio::time::timeout(Duration::from_secs(2), self.objects.head(path)).await;
        matches!(head, Ok(Ok(object)) if object.size <= offset)
    }

    /// What a read gives. Nothing, if the object is not listed either, and the store is still ours.
    async fn unless_absent<T, F>(&self, path: &Path, read: impl Fn() -> F) -> Result<Option<T>>
    where
        F: Future<Output = Result<T>>,
    {
        let found = self.unless_unlisted(path, read).await?;
        if found.is_none() {
            self.check_instance().await?;
        }
        Ok(found)
    }

    async fn unless_unlisted<T, F>(&self, path: &Path, read: impl Fn() -> F) -> Result<Option<T>>
    where
        F: Future<Output = Result<T>>,
    {
        match read().await {
            // It may have been written in between. If not, the 404 is an error like any other.
            Err(Error::NotFound { .. }) if self.is_remote() && self.is_listed(path).await? => read().await.map(Some),
            Err(Error::NotFound { .. }) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Cloud stores list in order, from any key on.
    async fn is_listed(&self, path: &Path) -> Result<bool> {
        let name = path.as_ref();
        let folder = name.rsplit_once('/').map(|(folder, _)| Path::from(folder));
        let just_before = Path::parse(&name[..name.floor_char_boundary(name.len() - 1)]).unwrap_or_default();
        let listing = self.objects.list_with_offset(folder.as_ref(), &just_before);
        let mut rest = listing.try_skip_while(|object| std::future::ready(Ok(object.location < *path)));
        Ok(rest.try_next().await?.is_some_and(|object| object.location == *path))
    }

    pub async fn delete(&self, key: &ObjectKey) -> Result<()> {
        if let Some(folder) = &self.folder {
            // A local write is staged under this name, which a crash leaves behind and listings hide.
            match tokio::fs::remove_file(folder.join(key.folder()).join(format!("{}#1", key.name()))).await {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(local_error(error)),
                _ => {}
            }
        }
        match self.objects.delete(&Self::path(key)).await {
            Err(Error::NotFound { .. }) => self.check_instance().await,
            outcome => outcome,
        }
    }

    pub fn list(&self, folder: &'static str) -> BoxStream<'static, Result<StoredObject>> {
        let object = move |found: ObjectMeta| StoredObject {
            key: ObjectKey::new(folder, found.location.filename().unwrap_or_default()),
            size: found.size,
        };
        self.objects.list(Some(&folder.into())).map_ok(object).boxed()
    }

    /// The id of the database that this store belongs to.
    pub async fn instance(&self) -> Result<Option<String>> {
        let path = INSTANCE.into();
        let Some(found) = self.unless_unlisted(&path, || self.objects.get(&path)).await? else { return Ok(None) };
        let id = String::from_utf8_lossy(&found.bytes().await?).trim().to_owned();
        self.id.get_or_init(|| id.clone());
        Ok(Some(id))
    }

    /// Fails unless the store answers, and is the one that it was.
    pub async fn check_instance(&self) -> Result<()> {
        match self.instance().await? {
            Some(id) if Some(&id) == self.id.get() => Ok(()),
            _ => Err(Error::Generic { store: "object", source: "its instance id is gone, or is another's".into() }),
        }
    }

    pub async fn set_instance(&self, id: &str) -> Result<()> {
        self.objects.put(&INSTANCE.into(), id.to_owned().into()).await?;
        self.id.get_or_init(|| id.into());
        Ok(())
    }
}
