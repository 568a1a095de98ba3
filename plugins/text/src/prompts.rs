//! Continues prompts, one token for each pass of the model.
//!
//! All the rows of a batch go on from the end of its shortest prompt, and a row takes its own prompt's tokens
//! while it has any. So nothing is padded, and a row's text does not depend on the others.

use sconce_plugin::random::{Random, derive};
use sconce_plugin::{Batch, Error, Result, Sequel, Tensor, Tensors};

use crate::corpus::for_each_piece;
use crate::options::Options;
use crate::tokenizer::Tokenizer;

/// In `tokens`, a place that is yet to be filled, and one that lies after a text's end.
const OPEN: i64 = -1;
const CLOSED: i64 = -2;

pub struct Prompt {
    tokens: Vec<u32>,
    /// The tokens that only stand in for an empty prompt.
    hidden: usize,
    line: usize,
}

pub struct Continuer<'a> {
    pub tokenizer: &'a Tokenizer,
    pub options: &'a Options,
    pub seed: u64,
}

impl Continuer<'_> {
    pub fn read(&self) -> Result<Vec<Prompt>> {
        let path = self.options.predict_path.as_deref().ok_or_else(|| {
            Error::option("predict_path", "there are no prompts to continue")
                .with_help("put one on each line of a file, and add `--set data.predict_path=FILE`")
        })?;
        let mut text = String::new();
        for_each_piece(path, self.options, |piece, _| {
            text.push_str(piece);
            Ok(())
        })?;
        text.lines().enumerate().map(|(line, text)| self.of(text, &path.display(), line)).collect()
    }

    pub fn prompt(&self, text: &str, index: usize) -> Result<Prompt> {
        self.of(text, &"the records", index)
    }

    /// An empty prompt starts a text, or a line.
    fn of(&self, text: &str, source: &dyn std::fmt::Display, line: usize) -> Result<Prompt> {
        let tokens = self.tokenizer.encode(text, source, line + 1)?;
        if !tokens.is_empty() {
            return Ok(Prompt { tokens, hidden: 0, line });
        }
        let line_end = || self.tokenizer.encode("\n", source, line).ok()?.pop();
        Ok(Prompt { tokens: vec![self.tokenizer.end().or_else(line_end).unwrap_or(0)], hidden: 1, line })
    }

    pub fn begin(&self, prompts: &[&Prompt]) -> Result<Batch> {
        let (new, lengths) =
            (self.options.max_new_tokens.get(), prompts.iter().map(|prompt| prompt.tokens.len()));
        let width = lengths.clone().max().unwrap_or(0) + new;
        let row = |prompt: &&Prompt| {
            let mut row: Vec<_> = prompt.tokens.iter().map(|&token| i64::from(token)).collect();
            row.resize(row.len() + new, OPEN);
            row.resize(width, CLOSED);
            row
        };
        let facts = prompts
            .iter()
            .flat_map(|prompt| [prompt.hidden, prompt.tokens.len(), prompt.line])
            .map(|fact| fact as i64);
        let facts = Tensor::from_vec(facts.collect(), &[prompts.len(), 3])?;
        self.pass(prompts.iter().flat_map(row).collect(), width, facts, lengths.min().unwrap_or(0), false)
    }

    /// The batch that predicts the tokens at `position`. `start` tells a model how much of `x` it saw last time.
    fn pass(
        &self,
        tokens: Vec<i64>,
        width: usize,
        facts: Tensor,
        position: usize,
        goes_on: bool,
    ) -> Result<Batch> {
        let (rows, first) = (tokens.len() / width, position.saturating_sub(self.options.context.get()));
        let x =
            tokens.chunks(width).flat_map(|row| &row[first..position]).map(|token| *token.max(&0)).collect();
        let tensors = Tensors::new()
            .with("x", Tensor::from_vec(x, &[rows, position - first])?)
            .with("start", Tensor::scalar(if goes_on && first == 0 { position - 1 } else { 0 } as f64))
            .with("position", Tensor::scalar(position as f64))
            .with("tokens", Tensor::from_vec(tokens, &[rows, width])?)
            .with("prompts", facts);
        Ok(Batch::new(tensors, rows))
    }

    pub fn follow(&self, batch: &Batch, outputs: Tensors) -> Result<Sequel> {
        let Some(prompts) = batch.tensors().find("prompts") else { return Ok(Sequel::Done(outputs)) };
        let (mut tokens, facts, logits) = (
            batch.get("tokens")?.to_vec::<i64>()?,
            prompts.to_vec::<i64>()?,
            outputs.get("logits")?.to_f64()?,
        );
        let (width, position) = (tokens.len() / batch.len(), batch.get("position")?.to_f64()?[0] as usize);
        let facts = facts.as_chunks::<3>().0;
        for ((row, logits), [.., line]) in
            tokens.chunks_mut(width).zip(logits.chunks(logits.len() / batch.len())).zip(facts)
        {
            if row[position] == OPEN {
                let random = Random::new(derive(self.seed, "continue", &[*line as u64, position as u64]));
                match self.choose(&logits[..logits.len().min(self.tokenizer.vocabulary())], random)? {
                    token if Some(token) == self.tokenizer.end() => row[position..].fill(CLOSED),
                    token => row[position] = token.into(),
                }
            }
        }
        if tokens.contains(&OPEN) {
            return self.pass(tokens, width, prompts.clone(), position + 1, true).map(Sequel::Again);
        }
        let (mut continuations, mut wholes) = (Vec::new(), Vec::new());
        for (row, &[hidden, len, _]) in tokens.chunks(width).zip(facts) {
            let row: Vec<_> = row.iter().map_while(|&token| u32::try_from(token).ok()).collect();
            let decode = |from: i64, to: usize| self.tokenizer.decode(&row[from as usize..to]);
            // Some tokenizers drop the space before a first word, so the continuation is cut from the whole.
            let whole = decode(hidden, row.len())?;
            continuations.push(
                whole
                    .strip_prefix(&decode(hidden, len as usize)?)
                    .map_or_else(|| decode(len, row.len()), |rest| Ok(rest.to_owned()))?,
            );
            wholes.push(whole);
        }
        Ok(Sequel::Done(
            Tensors::new()
                .with("prediction", text_tensor(&continuations)?)
                .with("text", text_tensor(&wholes)?),
        ))
    }

    fn choose(&self, logits: &[f64], mut random: Random) -> Result<u32> {
        if logits.iter().any(|logit| logit.is_nan()) {
            return Err(Error::failure("the model's logits are not numbers"));
        }
        let mut order: Vec<_> = (0..logits.len()).collect();
        let likelier = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
        let (top, temperature) =
            (order.iter().copied().min_by(likelier).unwrap_or(0), self.options.temperature);
        if temperature == 0.0 {
            return Ok(top as u32);
        } else if let Some(count) = self.options.top_k.filter(|count| count.get() < order.len()) {
            order.select_nth_unstable_by(count.get(), likelier);
            order.truncate(count.get());
            order.sort_unstable();
        }
        let share = |token: &usize| ((logits[*token] - logits[top]) / temperature).exp();
        let mut left = random.uniform() * order.iter().map(share).sum::<f64>();
        let drawn = order.into_iter().find(|token| {
            left -= share(token);
            left < 0.0
        });
        Ok(drawn.unwrap_or(top) as u32)
    }
}

fn text_tensor(texts: &[String]) -> Result<Tensor> {
    let width = texts.iter().map(String::len).max().unwrap_or(0);
    let bytes = texts.iter().flat_map(|text| text.bytes().chain(std::iter::repeat(0)).take(width));
    Tensor::from_vec(bytes.collect(), &[texts.len(), width])
}
