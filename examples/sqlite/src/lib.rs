//! Classifies the rows of a SQLite query. A third party's data module, with no libtorch.

mod rows;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZeroUsize;

use rows::{Row, Rows};
use sconce_plugin::batching::Batching;
use sconce_plugin::options::{FilePath, require};
use sconce_plugin::random::{Random, derive};
use sconce_plugin::{
    Batch, BatchAddress, Component, Context, DType, DataModule, Dataset, Error, Result, Schema, Split, State,
    Task, Tensor, Tensors,
};
use serde::{Deserialize, Serialize};

/// The rows of a query. Every column but the id and the target must hold numbers, which are standardised.
#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct Options {
    /// The database, which is only read.
    path: FilePath,
    /// A `SELECT`. Give it an `ORDER BY`, so that batches repeat.
    query: String,
    /// The column that names each row, and alone decides its split.
    id: String,
    /// The column of classes. A row where it is NULL is only predicted.
    target: String,
    /// The share of rows for validation, and as many for the test.
    #[serde(default = "tenth")]
    held_out: f64,
    /// The rows of one batch, over all ranks.
    batch_size: NonZeroUsize,
}

fn tenth() -> f64 {
    0.1
}

/// What was learned from the data, and must stay the same for as long as the weights do.
#[derive(Deserialize, Serialize)]
struct Fitted {
    columns: Vec<String>,
    classes: Vec<String>,
    /// Each column's mean and deviation in the training split.
    moments: Vec<(f64, f64)>,
}

struct Sqlite {
    options: Options,
    seed: u64,
    fitted: Option<Fitted>,
    rows: Vec<Row>,
    splits: BTreeMap<Split, (Vec<usize>, Batching)>,
}

impl Component for Sqlite {
    type Options = Options;
    const EXAMPLE: &str = "[data]
        path = 'empty.db'
        query = 'WITH n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n LIMIT 99) SELECT i, i % 7 AS x, i % 7 > 2 AS y FROM n'
        id = 'i'
        target = 'y'
        batch_size = 16";
    const EXAMPLE_FILES: &[(&str, &[u8])] = &[("empty.db", b"")];

    fn new(options: Options, context: &Context) -> Result<Self> {
        require((0.0..0.5).contains(&options.held_out), "held_out", "from 0 to below 0.5", options.held_out)?;
        Ok(Self { options, seed: context.seed(), fitted: None, rows: Vec::new(), splits: BTreeMap::new() })
    }
}

impl Sqlite {
    /// The positions of a split's rows. A row that is added later moves no other.
    fn members(&self, split: Split) -> Vec<usize> {
        let split_of = |row: &Row| match Random::new(derive(self.seed, &row.id, &[])).uniform()
            / self.options.held_out
        {
            ..1.0 => Split::Val,
            ..2.0 => Split::Test,
            _ => Split::Train,
        };
        let belongs = |row: &Row| split == Split::Predict || row.class.is_some() && split_of(row) == split;
        (0..self.rows.len()).filter(|&position| belongs(&self.rows[position])).collect()
    }

    fn fit(&self, columns: &[String]) -> Fitted {
        let training = self.members(Split::Train);
        let moments = |column: usize| {
            let values = || training.iter().map(|&position| self.rows[position].numbers[column]);
            let mean = values().sum::<f64>() / training.len().max(1) as f64;
            let variance = values().map(|value| (value - mean).powi(2)).sum::<f64>() / training.len() as f64;
            (mean, if variance > 0.0 { variance.sqrt() } else { 1.0 })
        };
        let classes = BTreeSet::from_iter(self.rows.iter().filter_map(|row| row.class.clone()));
        Fitted {
            columns: columns.to_vec(),
            classes: Vec::from_iter(classes),
            moments: (0..columns.len()).map(moments).collect(),
        }
    }

    /// This rank's rows of a batch, and the number in the whole.
    fn slice(&self, address: &BatchAddress) -> Result<(Vec<&Row>, usize)> {
        let (members, batching) =
            self.splits.get(&address.split).ok_or_else(|| Error::failure("the split is not set up"))?;
        let whole = batching.examples(address)?;
        Ok((
            whole[address.share(whole.len())].iter().map(|&member| &self.rows[members[member]]).collect(),
            whole.len(),
        ))
    }
}

impl DataModule for Sqlite {
    fn setup(&mut self, splits: &[Split]) -> Result<Dataset> {
        let Options { path, query, id, target, batch_size, .. } = &self.options;
        let Rows { columns, rows } = Rows::read(path, query, id, target)?;
        self.rows = rows;
        let fitted = self.fitted.take().unwrap_or_else(|| self.fit(&columns));
        if fitted.columns != columns {
            return Err(Error::option(
                "query",
                format!("the model was trained on {:?}, not {columns:?}", fitted.columns),
            ));
        }
        let task = Task::Classification { classes: fitted.classes.clone() };
        let mut dataset = Dataset::new(Schema::new(task).with_input("x", &[columns.len()], DType::F32));
        self.fitted = Some(fitted);
        for &split in splits {
            let members = self.members(split);
            let batching = Batching::new(members.len(), *batch_size);
            let batching = if split == Split::Train { batching.shuffled(self.seed) } else { batching };
            dataset = dataset.with_split(split, batching.size());
            self.splits.insert(split, (members, batching));
        }
        let mut hasher = DefaultHasher::new();
        for row in &self.rows {
            (&row.id, &row.class, Vec::from_iter(row.numbers.iter().map(|number| number.to_bits())))
                .hash(&mut hasher);
        }
        dataset.fingerprint = hasher.finish().to_string();
        dataset.integer_ids =
            self.rows.iter().all(|row| row.id.parse().is_ok_and(|id: i64| id.to_string() == row.id));
        Ok(dataset)
    }

    fn batch(&self, address: &BatchAddress) -> Result<Batch> {
        let (rows, whole) = self.slice(address)?;
        let Fitted { classes, moments, .. } =
            self.fitted.as_ref().ok_or_else(|| Error::failure("the data is not set up"))?;
        let x = rows.iter().flat_map(|row| {
            row.numbers
                .iter()
                .zip(moments)
                .map(|(value, (mean, deviation))| ((value - mean) / deviation) as f32)
        });
        let mut tensors =
            Tensors::new().with("x", Tensor::from_vec(x.collect(), &[rows.len(), moments.len()])?);
        if address.split != Split::Predict {
            let class = |row: &&Row| match classes.iter().position(|class| Some(class) == row.class.as_ref())
            {
                Some(class) => Ok(class as i64),
                None => Err(Error::input(format!(
                    "row `{}` has a class that the model was not trained on",
                    row.id
                ))),
            };
            tensors
                .push("y", Tensor::from_vec(rows.iter().map(class).collect::<Result<_>>()?, &[rows.len()])?);
        }
        Ok(Batch::new(tensors, rows.len()).weighted(rows.len() as f64, whole as f64))
    }

    fn ids(&self, address: &BatchAddress) -> Result<Vec<String>> {
        Ok(self.slice(address)?.0.iter().map(|row| row.id.clone()).collect())
    }

    fn state(&mut self) -> Result<Option<State>> {
        State::new(1, &self.fitted).map(Some)
    }

    fn restore(&mut self, state: State) -> Result<()> {
        state.value(1).map(|fitted| self.fitted = fitted)
    }
}

sconce_plugin::register!(DataModule, "sqlite", Sqlite);
