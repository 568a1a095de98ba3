//! NVIDIA GPUs. It links no CUDA library, and loads them all at run time.

mod communicator;
mod compiler;
mod cudnn;
mod driver;
mod libraries;
mod nccl;
mod options;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use communicator::Communicator;
use driver::{Function, Gpu};
use options::{Devices, Options};
use sconce_multi_tensor::device::{Launcher, sums_of_squares};
use sconce_plugin::{
    Ability, Accelerator, Collectives, Component, Context, DType, Description, Device, Error, Kernel, Result,
    Tensor, tracing,
};
use sconce_torch::cuda::{self, Settings, Stream};
use sconce_torch::{IntoHandle, ToTorch, autocast, cpu, kind_of, tch, torch_error};

const DLPACK_CUDA: i32 = 2;
/// The first with fused attention that libtorch takes, and the first that it can run on at all.
const CUDNN_FOR_ATTENTION: u64 = 8903;
const CUDNN_FOR_CONVOLUTIONS: u64 = 8500;

struct Cuda {
    options: Options,
    folder: PathBuf,
    visible: usize,
    /// Those of this machine's ranks; none while libraries are only being fetched.
    gpus: Vec<Gpu>,
    active: Option<Active>,
}

struct Active {
    gpu: Gpu,
    context: driver::Context,
    /// The stream that batches arrive on, while the step before still runs.
    uploads: Stream,
    functions: Mutex<HashMap<(String, String), Function>>,
}

impl Component for Cuda {
    type Options = Options;
    const EXAMPLE: &str = "accelerator.deterministic = true";

    fn new(options: Options, context: &Context) -> Result<Self> {
        if context.is_fetching() {
            return Ok(Self {
                options,
                folder: libraries::locate(true)?,
                visible: 0,
                gpus: Vec::new(),
                active: None,
            });
        }
        let visible = driver::start()?;
        let gpus = options.devices.choose(visible)?.into_iter().map(Gpu::new).collect::<Result<_>>()?;
        let folder = libraries::locate(false)?;
        libraries::open(&folder, sconce_libtorch::CUDA_LIBRARY)?;
        libraries::open_nvrtc(&folder).map(|()| Self { options, folder, visible, gpus, active: None })
    }
}

impl Cuda {
    fn active(&self) -> Result<&Active> {
        self.active.as_ref().ok_or_else(|| Error::failure("the accelerator has not taken up a GPU yet"))
    }

    fn settings(&self) -> Result<Settings> {
        let cudnn = match cuda::devices_and_cudnn()? {
            Some((1.., cudnn)) => cudnn,
            Some(_) => {
                return Err(Error::failure(
                    "the driver shows a GPU, but libtorch's CUDA runtime cannot use it",
                )
                .with_help("`nvidia-smi` may say why"));
            }
            None => {
                return Err(Error::failure(
                    "libtorch was put to work before its CUDA part was loaded, and now cannot use it",
                )
                .with_help(
                    "in a program, use `cuda-gpu` before any backward pass, seeding or query for CUDA",
                ));
            }
        };
        let allowed = |is_asked: bool, option, needed| {
            is_asked && cudnn::lack(option, needed, cudnn).inspect(|why| tracing::warn!("{why}")).is_none()
        };
        let mut settings = Settings::default();
        (settings.tf32, settings.deterministic) = (self.options.tf32, self.options.deterministic);
        settings.cudnn_benchmark =
            allowed(self.options.cudnn_benchmark, "cudnn_benchmark", CUDNN_FOR_CONVOLUTIONS);
        settings.cudnn_attention =
            allowed(self.options.cudnn_attention, "cudnn_attention", CUDNN_FOR_ATTENTION);
        Ok(settings)
    }

    fn each(
        tensors: &[Tensor],
        change: impl Fn(&mut tch::Tensor) -> Result<tch::Tensor, tch::TchError>,
    ) -> Result<()> {
        tensors
            .iter()
            .try_for_each(|tensor| change(&mut tensor.to_torch()?.detach()).map(drop).map_err(torch_error))
    }
}

