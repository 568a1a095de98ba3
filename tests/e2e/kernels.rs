//! Each fast kernel against its plain twin.

use proptest::prelude::*;
use sconce_layers::{Activation, Head, Linear};
use sconce_multi_tensor::plan::{CHUNK, chunks, shares};
use sconce_multi_tensor::{Engine, Job, Rule, Simd};
use sconce_plugin::random::Random;
use sconce_plugin::{Batch, Task, Tensor};
use sconce_torch::{IntoHandle, ToTorch, tch};

use crate::lab::properties;

#[derive(Clone, Copy)]
struct Momentum(f32);

impl Rule<1> for Momentum {
    #[inline(always)]
    fn apply(&self, weight: &mut f32, gradient: f32, [velocity]: &mut [f32; 1]) {
        *velocity = *velocity * self.0 + gradient;
        *weight -= *velocity / (velocity.abs().sqrt() + 1.0);
    }
}

fn engine(simd: Simd, threads: usize) -> Engine {
    let parallel_for = |count, task: &(dyn Fn(usize) + Sync)| {
        std::thread::scope(|scope| (0..count).for_each(|index| _ = scope.spawn(move || task(index))));
        Ok(())
    };
    Engine::on_pool(simd, move || Ok(threads), parallel_for).unwrap()
}

fn lengths() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(prop_oneof![0..70usize, CHUNK - 2..CHUNK + 2, 0..6 * CHUNK], 0..6)
}

fn draw(random: &mut Random, lengths: &[usize]) -> Vec<Vec<f32>> {
    lengths.iter().map(|&len| (0..len).map(|_| random.uniform() as f32 - 0.5).collect()).collect()
}

fn tensors(values: &[Vec<f32>]) -> Vec<Tensor> {
    values.iter().map(|values| Tensor::from_vec(values.clone(), &[values.len()]).unwrap()).collect()
}

proptest! {
    #![proptest_config(properties(32))]

    #[test]
    fn an_update_gives_the_bits_of_a_plain_loop(lengths in lengths(), threads in 1..5usize, seed: u64) {
        let mut random = Random::new(seed);
        let [weights, gradients, state] = [(); 3].map(|()| draw(&mut random, &lengths));
        let mut expected = weights.clone();
        for (index, weights) in expected.iter_mut().enumerate() {
            for (at, weight) in weights.iter_mut().enumerate() {
                Momentum(index as f32).apply(weight, gradients[index][at], &mut [state[index][at]]);
            }
        }
        for simd in Simd::available() {
            let [weights, gradients, state] = [&weights, &gradients, &state].map(|values| tensors(values));
            let job = |at: usize| Job { rule: Momentum(at as f32), weight: &weights[at], gradient: &gradients[at], working: None, state: [&state[at]] };
            engine(simd, threads).update(&(0..lengths.len()).map(job).collect::<Vec<_>>()).unwrap();
            prop_assert!(weights.iter().map(|weight| weight.to_vec::<f32>().unwrap()).eq(expected.clone()));
        }
    }

    #[test]
    fn a_sum_of_squares_is_the_same_on_any_path_and_any_number_of_threads(lengths in lengths(), seed: u64) {
        let values = draw(&mut Random::new(seed), &lengths);
        let expected: f64 = values.iter().flatten().map(|&value| f64::from(value).powi(2)).sum();
        let first = engine(Simd::Auto, 1).sums_of_squares(&tensors(&values)).unwrap();
        prop_assert!((first.iter().sum::<f64>() - expected).abs() <= 1e-5 * expected);
        for simd in Simd::available() {
            prop_assert_eq!(&engine(simd, 3).sums_of_squares(&tensors(&values)).unwrap(), &first);
        }
    }
}

#[test]
fn chunks_cover_every_element_once_beyond_two_to_the_31() {
    let lengths = vec![(1 << 31) + 5, 0, 3, (1 << 32) + CHUNK + 1];
    let planned = chunks(lengths.clone());
    let mut covered = vec![0; lengths.len()];
    for chunk in &planned {
        assert_eq!(chunk.elements.start, covered[chunk.tensor]);
        assert!((1..=CHUNK).contains(&chunk.elements.len()));
        covered[chunk.tensor] = chunk.elements.end;
    }
    assert_eq!(covered, lengths);

    let shared = shares(&planned, 7);
    assert!(shared.iter().cloned().flatten().eq(0..planned.len()));
    for share in shared {
        let elements: usize = planned[share].iter().map(|chunk| chunk.elements.len()).sum();
        assert!(elements.abs_diff(lengths.iter().sum::<usize>() / 7) <= 2 * CHUNK);
    }
}

