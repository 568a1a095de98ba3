//! Bounds on what is read, far above real use. A file past one is refused at once.

use sconce_plugin::{Error, Result};

/// Columns of a table, and values of one example of an array.
pub const COLUMNS: usize = 1 << 20;
/// Distinct values of a categorical column, and classes of a target.
pub const CATEGORIES: usize = 100_000;
/// Bytes of one row of a text file.
pub const ROW_BYTES: u64 = 64 << 20;
/// Bytes that a compressed file may unpack to, and that a table may take in memory.
pub const BYTES: u64 = 64 << 30;
/// How many times its own size a gzipped file may unpack to, once past [`ROW_BYTES`].
pub const GZIP_RATIO: u64 = 1000;

/// Fails if `source` has `found` of `what`, and that is over `limit`.
pub(crate) fn check(source: &str, what: &str, found: u128, limit: u128) -> Result<()> {
    if found <= limit {
        return Ok(());
    }
    Err(Error::input(format!("{source} has {found} {what}, and the limit is {limit}")))
}
