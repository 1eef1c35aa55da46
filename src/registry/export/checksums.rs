//! Checksums that take a pass over a download. Each is computed once.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;

use crate::chunks::{Decoded, tasks_of};
use crate::cpu;
use crate::manifest::{Output, Plan, Selected};
use crate::records::{Digest, Sha256};
use crate::registry::{Export, Prepared, Result};

fn sha256_key(etag: Digest) -> Digest {
    Digest::of_json(&("sha256", etag))
}

impl Export {
    /// Takes the CRCs of cast tensors in a pass of its own, so that any range of a zip is cheap afterwards.
    pub(super) async fn with_crcs(&self, etag: Digest, mut selected: Selected) -> Result<Arc<Plan>> {
        let lacking: Vec<_> = selected.lacking_crcs().collect();
        let compute = async {
            let plans = lacking.iter().map(|(_, plan)| plan).enumerate();
            let tasks = plans.flat_map(|(position, plan)| {
                tasks_of(plan, 0..plan.len).map(move |(parts, output)| (parts, (position, output)))
            });
            let checksum = |((position, output), mut values): ((usize, Output), Vec<Bytes>)| {
                let mut crc = crc32fast::Hasher::new();
                crc.update(&output.render(values.pop().unwrap_or_default()));
                (position, crc)
            };
            let checksums =
                move |batch: Decoded<_>| batch.map(|task| task.map(checksum)).collect::<Result<Vec<_>, _>>();
            let tasks = tasks.collect();
            let mut batches = self.chunks.read(tasks, checksums).await?;
            let mut crcs = vec![crc32fast::Hasher::new(); lacking.len()];
            while let Some(batch) = batches.try_next().await? {
                batch.iter().for_each(|(position, crc)| crcs[*position].combine(crc));
            }
            Ok(crcs.into_iter().flat_map(|crc| crc.finalize().to_le_bytes()).collect())
        };
        let cast: Vec<Digest> = lacking.iter().map(|(_, plan)| plan.etag).collect();
        let crcs = self.cached(Digest::of_json(&("crc32", etag, cast)), compute).await?;
        for ((index, _), crc) in lacking.iter().zip(crcs.as_chunks().0) {
            selected.contents.tensors[*index].crc32 = u32::from_le_bytes(*crc);
        }
        Ok(cpu::run_sized(selected.weight(), move || selected.plan()).await?)
    }

    /// The SHA-256 of the download that has this ETag, if that has been computed.
    pub async fn known_sha256(&self, etag: Digest) -> Result<Option<Digest>> {
        let known = self.catalog.read().await?.cached(sha256_key(etag)).await?;
        Ok(known.and_then(|bytes| bytes.try_into().ok()).map(Digest))
    }

    pub async fn sha256(&self, prepared: Prepared) -> Result<Digest> {
        if let Some(known) = prepared.sha256 {
            return Ok(known);
        }
        let key = sha256_key(prepared.plan.etag);
        let len = prepared.plan.len;
        let compute = async {
            let absorb = |hasher: Sha256, bytes: Bytes| cpu::run(move || Ok(hasher.with(bytes)));
            Ok(self.stream(prepared, 0..len).await?.try_fold(Sha256::new(), absorb).await?.finish().0.to_vec())
        };
        Ok(self.cached(key, compute).await?[..].try_into().map(Digest).map_err(io::Error::other)?)
    }
}
