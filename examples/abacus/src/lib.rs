//! A made-up device whose memory the host cannot read, with a model and an optimizer of its own. It needs no libtorch.
//!
//! A real one would call its driver where this one uses [`memory`].

mod accelerator;
mod memory;
mod model;
mod optimizer;

/// Each of the three needs the other two.
const EXAMPLE: &str = "
    accelerator.name = 'abacus'
    model.name = 'abacus-linear'
    optimizer = { name = 'abacus-sgd', lr = 0.1 }";

sconce_plugin::register!(Accelerator, "abacus", accelerator::Abacus);
sconce_plugin::register!(Model, "abacus-linear", model::Linear);
sconce_plugin::register!(Optimizer, "abacus-sgd", optimizer::Sgd);
