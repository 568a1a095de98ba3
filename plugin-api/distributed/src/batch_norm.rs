//! Batch norm whose statistics are those of the whole batch, over all ranks.
//!
//! Each sum is announced by its length. So a rank with an empty part need not run the model, which few could on
//! no rows: it only adds zeros to each sum that the others announce.

use sconce_plugin::{Collectives, Error, Operation, Reduce, Result, Tensor as Handle};
use sconce_torch::overrides::{BatchNorm, with_batch_norm};
use sconce_torch::tch::{self, Kind, Tensor};
use sconce_torch::{IntoHandle, record, torch_error};

/// Joins the batch norms of the ranks that have different parts of a batch.
#[derive(Clone)]
pub struct SyncBatchNorm(Collectives);

impl SyncBatchNorm {
    /// On a group of its own, since gradients are summed on `ranks` meanwhile, at times that differ by rank.
    pub fn new(ranks: &Collectives) -> Result<Self> {
        let own = ranks.subgroup(&Vec::from_iter(0..ranks.size()))?;
        own.map(Self).ok_or_else(|| Error::failure("a rank is not in its own group"))
    }

    /// Runs `work`, with every batch norm in it synchronised.
    pub fn over<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        with_batch_norm(&|arguments| self.forward(arguments), work)
    }

    /// Every rank calls it where a pass ends. One that `sat_out` takes its part in the others' sums here.
    pub fn end_pass(&self, sat_out: bool) -> Result<()> {
        while let len @ 1.. = self.announce((!sat_out).then_some(0))? {
            self.0.run(Operation::AllReduce {
                tensor: Handle::from_vec(vec![0f64; len], &[len])?,
                reduce: Reduce::Sum,
            })?;
        }
        Ok(())
    }

    /// The length of the next sum, or 0 at the end of a pass.
    fn announce(&self, own: Option<usize>) -> Result<usize> {
        let bounds =
            Handle::from_vec(own.map_or([i64::MIN; 2], |len| [len as i64, -(len as i64)]).to_vec(), &[2])?;
        self.0.run(Operation::AllReduce { tensor: bounds.clone(), reduce: Reduce::Max })?;
        match bounds.to_vec::<i64>()?[..] {
            [i64::MIN, _] => Ok(0),
            [most, least] if most == -least => Ok(most as usize),
            _ => Err(Error::failure(
                "the ranks came to different batch norms, which `trainer.sync_batchnorm` cannot join",
            )
            .with_help("the model must run the same batch norms, in the same order, on any part of a batch")),
        }
    }

    fn sum(&self, own: &[Tensor]) -> Result<Tensor> {
        let sums =
            Tensor::cat(&own.iter().map(|part| part.view([-1]).to_kind(Kind::Double)).collect::<Vec<_>>(), 0);
        // On the CPU, where a rank that sits out has its zeros.
        let (device, sums) = (sums.device(), sums.to_device(tch::Device::Cpu));
        self.announce(Some(sums.numel()))?;
        self.0
            .run(Operation::AllReduce { tensor: sums.shallow_clone().into_handle(), reduce: Reduce::Sum })?;
        Ok(sums.to_device(device))
    }

    fn forward(
        &self,
        BatchNorm { x, running_mean, running_var, weight, bias, momentum, eps, .. }: BatchNorm,
    ) -> Result<Tensor> {
        let (channels, kind) =
            (x.size()[1], if x.kind() == Kind::Double { Kind::Double } else { Kind::Float });
        let others: Vec<_> = (0..x.dim() as i64).filter(|dim| *dim != 1).collect();
        let shape: Vec<_> = (0..x.dim()).map(|dim| if dim == 1 { channels } else { 1 }).collect();
        let spread = move |values: &Tensor| {
            values.f_view(&shape[..]).map(|values| values.to_kind(kind)).map_err(torch_error)
        };

        // Squares of doubles, so that taking the mean's off them loses nothing that a float holds.
        let wide = x.detach().to_kind(Kind::Double);
        let rows = Tensor::from(x.numel() as i64 / channels.max(1)).to_device(x.device());
        let sums = self.sum(&[
            wide.sum_dim_intlist(&others, false, None),
            wide.square().sum_dim_intlist(&others, false, None),
            rows,
        ])?;
        let count = sums.double_value(&[2 * channels]);
        let mean = sums.narrow(0, 0, channels) / count.max(1.0);
        let variance = (sums.narrow(0, channels, channels) / count.max(1.0) - mean.square()).clamp_min(0.0);

        let mut y = match (running_mean, running_var) {
            // Fewer than two values have no statistics of their own.
            (Some(mean), Some(variance)) if count < 2.0 => {
                (x.to_kind(kind) - spread(&mean)?) * spread(&(variance + eps).rsqrt())?
            }
            (running_mean, running_var) => {
                let unbiased = &variance * (count / (count - 1.0).max(1.0));
                for (running, new) in [(running_mean, &mean), (running_var, &unbiased)] {
                    let Some(mut running) = running else { continue };
                    tch::no_grad(|| running.f_lerp_(&new.to_kind(running.kind()), momentum))
                        .map_err(torch_error)
                        .map(drop)?;
                }
                let scale = spread(&(variance + eps).rsqrt())?;
                let normal = (x.detach().to_kind(kind) - spread(&mean)?) * &scale;
                let (this, saved, spread) = (self.clone(), normal.detach(), spread.clone());
                record([&x], normal.copy(), move |gradient, _| {
                    let own = [gradient.shallow_clone(), gradient * &saved]
                        .map(|terms| terms.sum_dim_intlist(&others, false, Kind::Double));
                    let means = (this.sum(&own)? / count.max(1.0)).view([2, channels]);
                    Ok([Some((gradient - spread(&means.get(0))? - &saved * spread(&means.get(1))?) * &scale)])
                })?
            }
        };
        if let Some(weight) = weight {
            y = y.g_mul(&spread(&weight)?);
        }
        if let Some(bias) = bias {
            y = y.g_add(&spread(&bias)?);
        }
        Ok(y.to_kind(x.kind()))
    }
}
