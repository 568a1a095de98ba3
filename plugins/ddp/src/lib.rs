//! Data parallelism in which the calling process is a rank: the first, or the one that a launcher made it.

sconce_plugin::register!(Strategy, "ddp", sconce_distributed::DataParallel<false>);
