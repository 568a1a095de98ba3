//! Gloo, over TCP.

use sconce_plugin::{DType, Error, Reduce};
use sconce_torch::c10d::Gloo;

use super::{Break, Transport};

/// Gloo's errors are all of one kind, and name an address where they name anything.
fn silence(error: Error) -> Break {
    Break::Silence(error.message().lines().next().unwrap_or_default().to_owned())
}

impl Transport for Gloo {
    fn exchange(&self, sends: &[&[u8]], output: &mut [u8], sizes: &[usize]) -> Result<(), Break> {
        let input_sizes: Vec<_> = sends.iter().map(|part| part.len() as i64).collect();
        let output_sizes: Vec<_> = sizes.iter().map(|&size| size as i64).collect();
        self.all_to_all(&sends.concat(), &input_sizes, output, &output_sizes).map_err(silence)
    }

    fn all_reduce(&self, bytes: &mut [u8], dtype: DType, reduce: Reduce) -> Result<(), Break> {
        Gloo::all_reduce(self, bytes, dtype, reduce).map_err(silence)
    }

    fn send(&self, bytes: &[u8], to: usize) -> Result<(), Break> {
        Gloo::send(self, bytes, to).map_err(silence)
    }

    fn receive(&self, bytes: &mut [u8], from: usize) -> Result<(), Break> {
        Gloo::receive(self, bytes, from).map_err(silence)
    }
}
