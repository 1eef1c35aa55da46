//! One file on its way into the spool. Its SHA-256 is taken, and its bytes are written, while the next ones arrive.
//!
//! The newest bytes wait in memory, so that those which go straight to the store need never be written here.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use bytes::Bytes;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::formats::{Recent, Region};
use crate::records::{Digest, Sha256};

pub(super) struct SpoolWriter {
    /// Where it goes, without an end.
    pub place: Region,
    len: u64,
    /// The frames that wait, each with its offset.
    frames: VecDeque<(u64, Bytes)>,
    hashing: JoinHandle<Sha256>,
    writing: JoinHandle<io::Result<()>>,
}

async fn finished<T>(task: &mut JoinHandle<T>) -> io::Result<T> {
    task.await.map_err(io::Error::other)
}

impl SpoolWriter {
    pub fn new(place: Region) -> Self {
        let hashing = tokio::spawn(async { Sha256::new() });
        let writing = tokio::spawn(async { Ok(()) });
        Self { place, len: 0, frames: VecDeque::new(), hashing, writing }
    }

    pub async fn push(&mut self, frames: Vec<Bytes>) -> io::Result<()> {
        for frame in &frames {
            self.frames.push_back((self.len, frame.clone()));
            self.len += frame.len() as u64;
        }
        let mut hasher = finished(&mut self.hashing).await?;
        self.hashing = spawn_blocking(move || {
            frames.iter().for_each(|frame| hasher.update(frame));
            hasher
        });
        Ok(())
    }

    /// Begins to write all but the last `keep` bytes, except where the place has holes, and lets go of them.
    pub async fn write_behind(&mut self, keep: u64) -> io::Result<()> {
        let end = self.len.saturating_sub(keep).max(self.held().start);
        self.write(end).await?;
        while let Some((start, frame)) = self.frames.pop_front_if(|(start, _)| *start < end) {
            if start + frame.len() as u64 > end {
                self.frames.push_front((end, frame.slice((end - start) as usize..)));
            }
        }
        Ok(())
    }

    async fn write(&mut self, end: u64) -> io::Result<()> {
        let ranges = self.place.outside_holes(self.held().start..end);
        let runs: Vec<(u64, Vec<Bytes>)> = ranges.into_iter().map(|range| (range.start, self.pieces(range))).collect();
        if !runs.is_empty() {
            finished(&mut self.writing).await??;
            let place = self.place.clone();
            let write = move |at: u64, piece: &Bytes| place.write_at(at, piece).map(|()| at + piece.len() as u64);
            self.writing = spawn_blocking(move || {
                runs.iter().try_for_each(|(at, run)| run.iter().try_fold(*at, &write).map(drop))
            });
        }
        Ok(())
    }

    /// All that has arrived, once it is in the spool.
    pub async fn written(&mut self) -> io::Result<Region> {
        self.write(self.len).await?;
        finished(&mut std::mem::replace(&mut self.writing, tokio::spawn(async { Ok(()) }))).await??;
        Ok(self.place.clone().first(self.len))
    }

    pub async fn finish(mut self) -> io::Result<(Region, Digest)> {
        Ok((self.written().await?, finished(&mut self.hashing).await?.finish()))
    }
}

impl Recent for SpoolWriter {
    fn held(&self) -> Range<u64> {
        self.frames.front().map_or(self.len, |(start, _)| *start)..self.len
    }

    fn pieces(&self, range: Range<u64>) -> Vec<Bytes> {
        if range.start < self.held().start {
            return Vec::new();
        }
        let first = self.frames.partition_point(|(start, frame)| start + frame.len() as u64 <= range.start);
        let cut = |(start, frame): &(u64, Bytes)| {
            let within = |offset: u64| offset.saturating_sub(*start).min(frame.len() as u64) as usize;
            frame.slice(within(range.start)..within(range.end))
        };
        self.frames.range(first..).take_while(|(start, _)| *start < range.end).map(cut).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::tensor::ReadAt;
    use crate::testing::{seeded, weights};

    /// Each step brings two frames, makes a hole among the bytes that are held, and keeps some of those back.
    async fn check(steps: Vec<([usize; 2], [u64; 2], u64)>) {
        let place = Region::whole(tempfile::tempfile().unwrap()).unwrap().endless().after(7);
        let mut file = SpoolWriter::new(place.clone());
        let mut sent = Vec::new();
        let mut holes = Vec::<Range<u64>>::new();
        let mut rest = Bytes::from(weights(1, 1000, 0.0));
        for (sizes, [gap, len], keep) in steps {
            let frames = sizes.map(|size| rest.split_to(size));
            sent.extend(frames.concat());
            file.push(frames.into()).await.unwrap();
            let held = file.held();
            let start = (held.start.max(holes.last().map_or(0, |hole| hole.end)) + gap).min(held.end);
            let hole = start..held.end.min(start + len);
            assert_eq!(file.pieces(hole.clone()).concat(), sent[hole.start as usize..hole.end as usize]);
            place.make_hole(hole.clone());
            holes.push(hole);
            file.write_behind(keep).await.unwrap();
            assert_eq!(file.held(), held.start.max(held.end.saturating_sub(keep))..held.end);
        }
        let (region, sha256) = file.finish().await.unwrap();
        assert_eq!((region.len(), sha256), (sent.len() as u64, Sha256::new().with(&sent).finish()));
        for (offset, expected) in (0..).zip(sent.windows(2)) {
            let in_hole = holes.iter().any(|hole| hole.contains(&offset) || hole.contains(&(offset + 1)));
            let mut found = [0; 2];
            assert_eq!(region.read_at(offset, &mut found).ok().map(|()| &found[..]), (!in_hole).then_some(expected));
            assert!(!in_hole || region.hole_was_read());
        }
    }

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn a_read_gives_the_bytes_that_came_or_fails_in_a_hole(
            steps in prop::collection::vec(([0..40usize, 0..40], [0..30u64, 0..50], 0..90u64), 1..20),
        ) {
            tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(check(steps));
        }
    }
}
