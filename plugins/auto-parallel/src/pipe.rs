//! Lists of tensors, sent from one stage to another with their types and shapes.

use sconce_plugin::{Accelerator, Collectives, Error, Handle, Operation, Result, Tensor as Raw, Work};
use sconce_torch::tch::Tensor;
use sconce_torch::{IntoHandle, ToTorch};

/// The bytes of the message that describes the others.
const HEADER: usize = 1024;

/// A name, a type, a shape, and whether it needs a gradient; or nothing in that place.
type Entry = Option<(String, sconce_plugin::DType, Vec<usize>, bool)>;
pub type Named = Vec<Option<(String, Tensor)>>;

pub struct Pipe {
    pub stages: Collectives,
    pub accelerator: Handle<dyn Accelerator>,
    pub sending: Vec<Work>,
}

impl Pipe {
    /// In the background, so that two stages can send to each other.
    pub fn send<'a>(
        &mut self,
        tensors: impl IntoIterator<Item = Option<(&'a str, &'a Tensor)>>,
        to: usize,
    ) -> Result<()> {
        let (mut entries, mut bodies) = (Vec::<Entry>::new(), Vec::new());
        for named in tensors {
            let body = named.map(|(name, tensor)| {
                (name, tensor.detach().contiguous().into_handle(), tensor.requires_grad())
            });
            entries.push(
                body.as_ref()
                    .map(|(name, body, needs)| {
                        body.dtype().map(|dtype| ((*name).to_owned(), dtype, body.shape(), *needs))
                    })
                    .transpose()?,
            );
            bodies.extend(body.map(|(_, body, _)| body));
        }
        let mut header = serde_json::to_vec(&entries)?;
        if header.len() > HEADER {
            return Err(Error::failure(format!(
                "a block hands on {} tensors, more than a pipeline can carry",
                entries.len()
            )));
        }
        header.resize(HEADER, b' ');
        for tensor in [Raw::from_vec(header, &[HEADER])?].into_iter().chain(bodies) {
            self.sending.push(self.stages.start(Operation::Send { tensor, to })?);
        }
        Ok(())
    }

    pub fn receive(&self, from: usize) -> Result<Named> {
        let header = Raw::from_vec(vec![0u8; HEADER], &[HEADER])?;
        self.stages.run(Operation::Receive { tensor: header.clone(), from })?;
        let entries: Vec<Entry> = serde_json::from_slice(&header.bytes()?)?;
        let receive = |(name, dtype, shape, needs_gradient): (String, _, Vec<_>, bool)| {
            let tensor = self.accelerator.zeros(&shape, dtype)?;
            self.stages.run(Operation::Receive { tensor: tensor.clone(), from })?;
            Ok((name, tensor.to_torch()?.set_requires_grad(needs_gradient)))
        };
        entries.into_iter().map(|entry| entry.map(receive).transpose()).collect()
    }

    pub fn flush(&mut self) -> Result<()> {
        self.sending.drain(..).try_for_each(Work::wait)
    }
}
