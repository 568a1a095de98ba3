//! Reads Python's pickles as data. A call is recorded with its arguments, and never made.

use std::collections::HashMap;

/// A value. Those that hold others do so by their places in [`Pickle::nodes`], so nothing is ever copied.
#[derive(Debug)]
pub enum Node<'a> {
    Nothing,
    Integer(i64),
    Bytes(&'a [u8]),
    Text(&'a str),
    /// A list or a tuple; or a dictionary, with keys and values in turn.
    Items(Vec<usize>),
    Call {
        arguments: usize,
        state: Option<usize>,
        items: Vec<usize>,
    },
}

pub struct Pickle<'a> {
    pub nodes: Vec<Node<'a>>,
    pub root: usize,
}

struct Machine<'a> {
    rest: &'a [u8],
    nodes: Vec<Node<'a>>,
    stack: Vec<usize>,
    marks: Vec<usize>,
    memo: HashMap<usize, usize>,
}

/// Protocols 2 to 4, as far as arrays, sparse matrices and dictionaries of lists need them.
pub fn parse(bytes: &[u8]) -> Result<Pickle<'_>, String> {
    let mut machine = Machine {
        rest: bytes,
        nodes: Vec::new(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: HashMap::new(),
    };
    loop {
        let at = bytes.len() - machine.rest.len();
        match machine.take(1) {
            Some(b".") if machine.stack.len() == 1 => {
                return Ok(Pickle { root: machine.stack[0], nodes: machine.nodes });
            }
            Some(&[code]) if machine.step(code).is_some() => {}
            _ => return Err(format!("it is not a pickle of plain data: see byte {at}")),
        }
    }
}

impl<'a> Machine<'a> {
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..len)
    }

    fn number(&mut self, len: usize) -> Option<usize> {
        Some(self.take(len)?.iter().rev().fold(0, |number, byte| number << 8 | usize::from(*byte)))
    }

    fn counted(&mut self, len: usize) -> Option<&'a [u8]> {
        self.number(len).and_then(|len| self.take(len))
    }

    fn pop(&mut self, count: usize) -> Option<Vec<usize>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<usize>> {
        let mark = self.marks.pop()?;
        self.pop(self.stack.len().checked_sub(mark)?)
    }

    fn extend(&mut self, more: Vec<usize>) -> Option<()> {
        let (Node::Items(items) | Node::Call { items, .. }) = &mut self.nodes[*self.stack.last()?] else {
            return None;
        };
        items.extend(more);
        Some(())
    }

    fn step(&mut self, code: u8) -> Option<()> {
        let width = |short: u8| if code == short { 1 } else { 4 };
        let node = match code {
            0x80 => return self.take(1).map(drop),
            0x95 => return self.take(8).map(drop),
            b'(' => return Some(self.stack.len()).map(|mark| self.marks.push(mark)),
            b'q' | b'r' | 0x94 => {
                let key = if code == 0x94 { self.memo.len() } else { self.number(width(b'q'))? };
                return self.stack.last().map(|top| _ = self.memo.insert(key, *top));
            }
            b'h' | b'j' => {
                return self
                    .number(width(b'h'))
                    .and_then(|key| self.memo.get(&key).copied())
                    .map(|node| self.stack.push(node));
            }
            b'a' | b's' => {
                return self.pop(if code == b'a' { 1 } else { 2 }).and_then(|more| self.extend(more));
            }
            b'e' | b'u' => return self.pop_to_mark().and_then(|more| self.extend(more)),
            b'b' => {
                let given = self.stack.pop();
                let Node::Call { state, .. } = &mut self.nodes[*self.stack.last()?] else { return None };
                *state = given;
                return Some(());
            }
            b'N' => Node::Nothing,
            0x88 | 0x89 => Node::Integer((code == 0x88).into()),
            b'K' => Node::Integer(self.number(1)? as i64),
            b'M' => Node::Integer(self.number(2)? as i64),
            b'J' => Node::Integer((self.number(4)? as i32).into()),
            0x8a => {
                let bytes = self.counted(1).filter(|bytes| bytes.len() <= 8)?;
                let sign = -i64::from(bytes.last().is_some_and(|last| *last > 127));
                Node::Integer(bytes.iter().rev().fold(sign, |number, byte| number << 8 | i64::from(*byte)))
            }
            b'U' | b'T' => Node::Bytes(self.counted(width(b'U'))?),
            b'C' | b'B' => Node::Bytes(self.counted(width(b'C'))?),
            0x8c | b'X' => Node::Text(str::from_utf8(self.counted(width(0x8c))?).ok()?),
            b')' | b']' | b'}' => Node::Items(Vec::new()),
            0x85..=0x87 => Node::Items(self.pop(usize::from(code - 0x84))?),
            b't' => Node::Items(self.pop_to_mark()?),
            // The name of a class or a function, which is of no interest.
            b'c' => {
                let (end, _) = self.rest.iter().enumerate().filter(|(_, byte)| **byte == b'\n').nth(1)?;
                self.take(end + 1).map(|_| Node::Nothing)?
            }
            0x93 => self.pop(2).map(|_| Node::Nothing)?,
            b'R' | 0x81 => Node::Call { arguments: self.pop(2)?[1], state: None, items: Vec::new() },
            _ => return None,
        };
        self.stack.push(self.nodes.len());
        self.nodes.push(node);
        Some(())
    }
}

