//! The standard callbacks.

mod checkpoint;
mod csv_logger;
mod monitor;
