//! Turns a model's outputs into named columns, with labels as the user wrote them.

use sconce_plugin::{DType, Dataset, Error, Result, Task, Tensor, Tensors, options};
use serde_json::Value;

pub enum Column {
    Text(Vec<String>),
    Integers(Vec<i64>),
    Floats(Vec<f32>),
    Doubles(Vec<f64>),
}

impl Column {
    /// Whole numbers only where that loses nothing, as it would of `007`.
    fn of_labels(labels: Vec<String>, are_integers: bool) -> Self {
        let integers = are_integers.then(|| labels.iter().map(|label| integer(label)).collect()).flatten();
        integers.map_or(Self::Text(labels), Self::Integers)
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Text(values) => values.len(),
            Self::Integers(values) => values.len(),
            Self::Floats(values) => values.len(),
            Self::Doubles(values) => values.len(),
        }
    }

    /// A cell in its shortest exact form.
    pub fn text(&self, row: usize) -> String {
        match self {
            Self::Text(values) => values[row].clone(),
            Self::Integers(values) => values[row].to_string(),
            Self::Floats(values) => format!("{:?}", values[row]),
            Self::Doubles(values) => format!("{:?}", values[row]),
        }
    }

    fn json(&self, row: usize) -> Value {
        match self {
            Self::Text(values) => values[row].as_str().into(),
            Self::Integers(values) => values[row].into(),
            // Widening a float would add digits that mean nothing.
            Self::Floats(_) | Self::Doubles(_) => self.text(row).parse::<f64>().ok().into(),
        }
    }
}

fn integer(text: &str) -> Option<i64> {
    text.parse().ok().filter(|number: &i64| number.to_string() == text)
}

pub fn is_text(task: &Task, output: &Tensor) -> bool {
    matches!((task, output.dtype(), output.shape().len()), (Task::NextToken { .. }, Ok(DType::U8), 2))
}

/// Each row, without the zeros after its end.
pub fn texts(output: &Tensor) -> Result<Vec<String>> {
    let (bytes, shape) = (output.bytes()?, output.shape());
    let text = |row: usize| {
        String::from_utf8_lossy(&bytes[row * shape[1]..][..shape[1]]).trim_end_matches('\0').to_owned()
    };
    Ok((0..shape[0]).map(text).collect())
}

/// Columns of one length.
#[derive(Default)]
pub struct Rows {
    pub names: Vec<String>,
    pub columns: Vec<Column>,
}

impl Rows {
    pub fn len(&self) -> usize {
        self.columns.first().map_or(0, Column::len)
    }

    pub fn json(&self, row: usize) -> Value {
        self.names.iter().zip(&self.columns).map(|(name, column)| (name.clone(), column.json(row))).collect()
    }

    fn push(&mut self, name: impl Into<String>, column: Column) {
        self.names.push(name.into());
        self.columns.push(column);
    }

    /// A column for each number of an example's output, named by `name`.
    fn spread(&mut self, tensor: &Tensor, name: impl Fn(usize) -> String) -> Result<()> {
        let (values, width) = (tensor.to_f64()?, tensor.shape().iter().skip(1).product());
        for index in 0..width {
            let cells = values.iter().skip(index).step_by(width);
            let column = match tensor.dtype()? {
                DType::F16 | DType::BF16 | DType::F32 => {
                    Column::Floats(cells.map(|&cell| cell as f32).collect())
                }
                DType::F64 => Column::Doubles(cells.copied().collect()),
                _ => Column::Integers(cells.map(|&cell| cell as i64).collect()),
            };
            self.push(name(index), column);
        }
        Ok(())
    }

    fn spread_numbered(&mut self, tensor: &Tensor, name: &str) -> Result<()> {
        let is_one_number = tensor.shape().len() == 1;
        self.spread(tensor, |index| if is_one_number { name.to_owned() } else { format!("{name}_{index}") })
    }
}

/// Which columns there are: `id`, `prediction`, and then the probabilities or the output that was asked for.
pub struct Layout<'a> {
    task: &'a Task,
    classes: &'a [String],
    has_integer_classes: bool,
    has_integer_ids: bool,
    output: Option<&'a str>,
}

impl<'a> Layout<'a> {
    pub fn new(dataset: &'a Dataset, output: Option<&'a str>) -> Self {
        let classes =
            if let Task::Classification { classes } = &dataset.schema.task { &classes[..] } else { &[] };
        let has_integer_classes = classes.iter().all(|class| integer(class).is_some());
        Self {
            task: &dataset.schema.task,
            classes,
            has_integer_classes,
            has_integer_ids: dataset.integer_ids,
            output,
        }
    }

    pub fn rows(&self, ids: Option<Vec<String>>, outputs: &Tensors) -> Result<Rows> {
        let names: Vec<_> = outputs.iter().map(|(name, _)| name).collect();
        let wanted = self.output.unwrap_or("prediction");
        if !names.contains(&wanted) {
            return Err(Error::input(format!("the model has no output `{wanted}`"))
                .with_help(options::suggest(wanted, &names)));
        }
        let mut rows = Rows::default();
        ids.into_iter().for_each(|ids| rows.push("id", Column::of_labels(ids, self.has_integer_ids)));
        match outputs.find("prediction") {
            Some(prediction) if !self.classes.is_empty() && prediction.shape().len() == 1 => {
                let label = |index: f64| {
                    let class =
                        self.classes.get(index as usize).filter(|_| index >= 0.0 && index.fract() == 0.0);
                    class.cloned().ok_or_else(|| {
                        Error::failure(format!("the model predicts class {index} of {}", self.classes.len()))
                    })
                };
                let labels = prediction.to_f64()?.into_iter().map(label).collect::<Result<_>>()?;
                rows.push("prediction", Column::of_labels(labels, self.has_integer_classes));
            }
            Some(text) if is_text(self.task, text) => rows.push("prediction", Column::Text(texts(text)?)),
            Some(prediction) => rows.spread_numbered(prediction, "prediction")?,
            None => {}
        }
        let name = self.output.unwrap_or("probabilities");
        match outputs.find(name).filter(|_| name != "prediction") {
            Some(tensor) if name == "probabilities" && tensor.shape()[1..] == [self.classes.len()] => {
                rows.spread(tensor, |index| format!("probability_{}", self.classes[index]))?;
            }
            Some(text) if is_text(self.task, text) => rows.push(name, Column::Text(texts(text)?)),
            Some(tensor) => rows.spread_numbered(tensor, name)?,
            None => {}
        }
        Ok(rows)
    }
}
