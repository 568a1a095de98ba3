//! Cross-entropy that keeps two numbers of each row for its backward pass, and no matrix of probabilities.

use sconce_kernels::softmax;
use sconce_plugin::{Error, Result, Tensor as Handle};
use sconce_torch::tch::{Kind, Reduction, Tensor};
use sconce_torch::{IntoHandle, ToTorch, record};

use crate::rows::{floats, for_each_stretch, suits_kernels};
use crate::small;

/// The weighted sum of the losses of rows of logits, and the number of rows whose largest logit is the label's.
pub fn cross_entropy(logits: &Tensor, labels: &Handle, weights: Option<&Handle>) -> Result<(Tensor, Handle)> {
    if let Some((sum, correct)) = small::cross_entropy(logits, labels, weights)? {
        return Ok((sum, Handle::scalar(correct)));
    } else if !suits_kernels(logits) {
        let (y, log_p) = (labels.to_torch()?.view([-1]), logits.log_softmax(-1, Kind::Float));
        let sum = weighted_sum(weights, |reduction| log_p.g_nll_loss::<Tensor>(&y, None, reduction, -100))?;
        return Ok((sum, logits.argmax(-1, false).eq_tensor(&y).sum(Kind::Int64).into_handle()));
    }
    let ((rows, classes), labels) = (logits.size2()?, labels.to_vec::<i64>()?);
    let weights = weights.map_or_else(|| Ok(vec![1.0f32; labels.len()]), Handle::to_vec)?;
    if let Some(label) = labels.iter().find(|label| !(0..classes).contains(label)) {
        return Err(Error::failure(format!("the label {label} is not one of {classes} classes")));
    } else if [labels.len(), weights.len()] != [rows as usize; 2] {
        return Err(Error::failure(format!("the model gives {rows} rows for {} labels", labels.len())));
    }
    let (shape, classes, values) = (logits.size(), classes as usize, floats(logits));
    let values = values.read::<f32>()?;
    let values = &*values;
    let pairs = for_each_stretch(&[rows, 2], 2, classes, |row, pairs| {
        softmax::normalisers(&values[row * classes..], classes, pairs)
    })?;
    let pairs = pairs.into_handle().to_vec::<f32>()?;

    let (mut sum, mut correct) = (0.0, 0.0);
    for (((row, [largest, total]), &label), weight) in
        values.chunks_exact(classes).zip(pairs.as_chunks().0).zip(&labels).zip(&weights)
    {
        sum += f64::from(weight * (total.ln() + (largest - row[label as usize])));
        correct += f64::from(row[label as usize] == *largest && !row[..label as usize].contains(largest));
    }
    let saved = logits.detach();
    let sum = record([logits], Tensor::from(sum as f32), move |incoming, _| {
        let (scale, values) = (incoming.double_value(&[]) as f32, floats(&saved));
        let values = values.read::<f32>()?;
        let values = &*values;
        let slopes = for_each_stretch(&shape, classes, 2, |first, stretch| {
            for (row, slopes) in (first..).zip(stretch.chunks_exact_mut(classes)) {
                softmax::scaled(
                    &values[row * classes..],
                    [pairs[2 * row], pairs[2 * row + 1]],
                    scale * weights[row],
                    slopes,
                );
                slopes[labels[row] as usize] -= scale * weights[row];
            }
        });
        Ok([Some(slopes?)])
    })?;
    Ok((sum, Handle::scalar(correct)))
}

pub fn weighted_sum(weights: Option<&Handle>, loss: impl Fn(Reduction) -> Tensor) -> Result<Tensor> {
    match weights {
        Some(weights) => Ok((loss(Reduction::None) * weights.to_torch()?).sum(None)),
        None => Ok(loss(Reduction::Sum)),
    }
}
