//! Turns cells, from any format, into typed columns.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use sconce_plugin::{Error, Result};

use crate::numbers::{NumberFormat, resembles_quantity};
use crate::{Array, Column, Dialect, Plan, Role, Table, Texts, Values, limits};

const MISSING: [&str; 12] =
    ["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "null", "NULL", "Null", "\\N"];

/// One value of a file.
#[derive(Clone, Copy)]
pub enum Cell<'a> {
    Missing,
    /// Text, which may spell a number. Bytes that are not UTF-8 are read as Windows-1252.
    Text(&'a [u8]),
    Integer(i128),
    Single(f32),
    Double(f64),
    Bool(bool),
}

/// What has been seen of one column.
struct Tally {
    role: Role,
    slot: usize,
    numbers: usize,
    words: usize,
    first_word: Option<(usize, String)>,
    codes: HashMap<String, u32>,
    texts: Texts,
}

/// Takes a header and then cells, each column's in order.
pub struct Builder<'a> {
    pub dialect: &'a Dialect,
    pub plan: &'a dyn Plan,
    table: Table,
    tallies: Vec<Tally>,
    /// Columns that an earlier pass found to be categories, of which some look like numbers.
    categorical: &'a HashSet<usize>,
    windows_1252: bool,
}

/// Has `fill` feed a builder, and does so again if a column turns out to need its cells' own text.
pub fn build(
    source: &str,
    dialect: &Dialect,
    plan: &dyn Plan,
    fill: impl Fn(&mut Builder<'_>) -> Result<()>,
) -> Result<Table> {
    let mut categorical = HashSet::new();
    loop {
        let missing = dialect.na_values.clone().unwrap_or_else(|| MISSING.map(String::from).into());
        let table = Table { source: source.to_owned(), missing, ..Table::default() };
        let mut builder = Builder {
            dialect,
            plan,
            table,
            tallies: Vec::new(),
            categorical: &categorical,
            windows_1252: false,
        };
        fill(&mut builder)?;
        let mixed = builder.mixed_columns()?;
        if mixed.is_empty() {
            return builder.finish();
        }
        categorical.extend(mixed);
    }
}

impl Builder<'_> {
    pub fn source(&self) -> &str {
        &self.table.source
    }

    pub fn note(&mut self, note: String) {
        self.table.notes.push(note);
    }

    pub fn set_format(&mut self, format: NumberFormat) {
        self.table.format = format;
    }

    pub fn role(&self, column: usize) -> Role {
        self.tallies[column].role
    }

    /// Names the columns. Those that `is_array` picks take no cells, but one call of [`Self::put_array`].
    pub fn header(&mut self, names: Vec<String>, is_array: impl Fn(usize) -> bool) -> Result<()> {
        limits::check(self.source(), "columns", names.len() as u128, limits::COLUMNS as u128)?;
        let named = |(index, name): (usize, String)| match name.trim() {
            "" => format!("Unnamed: {index}"),
            name => name.to_owned(),
        };
        let names: Vec<_> = names.into_iter().enumerate().map(named).collect();
        let roles = self
            .plan
            .roles(&names)
            .map_err(|error| error.reword(|why| format!("{} {why}", self.source())))?;
        let mut seen = HashSet::new();
        if let Some(name) = names.iter().find(|name| !seen.insert(*name)) {
            return Err(Error::input(format!("{} has two columns named `{name}`", self.source())));
        }
        for (index, (name, role)) in names.into_iter().zip(roles).enumerate() {
            let role = if self.categorical.contains(&index) { Role::Category } else { role };
            let (slot, codes, texts) = (self.table.width, HashMap::new(), Texts::default());
            self.table.width += usize::from(!matches!(role, Role::Skip | Role::Text) && !is_array(index));
            self.tallies.push(Tally { role, slot, numbers: 0, words: 0, first_word: None, codes, texts });
            self.table.columns.push(Column { name, values: Values::Skipped });
        }
        Ok(())
    }

    /// Makes room for `count` more rows, and returns the first.
    pub fn add_rows(&mut self, count: usize) -> Result<usize> {
        let first = self.table.rows;
        let bytes = (first as u128 + count as u128) * (self.table.width as u128 * 4 + 8);
        limits::check(self.source(), "bytes of cells", bytes, limits::BYTES.into())?;
        self.table.rows += count;
        if self.table.cells.try_reserve(count * self.table.width).is_err() {
            return Err(Error::input(format!("{} needs {bytes} bytes, and memory is short", self.source())));
        }
        self.table.cells.resize(self.table.rows * self.table.width, f32::NAN);
        Ok(first)
    }

    /// Adds the row that starts on `line` of a text file.
    pub fn add_line(&mut self, line: u64) -> Result<usize> {
        self.table.lines.push(line);
        self.add_rows(1)
    }

    pub fn put_array(&mut self, column: usize, array: Array) -> Result<()> {
        let Column { name, values } = &mut self.table.columns[column];
        match self.tallies[column].role {
            Role::Skip => {}
            Role::Infer | Role::Number => *values = Values::Array(array),
            Role::Text | Role::Category => {
                let (source, shape) = (&self.table.source, array.shape());
                return Err(Error::input(format!(
                    "`{name}` in {source} must have one value a row, but has shape {shape:?}"
                )));
            }
        }
        Ok(())
    }

    /// Fills a row of a text file. Short numbers, which are most cells, take the shortest way.
    pub fn put_texts<'t>(&mut self, row: usize, cells: impl Iterator<Item = &'t [u8]>) -> Result<()> {
        let (first, format) = (row * self.table.width, self.table.format);
        let has_own_markers = self.dialect.na_values.is_some();
        for (column, text) in (0..self.tallies.len()).zip(cells) {
            let tally = &mut self.tallies[column];
            match format.parse_short(text) {
                Some(number) if matches!(tally.role, Role::Infer | Role::Number) && !has_own_markers => {
                    tally.numbers += 1;
                    self.table.cells[first + tally.slot] = number as f32;
                }
                _ => self.put(row, column, Cell::Text(text))?,
            }
        }
        Ok(())
    }

    pub fn put(&mut self, row: usize, column: usize, cell: Cell<'_>) -> Result<()> {
        let number = match (self.tallies[column].role, cell) {
            (Role::Skip, _) => return Ok(()),
            (Role::Text | Role::Category, _) | (_, Cell::Missing) => None,
            (_, Cell::Text(text)) if self.dialect.na_values.is_some() && self.is_missing(text) => None,
            (_, Cell::Text(text)) => self.table.format.parse(text),
            (_, Cell::Integer(value)) => Some(value as f64),
            (_, Cell::Single(value)) => Some(f64::from(value)).filter(|value| !value.is_nan()),
            (_, Cell::Double(value)) => Some(value).filter(|value| !value.is_nan()),
            (_, Cell::Bool(value)) => Some(f64::from(value)),
        };
        match number {
            Some(number) => self.put_number(row, column, number),
            None => self.put_text(row, column, cell),
        }
    }

    #[inline]
    fn put_number(&mut self, row: usize, column: usize, number: f64) -> Result<()> {
        if !(number as f32).is_finite() {
            return Err(Error::input(format!(
                "{}: {number:e} does not fit in float32",
                self.place(row, column)
            )));
        }
        let tally = &mut self.tallies[column];
        tally.numbers += 1;
        self.table.cells[row * self.table.width + tally.slot] = number as f32;
        Ok(())
    }

    fn put_text(&mut self, row: usize, column: usize, cell: Cell<'_>) -> Result<()> {
        let text = match cell {
            Cell::Text(bytes) => self.decode(bytes),
            Cell::Integer(value) => value.to_string().into(),
            Cell::Single(value) if !value.is_nan() => value.to_string().into(),
            Cell::Double(value) if !value.is_nan() => value.to_string().into(),
            Cell::Bool(value) => value.to_string().into(),
            _ => "".into(),
        };
        let (text, role) = (text.trim(), self.role(column));
        if role == Role::Text {
            self.tallies[column].texts.push(text);
            return Ok(());
        }
        if self.table.is_missing(text) {
            return Ok(());
        }
        if role != Role::Category {
            let truth = ["false", "true"].iter().position(|word| text.eq_ignore_ascii_case(word));
            if let Some(number) = truth.map(|truth| truth as f64).or_else(|| self.table.number(text)) {
                return self.put_number(row, column, number);
            }
        }
        if role == Role::Number {
            return Err(self.not_a_number(row, column, text));
        }

        let tally = &mut self.tallies[column];
        let next = tally.codes.len() as u32;
        let code = tally
            .codes
            .get(text)
            .copied()
            .unwrap_or_else(|| *tally.codes.entry(text.to_owned()).or_insert(next));
        tally.words += 1;
        tally.first_word.get_or_insert_with(|| (row, text.to_owned()));
        self.table.cells[row * self.table.width + tally.slot] = code as f32;
        if code as usize >= limits::CATEGORIES {
            let place = self.place(row, column);
            return Err(Error::input(format!(
                "{place}: over {} distinct values, which is the limit",
                limits::CATEGORIES
            ))
            .with_help("name the column as `id`, or list it in `exclude`"));
        }
        Ok(())
    }

    pub fn decode<'t>(&mut self, bytes: &'t [u8]) -> Cow<'t, str> {
        str::from_utf8(bytes).map(Cow::Borrowed).unwrap_or_else(|_| {
            self.windows_1252 = true;
            encoding_rs::WINDOWS_1252.decode_without_bom_handling(bytes).0
        })
    }

    fn is_missing(&self, text: &[u8]) -> bool {
        self.table.missing.iter().any(|marker| marker.as_bytes() == text)
    }

    fn place(&self, row: usize, column: usize) -> String {
        self.table.place(row, &self.table.columns[column].name)
    }

    fn not_a_number(&self, row: usize, column: usize, text: &str) -> Error {
        let readable =
            |decimal| NumberFormat::Known { decimal, grouped: true }.parse(text.as_bytes()).is_some();
        let help = if text == self.table.columns[column].name {
            "this row repeats the header: remove it"
        } else if readable(b'.') || readable(b',') {
            "say which is the decimal mark with `decimal = \".\"` or `decimal = \",\"`"
        } else {
            "correct the cell, or list it in `na_values`; or list the column in `categorical` or `exclude`"
        };
        let text: String = text.chars().take(60).collect();
        Error::input(format!("{}: `{text}` is not a number", self.place(row, column))).with_help(help)
    }

    /// Refuses columns of numbers with a fault, and returns those of categories with some numbers among them.
    fn mixed_columns(&self) -> Result<Vec<usize>> {
        let mut mixed = Vec::new();
        for (column, tally) in self.tallies.iter().enumerate().filter(|(_, tally)| tally.role == Role::Infer)
        {
            let Some((row, word)) = &tally.first_word else { continue };
            let quantities = tally.codes.keys().filter(|text| resembles_quantity(text)).count();
            if tally.numbers >= tally.words || 2 * quantities > tally.codes.len() {
                return Err(self.not_a_number(*row, column, word));
            }
            if tally.codes.len() > 20 && 2 * tally.codes.len() > tally.words {
                let (name, source, distinct) =
                    (&self.table.columns[column].name, self.source(), tally.codes.len());
                return Err(Error::input(format!(
                    "column `{name}` of {source} has {distinct} distinct texts in {} cells, such as `{word}`: too many \
                     to learn from as categories",
                    tally.words
                ))
                .with_help("name it as `id`, or list it in `exclude`; or in `categorical`, if it is one"));
            }
            mixed.extend((tally.numbers > 0).then_some(column));
        }
        Ok(mixed)
    }

    fn finish(mut self) -> Result<Table> {
        if self.table.rows == 0 && !self.plan.may_be_empty() {
            return Err(Error::input(format!("{} has no rows of data", self.source())));
        }
        if self.windows_1252 {
            self.note("not UTF-8, so read as Windows-1252; set `encoding` if it is another".to_owned());
        }
        for (column, Tally { role, slot, words, codes, texts, .. }) in
            self.table.columns.iter_mut().zip(self.tallies)
        {
            column.values = match role {
                _ if matches!(column.values, Values::Array(_)) => continue,
                Role::Skip => Values::Skipped,
                Role::Text => Values::Text(texts),
                Role::Infer | Role::Number if words == 0 => Values::Numbers { slot },
                _ => {
                    let mut labels = vec![String::new(); codes.len()];
                    codes.into_iter().for_each(|(label, code)| labels[code as usize] = label);
                    Values::Categories { slot, labels }
                }
            };
        }
        Ok(self.table)
    }
}
