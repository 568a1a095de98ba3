//! From text to tokens and back.

use std::fmt::Display;
use std::fs;
use std::path::Path;

use sconce_plugin::{Error, Result, State, Tensor, Tensors};

use crate::corpus;
use crate::options::{CHARACTERS, Options};

const STATE_VERSION: u32 = 1;
/// What common tokenizers call the end of a text.
const ENDS: [&str; 4] = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"];

pub enum Tokenizer {
    /// In order.
    Characters(Vec<char>),
    Trained {
        inner: Box<tokenizers::Tokenizer>,
        json: Tensor,
        vocabulary: usize,
        checksum: u32,
    },
}

impl Tokenizer {
    pub fn new(options: &Options) -> Result<Self> {
        let source = &*options.tokenizer;
        if source == CHARACTERS {
            let alphabet: Vec<_> = corpus::alphabet(options)?.chars().collect();
            return if alphabet.is_empty() {
                Err(Error::option("path", "the text is empty"))
            } else {
                Ok(Self::Characters(alphabet))
            };
        }
        let is_file = Path::new(source).is_absolute() && Path::new(source).is_file();
        let path = if is_file { Ok(source.into()) } else { sconce_hub::find(source, &["tokenizer.json"]) };
        let read = |path: std::path::PathBuf| {
            let json = fs::read(&path).map_err(|cause| Error::reading(&path, cause))?;
            Self::trained(json).map_err(|why| Error::reading(&path, why))
        };
        path.and_then(read).map_err(|error| error.at_option("tokenizer"))
    }

    fn trained(json: Vec<u8>) -> Result<Self> {
        let mut inner = tokenizers::Tokenizer::from_bytes(&json)
            .map_err(|why| Error::input(format!("it is not a tokenizer ({why})")))?;
        inner.with_padding(None).with_truncation(None).map_err(Error::input)?;
        let vocabulary = inner.get_vocab(true).into_values().max().map_or(0, |last| last as usize + 1);
        let (checksum, len) = (crc32fast::hash(&json), json.len());
        Ok(Self::Trained {
            inner: Box::new(inner),
            json: Tensor::from_vec(json, &[len])?,
            vocabulary,
            checksum,
        })
    }

    pub fn state(&self) -> Result<State> {
        match self {
            Self::Characters(alphabet) => State::new(STATE_VERSION, &Some(String::from_iter(alphabet))),
            Self::Trained { json, .. } => Ok(State::new(STATE_VERSION, &None::<String>)?
                .with_tensors(Tensors::new().with("tokenizer", json.clone()))),
        }
    }

    pub fn from_state(state: &State) -> Result<Self> {
        match state.value::<Option<String>>(STATE_VERSION)? {
            Some(alphabet) => Ok(Self::Characters(alphabet.chars().collect())),
            None => Self::trained(state.tensors.get("tokenizer")?.to_vec()?),
        }
    }

    pub fn vocabulary(&self) -> usize {
        match self {
            Self::Characters(alphabet) => alphabet.len(),
            Self::Trained { vocabulary, .. } => *vocabulary,
        }
    }

    pub fn checksum(&self) -> u32 {
        match self {
            Self::Characters(alphabet) => crc32fast::hash(String::from_iter(alphabet).as_bytes()),
            Self::Trained { checksum, .. } => *checksum,
        }
    }

    /// The token that parts one text from the next.
    pub fn end(&self) -> Option<u32> {
        let Self::Trained { inner, .. } = self else { return None };
        ENDS.into_iter().find_map(|name| inner.token_to_id(name))
    }

    /// `text` starts on `line` of `source`.
    pub fn encode(&self, text: &str, source: &dyn Display, line: usize) -> Result<Vec<u32>> {
        match self {
            Self::Characters(alphabet) => {
                let token = |(at, character): (usize, char)| {
                    alphabet.binary_search(&character).map(|token| token as u32).map_err(|_| {
                        let line = line + text[..at].matches('\n').count();
                        Error::input(format!(
                            "{source}, line {line}: the model was trained on text with no {character:?}"
                        ))
                    })
                };
                text.char_indices().map(token).collect()
            }
            Self::Trained { inner, .. } => match inner.encode_fast(text, false) {
                Ok(encoding) => Ok(encoding.get_ids().to_vec()),
                Err(why) => {
                    Err(Error::input(format!("{source}, from line {line}: the tokenizer fails ({why})")))
                }
            },
        }
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        match self {
            Self::Characters(alphabet) => {
                Ok(tokens.iter().filter_map(|token| alphabet.get(*token as usize)).collect())
            }
            Self::Trained { inner, .. } => inner.decode(tokens, true).map_err(Error::failure),
        }
    }
}
