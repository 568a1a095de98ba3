//! Accelerators: devices, their memory and their threads.

use sconce_abi::{self as abi, Outcome, ROption, RSlice};

use crate::boundary::{Exported, borrow_task, lend_task, raw_slice, receive, wrap, wrap_slice};
use crate::{DType, Device, Error, Handle, Result, Tensor};

/// Owns a kind of device. Each process uses one device of it.
pub trait Accelerator: Send + Sync + 'static {
    /// The devices that the config asks for on this machine.
    fn device_count(&self) -> usize;

    /// Takes up the device of one of this machine's ranks. Called before any tensor is made.
    fn activate(&mut self, local_rank: usize, local_ranks: usize) -> Result<()>;

    /// This rank's device.
    fn device(&self) -> Device;

    /// Seeds the device's random numbers. Called before each micro-batch, so keep it cheap.
    fn seed(&self, seed: u64) -> Result<()>;

    /// Has this thread's matrix products and convolutions run in `dtype` from now on; with none, as they are.
    fn autocast(&self, dtype: Option<DType>) -> Result<()> {
        dtype.map_or(Ok(()), |dtype| Err(Error::input(format!("the accelerator cannot compute in {dtype}"))))
    }

    /// Allocates zeros on the device.
    fn zeros(&self, shape: &[usize], dtype: DType) -> Result<Tensor>;

    /// The tensor on the device: itself, if it is already there.
    fn to_device(&self, tensor: &Tensor) -> Result<Tensor>;

    /// The tensor, contiguous and on the CPU: itself, if it already is.
    fn to_host(&self, tensor: &Tensor) -> Result<Tensor>;

    /// Overwrites `to` with `from`, of the same shape and any type, outside autograd. Either may be on the CPU.
    fn copy(&self, from: &Tensor, to: &Tensor) -> Result<()>;

    /// The sum of the squares of all elements. It must not depend on the number of threads.
    fn sum_of_squares(&self, tensors: &[Tensor]) -> Result<f64>;

    /// Multiplies all elements in place.
    fn scale(&self, tensors: &[Tensor], factor: f64) -> Result<()>;

    /// Keeps all elements within plus and minus `limit`, in place.
    fn clamp(&self, tensors: &[Tensor], limit: f64) -> Result<()>;

    /// The bytes of memory that one rank may count on, if that is known.
    fn memory(&self) -> Option<u64> {
        None
    }

    /// The CPU threads behind [`parallel_for`](Self::parallel_for).
    fn threads(&self) -> usize {
        1
    }

    /// Calls `task` once for each of `0..count`, on the process's one thread pool.
    fn parallel_for(&self, count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        (0..count).for_each(task);
        Ok(())
    }

    lifecycle_methods!();
}

kind!(Accelerator, "accelerator", Accelerator_TO, RwLock);

impl abi::Accelerator for Exported<dyn Accelerator> {
    fn device_count(&self) -> Outcome<usize> {
        self.read("device_count", |this| Ok(this.device_count()))
    }

    fn activate(&self, local_rank: usize, local_ranks: usize) -> Outcome<()> {
        self.write("activate", |this| this.activate(local_rank, local_ranks))
    }

    fn device(&self) -> Outcome<abi::DlDevice> {
        self.read("device", |this| Ok(this.device().0))
    }

    fn seed(&self, seed: u64) -> Outcome<()> {
        self.read("seed", |this| this.seed(seed))
    }

    fn autocast(&self, dtype: ROption<abi::DlDataType>) -> Outcome<()> {
        self.read("autocast", |this| this.autocast(dtype.into_option().map(DType::from_dlpack).transpose()?))
    }

    fn zeros(&self, shape: RSlice<'_, usize>, dtype: abi::DlDataType) -> Outcome<abi::Tensor> {
        self.read("zeros", |this| Ok(this.zeros(&shape, DType::from_dlpack(dtype)?)?.0))
    }

    fn to_device(&self, tensor: &abi::Tensor) -> Outcome<abi::Tensor> {
        self.read("to_device", |this| Ok(this.to_device(wrap(tensor))?.0))
    }

