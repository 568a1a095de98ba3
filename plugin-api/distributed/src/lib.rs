//! What a strategy with several processes is built on.
//!
//! [`Processes`] starts or joins a job's ranks, watches over them, and gives their
//! [`Collectives`](sconce_plugin::Collectives). [`DataParallel`] is a whole strategy on top of that, and a
//! [`DistTensor`] is one tensor that is laid out over a [`ProcessMesh`].

mod batch_norm;
mod buckets;
mod children;
mod data_parallel;
mod group;
mod lane;
mod meeting;
mod processes;
mod reduce;
mod tensor;
mod transport;
mod watch;

pub use batch_norm::SyncBatchNorm;
pub use data_parallel::DataParallel;
pub use processes::{Backend, Caller, Processes};
pub use tensor::{DistTensor, Placement, ProcessMesh};