impl Launcher for Cuda {
    fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        self.to_device(tensor)
    }

    fn download(&self, tensor: &Tensor) -> Result<Tensor> {
        self.to_host(tensor)
    }

    fn run(&self, kernel: &Kernel<'_>, arguments: &[Tensor]) -> Result<()> {
        self.launch(kernel, arguments)
    }
}

impl Accelerator for Cuda {
    fn device_count(&self) -> usize {
        // Under a launcher, which decides the ranks, `auto` stands for whichever GPU a rank is given.
        let is_launched = matches!(sconce_plugin::launcher::Placement::from_environment(), Ok(Some(_)));
        if is_launched && matches!(self.options.devices, Devices::All(_)) { 1 } else { self.gpus.len() }
    }

    fn abilities(&self) -> Vec<Ability> {
        vec![Ability::RunsAhead, Ability::LaunchesKernels]
    }

    fn activate(&mut self, local_rank: usize, local_ranks: usize) -> Result<()> {
        let gpu = match self.gpus.get(local_rank) {
            Some(gpu) if self.gpus.len() >= local_ranks => gpu.clone(),
            // A launcher has started more ranks than `devices` names. It may show each only its own GPU.
            _ if self.visible == 1 => Gpu::new(0)?,
            _ if local_rank < self.visible => Gpu::new(local_rank)?,
            _ => return Err(options::missing(local_rank, self.visible)),
        };
        let cores =
            std::thread::available_parallelism().map_or(1, |cores| (cores.get() / local_ranks).max(1));
        tch::set_num_threads(self.options.threads.map_or(cores, |threads| threads.get().min(1024)) as i32);
        let (settings, context) = (self.settings()?, gpu.context()?);
        context.enter().and_then(|()| cuda::start(gpu.index, settings))?;
        self.active =
            Some(Active { uploads: Stream::side(gpu.index)?, gpu, context, functions: Mutex::default() });
        Ok(())
    }

    fn device(&self) -> Device {
        Device::new(DLPACK_CUDA, self.active.as_ref().map_or(0, |active| active.gpu.index))
    }

    fn seed(&self, seed: u64) -> Result<()> {
        cpu::seed(seed).and_then(|()| cuda::seed(self.active()?.gpu.index, seed))
    }

    fn autocast(&self, dtype: Option<DType>) -> Result<()> {
        let Gpu { name, architecture, .. } = &self.active()?.gpu;
        if dtype == Some(DType::BF16) && *architecture < 80 {
            return Err(Error::input(format!("{name} has no instructions for bfloat16"))
                .with_help("choose `16-mixed`"));
        }
        autocast::set(self.device(), dtype)
    }

    fn zeros(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let (shape, device) = (
            Vec::from_iter(shape.iter().map(|&side| side as i64)),
            tch::Device::Cuda(self.active()?.gpu.index as usize),
        );
        Ok(tch::Tensor::f_zeros(shape, (kind_of(dtype)?, device)).map_err(torch_error)?.into_handle())
    }

    fn to_device(&self, tensor: &Tensor) -> Result<Tensor> {
        match tensor.device() {
            own if own == self.device() => Ok(tensor.clone()),
            _ if tensor.elements() == 0 => self.zeros(&tensor.shape(), tensor.dtype()?),
            Device::CPU => {
                self.active()?.uploads.upload(&tensor.to_torch()?.detach()).map(IntoHandle::into_handle)
            }
            other => {
                Err(Error::failure(format!("this rank's GPU is not where {tensor:?} is, which is {other:?}")))
            }
        }
    }

    fn to_host(&self, tensor: &Tensor) -> Result<Tensor> {
        if tensor.device() == Device::CPU && tensor.is_contiguous() {
            return Ok(tensor.clone());
        }
        Ok(tensor
            .to_torch()?
            .detach()
            .contiguous()
            .f_to_device(tch::Device::Cpu)
            .map_err(torch_error)?
            .into_handle())
    }

    fn copy(&self, from: &Tensor, to: &Tensor) -> Result<()> {
        if from.shape() != to.shape() {
            return Err(Error::failure(format!("cannot copy {from:?} to {to:?}")));
        }
        to.to_torch()?.detach().f_copy_(&from.to_torch()?.detach()).map_err(torch_error)
    }

