//! Request bodies: a time-out for clients that stall, and a way for an early refusal to reach one that is still sending.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::header;
use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use http_body::{Frame, SizeHint};
use tokio::time::timeout;

use super::App;
use super::problem::{Answer, Problem};
use crate::registry::{IngestError, Result};

const LINGER: Duration = Duration::from_secs(30);

/// The body's bytes. Only a pause is timed, so a slow upload may take as long as it needs.
pub fn frames(body: Body, app: &App) -> BoxStream<'static, Result<Bytes>> {
    let pause = app.stall_timeout;
    let next = move |mut data: axum::body::BodyDataStream| async move {
        let frame = timeout(pause, data.try_next()).await.map_err(|_| IngestError::Stalled)?;
        Ok(frame.map_err(|error| IngestError::Body(error.to_string()))?.map(|frame| (frame, data)))
    };
    stream::try_unfold(body.into_data_stream(), next).fuse().boxed()
}

pub async fn small_body(body: Body, app: &App, limit: u64) -> Answer<Vec<u8>> {
    let too_large = || Problem::new(413, "too_large", format!("this route's body is limited to {limit} bytes"));
    if body.size_hint().lower() > limit {
        return Err(too_large());
    }
    let mut frames = frames(body, app);
    let mut bytes = Vec::new();
    while let Some(frame) = frames.try_next().await? {
        bytes.extend_from_slice(&frame);
        if bytes.len() as u64 > limit {
            return Err(too_large());
        }
    }
    Ok(bytes)
}

/// Closing a socket with unread bytes resets it, and the client loses the answer. So a body that a handler drops is
/// read and discarded for a while, unless the client is still waiting for leave to send it.
pub async fn linger(request: Request) -> Request {
    let sending = !request.headers().contains_key(header::EXPECT);
    request.map(|body| if body.is_end_stream() { body } else { Body::new(Lingering { body, sending }) })
}

struct Lingering {
    body: Body,
    sending: bool,
}

impl HttpBody for Lingering {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let poll = Pin::new(&mut self.body).poll_frame(context);
        self.sending = !matches!(poll, Poll::Ready(None | Some(Err(_))));
        poll
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        if self.sending {
            let mut rest = std::mem::take(&mut self.body).into_data_stream();
            tokio::spawn(timeout(LINGER, async move {
                while let Ok(Some(Ok(_))) = timeout(LINGER / 10, rest.next()).await {}
            }));
        }
    }
}
