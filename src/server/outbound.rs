//! What every request that this program sends has in common, as a command or as a relay.

use std::net::IpAddr;
use std::time::Duration;

use reqwest::{Client, ClientBuilder, Url, redirect};

/// Whether a host, as a URL writes it, can only be this machine.
pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// For requests to `url`. It follows no redirect, which would turn a publish into a read, or lose a hub's headers.
pub fn http_builder(url: &Url, connect_timeout: Duration) -> ClientBuilder {
    let builder = Client::builder()
        .user_agent(concat!("statehouse/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(connect_timeout)
        .redirect(redirect::Policy::none());
    // Loading the system's certificates fails in an image that has none.
    if url.scheme() == "http" { builder.tls_certs_only([]) } else { builder }
}
