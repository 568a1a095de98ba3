//! `cosine-schedule`, and the command that draws it.

use std::f64::consts::PI;

use crate::lab::{Lab, Output, assert_near};

const CURVE: &str = "trainer.max_epochs= trainer.max_steps=110 schedule.warmup_steps=10";

fn rates(lab: &Lab, arguments: &str) -> Vec<f64> {
    // With a libtorch that cannot be loaded, since this command must not try.
    let mut command = lab.command(&format!("schedule digits.toml --json {arguments}"));
    command.env("SCONCE_LIBTORCH", "nowhere");
    serde_json::from_value(Output::of(command).json()["lr"].clone()).unwrap()
}

#[track_caller]
fn assert_rates(found: &[f64], expected: &[f64]) {
    assert_eq!(found.len(), expected.len());
    found.iter().zip(expected).for_each(|(found, expected)| assert_near(*found, *expected, 1e-15));
}

#[test]
fn the_rate_climbs_then_falls_by_a_cosine_and_stays_at_the_floor() {
    let found = rates(&Lab::new(), &format!("{CURVE} --at 0,4,9,10,60,110,160"));
    assert_rates(&found, &[1e-4, 5e-4, 1e-3, 1e-3, 5.5e-4, 1e-4, 1e-4]);
}

#[test]
fn no_warm_up_and_nothing_but_warm_up_divide_by_no_zero() {
    let lab = Lab::new();
    assert_rates(&rates(&lab, &format!("{CURVE} schedule.warmup_steps=0 --at 0,55")), &[1e-3, 5.5e-4]);
    assert_rates(
        &rates(&lab, &format!("{CURVE} schedule.warmup_steps=110 --at 109,110,111")),
        &[1e-3, 1e-3, 1e-4],
    );
}

#[test]
fn the_curve_has_the_length_of_the_run_and_its_sum_is_what_a_run_spends() {
    let lab = Lab::new();
    let expected = |step: f64| match step {
        ..20.0 => 1e-3 * (step + 1.0) / 20.0,
        _ => 1e-4 + 0.5 * 9e-4 * (1.0 + (PI * (step - 20.0) / 60.0).cos()),
    };
    let expected: Vec<_> = (0..80).map(|step| expected(step.into())).collect();
    assert_rates(&rates(&lab, "trainer.max_epochs=2"), &expected);
    let sum = lab.run("schedule digits.toml --json trainer.max_epochs=2").json()["sum"].as_f64().unwrap();
    assert_near(sum, expected.iter().sum(), 1e-12);
    assert_eq!(lab.fit("run", "").json()["lr_sum"], sum);
    lab.logged("run", "lr")
        .iter()
        .for_each(|(step, lr)| assert_near(*lr, expected[*step as usize - 1], 1e-15));
}

#[test]
fn the_command_draws_the_curve() {
    let text = Lab::new()
        .run("schedule digits.toml --at 19")
        .succeeds()
        .prints(&["step 19", "1.000e-03", "sum of 1200 steps"])
        .stdout;
    assert!(text.lines().filter(|line| line.contains('│') && line.contains('*')).count() >= 8, "{text}");
}