    fn sum_of_squares(&self, tensors: &[Tensor]) -> Result<f64> {
        let suit = |tensor: &Tensor| {
            let values = self.to_device(tensor)?.to_torch()?.detach();
            let is_readable = matches!(tensor.dtype()?, DType::F32 | DType::F16 | DType::BF16);
            Ok(if is_readable { values } else { values.to_kind(tch::Kind::Float) }.contiguous().into_handle())
        };
        Ok(sums_of_squares(self, &tensors.iter().map(suit).collect::<Result<Vec<_>>>()?)?.iter().sum())
    }

    fn scale(&self, tensors: &[Tensor], factor: f64) -> Result<()> {
        Self::each(tensors, |tensor| tensor.f_mul_scalar_(factor))
    }

    fn clamp(&self, tensors: &[Tensor], limit: f64) -> Result<()> {
        Self::each(tensors, |tensor| tensor.f_clamp_(-limit, limit))
    }

    /// On libtorch's current stream, so it is in order with every operator, and with the allocator's reuse of memory.
    fn launch(&self, kernel: &Kernel<'_>, arguments: &[Tensor]) -> Result<()> {
        let Active { gpu, context, functions, .. } = self.active()?;
        if let Some(stray) = arguments.iter().find(|tensor| tensor.device() != self.device()) {
            return Err(Error::failure(format!(
                "an argument of the kernel `{}` is {stray:?}, and not on the GPU",
                kernel.entry
            )));
        }
        let function = match functions
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry((kernel.source.to_owned(), kernel.entry.to_owned()))
        {
            std::collections::hash_map::Entry::Occupied(known) => *known.get(),
            std::collections::hash_map::Entry::Vacant(place) => {
                let cache = sconce_libtorch::home().unwrap_or_else(std::env::temp_dir).join("cache/kernels");
                *place.insert(
                    context
                        .load(&compiler::cached(&cache, kernel.source, gpu.architecture)?, kernel.entry)?,
                )
            }
        };
        context.launch(
            function,
            kernel,
            arguments.iter().map(Tensor::address).collect(),
            Stream::current(gpu.index)?.handle(),
        )
    }

    fn connect(&self, ranks: Collectives, timeout: Duration) -> Result<Option<Collectives>> {
        let Active { gpu, context, .. } = self.active()?;
        Ok(Some(Collectives::new(Communicator::new(
            nccl::Nccl::load(&self.folder)?,
            *context,
            gpu.index,
            ranks,
            timeout,
        )?)))
    }

    fn memory(&self) -> Option<u64> {
        self.gpus.iter().chain(self.active.as_ref().map(|active| &active.gpu)).map(|gpu| gpu.memory).min()
    }

    fn peak_memory(&self) -> Option<u64> {
        cuda::peak_memory(self.active.as_ref()?.gpu.index).ok()
    }

    fn advise(&self, failure: &str) -> Option<String> {
        let advice = "lower `data.batch_size` and raise `trainer.accumulate_grad_batches` to match, set `trainer.precision = \"bf16-mixed\"`, \
                      turn on activation checkpointing, or choose the `auto-parallel` strategy with more devices";
        (failure.contains("out of memory") || failure.contains("CUDA_ERROR_OUT_OF_MEMORY"))
            .then(|| advice.to_owned())
    }

    fn threads(&self) -> usize {
        tch::get_num_threads() as usize
    }

    fn parallel_for(&self, count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        cpu::parallel_for(count, task)
    }

    fn describe(&self) -> Description {
        let line = |gpu: &Gpu| {
            format!("{}: {}, {:.0} GB, sm_{}", gpu.index, gpu.name, gpu.memory as f64 / 1e9, gpu.architecture)
        };
        Description::new()
            .with("devices", Vec::from_iter(self.gpus.iter().map(line)))
            .with("libraries", self.folder.display().to_string())
    }
}

sconce_plugin::register!(Accelerator, "cuda-gpu", Cuda, aliases = "gpu,cuda");
