//! Accepts connections, and lets go of them so that no request is lost.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderValue, header};
use axum::middleware::map_response;
use axum::response::Response;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use socket2::SockRef;
use tokio::net::TcpListener;
use tokio_io_timeout::TimeoutStream;
use tokio_util::sync::CancellationToken;

/// A whole cluster may connect at once.
const BACKLOG: i32 = 4096;
/// What the kernel holds for a slow reader, beyond what is on the wire. It would otherwise take megabytes for each.
const UNSENT_BYTES: u32 = 512 << 10;

pub struct Listener(TcpListener);

impl Listener {
    pub async fn bind(addresses: &[SocketAddr]) -> io::Result<Self> {
        let listener = TcpListener::bind(addresses).await?;
        SockRef::from(&listener).listen(BACKLOG)?;
        Ok(Self(listener))
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    /// Serves until `closed`, and returns the wait for the requests in progress.
    ///
    /// Closing an idle connection loses a request that is already on its way. So from `draining` on, each answer tells
    /// its client to close.
    pub async fn serve(
        self,
        router: Router,
        stall_timeout: Duration,
        draining: CancellationToken,
        closed: impl Future<Output = ()>,
    ) -> impl Future<Output = ()> {
        let router = router.layer(map_response(move |mut response: Response| {
            if draining.is_cancelled() {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            std::future::ready(response)
        }));
        let service = TowerToHyperService::new(router);
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(stall_timeout).max_buf_size(1 << 20);
        let connections = GracefulShutdown::new();
        let accept = async {
            loop {
                let socket = match self.0.accept().await {
                    Ok((socket, _)) => socket,
                    Err(error) => {
                        tracing::warn!(%error, "a connection could not be accepted");
                        tokio::time::sleep(Duration::from_millis(100)).await;
                        continue;
                    }
                };
                socket.set_nodelay(true).ok();
                #[cfg(target_os = "linux")]
                SockRef::from(&socket).set_tcp_notsent_lowat(UNSENT_BYTES).ok();
                let mut socket = TimeoutStream::new(socket);
                socket.set_write_timeout(Some(stall_timeout));
                tokio::spawn(connections.watch(http.serve_connection(TokioIo::new(Box::pin(socket)), service.clone())));
            }
        };
        tokio::select! {
            () = accept => {}
            () = closed => {}
        }
        connections.shutdown()
    }
}
