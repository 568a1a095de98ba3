//! Sums gradients over the ranks, in buckets, while the backward pass still runs.

use sconce_plugin::{
    Accelerator, Collectives, DType, Declaration, Device, Error, Handle, Operation, Reduce, Result, Tensor,
    Work,
};
use sconce_torch::tch;
use sconce_torch::{IntoHandle, ToTorch};

struct Bucket {
    members: Vec<usize>,
    /// Small gradients are copied into this, as `float32`. A large one is a bucket by itself, and is summed where it lies.
    packed: Option<Tensor>,
    /// Where each member lies in that.
    places: Vec<(tch::Tensor, Tensor)>,
}

/// Buckets go in one fixed order on every rank, whatever the order in which gradients come.
///
/// A number for each parameter sums to the ranks that had a gradient for it. On the CPU those end the last bucket. For a
/// device they go apart, so that reading them waits for nothing.
pub struct Buckets {
    group: Collectives,
    accelerator: Handle<dyn Accelerator>,
    declarations: Vec<Declaration>,
    buckets: Vec<Bucket>,
    /// This step's gradient of each parameter so far, and the buckets that are on their way.
    gradients: Vec<Option<Tensor>>,
    started: Vec<Work>,
    failure: Option<Error>,
}

impl Buckets {
    pub fn new(
        group: Collectives,
        accelerator: Handle<dyn Accelerator>,
        declarations: &[Declaration],
        most_bytes: usize,
    ) -> Result<Self> {
        let packed = |members: Vec<usize>, extra: usize| {
            let len = members.iter().map(|&member| declarations[member].elements()).sum::<usize>() + extra;
            let (packed, mut end) = (accelerator.zeros(&[len], DType::F32)?, 0);
            let place = |&member: &usize| {
                let (shape, len) = (
                    Vec::from_iter(declarations[member].shape.iter().map(|side| *side as i64)),
                    declarations[member].elements() as i64,
                );
                end += len;
                let view = packed.to_torch()?.narrow(0, end - len, len).view(&shape[..]);
                Ok((view.shallow_clone(), view.into_handle()))
            };
            Ok::<_, Error>(Bucket {
                places: members.iter().map(place).collect::<Result<_>>()?,
                members,
                packed: Some(packed),
            })
        };
        let (mut buckets, mut open, mut open_bytes) = (Vec::new(), Vec::new(), 0);
        // Backward passes mostly reach parameters in the reverse of their order.
        for (index, declared) in
            declarations.iter().enumerate().rev().filter(|(_, declared)| declared.trainable)
        {
            let bytes = declared.elements() * declared.model_dtype().size();
            if bytes >= most_bytes || declared.dtype.size() > DType::F32.size() {
                buckets.push(Bucket { members: vec![index], packed: None, places: Vec::new() });
                continue;
            }
            if open_bytes + bytes > most_bytes {
                buckets.push(packed(std::mem::take(&mut open), 0)?);
                open_bytes = 0;
            }
            open.push(index);
            open_bytes += bytes;
        }
        buckets
            .push(packed(open, if accelerator.device()? == Device::CPU { declarations.len() } else { 0 })?);
        let (declarations, gradients) = (declarations.to_vec(), vec![None; declarations.len()]);
        Ok(Self { group, accelerator, declarations, buckets, gradients, started: Vec::new(), failure: None })
    }

    pub fn len(&self) -> usize {
        self.buckets.len()
    }

    /// Takes a gradient that is final, and starts each bucket that is then complete and whose turn it is.
    pub fn offer(&mut self, parameter: usize, gradient: Tensor) {
        self.gradients[parameter] = Some(gradient);
        while self.failure.is_none()
            && self.started.len() + 1 < self.buckets.len()
            && self.buckets[self.started.len()].members.iter().all(|&member| self.gradients[member].is_some())
        {
            match self.fill(self.started.len()).and_then(|sum| self.group.start(sum)) {
                Ok(work) => self.started.push(work),
                Err(error) => self.failure = Some(error),
            }
        }
    }

    /// Given all this rank's gradients, returns their sums; none where no rank had one.
    pub fn finish(&mut self, own: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> {
        self.failure.take().map_or(Ok(()), Err)?;
        let (count, last) = (self.declarations.len(), self.buckets.len() - 1);
        if own.len() != count {
            return Err(Error::failure(format!(
                "the model gave {} gradients for {count} parameters",
                own.len()
            )));
        }
        self.gradients.iter_mut().zip(own).for_each(|(known, own)| *known = known.take().or(own));
        let within = self.buckets[last].packed.clone().filter(|packed| packed.device() == Device::CPU);
        let users = within.clone().map_or_else(|| Tensor::from_vec(vec![0f32; count], &[count]), Ok)?;
        let start = users.elements() - count;
        users.write::<f32>()?[start..]
            .iter_mut()
            .zip(&self.gradients)
            .for_each(|(users, own)| *users = f32::from(own.is_some()));

        let waiting = self.started.len()..=last;
        self.started.drain(..).try_for_each(Work::wait)?;
        waiting.into_iter().try_for_each(|bucket| self.fill(bucket).and_then(|sum| self.group.run(sum)))?;

        if within.is_none() {
            self.group.run(Operation::AllReduce { tensor: users.clone(), reduce: Reduce::Sum })?;
        }

        let mut sums = std::mem::replace(&mut self.gradients, vec![None; count]);
        for Bucket { members, places, .. } in &self.buckets {
            members.iter().zip(places).for_each(|(member, (_, place))| sums[*member] = Some(place.clone()));
        }
        let users = users.read::<f32>()?;
        Ok(sums.into_iter().zip(&users[start..]).map(|(sum, users)| sum.filter(|_| *users > 0.0)).collect())
    }

    /// Makes a bucket ready to be summed. A gradient that this rank lacks counts as zeros.
    fn fill(&mut self, bucket: usize) -> Result<Operation> {
        let Bucket { members, packed, places } = &mut self.buckets[bucket];
        let Some(packed) = packed else {
            let (declared, gradient) = (&self.declarations[members[0]], &mut self.gradients[members[0]]);
            let tensor = match gradient.take() {
                Some(own) => own.to_torch()?.contiguous().into_handle(),
                None => self.accelerator.zeros(&declared.shape, declared.model_dtype())?,
            };
            return Ok(Operation::AllReduce { tensor: gradient.insert(tensor).clone(), reduce: Reduce::Sum });
        };
        for (&member, (place, _)) in members.iter().zip(places) {
            match &self.gradients[member] {
                Some(own) if own.shape() == self.declarations[member].shape => {
                    place.copy_(&own.to_torch()?.detach())
                }
                Some(own) => {
                    return Err(Error::failure(format!(
                        "the gradient of `{}` is {own:?}",
                        self.declarations[member].name
                    )));
                }
                None => _ = place.zero_(),
            }
        }
        Ok(Operation::AllReduce { tensor: packed.clone(), reduce: Reduce::Sum })
    }
}
