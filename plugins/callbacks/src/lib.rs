//! The standard callbacks.

mod checkpoint;
mod csv_logger;
mod early_stopping;
mod monitor;
mod tensorboard;
