//! How ranks find each other through the store, and choose what will carry their data.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs, UdpSocket};
use std::sync::{Arc, Once};
use std::thread;
use std::time::{Duration, Instant};

use sconce_plugin::{Accelerator, Error, Handle, Result, tracing};
use sconce_torch::c10d::{Endpoint, Gloo, Store};

use crate::Backend;
use crate::transport::{Break, Segment, SharedMemory, Transport};
use crate::watch::Watch;

const BETWEEN_LOOKS: Duration = Duration::from_millis(2);

/// Where a job's store is, and the prefix of its keys there.
#[derive(Clone)]
pub struct Address {
    pub host: String,
    pub port: u16,
    pub prefix: String,
}

impl Address {
    pub fn connect(&self, timeout: Duration) -> Result<Store> {
        Store::connect(&self.host, self.port, timeout).map_err(|error| {
            let why = error.message().lines().next().unwrap_or_default();
            Error::failure(format!("cannot reach the job's store at {}:{}: {why}", self.host, self.port))
        })
    }

    pub fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.prefix)
    }

    /// The address by which this machine reaches the store, which is the one at which the others can reach it.
    fn endpoint(&self) -> Result<Endpoint> {
        if let Some(names) = std::env::var("GLOO_SOCKET_IFNAME").ok().filter(|names| !names.is_empty()) {
            return Ok(Endpoint::Interface(names.split(',').next().unwrap_or_default().to_owned()));
        }
        let mut targets: Vec<_> = (self.host.as_str(), self.port).to_socket_addrs()?.collect();
        targets.sort_by_key(|target| target.is_ipv6());
        // Connecting a datagram socket picks a route, and sends nothing.
        let source = targets.into_iter().find_map(|target| {
            let any: IpAddr =
                if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
            let socket = UdpSocket::bind((any, 0)).ok()?;
            socket.connect(target).and_then(|()| socket.local_addr()).ok()
        });
        let no_route = || {
            Error::failure(format!("this machine has no route to {}", self.host))
                .with_help("set GLOO_SOCKET_IFNAME")
        };
        source.map(|source| Endpoint::Address(source.ip())).ok_or_else(no_route)
    }
}

pub fn random_token() -> String {
    format!("{:016x}", RandomState::new().hash_one(std::process::id()))
}

/// A launcher's store keeps the keys of earlier attempts, and its nodes count restarts differently. So each
/// rank posts a random token, and rank 0 answers that very token with a fresh prefix.
pub fn agree_on_prefix(store: &Store, rank: usize, size: usize, timeout: Duration) -> Result<String> {
    let (token, start) = (random_token(), Instant::now());
    store.set(&format!("sconce/hello/{rank}"), &token)?;
    let mut absent: Vec<_> = if rank == 0 { (1..size).collect() } else { vec![0] };
    while start.elapsed() < timeout {
        if rank > 0 {
            if let Some(prefix) = store.get(&format!("sconce/answer/{token}"))? {
                return store.set(&format!("{prefix}/here/{rank}"), "yes").map(|()| prefix);
            }
        } else {
            let prefix = format!("sconce/{token}");
            for peer in std::mem::take(&mut absent) {
                if store.get(&format!("{prefix}/here/{peer}"))?.is_none() {
                    let theirs = store.get(&format!("sconce/hello/{peer}"))?;
                    theirs
                        .iter()
                        .try_for_each(|theirs| store.set(&format!("sconce/answer/{theirs}"), &prefix))?;
                    absent.push(peer);
                }
            }
            if absent.is_empty() {
                return Ok(prefix);
            }
        }
        thread::sleep(BETWEEN_LOOKS * 5);
    }
    Err(Error::failure(format!(
        "{} did not join the job within {timeout:?}",
        crate::watch::name_ranks(&absent)
    )))
}

/// One rank's means of making groups.
pub struct Meeting {
    pub store: Store,
    pub address: Address,
    pub rank: usize,
    pub node: usize,
    pub local_size: usize,
    pub backend: Backend,
    pub accelerator: Handle<dyn Accelerator>,
    pub watch: Arc<Watch>,
    pub note_on_gloo: Once,
}

impl Meeting {
    /// Shared memory if all `members` are on one machine and can have it, and otherwise Gloo.
    pub fn connect(
        &self,
        group: &str,
        members: &[usize],
        rank: usize,
    ) -> Result<(Box<dyn Transport>, &'static str), Break> {
        let gather = |topic: &str, mine: &str| self.gather(&format!("{group}/{topic}"), members, mine);
        let nodes = gather("node", &self.node.to_string())?;
        if self.backend != Backend::Gloo && nodes.iter().all(|node| *node == nodes[0]) {
            let token = random_token();
            let made = (rank == 0).then(|| Segment::create(members.len(), &token));
            let offer = made
                .iter()
                .flatten()
                .map(|segment| format!("{} {token}", segment.path()))
                .collect::<String>();
            let offers = gather("offer", &format!("{} {offer}", std::process::id()))?;
            let segment = made.unwrap_or_else(|| match offers[0].split(' ').collect::<Vec<_>>()[..] {
                [_, path, token] => Segment::open(path, members.len(), token),
                _ => Err(std::io::Error::other("rank 0 has none")),
            });
            let verdicts = gather(
                "verdict",
                &segment.as_ref().map_or_else(ToString::to_string, |_| "mapped".to_owned()),
            )?;
            match (segment, verdicts.iter().find(|verdict| *verdict != "mapped")) {
                (Ok(segment), None) => {
                    let processes =
                        offers.iter().filter_map(|offer| offer.split(' ').next()?.parse().ok()).collect();
                    let is_crowded =
                        thread::available_parallelism().is_ok_and(|cores| cores.get() < self.local_size);
                    let shared =
                        SharedMemory { segment, rank, processes, is_crowded, watch: self.watch.clone() };
                    return Ok((Box::new(shared), "shared-memory"));
                }
                (_, Some(why)) if rank == 0 => self.note_on_gloo.call_once(|| {
                    tracing::warn!("cannot use shared memory ({why}), so the ranks use Gloo, which is slower")
                }),
                _ => {}
            }
        }
        let (prefix, endpoint) = (self.address.key(&format!("{group}/gloo")), self.address.endpoint()?);
        let gloo = Gloo::connect(&self.store, &prefix, [rank, members.len()], &endpoint, self.watch.timeout);
        let gloo = gloo.map_err(|error| {
            Break::Silence(format!("Gloo cannot connect from {endpoint:?}: {}", error.message()))
        })?;
        Ok((Box::new(gloo), "gloo"))
    }

    /// What each member says on one topic.
    fn gather(&self, topic: &str, members: &[usize], mine: &str) -> Result<Vec<String>, Break> {
        let (key, start) = (|rank| self.address.key(&format!("{topic}/{rank}")), Instant::now());
        let lost = |error: Error| Break::Silence(error.message().to_owned());
        self.store.set(&key(self.rank), mine).map_err(lost)?;
        let hear = |&member: &usize| loop {
            if let Some(said) = self.store.get(&key(member)).map_err(lost)? {
                return Ok(said);
            } else if start.elapsed() > self.watch.timeout {
                return Err(Break::Silence(format!("rank {member} has not come to make a group")));
            }
            self.watch.check()?;
            thread::sleep(BETWEEN_LOOKS);
        };
        members.iter().map(hear).collect()
    }
}
