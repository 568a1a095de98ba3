//! The options of `fused-adam`, and the settings that they give each parameter.

use schemars::JsonSchema;
use sconce_multi_tensor::Simd;
use sconce_plugin::Result;
use sconce_plugin::options::{Pattern, require};
use serde::{Deserialize, Serialize};

/// Adam and AdamW, in one pass over memory for all parameters.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Options {
    /// The learning rate, or its peak under a schedule.
    pub lr: f64,
    /// The decay rates of the running means of the gradient and of its square.
    betas: [f64; 2],
    /// Added to the denominator.
    eps: f64,
    /// The weight decay.
    weight_decay: f64,
    /// Decay the weights directly (AdamW). If false, add the decay to the gradient (Adam with L2).
    pub adam_w_mode: bool,
    /// Correct the running means for having started at zero.
    pub bias_correction: bool,
    /// Divide by the largest mean square so far (AMSGrad).
    pub amsgrad: bool,
    /// Other settings for some parameters. The first group that matches a name holds.
    pub groups: Vec<Group>,
    /// The vector instructions. All give the same result.
    pub simd: Simd,
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Group {
    /// A pattern over parameter names, such as `*.bias`.
    #[serde(rename = "match")]
    pub pattern: Pattern,
    /// The group's peak rate. A schedule scales it as it does `optimizer.lr`.
    lr: Option<f64>,
    /// The group's `betas`.
    betas: Option<[f64; 2]>,
    /// The group's `eps`.
    eps: Option<f64>,
    /// The group's `weight_decay`.
    weight_decay: Option<f64>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            lr: 1e-3,
            betas: [0.9, 0.999],
            eps: 1e-8,
            weight_decay: 0.0,
            adam_w_mode: true,
            bias_correction: true,
            amsgrad: false,
            groups: Vec::new(),
            simd: Simd::Auto,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Settings {
    /// The parameter's rate over the step's.
    pub lr_ratio: f64,
    pub betas: [f64; 2],
    pub eps: f64,
    pub weight_decay: f64,
}

impl Options {
    pub fn check_ranges(&self) -> Result<()> {
        let groups =
            self.groups.iter().enumerate().map(|(index, group)| (format!("groups.{index}."), Some(group)));
        for (prefix, group) in [(String::new(), None)].into_iter().chain(groups) {
            let Settings { betas, eps, weight_decay, .. } = self.settings(group);
            let lr = group.and_then(|group| group.lr).unwrap_or(self.lr);
            for (key, value) in [("lr", lr), ("eps", eps), ("weight_decay", weight_decay)] {
                require(value >= 0.0, &format!("{prefix}{key}"), "0 or more", value)?;
            }
            let in_range = betas.iter().all(|beta| (0.0..1.0).contains(beta));
            require(in_range, &format!("{prefix}betas"), "at least 0 and below 1", betas)?;
            require(self.lr > 0.0 || lr == 0.0, "lr", "above 0 when a group has a rate of its own", self.lr)?;
        }
        Ok(())
    }

    pub fn settings_of(&self, group: Option<usize>) -> Settings {
        self.settings(group.map(|index| &self.groups[index]))
    }

    fn settings(&self, group: Option<&Group>) -> Settings {
        Settings {
            lr_ratio: group
                .and_then(|group| group.lr)
                .filter(|_| self.lr > 0.0)
                .map_or(1.0, |lr| lr / self.lr),
            betas: group.and_then(|group| group.betas).unwrap_or(self.betas),
            eps: group.and_then(|group| group.eps).unwrap_or(self.eps),
            weight_decay: group.and_then(|group| group.weight_decay).unwrap_or(self.weight_decay),
        }
    }
}
