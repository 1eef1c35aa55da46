//! The stretches of a spool file that were never written, because their bytes went straight to the store.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

#[derive(Debug, Default)]
pub(super) struct Holes {
    /// The start of each, by its end. They do not overlap.
    starts: BTreeMap<u64, u64>,
    /// Whether anything has tried to read from one.
    pub missed: bool,
}

impl Holes {
    pub fn insert(&mut self, hole: Range<u64>) {
        self.starts.extend((!hole.is_empty()).then_some((hole.end, hole.start)));
    }

    fn meeting(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let later = self.starts.range(range.start + 1..).map(|(&end, &start)| start..end);
        later.take_while(move |hole| hole.start.max(range.start) < range.end)
    }

    /// The parts of a range that are in no hole.
    pub fn outside(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let mut position = range.start;
        let holes = self.meeting(range.clone()).chain(std::iter::once(range.end..range.end));
        holes
            .map(|hole| std::mem::replace(&mut position, hole.end)..hole.start)
            .filter(|part| !part.is_empty())
            .collect()
    }

    /// Refuses a read that would give zeros in place of the file's bytes.
    pub fn admit(&mut self, read: Range<u64>) -> io::Result<()> {
        let is_missing = self.meeting(read).next().is_some();
        self.missed |= is_missing;
        if is_missing { Err(io::Error::other("the bytes are not in the spool")) } else { Ok(()) }
    }
}
