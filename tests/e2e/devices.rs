//! The CPU's tests again, on other accelerators. `cargo xtask gpu-check` packs those that need a GPU.

/// A module of tests, each of which is another test's body on `$device`.
macro_rules! again {
    ($module:ident, $device:expr, ignored if $condition:meta, $why:literal, $($file:ident::$test:ident,)*) => {
        mod $module {$(
            #[test]
            #[cfg_attr($condition, ignore = $why)]
            fn $test() {
                crate::lab::on_device(&$device, crate::$file::$test);
            }
        )*}
    };
}

/// The packed script is itself tested with `cpu`.
fn chosen() -> String {
    std::env::var("SCONCE_TEST_DEVICE").unwrap_or("cuda-gpu".to_owned())
}

again! {
    one_gpu, super::chosen(), ignored if all(), "it needs a GPU: see `cargo xtask gpu-check`",
    training::the_example_in_the_repository_learns_and_fills_a_numbered_run_folder,
    training::the_same_seed_gives_the_same_bits_and_another_seed_does_not,
    training::two_batches_of_four_make_one_of_eight_even_when_the_last_is_short,
    training::regression_reports_and_predicts_in_the_targets_own_units,
    optimizer::decay_joins_the_gradient_in_adam_and_shrinks_the_weight_in_adamw,
    optimizer::a_late_parameter_is_untouched_until_its_first_gradient_and_then_counts_its_own_steps,
    optimizer::every_optimizer_follows_the_cpu,
    precision::every_precision_stays_near_float32_and_resumes_to_the_same_bits,
    precision::master_weights_keep_steps_that_16_bits_would_lose_with_any_optimizer,
    precision::every_graph_model_learns_in_32_and_16_bits,
    predict::there_is_one_row_for_each_input_in_its_order,
    graph_models::the_karate_club_needs_no_download,
    spawning::an_unused_parameter_is_an_error_in_the_caller_on_one_device_too,
}

again! {
    two_gpus, super::chosen(), ignored if all(), "it needs two GPUs: see `cargo xtask gpu-check`",
    spawning::early_stopping_on_the_training_accuracy_stops_every_rank,
    spawning::the_callers_weights_change_and_the_best_checkpoint_loads_and_scores,
    spawning::loaders_passed_to_fit_reach_the_ranks,
    spawning::after_five_steps_and_five_more_the_caller_holds_the_state_of_ten,
    precision::the_mlp_learns_in_16_bits_on_two_ranks,
    gpt::activation_checkpointing_changes_no_bit_with_dropout_frozen_weights_and_16_bits,
    gpt::a_trained_model_continues_prompts_without_its_text_and_draws_the_same_on_any_ranks,
}

again! {
    four_gpus, super::chosen(), ignored if all(), "it needs four GPUs: see `cargo xtask gpu-check`",
    gpt::three_ranks_follow_one,
    meshes::sizes_that_do_not_divide_placements_and_the_mlp_follow_single_too,
}

again! {
    emulated, "emulated", ignored if any(), "",
    optimizer::every_optimizer_follows_the_cpu,
    precision::every_precision_stays_near_float32_and_resumes_to_the_same_bits,
    resume::a_run_that_signals_stop_in_mid_epoch_ends_as_the_unbroken_one,
}
