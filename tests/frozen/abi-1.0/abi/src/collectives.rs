//! Communication among the ranks of a job. `sconce-plugin` documents what the operations mean.

use abi_stable::{StableAbi, sabi_trait};

use crate::{Extension, Outcome, RArc, RBox, ROption, RSlice, RStr, RVec, Tensor};

#[repr(C)]
#[derive(StableAbi)]
pub struct Operation {
    /// 0 all-reduce, 1 all-gather, 2 reduce-scatter, 3 all-to-all, 4 broadcast, 5 send, 6 receive, 7 barrier.
    pub code: u32,
    /// None, the one tensor, or the input and then the output.
    pub tensors: RVec<Tensor>,
    /// Elements by rank. All-to-all has the input's, and then the output's.
    pub counts: RVec<usize>,
    /// The root, the peer, or how many counts are the input's; or, to reduce, 0 for the sum, 1 the least and 2 the greatest.
    pub argument: usize,
}

#[sabi_trait]
pub trait Work: Send {
    /// Called at most once.
    #[sabi(last_prefix_field)]
    fn wait(&self) -> Outcome<()>;
}

pub type WorkBox = Work_TO<'static, RBox<()>>;

#[sabi_trait]
pub trait Collectives: Send + Sync {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    fn backend(&self) -> RStr<'_>;
    fn bytes_sent(&self) -> u64;
    fn has_failed(&self) -> bool;
    fn run(&self, operation: Operation) -> Outcome<()>;
    fn start(&self, operation: Operation) -> Outcome<WorkBox>;
    /// The value is a [`CollectivesRef`], which a trait cannot name within itself.
    fn subgroup(&self, ranks: RSlice<'_, usize>) -> Outcome<ROption<Extension>>;
    #[sabi(last_prefix_field)]
    fn extension(&self, id: RStr<'_>) -> ROption<Extension>;
}

pub type CollectivesRef = RArc<Collectives_TO<'static, RBox<()>>>;
