//! Sums gradients over the ranks, in buckets, while the backward pass still runs.

use sconce_plugin::{
    Accelerator, Collectives, DType, Declaration, Error, Handle, Operation, Reduce, Result, Tensor, Work,
};
use sconce_torch::tch::Kind;
use sconce_torch::{IntoHandle, ToTorch};

struct Bucket {
    members: Vec<usize>,
    /// Small gradients are copied into this, as `float32`. A large one is a bucket by itself, and is summed where it lies.
    packed: Option<Tensor>,
}

/// Buckets go in one fixed order on every rank, whatever the order in which gradients come.
///
/// The last one ends with a number for each parameter, which sums to the ranks that had a gradient for it.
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
            Ok::<_, Error>(Bucket { members, packed: Some(accelerator.zeros(&[len], DType::F32)?) })
        };
        let (mut buckets, mut open, mut open_bytes) = (Vec::new(), Vec::new(), 0);
        // Backward passes mostly reach parameters in the reverse of their order.
        for (index, declared) in
            declarations.iter().enumerate().rev().filter(|(_, declared)| declared.trainable)
        {
            let bytes = declared.elements() * declared.model_dtype().size();
            if bytes >= most_bytes || declared.dtype.size() > DType::F32.size() {
                buckets.push(Bucket { members: vec![index], packed: None });
                continue;
            }
            if open_bytes + bytes > most_bytes {
                buckets.push(packed(std::mem::take(&mut open), 0)?);
                open_bytes = 0;
            }
            open.push(index);
            open_bytes += bytes;
        }
        buckets.push(packed(open, declarations.len())?);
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
        let users = self.buckets[last]
            .packed
            .clone()
            .ok_or_else(|| Error::failure("the last bucket is not packed"))?;
        let start = users.elements() - count;
        users.write::<f32>()?[start..]
            .iter_mut()
            .zip(&self.gradients)
            .for_each(|(users, own)| *users = f32::from(own.is_some()));

        let waiting = self.started.len()..=last;
        self.started.drain(..).try_for_each(Work::wait)?;
        waiting.into_iter().try_for_each(|bucket| self.fill(bucket).and_then(|sum| self.group.run(sum)))?;

        let mut sums = std::mem::replace(&mut self.gradients, vec![None; count]);
        for Bucket { members, packed } in &self.buckets {
            let Some(packed) = packed.as_ref().map(Tensor::read::<f32>).transpose()? else { continue };
            let mut rest = &*packed;
            for &member in members {
                let declared = &self.declarations[member];
                let values = rest.split_off(..declared.elements()).unwrap_or_default();
                sums[member] = Some(Tensor::from_vec(values.to_vec(), &declared.shape)?);
            }
        }
        let users = users.read::<f32>()?;
        Ok(sums.into_iter().zip(&users[start..]).map(|(sum, users)| sum.filter(|_| *users > 0.0)).collect())
    }

    /// Makes a bucket ready to be summed. A gradient that this rank lacks counts as zeros.
    fn fill(&mut self, bucket: usize) -> Result<Operation> {
        let Bucket { members, packed } = &self.buckets[bucket];
        let Some(packed) = packed else {
            let (declared, gradient) = (&self.declarations[members[0]], &mut self.gradients[members[0]]);
            let tensor = match gradient.take() {
                Some(own) => self.accelerator.to_host(&own)?,
                None => self.accelerator.zeros(&declared.shape, declared.model_dtype())?,
            };
            return Ok(Operation::AllReduce { tensor: gradient.insert(tensor).clone(), reduce: Reduce::Sum });
        };
        let mut values = packed.write::<f32>()?;
        let mut rest = &mut *values;
        for &member in members {
            let place = rest.split_off_mut(..self.declarations[member].elements()).unwrap_or_default();
            match &self.gradients[member] {
                Some(own) if own.elements() == place.len() => {
                    let own = match own.dtype()? {
                        DType::F32 => own.clone(),
                        _ => own.to_torch()?.to_kind(Kind::Float).into_handle(),
                    };
                    place.copy_from_slice(&self.accelerator.to_host(&own)?.read()?)
                }
                Some(own) => {
                    return Err(Error::failure(format!(
                        "the gradient of `{}` is {own:?}",
                        self.declarations[member].name
                    )));
                }
                None => place.fill(0.0),
            }
        }
        Ok(Operation::AllReduce { tensor: packed.clone(), reduce: Reduce::Sum })
    }
}
