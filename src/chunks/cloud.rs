//! Opens a store on S3, Google Cloud Storage or Azure.

use std::time::Duration;

use anyhow::{bail, ensure};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectStore};
use url::Url;

use super::transport::{Connector, retries};

/// Credentials come from each cloud's usual variables. Without them the client would ask the machine's metadata
/// service, which it does only if `ambient` allows it.
pub fn open(url: &Url, ambient: bool, store_wait: Duration) -> anyhow::Result<impl ObjectStore> {
    let retry = retries(store_wait);
    let connector = Connector { store_wait };
    let require = |found: bool, variables: &str| match found || ambient {
        true => Ok(()),
        false => Err(anyhow::anyhow!(
            "the store has no credentials: set {variables}, or pass --ambient-credentials to use the machine's own identity"
        )),
    };
    let cloud: Box<dyn ObjectStore> = match url.scheme() {
        "s3" => {
            let builder = AmazonS3Builder::from_env();
            let found = builder.get_config_value(&AmazonS3ConfigKey::AccessKeyId).is_some();
            let setting = |key| builder.get_config_value(&key).unwrap_or_default();
            ensure!(
                !setting(AmazonS3ConfigKey::Endpoint).starts_with("http://")
                    || setting(AmazonS3ConfigKey::Client(ClientConfigKey::AllowHttp)) != "false",
                "AWS_ENDPOINT has no TLS; set AWS_ALLOW_HTTP=true if that is meant"
            );
            require(found, "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")?;
            Box::new(builder.with_url(url.as_str()).with_retry(retry).with_http_connector(connector).build()?)
        }
        "gs" => {
            let builder = GoogleCloudStorageBuilder::from_env();
            let keys = [
                GoogleConfigKey::ServiceAccount,
                GoogleConfigKey::ServiceAccountKey,
                GoogleConfigKey::ApplicationCredentials,
            ];
            require(keys.iter().any(|key| builder.get_config_value(key).is_some()), "GOOGLE_SERVICE_ACCOUNT")?;
            Box::new(builder.with_url(url.as_str()).with_retry(retry).with_http_connector(connector).build()?)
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
            Box::new(builder.with_url(url.as_str()).with_retry(retry).with_http_connector(connector).build()?)
        }
        other => bail!("`{other}://` is not a kind of store; use s3://, gs://, az:// or file://"),
    };
    Ok(PrefixStore::new(cloud, Path::from_url_path(url.path())?))
}
