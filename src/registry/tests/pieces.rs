//! A tensor that is made of pieces reads from the store as the whole does.

use std::sync::Arc;

use serde_json::json;

use super::fixture::Fixture;
use crate::chunks::{Data, NewChunk, Writer};
use crate::manifest::{Casting, Download, Manifest};
use crate::records::{Digest, Target, Version, VersionIds};
use crate::registry::Options;

#[tokio::test(flavor = "multi_thread")]
async fn a_download_joins_the_pieces() {
    let mut fixture = Fixture::new(false).await;
    let whole = fixture.publish(0, Options::default()).await.unwrap();
    let chunks = &fixture.registry.export.chunks;
    let mut manifest = Manifest::clone(&chunks.manifest(whole.ids.source).await.unwrap());
    let values = &fixture.download(&whole, Download::default()).await;
    let last = &values[values.len() - 4000..];

    // The last tensor's 1,000 values as 100 rows, whose first 3 columns lie in one storage and the rest in another.
    let lease = chunks.lease().await.unwrap();
    let mut writer = Writer::new(chunks, lease.holder);
    writer.share(manifest.chunks().collect()).await.unwrap();
    let mut pieces = Vec::new();
    for columns in [0..3, 3..10] {
        let bytes: Vec<u8> = last.chunks(40).flat_map(|row| row[4 * columns.start..4 * columns.end].to_vec()).collect();
        let hash = Digest::of(&bytes);
        let storage = manifest.storages.len();
        let view = json!({"storage": storage, "offset": 0, "dtype": "F32", "shape": [100, columns.len()]});
        pieces.push(json!({"origin": [0, columns.start], "view": view}));
        manifest.storages.push(serde_json::from_value(json!({"len": bytes.len(), "chunks": [hash]})).unwrap());
        writer.add(NewChunk { hash, dtype: None, base: None, data: Data::Memory(bytes.into()) }).await.unwrap();
    }
    let layout = json!({"tiled": {"dtype": "F32", "shape": [100, 10], "pieces": pieces}});
    manifest.tensors.last_mut().unwrap().layout = serde_json::from_value(layout).unwrap();
    writer.finish(&Arc::new(manifest)).await.unwrap();
    let tiled =
        Version { ids: VersionIds { source: lease.holder, weights: lease.holder, ..whole.ids }, ..whole.clone() };

    for (dtype, len) in [(None, 4000), (Some(Target::Fp16), 2000)] {
        let download = Download { casting: Casting { dtype, ..Casting::default() }, ..Download::default() };
        let expected = fixture.download(&whole, download.clone()).await;
        let found = fixture.download(&tiled, download).await;
        assert!(String::from_utf8_lossy(&found).contains("[100,10]"));
        assert_eq!(found[found.len() - len..], expected[expected.len() - len..]);
    }
}
