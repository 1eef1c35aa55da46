//! Gives a Postgres URL's TLS settings the meaning that they have to libpq. Where the driver cannot, the setting is
//! made stricter or is refused by name; it is never weakened.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use url::Url;

/// Settings that the driver would pass over: the parameter, its variable, and the values that ask for nothing more.
const UNSUPPORTED: [(&str, &str, &[&str]); 11] = [
    ("channel_binding", "PGCHANNELBINDING", &["disable", "prefer"]),
    ("gssencmode", "PGGSSENCMODE", &["disable", "prefer"]),
    ("require_auth", "PGREQUIREAUTH", &[]),
    ("requiressl", "PGREQUIRESSL", &["0"]),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION", &["TLSv1.3"]),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", &["TLSv1", "TLSv1.1", "TLSv1.2"]),
    ("sslcertmode", "PGSSLCERTMODE", &["allow"]),
    ("sslcrl", "PGSSLCRL", &[]),
    ("sslcrldir", "PGSSLCRLDIR", &[]),
    ("sslnegotiation", "PGSSLNEGOTIATION", &["postgres"]),
    ("sslpassword", "", &[]),
];

/// How to connect, in libpq's order.
pub struct Attempts {
    pub first: PgConnectOptions,
    /// For when the server refuses the first for its TLS, or for its lack of it.
    pub second: Option<PgConnectOptions>,
    /// The `sslmode`, if it was made to check the host's name too.
    pub tightened: Option<String>,
}

fn setting(url: &Url, names: &[&str], variable: &str) -> Option<String> {
    let stated = url.query_pairs().filter(|(name, _)| names.contains(&&**name)).last();
    stated.map(|(_, value)| value.into_owned()).or_else(|| env::var(variable).ok()).filter(|value| !value.is_empty())
}

impl Attempts {
    pub fn of(url: &Url) -> anyhow::Result<Self> {
        for (name, variable, harmless) in UNSUPPORTED {
            if setting(url, &[name], variable).is_some_and(|value| !harmless.contains(&value.as_str())) {
                bail!("this setting of `{name}` is not supported; remove it, and use `sslmode=verify-full`");
            }
        }
        let name = setting(url, &["sslmode", "ssl-mode"], "PGSSLMODE").unwrap_or("prefer".into());
        let mode = name.parse().ok().with_context(|| {
            format!("`sslmode={name}` is none of disable, allow, prefer, require, verify-ca and verify-full")
        })?;
        let stated_root = setting(url, &["sslrootcert", "ssl-root-cert", "ssl-ca"], "PGSSLROOTCERT");
        ensure!(
            stated_root.as_deref() != Some("system"),
            "`sslrootcert=system` is not supported; name the system's file of certificates, with `sslmode=verify-full`"
        );
        let usual_root = || env::home_dir().map(|home| home.join(".postgresql/root.crt"));
        let root = stated_root.clone().map(PathBuf::from).or_else(usual_root).filter(|file| file.exists());
        let is_inline = stated_root.as_ref().is_some_and(|text| text.trim_start().starts_with("-----BEGIN"));
        let has_root = root.is_some() || is_inline;

        let mut options = PgConnectOptions::from_url(url)?;
        if let Some(file) = root {
            options = options.ssl_root_cert(file);
        }
        let optional = if has_root { PgSslMode::VerifyCa } else { PgSslMode::Prefer };
        let (first, second) = match mode {
            _ if options.get_socket().is_some() || options.get_host().starts_with('/') => (PgSslMode::Disable, None),
            PgSslMode::Disable => (PgSslMode::Disable, None),
            PgSslMode::Allow => (PgSslMode::Disable, Some(optional)),
            PgSslMode::Prefer => (optional, Some(PgSslMode::Disable)),
            PgSslMode::Require if !has_root => (PgSslMode::Require, None),
            // The driver trusts the public authorities beside the root, so without the name anybody's certificate would do.
            PgSslMode::Require | PgSslMode::VerifyCa | PgSslMode::VerifyFull => (PgSslMode::VerifyFull, None),
        };
        let is_tightened = matches!(first, PgSslMode::VerifyFull) && !matches!(mode, PgSslMode::VerifyFull);
        Ok(Self {
            first: options.clone().ssl_mode(first),
            second: second.map(|mode| options.ssl_mode(mode)),
            tightened: is_tightened.then_some(name),
        })
    }
}

pub fn is_tls_failure(error: &sqlx::Error) -> bool {
    match error {
        sqlx::Error::Tls(_) => true,
        // As rustls reports a certificate that it does not accept.
        sqlx::Error::Io(error) => error.kind() == std::io::ErrorKind::InvalidData,
        _ => false,
    }
}
