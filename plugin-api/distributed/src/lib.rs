//! What a strategy with several processes is built on.
//!
//! [`Processes`] starts or joins a job's ranks, watches over them, and gives their
//! [`Collectives`](sconce_plugin::Collectives). [`DataParallel`] is a whole strategy on top of that.

mod batch_norm;
mod buckets;
mod children;
mod data_parallel;
mod group;
mod lane;
mod meeting;
mod processes;
mod reduce;
mod transport;
mod watch;

pub use data_parallel::{DataParallel, Options};
pub use processes::{Backend, Caller, Processes};