impl<'a> Pickle<'a> {
    pub fn items(&self, node: usize) -> Option<&[usize]> {
        let (Node::Items(items) | Node::Call { items, .. }) = &self.nodes[node] else { return None };
        Some(items)
    }

    pub fn integer(&self, node: usize) -> Option<i64> {
        if let Node::Integer(value) = self.nodes[node] { Some(value) } else { None }
    }

    pub fn integers(&self, node: usize) -> Option<Vec<i64>> {
        self.items(node)?.iter().map(|item| self.integer(*item)).collect()
    }

    fn text(&self, node: usize) -> Option<&'a [u8]> {
        match self.nodes[node] {
            Node::Bytes(bytes) => Some(bytes),
            Node::Text(text) => Some(text.as_bytes()),
            _ => None,
        }
    }

    fn call(&self, node: usize) -> Option<(&[usize], Option<&[usize]>)> {
        let Node::Call { arguments, state, .. } = self.nodes[node] else { return None };
        Some((self.items(arguments)?, state.and_then(|state| self.items(state))))
    }

    /// One attribute of an object.
    pub fn attribute(&self, node: usize, name: &str) -> Option<usize> {
        self.call(node)?
            .1?
            .as_chunks()
            .0
            .iter()
            .find(|[key, _]| self.text(*key) == Some(name.as_bytes()))
            .map(|[_, value]| *value)
    }

    /// The shape and the row-major values of a little-endian NumPy array of one or two dimensions.
    pub fn array(&self, node: usize) -> Option<(Vec<usize>, Vec<f64>)> {
        let &[_, shape, dtype, is_fortran, data] = self.call(node)?.1? else { return None };
        // Python 3 writes bytes in protocol 2 as a call that encodes text as Latin-1.
        let encoded = || match self.nodes[*self.call(data)?.0.first()?] {
            Node::Text(text) => Some(text.chars().map(|letter| letter as u8).collect()),
            _ => None,
        };
        let bytes: Vec<u8> = self.text(data).map(<[u8]>::to_vec).or_else(encoded)?;
        let (arguments, state) = self.call(dtype)?;
        let values: Vec<f64> = match self
            .text(*arguments.first()?)
            .filter(|_| state.and_then(|state| self.text(*state.get(1)?)) != Some(b">"))?
        {
            b"f4" => bytes.as_chunks().0.iter().map(|word| f32::from_le_bytes(*word).into()).collect(),
            b"f8" => bytes.as_chunks().0.iter().map(|word| f64::from_le_bytes(*word)).collect(),
            b"i4" => bytes.as_chunks().0.iter().map(|word| i32::from_le_bytes(*word).into()).collect(),
            b"i8" => bytes.as_chunks().0.iter().map(|word| i64::from_le_bytes(*word) as f64).collect(),
            b"b1" | b"u1" => bytes.iter().map(|byte| f64::from(*byte)).collect(),
            _ => return None,
        };
        let shape: Vec<_> = self.integers(shape)?.into_iter().map(|side| side as usize).collect();
        match shape[..] {
            _ if shape.iter().try_fold(1usize, |count, side| count.checked_mul(*side))
                != Some(values.len()) =>
            {
                None
            }
            [rows, columns] if self.integer(is_fortran)? == 1 => Some((
                shape,
                (0..values.len()).map(|at| values[at % columns * rows + at / columns]).collect(),
            )),
            _ => Some((shape, values)),
        }
    }
}
