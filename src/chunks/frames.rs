//! Cuts a download into frames of about one chunk: the unit that is made, counted, shared and sent.

use std::collections::HashSet;
use std::iter::Peekable;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::Result;
use super::packing::{Form, Receiver, Step};
use super::passing::prefer_stored;
use super::reader::{BATCH_BYTES, Decoded, Reader, Task};
use super::source::tasks_of;
use crate::cpu::Buffer;
use crate::manifest::{Output, Plan};
use crate::records::Digest;
use crate::tensor::BLOCK;

/// An output this large is a frame by itself. Smaller ones are joined.
const ALONE: u64 = BLOCK / 2;
const MOST_OUTPUTS: usize = 1024;
/// The memory of a task itself.
const TASK_BYTES: u64 = 512;

/// How to make a frame.
#[derive(Clone)]
pub struct FramePlan {
    /// Equal only for equal bytes.
    pub key: Digest,
    len: u64,
    /// The memory that making it takes.
    pub cost: u64,
    tasks: Vec<Task<Step>>,
    receiver: Option<Arc<Receiver>>,
}

type Tasks = Box<dyn Iterator<Item = Task<Step>> + Send + Sync>;

/// The tasks of a range: of its packets if they have a receiver, and otherwise of its plain bytes.
pub fn steps_of(plan: &Arc<Plan>, range: Range<u64>, receiver: Option<&Arc<Receiver>>) -> Tasks {
    match receiver {
        Some(receiver) => Box::new(receiver.tasks(plan, range)),
        None => Box::new(tasks_of(plan, range).map(|(parts, output)| (parts, Step { output, form: Form::Plain }))),
    }
}

pub struct Frames {
    tasks: Peekable<Tasks>,
    reader: Arc<Reader>,
    receiver: Option<Arc<Receiver>>,
    etag: Digest,
    position: u64,
    is_first: bool,
}

impl Frames {
    pub fn new(plan: &Arc<Plan>, range: Range<u64>, reader: Arc<Reader>, receiver: Option<Arc<Receiver>>) -> Self {
        let position = range.start;
        let located = reader.clone();
        let steps = steps_of(plan, range, receiver.as_ref());
        let tasks: Tasks = Box::new(steps.map(move |task| prefer_stored(task, |hash| located.location(hash))));
        Self { tasks: tasks.peekable(), reader, receiver, etag: plan.etag, position, is_first: true }
    }
}

impl Iterator for Frames {
    type Item = FramePlan;

    fn next(&mut self) -> Option<FramePlan> {
        // The first frame is made before the status is sent, so it reaches past a header into the values.
        let takes_any = std::mem::take(&mut self.is_first);
        let mut tasks = Vec::new();
        let mut len = 0;
        let mut chunks = HashSet::new();
        let mut reading = 0;
        // Tiny parts of many chunks fill a frame as well.
        while len < ALONE && reading < 2 * BATCH_BYTES && tasks.len() < MOST_OUTPUTS {
            let fits = |(_, step): &Task<Step>| takes_any || tasks.is_empty() || step.output.len() < ALONE;
            let Some(task) = self.tasks.next_if(fits) else { break };
            len += task.1.output.len();
            reading += TASK_BYTES + self.reader.cost(&task.0, &mut chunks);
            tasks.push(task);
        }
        let range = self.position..self.position + len;
        self.position = range.end;
        let key = match &tasks[..] {
            [] => return None,
            _ if let Some(receiver) = &self.receiver => Digest::of_json(&(self.etag, range, receiver.identity)),
            // Other formats and versions that have the same chunk share this frame.
            [(parts, Step { output: Output::Values { layout, conversion, trim, .. }, .. })]
                if let Some(chunks) = parts[0].chunks() =>
            {
                Digest::of_json(&(chunks, conversion.map(|conversion| (layout.dtype(), conversion)), trim))
            }
            _ => Digest::of_json(&(self.etag, range)),
        };
        Some(FramePlan { key, len, cost: reading + FramePlan::footprint(len), tasks, receiver: self.receiver.clone() })
    }
}

impl FramePlan {
    /// What it counts for in a window, so that small frames, and those of many tasks, do not add up without end.
    pub fn weight(&self) -> u64 {
        self.len.max(BLOCK / 4).max(4 * TASK_BYTES * self.tasks.len() as u64)
    }

    /// The memory that a frame of this length takes: from half a chunk on, it lies in a buffer for a whole one.
    pub fn footprint(len: u64) -> u64 {
        if len < ALONE { len } else { len.max(BLOCK) }
    }

    /// Makes some frames in one batch.
    pub async fn make(reader: &Arc<Reader>, plans: Vec<Self>) -> Result<Vec<Bytes>> {
        let counts: Vec<usize> = plans.iter().map(|plan| plan.tasks.len()).collect();
        let cost = plans.iter().map(|plan| plan.cost).sum();
        let receiver = plans.first().and_then(|plan| plan.receiver.clone());
        let tasks = Vec::from_iter(plans.into_iter().flat_map(|plan| plan.tasks));
        let stored = reader.store.stored_packets(&tasks).await?;
        let render = move |batch: Decoded<Step>| {
            let plain = |(step, mut values): (Step, Vec<Bytes>)| step.output.render(values.pop().unwrap_or_default());
            let frame = |count: &usize| match &receiver {
                Some(receiver) => receiver.pack(batch.take(*count), &stored).map(joined),
                None => batch.take(*count).map(|task| task.map(plain)).collect::<Result<_>>().map(joined),
            };
            counts.iter().map(frame).collect()
        };
        reader.batch(tasks, cost, render).await
    }
}

/// Small pieces are copied, so that a frame never keeps much more than its own bytes alive.
fn joined(mut pieces: Vec<Bytes>) -> Bytes {
    match &pieces[..] {
        [only] if only.len() as u64 >= ALONE => pieces.remove(0),
        _ => Buffer::joined(&pieces).into(),
    }
}
