//! The values of flags that several commands have.

use std::fmt::Display;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use ipnet::IpNet;
use reqwest::Url;

use crate::client::{Client, Peer, add_labels};
use crate::records::Label;

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub struct Remote {
    /// The registry's address
    #[arg(long, env = "STATEHOUSE_URL", default_value = "http://127.0.0.1:8080", value_parser = address, hide_env_values = true)]
    url: Url,
    /// A token, for a server that runs with --auth
    #[arg(long, env = "STATEHOUSE_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// How many times in a row to try again without getting further
    #[arg(long, env = "STATEHOUSE_RETRIES", default_value_t = 5)]
    retries: u32,
    /// How long a connection or a transfer may stand still before it is tried again
    #[arg(long, env = "STATEHOUSE_STALL_TIMEOUT", default_value = "60s", value_parser = duration)]
    stall_timeout: Duration,
}

impl Remote {
    pub fn client(&self) -> Result<Client> {
        let peer = Peer { kind: "a registry", address: "--url", token: "--token or STATEHOUSE_TOKEN" };
        self.client_of(self.url.clone(), peer, self.token.as_deref())
    }

    /// Of another server, with the same patience.
    pub fn client_of(&self, url: Url, peer: Peer, token: Option<&str>) -> Result<Client> {
        Client::new(url, peer, token, self.retries, self.stall_timeout)
    }
}

/// How `push` and `pull` move fewer bytes.
#[derive(clap::Args)]
#[command(next_help_heading = "Transfer")]
pub struct Saving {
    /// A local copy of an earlier version, as a file or a folder. Only the differences from it are moved
    #[arg(long, env = "STATEHOUSE_BASE", value_name = "FILE")]
    pub base: Option<PathBuf>,
    /// Move every byte as it is, as curl does; not with --base
    #[arg(long, env = "STATEHOUSE_PLAIN", conflicts_with = "base")]
    pub plain: bool,
}

/// What a new version is labelled with.
#[derive(clap::Args)]
pub struct Labelling {
    /// A tag to set, such as `commit=3f2a91c`. Repeats
    #[arg(long, env = "STATEHOUSE_TAG", value_name = "NAME=VALUE", value_parser = labelled::<String>)]
    tag: Vec<(Label, String)>,
    /// A metric to set, such as `top1=0.76`. Repeats
    #[arg(long, env = "STATEHOUSE_METRIC", value_name = "NAME=NUMBER", value_parser = labelled::<f64>)]
    metric: Vec<(Label, f64)>,
}

impl Labelling {
    pub fn is_empty(&self) -> bool {
        self.tag.is_empty() && self.metric.is_empty()
    }

    pub fn add_to(&self, url: &mut Url) {
        add_labels(url, "tag", &self.tag);
        add_labels(url, "metric", &self.metric);
    }
}

pub fn address(text: &str) -> Result<Url, String> {
    let url = if text.contains("://") { text.parse() } else { format!("http://{text}").parse::<Url>() };
    Some(url.map_err(|error| error.to_string())?)
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .ok_or("it must start with http:// or https://".into())
}

/// A block of addresses, or a single one.
pub fn block(text: &str) -> Result<IpNet, ipnet::AddrParseError> {
    text.parse::<IpAddr>().map(IpNet::from).or_else(|_| text.parse())
}

/// A flag's `NAME=VALUE`.
pub fn labelled<T: std::str::FromStr<Err: Display>>(text: &str) -> Result<(Label, T), String> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.parse()?, value.parse().map_err(|error| format!("{error}"))?))
}

/// A duration such as `90s` or `7d`. A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, humantime::DurationError> {
    text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text))
}

/// A size such as `500MB` or `2GiB`. A bare number is bytes.
pub fn size(text: &str) -> Result<u64, String> {
    text.parse::<bytesize::ByteSize>().map(|size| size.as_u64())
}
