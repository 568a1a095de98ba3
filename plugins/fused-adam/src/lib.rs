//! Adam and AdamW on the multi-tensor engine.

mod options;
mod rule;

use std::collections::{BTreeMap, HashMap};

use options::{Options, Settings};
use rule::Adam;
use sconce_multi_tensor::{Engine, Job, Rule};
use sconce_plugin::{
    Accelerator, Component, Context, DType, Description, Device, Error, Handle, Optimizer, Parameter, Result,
    State, Tensor, Tensors, Update,
};

const STATE_VERSION: u32 = 1;

/// PyTorch's names for the state. Only AMSGrad has the third.
const MOMENTS: [&str; 3] = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"];

struct FusedAdam {
    options: Options,
    engine: Engine,
    accelerator: Handle<dyn Accelerator>,
    slots: Vec<Slot>,
}

/// What is kept for one parameter.
struct Slot {
    name: String,
    shape: Vec<usize>,
    settings: Settings,
    steps: u64,
    /// Empty until the first gradient.
    moments: Vec<Tensor>,
}

impl Component for FusedAdam {
    type Options = Options;

    fn new(options: Options, context: &Context) -> Result<Self> {
        options.check()?;
        let accelerator = context.accelerator()?;
        Ok(Self {
            engine: Engine::new(options.simd, accelerator.clone())?,
            options,
            accelerator,
            slots: Vec::new(),
        })
    }
}

impl FusedAdam {
    fn update<const STATES: usize>(&mut self, update: &Update<'_>) -> Result<()>
    where
        Adam: Rule<STATES>,
    {
        let mut jobs = Vec::with_capacity(self.slots.len());
        for (slot, parameter) in self.slots.iter_mut().zip(update.parameters) {
            let Some(gradient) = parameter.gradient() else { continue };
            while slot.moments.len() < STATES {
                slot.moments.push(self.accelerator.zeros(&slot.shape, DType::F32)?);
            }
            slot.steps += 1;
            let rule = Adam::new(&self.options, slot.settings, update.lr, update.gradient_factor, slot.steps);
            let state = std::array::from_fn(|index| &slot.moments[index]);
            jobs.push(Job::<_, STATES> { rule, weight: parameter.value(), gradient, state });
        }
        self.engine.update(&jobs)
    }
}

impl Optimizer for FusedAdam {
    fn prepare(&mut self, parameters: &[Parameter]) -> Result<()> {
        for (index, group) in self.options.groups.iter().enumerate() {
            group
                .pattern
                .require_match(&format!("groups.{index}.match"), parameters.iter().map(Parameter::name))?;
        }
        let slot = |parameter: &Parameter| {
            let (name, value) = (parameter.name(), parameter.value());
            if value.dtype()? != DType::F32 || value.device() != Device::CPU {
                return Err(Error::input(format!(
                    "`fused-adam` updates float32 on the CPU, but `{name}` is {value:?}"
                )));
            }
            let settings = self.options.settings_for(name);
            Ok(Slot { name: name.to_owned(), shape: value.shape(), settings, steps: 0, moments: Vec::new() })
        };
        self.slots = parameters.iter().map(slot).collect::<Result<_>>()?;
        Ok(())
    }

    fn folds_gradient_factor(&self) -> bool {
        true
    }

    fn step(&mut self, update: &Update<'_>) -> Result<()> {
        if self.options.amsgrad { self.update::<3>(update) } else { self.update::<2>(update) }
    }

    fn describe(&self) -> Description {
        let rule = if self.options.adam_w_mode { "AdamW" } else { "Adam" };
        Description::new().with("rule", rule).with("simd", self.engine.simd().name())
    }

    fn state(&mut self) -> Result<Option<State>> {
        let (mut steps, mut tensors) = (BTreeMap::new(), Tensors::new());
        for slot in self.slots.iter().filter(|slot| slot.steps > 0) {
            steps.insert(&slot.name, slot.steps);
            for (moment, name) in slot.moments.iter().zip(MOMENTS) {
                tensors.push(format!("{}.{name}", slot.name), moment.clone());
            }
        }
        Ok(Some(State::new(STATE_VERSION, &steps)?.with_tensors(tensors)))
    }

    fn restore(&mut self, state: State) -> Result<()> {
        let steps: BTreeMap<String, u64> = state.value(STATE_VERSION)?;
        let saved: HashMap<_, _> = state.tensors.iter().collect();
        for slot in &mut self.slots {
            slot.steps = steps.get(&slot.name).copied().unwrap_or(0);
            slot.moments.clear();
            for from in MOMENTS.iter().map_while(|name| saved.get(&*format!("{}.{name}", slot.name))) {
                let moment = self.accelerator.zeros(&slot.shape, DType::F32)?;
                self.accelerator.copy(from, &moment)?;
                slot.moments.push(moment);
            }
        }
        Ok(())
    }
}

sconce_plugin::register!(Optimizer, "fused-adam", FusedAdam);
