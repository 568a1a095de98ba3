//! Sconce, tested as it is used: through the built command, real shared libraries and real processes.

mod callbacks;
mod checkpoints;
mod commands;
mod config;
mod extensions;
mod fine_tuning;
mod kernels;
mod lab;
mod launchers;
mod library;
mod logs;
mod optimizer;
mod outside;
mod parsers;
mod plugins;
mod predict;
mod rank_faults;
mod ranks;
mod resume;
mod schedule;
mod spawning;
mod table_formats;
mod tables;
mod training;