    fn to_host(&self, tensor: &abi::Tensor) -> Outcome<abi::Tensor> {
        self.read("to_host", |this| Ok(this.to_host(wrap(tensor))?.0))
    }

    fn copy(&self, from: &abi::Tensor, to: &abi::Tensor) -> Outcome<()> {
        self.read("copy", |this| this.copy(wrap(from), wrap(to)))
    }

    fn sum_of_squares(&self, tensors: RSlice<'_, abi::Tensor>) -> Outcome<f64> {
        self.read("sum_of_squares", |this| this.sum_of_squares(wrap_slice(tensors)))
    }

    fn scale(&self, tensors: RSlice<'_, abi::Tensor>, factor: f64) -> Outcome<()> {
        self.read("scale", |this| this.scale(wrap_slice(tensors), factor))
    }

    fn clamp(&self, tensors: RSlice<'_, abi::Tensor>, limit: f64) -> Outcome<()> {
        self.read("clamp", |this| this.clamp(wrap_slice(tensors), limit))
    }

    fn memory(&self) -> Outcome<ROption<u64>> {
        self.read("memory", |this| Ok(this.memory().into()))
    }

    fn threads(&self) -> Outcome<usize> {
        self.read("threads", |this| Ok(this.threads()))
    }

    fn parallel_for(&self, count: usize, task: abi::Task) -> Outcome<()> {
        self.read("parallel_for", |this| this.parallel_for(count, &borrow_task(task)))
    }
}

/// The methods of [`Accelerator`].
#[allow(missing_docs)]
impl Handle<dyn Accelerator> {
    pub fn device_count(&self) -> Result<usize> {
        receive(self.interface.device_count())
    }

    pub fn activate(&self, local_rank: usize, local_ranks: usize) -> Result<()> {
        receive(self.interface.activate(local_rank, local_ranks))
    }

    pub fn device(&self) -> Result<Device> {
        receive(self.interface.device()).map(Device)
    }

    pub fn seed(&self, seed: u64) -> Result<()> {
        receive(self.interface.seed(seed))
    }

    pub fn autocast(&self, dtype: Option<DType>) -> Result<()> {
        receive(self.interface.autocast(dtype.map(DType::to_dlpack).into()))
    }

    /// Runs `work` under [`autocast`](Accelerator::autocast), if there is a `dtype`.
    pub fn in_precision<T>(&self, dtype: Option<DType>, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if dtype.is_none() {
            return work();
        }
        self.autocast(dtype)?;
        let result = work();
        self.autocast(None).and(result)
    }

    pub fn zeros(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        receive(self.interface.zeros(shape.into(), dtype.to_dlpack())).map(Tensor)
    }

    pub fn to_device(&self, tensor: &Tensor) -> Result<Tensor> {
        receive(self.interface.to_device(&tensor.0)).map(Tensor)
    }

    pub fn to_host(&self, tensor: &Tensor) -> Result<Tensor> {
        receive(self.interface.to_host(&tensor.0)).map(Tensor)
    }

    pub fn copy(&self, from: &Tensor, to: &Tensor) -> Result<()> {
        receive(self.interface.copy(&from.0, &to.0))
    }

    pub fn sum_of_squares(&self, tensors: &[Tensor]) -> Result<f64> {
        receive(self.interface.sum_of_squares(raw_slice(tensors)))
    }

    pub fn scale(&self, tensors: &[Tensor], factor: f64) -> Result<()> {
        receive(self.interface.scale(raw_slice(tensors), factor))
    }

    pub fn clamp(&self, tensors: &[Tensor], limit: f64) -> Result<()> {
        receive(self.interface.clamp(raw_slice(tensors), limit))
    }

    pub fn memory(&self) -> Result<Option<u64>> {
        receive(self.interface.memory()).map(ROption::into_option)
    }

    pub fn threads(&self) -> Result<usize> {
        receive(self.interface.threads())
    }

    pub fn parallel_for(&self, count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        lend_task(task, |task| receive(self.interface.parallel_for(count, task)))
    }
}
