use sconce_plugin::{Callback, Component, Context, Event, Hook, Request, Result};

/// Stops the run once a metric is high enough.
#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct Goal {
    /// The metric, such as `val_acc`.
    monitor: String,
    /// The value that is enough.
    at_least: f64,
}

impl Component for Goal {
    type Options = Self;
    const EXAMPLE: &str = "callbacks = [{ monitor = 'val_acc', at_least = 0.95 }]";

    fn new(options: Self, _: &Context) -> Result<Self> {
        Ok(options)
    }
}

impl Goal {
    fn judge(&self, value: f64) -> Option<Request> {
        (value >= self.at_least).then(|| Request::Stop(format!("{} has reached {value:.4}", self.monitor)))
    }
}

impl Callback for Goal {
    fn react(&mut self, event: &Event<'_>) -> Result<Vec<Request>> {
        match event.hook {
            Hook::ValidationEnd => Ok(Vec::from_iter(self.judge(event.monitored(&self.monitor)?))),
            _ => Ok(Vec::new()),
        }
    }
}

sconce_plugin::register!(Callback, "NAME", Goal);

#[test]
fn it_stops_only_at_the_goal() {
    let goal = Goal { monitor: "val_acc".to_owned(), at_least: 0.9 };
    assert!(goal.judge(0.8).is_none() && goal.judge(0.9).is_some());
}
