//! The object store: a local folder, S3, Google Cloud Storage or Azure. A write that returns is durable.

use std::ops::Range;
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
use object_store::{Error, ObjectStore, ObjectStoreExt, PutPayload, Result, RetryConfig};
use url::Url;

const INSTANCE: &str = "instance";
const PACKS: &str = "packs";

#[derive(Clone)]
pub struct Store(Arc<dyn ObjectStore>);

impl Store {
    pub fn new(objects: Arc<dyn ObjectStore>) -> Self {
        Self(objects)
    }

    pub fn local(folder: &std::path::Path) -> anyhow::Result<Self> {
        std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        Ok(Self(Arc::new(LocalFileSystem::new_with_prefix(folder)?.with_fsync(true))))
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
        Ok(Self(Arc::new(PrefixStore::new(cloud, Path::from_url_path(url.path())?))))
    }

    fn pack(key: &str) -> Path {
        Path::from_iter([PACKS, key])
    }

    pub async fn put(&self, key: &str, chunks: impl IntoIterator<Item = Bytes>) -> Result<()> {
        self.0.put(&Self::pack(key), PutPayload::from_iter(chunks)).await.map(drop)
    }

    /// Part of a pack. The answer is short, or empty, where the pack is cut or gone.
    pub async fn get(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        let path = Self::pack(key);
        match self.0.get_range(&path, range.clone()).await {
            Err(Error::NotFound { .. }) => Ok(Bytes::new()),
            Err(_) if self.0.head(&path).await.is_ok_and(|pack| pack.size <= range.start) => Ok(Bytes::new()),
            outcome => outcome,
        }
    }

    pub async fn delete(&self, key: &str) -> Result<()> {
        match self.0.delete(&Self::pack(key)).await {
            Err(Error::NotFound { .. }) => Ok(()),
            outcome => outcome,
        }
    }

    /// The key and size of every pack.
    pub fn list(&self) -> BoxStream<'static, Result<(String, u64)>> {
        self.0
            .list(Some(&PACKS.into()))
            .map_ok(|pack| (pack.location.filename().unwrap_or_default().to_owned(), pack.size))
            .boxed()
    }

    /// The id of the database that this store belongs to.
    pub async fn instance(&self) -> Result<Option<String>> {
        match self.0.get(&INSTANCE.into()).await {
            Err(Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(String::from_utf8_lossy(&found?.bytes().await?).trim().into())),
        }
    }

    pub async fn set_instance(&self, id: &str) -> Result<()> {
        self.0.put(&INSTANCE.into(), id.to_owned().into()).await.map(drop)
    }
}
