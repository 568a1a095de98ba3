//! A process group: checks each operation, keeps it in order, and builds it on a transport.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use sconce_plugin::{Collectives, DType, Error, Operation, ProcessGroup, Result, Tensor, Work};

use crate::lane::Lane;
use crate::meeting::Meeting;
use crate::reduce::{combine, require_reducible};
use crate::transport::{Break, Transport};

/// The most bytes for each rank that one round of a reduce-scatter takes, by whether memory is shared.
const PIECES: [usize; 2] = [4 << 20, 256 << 10];

pub struct Group {
    link: Arc<Link>,
    backend: &'static str,
    /// Its key in the store.
    name: String,
    /// The job's rank of each member.
    members: Vec<usize>,
    /// One for collectives, then one for sends to each peer, then one for receives from each.
    lanes: Vec<Lane>,
    /// How many subgroups of each list of ranks there have been.
    subgroups: Mutex<HashMap<Vec<usize>, usize>>,
}

struct Link {
    transport: Box<dyn Transport>,
    rank: usize,
    size: usize,
    meeting: Arc<Meeting>,
    piece: usize,
    /// The bytes sent in this group and its subgroups, and then those of each group above it.
    sent: Vec<Arc<AtomicU64>>,
}

impl Group {
    /// Nothing, on a rank that is not a member.
    pub fn join(
        meeting: &Arc<Meeting>,
        name: String,
        members: Vec<usize>,
        above: &[Arc<AtomicU64>],
    ) -> Result<Option<Collectives>> {
        let Some(rank) = members.iter().position(|member| *member == meeting.rank) else { return Ok(None) };
        let (transport, backend) = meeting.watch.guard(|| meeting.connect(&name, &members, rank))?;
        let (piece, sent) = (PIECES[usize::from(backend != "gloo")], [&[Arc::default()], above].concat());
        let link =
            Arc::new(Link { transport, rank, size: members.len(), meeting: meeting.clone(), piece, sent });
        let lanes = (0..=2 * members.len()).map(|_| Lane::default()).collect();
        Ok(Some(Collectives::new(Self { link, backend, name, members, lanes, subgroups: Mutex::default() })))
    }

    fn prepare(&self, operation: Operation) -> Result<(&Lane, impl FnOnce() -> Result<()> + Send + 'static)> {
        let Link { rank, size, .. } = *self.link;
        let lane = match operation {
            Operation::Send { to, .. } if to < size && to != rank => 1 + to,
            Operation::Receive { from, .. } if from < size && from != rank => 1 + size + from,
            Operation::Send { to: peer, .. } | Operation::Receive { from: peer, .. } => {
                return Err(Error::failure(format!("rank {rank} of {size} has no peer {peer}")));
            }
            _ => 0,
        };
        let link = self.link.clone();
        Ok((&self.lanes[lane], move || link.meeting.watch.guard(|| link.perform(operation))))
    }
}

impl ProcessGroup for Group {
    fn rank(&self) -> usize {
        self.link.rank
    }

    fn size(&self) -> usize {
        self.link.size
    }

    fn backend(&self) -> &str {
        self.backend
    }

    fn bytes_sent(&self) -> u64 {
        self.link.sent[0].load(Ordering::Relaxed)
    }

    fn run(&self, operation: Operation) -> Result<()> {
        let (lane, perform) = self.prepare(operation)?;
        lane.run(perform)
    }

    fn start(&self, operation: Operation) -> Result<Work> {
        let (lane, perform) = self.prepare(operation)?;
        lane.start(perform)
    }

    fn subgroup(&self, ranks: &[usize]) -> Result<Option<Collectives>> {
        let members: Vec<_> = ranks.iter().filter_map(|rank| self.members.get(*rank).copied()).collect();
        if members.iter().collect::<BTreeSet<_>>().len() != ranks.len() {
            return Err(Error::failure(format!(
                "{ranks:?} are not distinct ranks of a group of {}",
                self.link.size
            )));
        }
        let mut subgroups = self.subgroups.lock().unwrap_or_else(PoisonError::into_inner);
        let count = subgroups.entry(ranks.to_vec()).and_modify(|count| *count += 1).or_default();
        Self::join(&self.link.meeting, format!("{}/{ranks:?}{count}", self.name), members, &self.link.sent)
    }
}

