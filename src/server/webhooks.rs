//! Sends webhooks' messages, to public addresses alone unless the operator admits others.
//!
//! A name is checked where it is resolved for the connection, so it cannot pass with one address and be reached at
//! another. For the same reason no proxy is used, and no redirect followed.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use ipnet::IpNet;
use reqwest::Url;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::CONTENT_TYPE;
use url::Host;

use super::http_builder;
use crate::registry::{Message, Reply};

const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(5);

/// The blocks of IANA's registries that are not globally reachable, with multicast. Of IPv6, that is also everything
/// outside `2000::/3`.
static NOT_PUBLIC: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let blocks = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24 \
        192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 \
        ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 3fff::/20";
    blocks.split_whitespace().map(|block| block.parse().expect("it is a block")).collect()
});

/// Where packets to an IPv6 address end up, if it is IPv4-mapped, NAT64 or 6to4.
fn embedded(address: Ipv6Addr) -> Option<Ipv4Addr> {
    match address.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low] | [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            Some(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)))
        }
        _ => None,
    }
}

fn may_reach(address: IpAddr, allowed: &[IpNet]) -> bool {
    let address = match address {
        IpAddr::V6(outer) => embedded(outer).map_or(address, IpAddr::V4),
        IpAddr::V4(_) => address,
    };
    let is_in = |blocks: &[IpNet]| blocks.iter().any(|block| block.contains(&address));
    is_in(allowed) || !is_in(&NOT_PUBLIC)
}

#[derive(Debug, thiserror::Error)]
#[error("{0} is a private, loopback or link-local address; `serve --webhook-allow CIDR` admits such addresses")]
struct NotPublic(IpAddr);

/// The blocks that are admitted although they are not public.
#[derive(Clone)]
struct Allowed(Arc<[IpNet]>);

impl Allowed {
    /// Those of a host's addresses that may be reached. It is refused if it has only others.
    fn filter(&self, addresses: Vec<IpAddr>) -> Result<Vec<IpAddr>, NotPublic> {
        let (reachable, refused): (Vec<_>, Vec<_>) = addresses.into_iter().partition(|&ip| may_reach(ip, &self.0));
        match refused.first() {
            Some(&first) if reachable.is_empty() => Err(NotPublic(first)),
            _ => Ok(reachable),
        }
    }
}

async fn look_up(name: &str) -> std::io::Result<Vec<IpAddr>> {
    let found = tokio::time::timeout(LOOK_UP_TIMEOUT, tokio::net::lookup_host((name, 0))).await??;
    Ok(found.map(|address| address.ip()).collect())
}

impl Resolve for Allowed {
    fn resolve(&self, name: Name) -> Resolving {
        let allowed = self.clone();
        Box::pin(async move {
            let addresses = allowed.filter(look_up(name.as_str()).await?)?;
            Ok(Box::new(addresses.into_iter().map(|ip| SocketAddr::new(ip, 0))) as Addrs)
        })
    }
}

#[derive(Clone)]
pub struct Sender {
    allowed: Allowed,
    timeout: Duration,
    /// For `http` and for `https`. Each is made when it is first needed.
    clients: Arc<[tokio::sync::OnceCell<reqwest::Client>; 2]>,
}

impl Sender {
    pub fn new(allowed: Vec<IpNet>, timeout: Duration) -> Self {
        Self { allowed: Allowed(allowed.into()), timeout, clients: Arc::default() }
    }

    /// An address in the URL itself is never resolved, so it is checked here.
    fn parse(&self, url: &str) -> Result<Url, String> {
        let url: Url = url.parse().map_err(|error| format!("`url` is not a URL: {error}"))?;
        let literal = match url.host().filter(|_| matches!(url.scheme(), "http" | "https")) {
            None => return Err("`url` must start with http:// or https://".into()),
            Some(Host::Domain(_)) => Vec::new(),
            Some(Host::Ipv4(address)) => vec![address.into()],
            Some(Host::Ipv6(address)) => vec![address.into()],
        };
        self.allowed.filter(literal).map_err(|refusal| refusal.to_string())?;
        Ok(url)
    }

