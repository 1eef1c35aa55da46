//! Sends files as tus uploads. Each upload's id is noted on disk, under the file's digest, so that a later command
//! continues it. A note is only a hint: the server says where an upload stands, and checks its digest at the publish.

use std::fs;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytesize::ByteSize;
use futures_util::stream::{self, StreamExt};
use indicatif::ProgressBar;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Body, Method, RequestBuilder};

use super::{Client, Failure, header, number, progress};
use crate::cpu;
use crate::formats::{Region, UploadedFile};
use crate::records::{Digest, ModelName};
use crate::tensor::{BLOCK, steps};

/// The most that one request carries, which is all that a buffering proxy can lose.
const PIECE: u64 = 64 * BLOCK;

/// Makes a region the request's body, moving the bar as it goes.
pub fn with_body(client: &Client, request: RequestBuilder, region: Region, bar: &ProgressBar) -> RequestBuilder {
    let len = region.len();
    let bar = bar.downgrade();
    let client = client.clone();
    let read = move |block: std::ops::Range<u64>| {
        let rest = region.after(block.start);
        cpu::run(move || rest.head(BLOCK))
    };
    let blocks = stream::iter(steps(len, BLOCK)).map(read).buffered(2).inspect(move |block| {
        if let (Ok(block), Some(bar)) = (block, bar.upgrade()) {
            bar.inc(block.len() as u64);
        }
        client.count(block.as_ref().map_or(0, |block| block.len() as u64));
    });
    request.header(CONTENT_LENGTH, len).body(Body::wrap_stream(blocks))
}

pub struct Resumable<'a> {
    client: &'a Client,
    file: &'a UploadedFile,
    note: Option<PathBuf>,
    id: Option<String>,
    /// How much the server is known to have.
    pub received: u64,
}

impl<'a> Resumable<'a> {
    pub fn new(client: &'a Client, model: &ModelName, file: &'a UploadedFile, state: Option<&Path>) -> Self {
        let key = Digest::of_json(&(client.url(&[]).as_str(), model, &file.name, file.sha256));
        let note = state.map(|state| state.join("uploads").join(key.to_string()));
        let id = note.as_ref().and_then(|note| fs::read_to_string(note).ok()).filter(|id| !id.is_empty());
        Self { client, file, note, id, received: 0 }
    }

    fn request(&self, method: Method, id: Option<&str>) -> RequestBuilder {
        let url = self.client.url(&["uploads"].into_iter().chain(id).collect::<Vec<_>>());
        self.client.request(method, &url).header("tus-resumable", "1.0.0")
    }

    /// One attempt to send what the server lacks, from the bar's present position. Gives the upload's id.
    pub async fn complete(&mut self, bar: &ProgressBar) -> Result<String, Failure> {
        let start = bar.position();
        let size = self.file.region.len();
        let id = match self.id.clone() {
            Some(id) => match self.offset(self.request(Method::HEAD, Some(&id)), bar).await {
                Err(failure) if failure.code == "upload_gone" => self.begin(bar).await?,
                offset => {
                    self.received = offset?;
                    id
                }
            },
            None => self.begin(bar).await?,
        };
        if (1..size).contains(&self.received) {
            bar.suspend(|| progress::note(&format!("resuming {} from {}", self.file.name, ByteSize(self.received))));
        }
        bar.set_position(start + self.received);
        while self.received < size {
            let request = self
                .request(Method::PATCH, Some(&id))
                .header("upload-offset", self.received)
                .header(CONTENT_TYPE, "application/offset+octet-stream");
            let offset = self
                .offset(with_body(self.client, request, self.file.region.after(self.received).first(PIECE), bar), bar);
            self.received = Some(offset.await?)
                .filter(|&offset| offset > self.received)
                .ok_or_else(|| self.client.unexpected("the upload does not advance"))?;
        }
        Ok(id)
    }

    async fn offset(&self, request: RequestBuilder, bar: &ProgressBar) -> Result<u64, Failure> {
        let response = self.client.unless_stalled(bar, self.client.send(request)).await.map_err(gone)?;
        number(&response, "upload-offset").ok_or_else(|| self.client.unexpected("no `Upload-Offset`"))
    }

    async fn begin(&mut self, bar: &ProgressBar) -> Result<String, Failure> {
        let request = self
            .request(Method::POST, None)
            .header(CONTENT_LENGTH, 0)
            .header("upload-length", self.file.region.len())
            .header("upload-metadata", format!("filename {}", BASE64_STANDARD.encode(&self.file.name)));
        let response = self.client.unless_stalled(bar, self.client.send(request)).await?;
        let id = header(&response, "location").and_then(|location| location.rsplit('/').next());
        let id = id.ok_or_else(|| self.client.unexpected("no `Location`"))?.to_string();
        let save =
            |note: &PathBuf| note.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(note, &id));
        if let Some(Err(error)) = self.note.as_ref().map(save) {
            bar.suspend(|| {
                progress::note(&format!("warning: no later push can resume this; set --state-dir ({error})"))
            });
        }
        self.id = Some(id.clone());
        self.received = 0;
        Ok(id)
    }

    /// Frees the upload early. If that fails, it expires.
    pub async fn discard(self) {
        self.note.as_ref().map(fs::remove_file);
        if let Some(id) = &self.id {
            let delete = self.client.send(self.request(Method::DELETE, Some(id)));
            self.client.unless_stalled(&ProgressBar::hidden(), delete).await.ok();
        }
    }
}

/// An upload that has expired, is another token's, or was used up by a concurrent push, can be made again.
pub fn gone(failure: Failure) -> Failure {
    match failure.status {
        Some(404 | 410) => Failure::new("upload_gone", "the server no longer has the upload"),
        _ => failure,
    }
}