proptest! {
    #![proptest_config(properties(64))]

    /// The larger sizes are past the fused kernels, so both paths meet libtorch's operators here.
    #[test]
    fn fused_layers_give_the_loss_and_the_gradients_of_libtorchs_operators(
        rows in prop_oneof![1..40usize, 500..600usize],
        [inputs, width, classes] in [1..20usize, 1..100usize, 2..12usize],
        is_weighted: bool,
        seed: u64,
    ) {
        let (mut random, mut declarations) = (Random::new(seed), Vec::new());
        let layers = [Linear::new(&mut declarations, "a", inputs, width), Linear::new(&mut declarations, "b", width, classes)];
        let y = Tensor::from_vec((0..rows).map(|_| random.below(classes) as i64).collect(), &[rows]).unwrap();
        let weight = (0..rows).map(|_| if is_weighted { random.uniform() as f32 } else { 1.0 }).collect();
        let weight = Tensor::from_vec(weight, &[rows]).unwrap();
        let batch = Batch::new([("y", y.clone())].into_iter().chain(is_weighted.then(|| ("weight", weight.clone()))).collect(), rows);
        let leaf = |shape: &[usize]| {
            let values = draw(&mut random, &[shape.iter().product()]).remove(0);
            Tensor::from_vec(values, shape).unwrap().to_torch().unwrap().set_requires_grad(true)
        };
        let input_shape = [rows, inputs];
        let leaves: Vec<_> = declarations.iter().map(|declared| &declared.shape[..]).chain([&input_shape[..]]).map(leaf).collect();

        let hidden = layers[0].forward_activated(&(&*leaves).into(), &leaves[4], Activation::Relu).unwrap();
        let head = Head::new(&Task::Classification { classes: vec![String::new(); classes] }).unwrap();
        let fused = head.loss(&layers[1].forward(&(&*leaves).into(), &hidden).unwrap(), &batch, true).unwrap();
        let logits = leaves[4].linear(&leaves[0], Some(&leaves[1])).relu().linear(&leaves[2], Some(&leaves[3]));
        let y = y.to_torch().unwrap();
        let plain = logits.cross_entropy_loss::<tch::Tensor>(&y, None, tch::Reduction::None, -100, 0.0).dot(&weight.to_torch().unwrap());

        let correct = logits.argmax(-1, false).eq_tensor(&y).sum(None).double_value(&[]);
        prop_assert_eq!(fused.metrics[0].values().to_f64().unwrap(), [correct]);
        let [fused, plain] = [fused.sum.to_torch().unwrap(), plain].map(|loss| {
            let mut results = tch::Tensor::run_backward(&[&loss * 0.3], &leaves, false, false);
            results.push(loss);
            results
        });
        prop_assert!(fused.iter().zip(&plain).all(|(fused, plain)| fused.allclose(plain, 1e-4, 1e-4, false)));
    }
}

proptest! {
    #![proptest_config(properties(24))]

    #[test]
    fn gradients_of_16_bits_update_the_master_and_its_working_copy_in_one_pass(lengths in lengths(), is_brain: bool, seed: u64) {
        let (mut random, kind) = (Random::new(seed), if is_brain { tch::Kind::BFloat16 } else { tch::Kind::Half });
        let [weights, gradients] = [(); 2].map(|()| draw(&mut random, &lengths));
        let cast = |tensors: &[Tensor], kind| -> Vec<_> {
            tensors.iter().map(|tensor| tensor.to_torch().unwrap().to_kind(kind).into_handle()).collect()
        };
        let narrow = cast(&tensors(&gradients), kind);
        let [expected, found] = [cast(&narrow, tch::Kind::Float), narrow].map(|gradients| {
            let (masters, state, working) = (tensors(&weights), tensors(&weights), cast(&tensors(&weights), kind));
            let job = |at: usize| Job { rule: Momentum(0.5), weight: &masters[at], gradient: &gradients[at], working: Some(&working[at]), state: [&state[at]] };
            engine(Simd::Auto, 2).update(&(0..lengths.len()).map(job).collect::<Vec<_>>()).unwrap();
            let numbers = |tensors: &[Tensor]| Vec::from_iter(tensors.iter().map(|tensor| tensor.to_f64().unwrap()));
            assert_eq!(numbers(&working), numbers(&cast(&masters, kind)));
            (numbers(&masters), engine(Simd::Auto, 2).sums_of_squares(&gradients).unwrap())
        });
        prop_assert_eq!(found, expected);
    }
}
