//! What `trainer.precision` and its companions mean.

use sconce_plugin::options::suggest;
use sconce_plugin::{DType, Declaration, Error, Result};

use super::settings::{NumberOrName, TrainerOptions};

/// Each name, with the type that it computes in and whether the weights have that type too.
const NAMES: [(&str, Option<DType>, bool); 5] = [
    ("32-true", None, false),
    ("bf16-mixed", Some(DType::BF16), false),
    ("16-mixed", Some(DType::F16), false),
    ("bf16-true", Some(DType::BF16), true),
    ("16-true", Some(DType::F16), true),
];
const SHORT_NAMES: [(&str, &str); 3] = [("32", "32-true"), ("bf16", "bf16-mixed"), ("16", "16-mixed")];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    None,
    Static(f64),
    Dynamic,
}

#[derive(Clone, Copy, Debug)]
pub struct Precision {
    pub autocast: Option<DType>,
    /// The type of the model's weights and inputs, unless that is their own.
    pub stored: Option<DType>,
    has_masters: bool,
    pub scaling: Scaling,
}

impl Precision {
    pub fn new(options: &TrainerOptions) -> Result<Self> {
        let given = match &options.precision {
            NumberOrName::Number(bits) => bits.to_string(),
            NumberOrName::Name(name) => name.clone(),
        };
        let name = SHORT_NAMES.iter().find(|(short, _)| *short == given).map_or(&*given, |(_, name)| name);
        let Some(&(_, autocast, is_true)) = NAMES.iter().find(|(known, ..)| *known == name) else {
            return Err(Error::option("precision", format!("`{given}` is not a choice of `precision`"))
                .with_help(suggest("", &NAMES.map(|(name, ..)| name))));
        };
        if !options.master_weights && !is_true {
            return Err(Error::option(
                "master_weights",
                format!("under `{name}` the weights are float32 in any case"),
            )
            .with_help("`master_weights = false` goes with `bf16-true` and `16-true`"));
        }
        let scaling = match &options.loss_scale {
            NumberOrName::Number(scale) if (*scale as f32).is_normal() && *scale > 0.0 => {
                Scaling::Static(*scale)
            }
            NumberOrName::Name(name) if name == "auto" && autocast != Some(DType::F16) => Scaling::None,
            NumberOrName::Name(name) if name == "auto" || name == "dynamic" => Scaling::Dynamic,
            _ => {
                return Err(Error::option(
                    "loss_scale",
                    "`loss_scale` must be `auto`, `dynamic` or a number above 0",
                ));
            }
        };
        Ok(Self {
            autocast,
            stored: autocast.filter(|_| is_true),
            has_masters: options.master_weights,
            scaling,
        })
    }

    /// Narrows a model's `float32` tensors. Those of a batch norm stay, since 16 bits cannot track a slow mean.
    pub fn narrow(&self, declarations: &mut [Declaration]) {
        let Some(dtype) = self.stored else { return };
        let layer = |declared: &Declaration| {
            declared.name.rfind('.').map_or("", |dot| &declared.name[..dot]).to_owned()
        };
        let norms: Vec<_> = declarations
            .iter()
            .filter(|declared| declared.name.ends_with("running_mean"))
            .map(layer)
            .collect();
        for declared in declarations {
            if declared.dtype != DType::F32 || norms.contains(&layer(declared)) {
                continue;
            } else if self.has_masters && (declared.trainable || declared.frozen) {
                declared.working = Some(dtype);
            } else {
                declared.dtype = dtype;
            }
        }
    }
}