    /// Refuses a URL that could not be sent to now. A name that does not resolve may yet do so.
    pub async fn check(&self, url: &str) -> Result<(), String> {
        let Some(name) = self.parse(url)?.domain().map(String::from) else { return Ok(()) };
        let addresses = look_up(&name).await.unwrap_or_default();
        self.allowed.filter(addresses).map(drop).map_err(|refusal| refusal.to_string())
    }

    pub async fn send(self, Message { url, headers, body }: Message) -> Reply {
        let url = self.parse(&url)?;
        let post = async {
            let build = || async {
                http_builder(&url, self.timeout)
                    .timeout(self.timeout)
                    .no_proxy()
                    .dns_resolver(self.allowed.clone())
                    .build()
            };
            let http = self.clients[usize::from(url.scheme() == "https")].get_or_try_init(build).await?;
            let request = http.post(url.clone()).header(CONTENT_TYPE, "application/json").body(body);
            headers.into_iter().fold(request, |request, (name, value)| request.header(name, value)).send().await
        };
        match post.await {
            Ok(response) => Ok(response.status().as_u16()),
            // A URL can be a secret, and this goes to the log.
            Err(error) => Err(anyhow::Error::from(error.without_url()).root_cause().to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reached(addresses: &str, allowed: &[&str]) -> Vec<String> {
        let allowed: Vec<IpNet> = allowed.iter().map(|block| block.parse().unwrap()).collect();
        addresses
            .split_whitespace()
            .filter(|text| may_reach(text.parse().unwrap(), &allowed))
            .map(String::from)
            .collect()
    }

    #[test]
    fn no_private_loopback_or_link_local_address_is_reached() {
        let inside = "0.0.0.0 10.1.2.3 100.100.100.200 127.0.0.1 127.255.0.9 169.254.169.254 172.16.0.1 172.31.255.255 \
            192.168.1.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00:ec2::254 fec0::1 ff02::1 2001::1 \
            ::ffff:127.0.0.1 ::127.0.0.1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:a00:1::";
        assert_eq!(reached(inside, &[]), [""; 0]);
    }

    #[test]
    fn public_addresses_are_reached() {
        let outside = "1.2.3.4 100.128.0.1 172.15.255.255 172.32.0.0 2606:4700::1 ::ffff:1.2.3.4 64:ff9b::102:304";
        assert_eq!(reached(outside, &[]).join(" "), outside);
    }

    #[test]
    fn a_block_admits_only_itself() {
        let addresses = "10.1.0.9 10.2.0.9 ::ffff:10.1.0.9 127.0.0.1";
        assert_eq!(reached(addresses, &["10.1.0.0/16"]), ["10.1.0.9", "::ffff:10.1.0.9"]);
    }

    #[test]
    fn an_address_is_known_however_a_url_spells_it() {
        let sender = Sender::new(Vec::new(), Duration::ZERO);
        for url in ["http://2130706433/", "http://0x7f.1/", "http://[::ffff:7f00:1]/", "http://a.example@10.0.0.1/"] {
            assert!(sender.parse(url).unwrap_err().contains("--webhook-allow"), "{url}");
        }
        assert!(sender.parse("file:///etc/passwd").is_err() && sender.parse("https://a.example/hook").is_ok());
    }

    #[test]
    fn a_name_keeps_only_its_public_addresses() {
        let [public, private]: [IpAddr; 2] = ["1.2.3.4", "10.0.0.1"].map(|text| text.parse().unwrap());
        let allowed = Allowed(Arc::default());
        assert_eq!(allowed.filter(vec![private, public]).unwrap(), [public]);
        assert!(allowed.filter(vec![private]).is_err());
    }
}
