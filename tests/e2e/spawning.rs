//! Several ranks from the library: the scenarios of `fixtures/program.rs`, which holds their assertions.

use crate::lab::{Lab, Output, built};

fn program(scenario: &str, strategy: &str) -> Output {
    let lab = Lab::new();
    let mut program = lab.program(built().join("examples/program"));
    program.env("SCONCE_PLUGIN_PATH", built()).args([scenario, strategy]);
    let output = Output::of(program);
    assert_eq!(lab.read("main-ran"), "once\n", "{}", output.stderr);
    output
}

#[test]
pub fn early_stopping_on_the_training_accuracy_stops_every_rank() {
    program("early-stopping", "ddp_spawn").succeeds();
}

#[test]
pub fn the_callers_weights_change_and_the_best_checkpoint_loads_and_scores() {
    program("model", "ddp-spawn").succeeds();
    program("model", "ddp").succeeds();
}

#[test]
pub fn loaders_passed_to_fit_reach_the_ranks() {
    program("loaders", "ddp-spawn").succeeds();
    program("loaders", "ddp").succeeds();
}

#[test]
pub fn an_unused_parameter_is_an_error_in_the_caller_on_one_device_too() {
    program("unused", "ddp-spawn").exits(1).says(&["`unused`", "find_unused_parameters"]);
}

#[test]
pub fn after_five_steps_and_five_more_the_caller_holds_the_state_of_ten() {
    program("twice", "ddp-spawn").succeeds();
    program("twice", "auto-parallel").succeeds();
}

#[test]
fn what_cannot_reach_a_rank_is_an_error_that_says_what_can() {
    program("own-model", "ddp-spawn").exits(1).says(&["own `model`", "builder"]);
    program("function", "ddp").exits(1).says(&["a loader's function", "from_tensors"]);
    program("unknown-builder", "ddp-spawn").exits(1).says(&["`pionts`", "`points`?"]);
    program("never-entered", "ddp").exits(1).says(&["Program::new().enter()"]);
}
