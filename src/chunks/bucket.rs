//! The object store: a local folder, S3, Google Cloud Storage or Azure. A write that returns is durable.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use bytes::Bytes;
use futures_util::stream::{BoxStream, StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{
    Error, GetOptions, GetResultPayload, ObjectMeta, ObjectStore, ObjectStoreExt, PutPayload, Result, RetryConfig,
};
use tokio::task::spawn_blocking;
use url::Url;

use crate::catalog::{ObjectKey, StoredObject};
use crate::cpu::{self, Buffer};

const INSTANCE: &str = "instance";

#[derive(Clone)]
pub struct Bucket {
    objects: Arc<dyn ObjectStore>,
    /// Set for a local store.
    folder: Option<PathBuf>,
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

/// Cuts bytes that start with the first of some ranges into those ranges, as far as they go.
fn slices(bytes: Bytes, ranges: &[Range<u64>]) -> impl Iterator<Item = Bytes> {
    ranges.iter().map(move |range| {
        let within = |offset: u64| bytes.len().min((offset - ranges[0].start) as usize);
        bytes.slice(within(range.start)..within(range.end))
    })
}

impl Bucket {
    pub fn new(objects: Arc<dyn ObjectStore>) -> Self {
        Self { objects, folder: None }
    }

    pub fn local(folder: &std::path::Path) -> anyhow::Result<Self> {
        std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        Ok(Self {
            objects: Arc::new(LocalFileSystem::new_with_prefix(folder)?.with_fsync(true)),
            folder: Some(folder.into()),
        })
    }

    /// Credentials come from each cloud's usual variables. Without them the client would ask the machine's metadata
    /// service, which it does only if `ambient` allows it.
    pub fn open(url: &Url, ambient: bool) -> anyhow::Result<Self> {
        let retry = RetryConfig { max_retries: 5, retry_timeout: Duration::from_secs(60), ..RetryConfig::default() };
        let require = |found: bool, variables: &str| match found || ambient {
            true => Ok(()),
            false => Err(anyhow::anyhow!(
                "the store has no credentials: set {variables}, or pass --ambient-credentials to use the machine's own identity"
            )),
        };
        let cloud: Box<dyn ObjectStore> = match url.scheme() {
            "file" => return Self::local(&url.to_file_path().ok().context("a file:// store needs an absolute path")?),
            "s3" => {
                let builder = AmazonS3Builder::from_env();
                let found = builder.get_config_value(&AmazonS3ConfigKey::AccessKeyId).is_some();
                require(found, "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")?;
                Box::new(builder.with_url(url.as_str()).with_retry(retry).build()?)
            }
            "gs" => {
                let builder = GoogleCloudStorageBuilder::from_env();
                let keys = [
                    GoogleConfigKey::ServiceAccount,
                    GoogleConfigKey::ServiceAccountKey,
                    GoogleConfigKey::ApplicationCredentials,
                ];
                require(keys.iter().any(|key| builder.get_config_value(key).is_some()), "GOOGLE_SERVICE_ACCOUNT")?;
                Box::new(builder.with_url(url.as_str()).with_retry(retry).build()?)
            }
            "az" => {
                let builder = MicrosoftAzureBuilder::from_env();
                let keys = [
                    AzureConfigKey::AccessKey,
                    AzureConfigKey::SasKey,
                    AzureConfigKey::ClientSecret,
                    AzureConfigKey::Token,
                ];
                let found = keys.iter().any(|key| builder.get_config_value(key).is_some());
                require(found, "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY")?;
                Box::new(builder.with_url(url.as_str()).with_retry(retry).build()?)
            }
            other => bail!("`{other}://` is not a kind of store; use s3://, gs://, az:// or file://"),
        };
        Ok(Self::new(Arc::new(PrefixStore::new(cloud, Path::from_url_path(url.path())?))))
    }

    fn path(key: &ObjectKey) -> Path {
        Path::from_iter([key.folder(), key.name()])
    }

    /// Refuses a pack that would fill a local disk. Small objects use the room that this leaves.
    pub fn ensure_room(&self, bytes: u64) -> Result<()> {
        self.folder.iter().try_for_each(|folder| ensure_room(folder, bytes)).map_err(local_error)
    }

    pub async fn put(&self, key: &ObjectKey, bytes: impl IntoIterator<Item = Bytes>) -> Result<()> {
        self.objects.put(&Self::path(key), PutPayload::from_iter(bytes)).await.map(drop)
    }

    pub async fn get_whole(&self, key: &ObjectKey) -> Result<Option<Bytes>> {
        match self.objects.get(&Self::path(key)).await {
            Err(Error::NotFound { .. }) => Ok(None),
            found => found?.bytes().await.map(Some),
        }
    }

    pub async fn has(&self, key: &ObjectKey) -> Result<bool> {
        match self.objects.head(&Self::path(key)).await {
            Err(Error::NotFound { .. }) => Ok(false),
            found => found.map(|_| true),
        }
    }

    /// Some ranges of a pack, ascending and close together. One is short, or empty, where the pack is cut or gone.
    pub async fn get(&self, key: &ObjectKey, ranges: Vec<Range<u64>>) -> Result<Vec<Bytes>> {
        let path = Self::path(key);
        let span = ranges[0].start..ranges[ranges.len() - 1].end;
        let found = match self.objects.get_opts(&path, GetOptions::new().with_range(Some(span.clone()))).await {
            Err(Error::NotFound { .. }) => return Ok(vec![Bytes::new(); ranges.len()]),
            Err(_) if self.objects.head(&path).await.is_ok_and(|pack| pack.size <= span.start) => {
                return Ok(vec![Bytes::new(); ranges.len()]);
            }
            found => found?,
        };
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

    pub async fn delete(&self, key: &ObjectKey) -> Result<()> {
        if let Some(folder) = &self.folder {
            // A local write is staged under this name, which a crash leaves behind and listings hide.
            match tokio::fs::remove_file(folder.join(key.folder()).join(format!("{}#1", key.name()))).await {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(local_error(error)),
                _ => {}
            }
        }
        match self.objects.delete(&Self::path(key)).await {
            Err(Error::NotFound { .. }) => Ok(()),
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
        match self.objects.get(&INSTANCE.into()).await {
            Err(Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(String::from_utf8_lossy(&found?.bytes().await?).trim().into())),
        }
    }

    pub async fn set_instance(&self, id: &str) -> Result<()> {
        self.objects.put(&INSTANCE.into(), id.to_owned().into()).await.map(drop)
    }
}