impl Link {
    fn perform(&self, operation: Operation) -> Result<(), Break> {
        let Self { transport, rank, size, .. } = self;
        match operation {
            Operation::AllReduce { tensor, reduce } => {
                require_reducible(tensor.dtype()?)?;
                self.count(2 * tensor.bytes()?.len() * (size - 1) / size);
                transport.all_reduce(&mut tensor.bytes_mut()?, tensor.dtype()?, reduce)
            }
            Operation::AllGather { input, output, counts } => {
                let sizes = self.sizes(&output, &counts, &input)?;
                require_len(&input, counts[*rank])?;
                self.exchange(&vec![&*input.bytes()?; *size], &mut output.bytes_mut()?, &sizes)
            }
            Operation::ReduceScatter { input, output, counts, reduce } => {
                let (sizes, dtype) = (self.sizes(&input, &counts, &output)?, input.dtype()?);
                require_len(&output, counts[*rank]).and(require_reducible(dtype))?;
                let (input, mut output) = (input.bytes()?, output.bytes_mut()?);
                let (parts, longest) = (cut(&input, &sizes), sizes.iter().copied().max().unwrap_or(0));
                // Words, so that the parts are aligned for any type.
                let mut words = vec![0u64; self.piece.min(longest).div_ceil(8) * size];
                for done in (0..longest).step_by(self.piece) {
                    let piece = |len: usize| len.min(done)..len.min(done + self.piece);
                    let (sends, own): (Vec<_>, _) =
                        (parts.iter().map(|part| &part[piece(part.len())]).collect(), piece(sizes[*rank]));
                    let (gathered, lens) = (
                        &mut bytemuck::cast_slice_mut(&mut words)[..own.len() * size],
                        vec![own.len(); *size],
                    );
                    self.exchange(&sends, gathered, &lens)?;
                    combine(&mut output[own], &cut(gathered, &lens), dtype, reduce)?;
                }
                Ok(())
            }
            Operation::AllToAll { input, input_counts, output, output_counts } => {
                let (sent, received) = (
                    self.sizes(&input, &input_counts, &output)?,
                    self.sizes(&output, &output_counts, &input)?,
                );
                self.exchange(&cut(&input.bytes()?, &sent), &mut output.bytes_mut()?, &received)
            }
            Operation::Broadcast { root, .. } if root >= *size => {
                Err(Error::failure(format!("a group of {size} has no rank {root}")).into())
            }
            Operation::Broadcast { tensor, root } => {
                let (mut sends, mut sizes) = (vec![&[][..]; *size], vec![0; *size]);
                if root != *rank {
                    let mut bytes = tensor.bytes_mut()?;
                    sizes[root] = bytes.len();
                    return self.exchange(&sends, &mut bytes, &sizes);
                }
                let bytes = tensor.bytes()?;
                sends.fill(&bytes);
                sends[root] = &[];
                self.exchange(&sends, &mut [], &sizes)
            }
            Operation::Send { tensor, .. } | Operation::Receive { tensor, .. } if tensor.elements() == 0 => {
                Ok(())
            }
            Operation::Send { tensor, to } => {
                self.count(tensor.bytes()?.len());
                transport.send(&tensor.bytes()?, to)
            }
            Operation::Receive { tensor, from } => transport.receive(&mut tensor.bytes_mut()?, from),
            Operation::Barrier => {
                self.exchange(&vec![&[0u8][..]; *size], &mut vec![0; *size], &vec![1; *size])
            }
            other => Err(Error::failure(format!("this group cannot carry out {other:?}")).into()),
        }
    }

    fn exchange(&self, sends: &[&[u8]], output: &mut [u8], sizes: &[usize]) -> Result<(), Break> {
        self.count(sends.iter().map(|send| send.len()).sum::<usize>() - sends[self.rank].len());
        self.transport.exchange(sends, output, sizes)
    }

    fn count(&self, bytes: usize) {
        self.sent.iter().for_each(|sent| _ = sent.fetch_add(bytes as u64, Ordering::Relaxed));
    }

    /// The bytes of each rank's stretch of `whole`, which must hold the same type as `other`.
    fn sizes(&self, whole: &Tensor, counts: &[usize], other: &Tensor) -> Result<Vec<usize>> {
        let dtype: DType = whole.dtype()?;
        if counts.len() != self.size || other.dtype()? != dtype {
            return Err(Error::failure(format!(
                "{whole:?}, {other:?} and the counts {counts:?} do not suit {} ranks",
                self.size
            )));
        }
        require_len(whole, counts.iter().fold(0, |sum, count| sum.saturating_add(*count)))?;
        Ok(counts.iter().map(|count| count * dtype.size()).collect())
    }
}

fn require_len(tensor: &Tensor, count: usize) -> Result<()> {
    if tensor.elements() == count {
        Ok(())
    } else {
        Err(Error::failure(format!("the counts call for {count} elements, not {tensor:?}")))
    }
}

fn cut<'a>(mut bytes: &'a [u8], sizes: &[usize]) -> Vec<&'a [u8]> {
    sizes.iter().map(|&size| bytes.split_off(..size).unwrap_or_default()).collect()
}
