//! Turns a download into [packets](crate::codec::packet), for a receiver that has some chunks already.
//!
//! A delta would reveal its base, so bases come only from a version that the receiver may read.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::Result;
use super::reader::Task;
use super::source::{Part, Source, with_parts};
use crate::catalog::Location;
use crate::codec::packet::{Chunk, WORTH_NAMING};
use crate::cpu::contiguous;
use crate::manifest::{Bases, Output, Plan};
use crate::memory::Share;
use crate::records::Digest;
use crate::tensor::{BLOCK, Dtype, Layout};

pub struct Receiver {
    pub held: HashSet<Digest>,
    /// In the version that those chunks seem to be of.
    pub bases: Option<Arc<Bases>>,
    /// Equal only for receivers that get the same packets.
    pub identity: Digest,
    pub _share: Share,
}

/// An output of a download, and how it travels.
#[derive(Clone)]
pub(super) struct Step {
    pub output: Output,
    pub form: Form,
}

#[derive(Clone)]
pub(super) enum Form {
    /// As plain bytes, which among packets are joined with their neighbours.
    Plain,
    Known(Digest),
    /// As the links of its chain down to a base that is held, or as it stands alone.
    Stored(Vec<Location>, Option<Dtype>),
    /// From the values of its task's first part, against those of the second if there is one.
    Encoded(Option<Dtype>),
}

impl Receiver {
    /// The tasks of a range, each with its base. None is [`Form::Stored`] yet, since that depends on the locations.
    pub(super) fn tasks(
        self: &Arc<Self>,
        plan: &Arc<Plan>,
        range: Range<u64>,
    ) -> impl Iterator<Item = Task<Step>> + Send + Sync + use<> {
        let receiver = self.clone();
        let dtypes: HashMap<u32, Dtype> = plan.manifest.views().map(|view| (view.storage, view.dtype)).collect();
        let mut base: Option<(Arc<Layout>, Option<Arc<Source>>)> = None;
        with_parts(plan, plan.blocks(range)).map(move |(mut parts, output)| {
            let Output::Values { layout, elements, conversion, .. } = &output else {
                return (parts, Step { output, form: Form::Plain });
            };
            let whole_chunk = |part: &Part| part.whole_chunk().filter(|_| output.is_verbatim());
            if output.len() < WORTH_NAMING {
                return (parts, Step { output, form: Form::Plain });
            } else if let Some(hash) = whole_chunk(&parts[0]).filter(|hash| receiver.held.contains(hash)) {
                return (Vec::new(), Step { output, form: Form::Known(hash) });
            }
            base.take_if(|(of, _)| !Arc::ptr_eq(of, layout));
            let (_, source) = base.get_or_insert_with(|| (layout.clone(), receiver.base_of(layout)));
            let may_be_held = |part: &Part| whole_chunk(part).is_none_or(|hash| receiver.held.contains(&hash));
            parts.extend(source.as_ref().map(|source| source.part(elements.clone())).filter(may_be_held));
            // An uploaded file is read as bytes, whatever its storages hold.
            let dtype = match layout.dtype() {
                Dtype::U8 => dtypes.get(&layout.view(0).storage).copied(),
                dtype => Some(conversion.map_or(dtype, |conversion| conversion.to)),
            };
            (parts, Step { output, form: Form::Encoded(dtype) })
        })
    }

    fn base_of(&self, layout: &Layout) -> Option<Arc<Source>> {
        let bases = self.bases.as_ref()?;
        Some(Source::new(&bases.parent, bases.layout(layout)?))
    }

    /// Appends the packets of one output, or of some plain ones that were joined.
    fn encode(&self, bytes: &[u8], dtype: Option<Dtype>, base: Option<&[u8]>, out: &mut Vec<Bytes>) -> Result<()> {
        let mut bases = base.unwrap_or_default().chunks(BLOCK as usize);
        for plain in bytes.chunks(BLOCK as usize) {
            let hash = Digest::of(plain);
            let base = bases.next();
            let chunk = if self.held.contains(&hash) {
                Chunk::known(hash, plain.len() as u64)
            } else {
                let base = base.map(|base| (Digest::of(base), base)).filter(|(hash, _)| self.held.contains(hash));
                Chunk::encode(hash, plain, dtype, base)?
            };
            out.extend(chunk.parts());
        }
        Ok(())
    }

    /// The parts of the packets of some steps, each of which comes with the values of its parts.
    pub(super) fn pack(
        &self,
        steps: impl Iterator<Item = Result<(Step, Vec<Bytes>)>>,
        stored: &HashMap<Digest, Chunk>,
    ) -> Result<Vec<Bytes>> {
        let mut out = Vec::new();
        let mut plain = Vec::new();
        for step in steps {
            let (Step { output, form }, mut values) = step?;
            if !matches!(form, Form::Plain) {
                self.encode(&contiguous(std::mem::take(&mut plain)), None, None, &mut out)?;
            }
            match form {
                Form::Plain => plain.push(output.render(values.pop().unwrap_or_default())),
                Form::Known(hash) => out.extend(Chunk::known(hash, output.len()).parts()),
                Form::Stored(links, _) => out.extend(stored[&links[0].hash].parts()),
                Form::Encoded(dtype) => {
                    let rendered = Vec::from_iter(values.into_iter().map(|values| output.clone().render(values)));
                    self.encode(&rendered[0], dtype, rendered.get(1).map(|base| &**base), &mut out)?;
                }
            }
        }
        self.encode(&contiguous(plain), None, None, &mut out)?;
        Ok(out)
    }
}
