//! Products with a weight that a strategy has cut among ranks (Shoeybi et al., 2019).

use sconce_distributed::DistTensor;
use sconce_plugin::{Result, Sharding};
use sconce_torch::tch::Tensor;

/// A replicated `x` times a weight of `[inputs, outputs]`, of which this rank has a slice along `dim`.
///
/// Cut by columns the result is sharded, and cut by rows it is partial. The forward pass sends nothing yet.
pub fn product(x: &Tensor, weight: &Tensor, dim: usize, sharding: &Sharding) -> Result<DistTensor> {
    let weight = DistTensor::sharded_like(weight, dim, sharding)?;
    DistTensor::replicated(x, weight.mesh()).matmul(&weight)
}

/// The whole product of a weight that is cut by rows with an `x` whose last dimension is cut alike.
pub fn product_of_shards(x: &Tensor, weight: &Tensor, sharding: &Sharding) -> Result<Tensor> {
    DistTensor::sharded_like(x, x.dim() - 1, sharding)?
        .matmul(&DistTensor::sharded_like(weight, 0, sharding)?)?
        .full()
}

/// A bias is float32 under autocast, and must not widen the result.
pub fn biased(y: Tensor, bias: Option<&Tensor>) -> Tensor {
    match bias {
        Some(bias) => &y + bias.to_kind(y.kind()),
        None => y,
    }
}
